// Runs a trace on the stand-in runtime, through PyTorch's own allocator or through warmalloc's C interface, and prints
// each step's figures as JSON. measure.py compiles it against the PyTorch that it finds.
//
//   tests/standin/run run_trace pytorch|warmalloc TRACE LAG
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <dlfcn.h>
#include <malloc.h>

#include <ctime>
#include <deque>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "../../tests/standin/src/nullgpu.h"
#include "warmalloc/c_api.h"
#include "warmalloc/prices.h"
#include "warmalloc/trace.h"

#if __has_include(<c10/cuda/PeerToPeerAccess.h>)
#include <c10/cuda/PeerToPeerAccess.h>
#endif

// libtorch_cuda would call it, but takes seconds to load.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*function)(DeviceIndex));
}

namespace warmalloc::bench {
namespace {

using Json = nlohmann::json;
using Kind = TraceEvent::Kind;
namespace caching = c10::cuda::CUDACachingAllocator;

template <class Function>
Function* standin_hook(const char* name) {
  if (void* hook = dlsym(RTLD_DEFAULT, name)) return reinterpret_cast<Function*>(hook);
  throw std::runtime_error("start it with tests/standin/run");
}

Json read_ledger() { return Json::parse(standin_hook<decltype(nullgpu_ledger)>("nullgpu_ledger")()); }

double driver_seconds(const Json& ledger) {
  static const std::map<std::string, Price> prices = {
      {"create", kPrices.create},  {"map", kPrices.map},         {"set_access", kPrices.grant_access},
      {"unmap", kPrices.unmap},    {"release", kPrices.release}, {"malloc", kPrices.allocate_chunk},
      {"free", kPrices.free_chunk}};
  double microseconds = 0;
  for (const auto& [kind, price] : prices) {
    const auto work = ledger.at("work").find(kind);
    if (work != ledger.at("work").end()) microseconds += price.microseconds(work->at("bytes"), work->at("handles"));
  }
  return microseconds / 1e6;
}

struct PyTorch {
  explicit PyTorch(const std::vector<cudaStream_t>& /*streams*/) {
    c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
    caching::init(1);
#if __has_include(<c10/cuda/PeerToPeerAccess.h>)
    c10::cuda::detail::init_p2p_access_cache(1);
#endif
  }

  static void* allocate(std::size_t bytes, cudaStream_t stream) {
    return caching::raw_alloc_with_stream(bytes, stream);
  }
  static void free(void* block) { caching::raw_delete(block); }
  static void empty_cache() { caching::emptyCache(); }

  static void record_stream(void* block, cudaStream_t stream) {
    c10::DataPtr borrowed(block, block, caching::get()->raw_deleter(), c10::Device(c10::kCUDA, 0));
    caching::recordStream(
        borrowed, stream == nullptr ? c10::cuda::getDefaultCUDAStream(0) : c10::cuda::getStreamFromExternal(stream, 0));
    borrowed.release_context();
  }
};

struct Warmalloc {
  explicit Warmalloc(const std::vector<cudaStream_t>& streams) {
    for (cudaStream_t stream : streams) {
      if (stream != nullptr) require(warmalloc_declare_permanent_stream(0, stream));
    }
  }

  static void require(int status) {
    if (status != 0) throw std::runtime_error(warmalloc_last_error());
  }

  static void* allocate(std::size_t bytes, cudaStream_t stream) {
    void* block = nullptr;
    require(warmalloc_malloc(&block, bytes, 0, stream));
    return block;
  }
  static void free(void* block) { require(warmalloc_free(block)); }
  static void empty_cache() { require(warmalloc_empty_cache()); }
  static void record_stream(void* block, cudaStream_t stream) { require(warmalloc_record_stream(block, stream)); }
};

// Holds back the stand-in's work, and lets a freed block's other streams finish a number of events after the free.
// That is all that PyTorch's allocator can see of lagging streams.
class Lag {
 public:
  Lag(std::size_t events, std::size_t slots) : events_(events), users_(slots) {
    constexpr int kLongerThanAnyRunMs = 1'000'000'000;
    if (events != 0) standin_hook<decltype(nullgpu_set_lag)>("nullgpu_set_lag")(kLongerThanAnyRunMs);
  }

