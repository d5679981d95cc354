// PyTorch's setting `expandable_segments`, as the switch by which other libraries deal with mapped memory.
//
// vLLM, SGLang and torch_memory_saver know that memory is mapped only by finding `expandable_segments:True` in the
// environment, and code that needs plain chunks switches that setting off. So the plug-in turns it on where it maps
// memory, and obeys whoever turns it off.
#pragma once

#include <c10/core/AllocatorConfig.h>
#include <warmalloc/process.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <string>

namespace warmalloc::pytorch {

class AllocConf {
 public:
  // Call it before CUDA starts, while no other thread reads the environment. A setting of the user's is kept.
  static void announce_mapped_memory() {
    const auto is_planned = [](const OptionValue& it) { return it.member == "strategy" && it.value == "planned"; };
    if (std::ranges::none_of(effective_options(), is_planned)) return;
    std::string settings = from_environment();
    if (settings.find("expandable_segments") == std::string::npos) {
      settings += settings.empty() ? "expandable_segments:True" : ",expandable_segments:True";
    }
    // Libraries read one name or the other, and child processes must not lose the rest of the settings.
    for (const char* name : kVariables) setenv(name, settings.c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
    c10::CachingAllocator::setAllocatorSettings(settings);
    setenv(kAnnounced, settings.c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
    is_announced_ = true;
  }

  static bool is_announced() { return is_announced_.load(std::memory_order_relaxed); }
  static bool wants_plain_chunks() {
    return is_announced() && !c10::CachingAllocator::AcceleratorAllocatorConfig::use_expandable_segments();
  }

 private:
  // PyTorch reads the first of them that is set.
  static constexpr std::array kVariables{"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"};

  // What this process or its parent has last set both to.
  static constexpr const char* kAnnounced = "WARMALLOC_ANNOUNCED_ALLOC_CONF";

  static std::string variable(const char* name) {
    const char* const value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
    return value != nullptr ? value : "";
  }

  // A variable that has changed since the last announcement is the one that the program means.
  static std::string from_environment() {
    std::string inherited;
    for (const char* name : kVariables) {
      std::string value = variable(name);
      if (!value.empty() && value != variable(kAnnounced)) return value;
      if (!value.empty()) inherited = value;
    }
    return inherited;
  }

  static inline std::atomic<bool> is_announced_ = false;
};

}  // namespace warmalloc::pytorch
