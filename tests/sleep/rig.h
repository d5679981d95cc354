// The rig of the safety tests, with blocks whose contents can be checked.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "safety/rig.h"
#include "sleep/marked_device.h"

namespace warmalloc::safety {

class SleepRig : public Rig {
 protected:
  struct Data {
    void* pointer = nullptr;
    std::size_t size = 0;
  };

  void start_marked(std::size_t capacity = 80 * kGiB) {
    stop();
    config.capacity = capacity;
    device = marked = std::make_shared<MarkedDevice>(config);
    allocator.emplace(device, options);
  }

  void SetUp() override { start_marked(); }

  void TearDown() override {
    if (allocator) allocator->check_invariants();
    Rig::TearDown();
  }

  // A block with something written at both ends and in the middle.
  Data fill(std::size_t size, Stream stream = nullptr) {
    const Data data{use(size, stream), size};
    for (const Device::Address address : probes(data)) marked->write(address, address ^ size);
    return data;
  }

  Data fill_under(const std::string& tag, std::size_t size, bool keep_contents = true) {
    const TagScope scope(*allocator, tag, keep_contents);
    return fill(size);
  }

  bool is_backed(Data data) const { return device->is_backed(data.pointer, data.size); }

  bool is_intact(Data data) const {
    const auto holds = [&](Device::Address address) { return marked->read(address) == (address ^ data.size); };
    return is_backed(data) && std::ranges::all_of(probes(data), holds);
  }

  // Matches a call that throws Error with this code and these words.
  static auto fails_with(ErrorCode code, const std::string& words) {
    return testing::Throws<Error>(testing::AllOf(testing::Property(&Error::code, code),
                                                 testing::Property(&Error::what, testing::HasSubstr(words))));
  }

  std::shared_ptr<MarkedDevice> marked;

 private:
  static std::array<Device::Address, 3> probes(Data data) {
    const auto address = reinterpret_cast<Device::Address>(data.pointer);
    return {address, address + data.size / 2, address + data.size - 1};
  }
};

}  // namespace warmalloc::safety
