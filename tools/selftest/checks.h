// The checks. Each has the GPU write blocks and read them back while the allocator reuses, moves or releases memory.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <string>

#include "warmalloc/device.h"
#include "warmalloc/types.h"
#include "workload.h"

namespace warmalloc::selftest {

class Rig;

inline constexpr std::array kStrategies = {Strategy::planned, Strategy::auto_growth, Strategy::auto_growth_v2,
                                           Strategy::cuda_malloc_async};

struct Check {
  enum class Needs { nothing, pages, stream_waits, host_pages };

  const char* name;
  void (*body)(Rig&);
  Needs needs = Needs::nothing;

  bool applies_to(Strategy strategy) const { return needs == Needs::nothing || strategy == Strategy::planned; }
};

struct Outcome {
  enum class Verdict { pass, fail, skip };

  Verdict verdict = Verdict::pass;
  std::string reason;
};

std::span<const Check> all_checks();

// After an illegal access every call fails, so a later check would only take the blame.
inline constexpr const char* kContextIsLost = "an earlier fault has ended the CUDA context";
inline bool context_is_lost() {
  const cudaError_t error = cudaDeviceSynchronize();
  cudaGetLastError();
  return error != cudaSuccess;
}

// Null if the device can run the strategy itself, with no fallback.
const char* what_is_missing(const DeviceInfo& info, Strategy strategy);

// `device` must be the calling thread's current GPU.
Outcome run_check(const Check& check, const std::shared_ptr<Device>& device, Strategy strategy,
                  const Workload& workload);

}  // namespace warmalloc::selftest