  void after(const TraceEvent& event, cudaStream_t stream) {
    if (events_ == 0) return;
    if (event.kind == Kind::use) users_[event.slot].push_back(stream);
    if (event.kind == Kind::free) {
      for (cudaStream_t user : std::exchange(users_[event.slot], {})) {
        cudaEvent_t& marker = queued_.emplace_back(now_ + events_, nullptr).second;
        C10_CUDA_CHECK(cudaEventCreateWithFlags(&marker, cudaEventDisableTiming));
        C10_CUDA_CHECK(cudaEventRecord(marker, user));
      }
    }
    for (++now_; !queued_.empty() && queued_.front().first <= now_; queued_.pop_front()) {
      C10_CUDA_CHECK(cudaEventSynchronize(queued_.front().second));
      C10_CUDA_CHECK(cudaEventDestroy(queued_.front().second));
    }
  }

 private:
  const std::size_t events_;
  std::size_t now_ = 0;
  std::vector<std::vector<cudaStream_t>> users_;
  std::deque<std::pair<std::size_t, cudaEvent_t>> queued_;  // With the time at which each is due.
};

double thread_nanoseconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return 1e9 * static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec);
}

std::vector<std::vector<TraceEvent>> steps_of(const Trace& trace) {
  if (trace.pools > 1) throw std::runtime_error("the trace has private pools, which only warmalloc-replay replays");
  std::vector<std::vector<TraceEvent>> steps(1);
  for (const TraceEvent& event : trace.events) {
    if (event.kind == Kind::step) {
      steps.emplace_back();
    } else if (event.kind != Kind::warmup_on && event.kind != Kind::warmup_off) {
      steps.back().push_back(event);
    }
  }
  if (steps.back().empty()) steps.pop_back();
  return steps;
}

// Driver figures are totals so far.
template <class Allocator>
Json run(const Trace& trace, std::size_t lag_events) {
  std::vector<cudaStream_t> streams(trace.streams);
  for (std::size_t index = 1; index < streams.size(); ++index) {
    C10_CUDA_CHECK(cudaStreamCreateWithFlags(&streams[index], cudaStreamNonBlocking));
  }
  const Allocator allocator(streams);
  Lag lag(lag_events, trace.slots);
  std::vector<void*> blocks(trace.slots);
  Json figures = Json::array();
  for (const std::vector<TraceEvent>& step : steps_of(trace)) {
    const double start = thread_nanoseconds();
    for (const TraceEvent& event : step) {
      switch (event.kind) {
        case Kind::allocate: blocks[event.slot] = allocator.allocate(event.bytes, streams[event.stream]); break;
        case Kind::free: allocator.free(blocks[event.slot]); break;
        case Kind::use: allocator.record_stream(blocks[event.slot], streams[event.stream]); break;
        default: allocator.empty_cache();
      }
      lag.after(event, streams[event.stream]);
    }
    const double nanoseconds = thread_nanoseconds() - start;
    const Json ledger = read_ledger();
    figures.push_back({{"events", step.size()},
                       {"nanoseconds", nanoseconds},
                       {"max_reserved", ledger["peak_bytes"]},
                       {"driver_seconds", driver_seconds(ledger)}});
  }
  return figures;
}

}  // namespace
}  // namespace warmalloc::bench

int main(int count, char** words) {
  using namespace warmalloc::bench;
  constexpr int kOutOfMemory = 3;  // As in warmalloc-replay.
  const std::string name = count == 4 ? words[1] : "";
  if (name != "pytorch" && name != "warmalloc") {
    std::cerr << "usage: run_trace pytorch|warmalloc TRACE LAG\n";
    return 2;
  }
  // PyTorch breaks ties by address. Mappings of the host's heap would leave holes of random sizes among the device's.
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_ARENA_MAX, 1);
  std::thread([] {}).join();  // glibc's locks are cheaper until there has been a second thread, as in any real job.
  try {
    const warmalloc::Trace trace = warmalloc::read_trace(words[2]);
    const std::size_t lag = std::stoul(words[3]);
    std::cout << (name == "pytorch" ? run<PyTorch>(trace, lag) : run<Warmalloc>(trace, lag)) << '\n';
    return 0;
  } catch (const c10::OutOfMemoryError&) {
    return kOutOfMemory;
  } catch (const std::exception& error) {
    std::cerr << "run_trace: " << error.what() << '\n';
    return 1;
  }
}
