// What the plug-in adds to warmalloc's explanations: the user's lines of code, the insides of its pools, and the words
// that PyTorch's errors start with.
#pragma once

#include <warmalloc/allocator.h>

#include <array>
#include <atomic>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <typeinfo>
#include <utility>
#include <vector>

#include "blocks.h"
#include "pools.h"
#include "versions.h"

namespace warmalloc::pytorch {

struct PythonFrame {
  auto operator<=>(const PythonFrame&) const = default;

  void* code;
  int instruction;
};

// Writes where in the user's code the frames lie, which are innermost first. Null in a program without Python.
using PlaceFinder = void (*)(const PythonFrame* frames, std::size_t count, char* place, std::size_t size);
inline std::atomic<PlaceFinder> place_finder = nullptr;

// How torch::CapturedTraceback begins, in every supported release. Its own way to the frames is torch::symbolize, which
// also resolves the C++ frames, in some releases by running addr2line over all of PyTorch.
struct TracebackStart : c10::GatheredContext {
  std::vector<PythonFrame> frames;
};

inline const std::vector<PythonFrame>* python_frames(const c10::GatheredContext& context) {
  if (std::string_view(typeid(context).name()) != "N5torch17CapturedTracebackE") return nullptr;
  return &reinterpret_cast<const TracebackStart&>(context).frames;
}

// It takes the GIL, so the caller must hold no lock.
inline std::vector<FrameworkNotes::Origin> find_origins(const BlockTable& blocks, c10::DeviceIndex device) {
  const PlaceFinder find_place = place_finder;
  if (find_place == nullptr) return {};
  const auto contexts = blocks.contexts(device);  // They keep the code objects alive.
  std::map<std::vector<PythonFrame>, std::vector<std::uintptr_t>> by_stack;
  for (const auto& [pointer, context] : contexts) {
    if (const auto* frames = python_frames(*context)) {
      by_stack[*frames].push_back(reinterpret_cast<std::uintptr_t>(pointer));
    }
  }
  std::vector<FrameworkNotes::Origin> origins;
  for (auto& [frames, addresses] : by_stack) {
    std::array<char, 1024> place{};
    find_place(frames.data(), frames.size(), place.data(), place.size());
    origins.push_back({place.data(), std::move(addresses)});
  }
  return origins;
}

inline FrameworkNotes take_notes(const BlockTable& blocks, Pools& pools, c10::DeviceIndex device) {
  FrameworkNotes notes{find_origins(blocks, device), {}};
  for (const std::shared_ptr<Pool>& pool : pools.all()) {
    if (pool->is_mapped()) continue;
    as_segments(pool)->for_each_segment([&](const SegmentPool::Segment& it, std::vector<BlockInfo> parts) {
      notes.segments.push_back({it.address, it.size, it.stream, it.backing, std::move(parts)});
    });
  }
  return notes;
}

// Batch-size finders and log scanners match PyTorch's first words.
inline std::string out_of_memory_message(const Allocator& allocator, const Block& block, const OutOfMemory& failure) {
  const auto size = &c10::CachingAllocator::format_size;
  const OutOfMemory::Details& details = failure.details();
  const auto pool = as_segments(block.pool);
  const bool refused_elsewhere = pool != nullptr && pool->has_own_allocator();
  return c10::str("CUDA out of memory. Tried to allocate ", size(block.size), ". GPU ", details.device,
                  " has a total capacity of ", size(details.device_total), " of which ", size(details.device_free),
                  " is free.\n", refused_elsewhere ? failure.what() : allocator.explain(failure).text);
}

}  // namespace warmalloc::pytorch
