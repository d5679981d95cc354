#include "rig.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace warmalloc::selftest {
namespace {

bool is_uniform(std::span<const std::uint8_t> bytes, std::uint8_t value) {
  return bytes.front() == value && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0;
}

}  // namespace

Rig::Rig(std::shared_ptr<Device> device, const Options& options, const Workload& workload)
    : workload_(workload), host_(make_pinned(kHostBytes)), allocator_(std::move(device), options) {}

// A check that failed may have left work that writes to the host memory.
Rig::~Rig() { cudaDeviceSynchronize(); }

std::span<std::uint8_t> Rig::host_bytes(std::size_t bytes) {
  require(bytes <= kHostBytes - host_used_, "the check reads more than the self-test has room for");
  const std::span result(static_cast<std::uint8_t*>(host_.get()) + host_used_, bytes);
  std::memset(result.data(), 0, bytes);
  host_used_ += bytes;
  return result;
}

Filled Rig::filled(std::size_t bytes, cudaStream_t stream) {
  Filled result{Buffer(allocator_, bytes, stream)};
  refill(result, stream);
  return result;
}

void Rig::refill(Filled& filled, cudaStream_t stream) {
  last_value_ = static_cast<std::uint8_t>(last_value_ % UINT8_MAX + 1);
  filled.value = last_value_;
  workload_.fill(filled.block.data(), filled.value, filled.block.size(), stream);
}

void Rig::read(const Filled& filled, cudaStream_t stream, std::string what) {
  const std::span<std::uint8_t> bytes = host_bytes(filled.block.size());
  workload_.copy(bytes.data(), filled.block.data(), bytes.size(), stream);
  expectations_.push_back({bytes, filled.value, std::move(what)});
}

void Rig::verify() {
  require(cudaDeviceSynchronize(), "finish the GPU's work");
  host_used_ = 0;
  for (const Expectation& expected : std::exchange(expectations_, {})) {
    if (is_uniform(expected.bytes, expected.value)) continue;
    const auto wrong = std::find_if(expected.bytes.begin(), expected.bytes.end(),
                                    [&](std::uint8_t byte) { return byte != expected.value; });
    throw std::runtime_error(expected.what + " holds " + std::to_string(*wrong) + " at byte " +
                             std::to_string(wrong - expected.bytes.begin()) + ", not " +
                             std::to_string(expected.value));
  }
}

}  // namespace warmalloc::selftest
