// One handle of physical memory.
#pragma once

#include <cassert>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "warmalloc/device.h"

namespace warmalloc::internal {

enum class ExtentState : std::uint8_t {
  absent,   // Not yet created, or released.
  spare,    // Held, but mapped nowhere.
  mapping,  // Mapped, but not yet open to the device.
  mapped,
  unmapping,  // Still mapped, and claimed by a transaction that will unmap it.
  asleep,     // Released by a sleep. Its place stays in the page table, with no handle.
  waking,     // Asleep, and claimed by a wake, which will put other extents there.
  lost,       // Mapped, but neither opened nor rolled back. No block uses it, and the next release tries again.
};

enum class ExtentEvent : std::uint8_t {
  created,
  mapped,
  opened,
  claimed,
  restored,
  unmapped,
  released,
  slept,
  doubted
};

// Empty if the event cannot happen in that state.
constexpr std::optional<ExtentState> transition(ExtentState state, ExtentEvent event) {
  using enum ExtentState;
  const auto from = [&](ExtentState expected, ExtentState next) {
    return state == expected ? std::optional(next) : std::nullopt;
  };
  switch (event) {
    case ExtentEvent::created: return from(absent, spare);
    case ExtentEvent::mapped: return from(spare, mapping);
    case ExtentEvent::opened: return from(mapping, mapped);
    case ExtentEvent::claimed: return state == asleep ? waking : from(state == lost ? lost : mapped, unmapping);
    case ExtentEvent::restored: return from(unmapping, mapped);
    case ExtentEvent::unmapped: return state == mapping ? spare : from(unmapping, spare);
    case ExtentEvent::released: return from(spare, absent);
    case ExtentEvent::slept: return from(absent, asleep);
    case ExtentEvent::doubted: return from(mapping, lost);
  }
  return std::nullopt;
}

// Where a request's new extents may lie.
enum class Tier : std::uint8_t {
  device,
  either,  // On the device as far as it has room, and the rest on the host.
  host,
};

// An extent is a whole number of pages, and is mapped and unmapped whole.
struct Extent {
  enum class Kind : std::uint8_t {
    device,
    host,   // Host memory that stands in for the device's.
    chunk,  // From the driver's plain allocator. Its handle is its address, and it is never mapped.
  };

  bool is_on_host() const { return kind == Kind::host; }
  bool is_asleep() const { return state == ExtentState::asleep || state == ExtentState::waking; }
  bool is_movable() const { return (state == ExtentState::mapped || state == ExtentState::asleep) && holds == 0; }

  void apply(ExtentEvent event) {
    const std::optional<ExtentState> next = transition(state, event);
    assert(next);
    state = next.value_or(ExtentState::lost);
  }

  Device::ExtentHandle handle{};
  std::size_t size = 0;
  Kind kind = Kind::device;
  ExtentState state = ExtentState::absent;
  // By other processes and by the debug mode's quarantine, not by live blocks. While there are any, the extent is not
  // unmapped, even if it is idle.
  std::uint32_t holds = 0;
};

}  // namespace warmalloc::internal
