#include "memory/transaction.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "device/nvtx.h"
#include "memory/host_memory.h"

namespace warmalloc::internal {
namespace {

using Code = DeviceStatus::Code;
using Kind = Extent::Kind;

// A reserve is held in pieces, so that it can be given up a little at a time. Its first pieces are single pages, for
// the small heaps and for odd sizes.
constexpr std::size_t kSpareChunk = 64 * kMiB;
constexpr std::size_t kSparePagesBytes = 64 * kMiB;

}  // namespace

// Preparing

void Transaction::vacate(Range place) {
  Extent& extent = memory_.pages.at(place);
  if (extent.state == ExtentState::asleep) return memory_.pages.erase(place);
  items_.push_back({.extent = extent, .from = place.begin});
  items_.back().extent.apply(ExtentEvent::claimed);
  // A lost extent is out of everybody's reach already, and has to stay lost if it cannot be unmapped.
  if (extent.state != ExtentState::lost) extent.apply(ExtentEvent::claimed);
}

void Transaction::release_vacated() {
  for (Item& item : items_) item.is_leaving = item.from != 0 && item.to == 0;
}

void Transaction::back(std::span<const Range> places, Tier tier) {
  absl::btree_multimap<std::size_t, std::size_t> vacated;  // Indices, by size.
  for (std::size_t index = 0; index < items_.size(); ++index) vacated.emplace(items_[index].extent.size, index);

  for (Range rest : places) {
    while (!rest.empty()) {
      const std::size_t wanted = memory_.driver.has_extents() ? rest.size() : memory_.page_size();
      // Moving small extents again and again costs more than replacing them once, but a reserve is never let go.
      const std::size_t least = memory_.reserve.floor() == 0 ? wanted : 0;
      const auto too_large = vacated.upper_bound(wanted);
      std::size_t index = items_.size();
      if (too_large != vacated.begin() && std::prev(too_large)->first >= least) {
        index = std::prev(too_large)->second;
        vacated.erase(std::prev(too_large));
      } else if (const auto spare = tier != Tier::host ? memory_.reserve.take_to_map(wanted) : std::nullopt) {
        items_.push_back({.extent = *spare});
      } else {
        add_new(wanted, Kind::device);
      }
      items_[index].to = rest.begin;
      rest.begin += items_[index].extent.size;
    }
  }
  maps_ = true;
  release_vacated();
  claim_room(tier);
}

void Transaction::back_pages(std::span<const Range> pages) {
  for (const Range page : pages) {
    if (const auto spare = memory_.reserve.take_to_map(page.size())) {
      items_.push_back({.extent = *spare});
    } else {
      add_new(page.size(), Kind::device);
    }
    items_.back().to = page.begin;
  }
  claim_room(Tier::device);
  if (std::exchange(refusal_, std::nullopt)) std::erase_if(items_, [](const Item& item) { return item.is_new; });
}

std::size_t Transaction::take_chunk(std::size_t size) {
  const std::size_t number = items_.size();
  add_new(size, Kind::chunk);
  items_.back().is_callers = true;
  if (source_ == nullptr) {
    claim_room(Tier::device);
  } else if (size <= memory_.quota.room_under_limit()) {
    memory_.quota.claim(claimed_ = size);
  } else {
    refusal_ = Shortage::limit;
  }
  return number;
}

std::size_t Transaction::free_chunk(Range chunk) {
  const Extent extent{.handle = Device::ExtentHandle{chunk.begin},
                      .size = chunk.size(),
                      .kind = Kind::chunk,
                      .state = ExtentState::spare};
  items_.push_back({.extent = extent, .is_leaving = true, .is_callers = true});
  return items_.size() - 1;
}

std::optional<Address> Transaction::chunk(std::size_t number) const {
  const Extent& extent = items_[number].extent;
  return extent.state != ExtentState::absent ? std::optional(static_cast<Address>(extent.handle)) : std::nullopt;
}

std::size_t Transaction::release_spares(std::size_t bytes) {
  std::size_t taken = 0;
  while (taken < bytes && !memory_.driver.frozen()) {
    const auto spare = memory_.reserve.take_to_release(bytes - taken);
    if (!spare) break;
    items_.push_back({.extent = *spare, .is_leaving = true});
    taken += spare->size;
  }
  return taken;
}

void Transaction::add_spares(std::size_t bytes, Kind kind) {
  Quota& quota = memory_.quota;
  if (bytes > quota.room()) {
    refusal_ = quota.bound();
    return;
  }
  for (std::size_t added = 0; added < bytes; added += items_.back().extent.size) {
    const bool as_page = !memory_.driver.has_extents() || memory_.reserve.spare_bytes() + added < kSparePagesBytes;
    const std::size_t extent_size = as_page ? memory_.page_size() : memory_.pages.cell_size();
    add_new(std::min(bytes - added, kind == Kind::chunk ? kSpareChunk : extent_size), kind);
  }
  device_room_ = claimed_ = bytes;
  exempt_from_headroom_ = excess(memory_.reserve.secured(), quota.booked());
  quota.claim(claimed_);
}

void Transaction::add_new(std::size_t size, Kind kind) {
  items_.push_back({.extent = {.size = size, .kind = kind}, .is_new = true});
}

// New memory replaces spares, and needs room only beyond what is released.
void Transaction::claim_room(Tier tier) {
  std::size_t created = 0;
  std::size_t released = 0;
  for (const Item& item : items_) {
    created += item.is_new ? item.extent.size : 0;
    released += item.is_leaving ? item.extent.size : 0;
  }
  if (created == 0) return;
  if (tier != Tier::host) release_spares(excess(created, released));

  std::size_t from_device = 0;
  std::size_t from_host = 0;
  for (const Item& item : items_) {
    if (item.is_leaving) (item.extent.kind == Kind::host ? from_host : from_device) += item.extent.size;
  }
  Quota& quota = memory_.quota;
  device_room_ = tier != Tier::host ? quota.room() + from_device : 0;
  const std::size_t growth = excess(created, from_device + from_host);
  may_use_host_ = tier != Tier::device && quota.overflows_to_host() && growth <= quota.overflow_room(tier);
  if (created > device_room_ && !may_use_host_) {
    refusal_ = quota.bound();
    return;
  }
  exempt_from_headroom_ = from_device + excess(memory_.reserve.secured(), quota.booked());
  claimed_ = std::max(growth, excess(std::min(created, device_room_), from_device));
  quota.claim(claimed_);
  looks_at_device_ = items_.front().extent.kind != Kind::chunk && quota.look_is_due();
}

// Running

void Transaction::run() noexcept {
  if (refusal_) return;
  const bool gives = std::ranges::any_of(items_, [](const Item& item) { return item.from != 0 || item.is_leaving; });
  const char* const taking = gives ? "move memory" : "take memory";
  const nvtx::Span span(maps_ || std::ranges::any_of(items_, &Item::is_new) ? taking : "release memory");
  succeeded_ = unmap_and_release() && (source_ != nullptr ? take_from_source() : create()) &&
               std::ranges::all_of(items_, [&](Item& item) { return item.to == 0 || map(item); });
  if (refusal_) release_new();
  // The figure is only advice, and vGPU libraries refuse it at times.
  std::size_t free = 0;
  if ((looks_at_device_ || refusal_) && memory_.driver.call(&Device::available_memory, free).ok()) free_memory_ = free;
}

bool Transaction::attempt(DeviceStatus status, const char* action) noexcept {
  if (!status.ok() && failure_.ok()) {
    failure_ = status;
    failed_action_ = action;
  }
  return status.ok();
}

bool Transaction::unmap_and_release() noexcept {
  Driver& driver = memory_.driver;
  for (Item& item : items_) {
    if (item.from != 0) {
      if (!attempt(driver.unmap(item.from, item.extent), "release memory")) return false;
      item.extent.apply(ExtentEvent::unmapped);
    }
    if (item.is_leaving) {
      if (!attempt(release_one(item.extent), "release memory")) return false;
      item.extent.apply(ExtentEvent::released);
    }
  }
  return true;
}

bool Transaction::create() noexcept {
  std::size_t wanted = 0;
  for (const Item& item : items_) wanted += item.is_new ? item.extent.size : 0;
  if (wanted == 0) return true;

  const std::unique_lock turn = memory_.quota.turn_at_headroom();
  const std::size_t own = excess(exempt_from_headroom_, memory_.quota.created() - created_before_);
  std::size_t room = 0;
  if (!attempt(memory_.quota.room_beside_headroom(own, room), "tell how much memory is free")) return false;
  if (wanted > room && !may_use_host_) refusal_ = Shortage::headroom;
  if (!refusal_ && is_hopeless(wanted)) refusal_ = Shortage::device;
  if (refusal_) return false;

  room = std::min(room, device_room_);
  for (Item& item : items_) {
    if (!item.is_new) continue;
    if (!create_one(item.extent, room, wanted)) return false;
    wanted -= item.extent.size;
  }
  return true;
}

// Takes from the device's `room`, and leaves none of it once the device has refused.
bool Transaction::create_one(Extent& extent, std::size_t& room, std::size_t to_come) noexcept {
  DeviceStatus status{Code::out_of_memory};
  if (extent.size <= room) status = memory_.driver.create(extent);
  if (status.ok()) memory_.quota.note_created(extent.size);
  room = status.ok() ? room - extent.size : 0;
  if (status.code == Code::out_of_memory && may_use_host_) status = create_on_host(extent, to_come);
  if (status.code == Code::out_of_memory) {
    refusal_ = may_use_host_ ? Shortage::host : Shortage::device;
    return false;
  }
  if (!attempt(status, extent.kind == Kind::chunk ? "allocate a chunk" : "create an extent")) return false;
  extent.apply(ExtentEvent::created);
  return true;
}

// The driver pins memory until the kernel kills the process, so the host is asked first whether it can spare all that
// is `to_come`. It is asked for each extent, since other ranks may be overflowing at the same moment.
DeviceStatus Transaction::create_on_host(Extent& extent, std::size_t to_come) noexcept {
  if (!memory_.driver.info().is_simulated && to_come > pinnable_host_memory(on_host_)) return {Code::out_of_memory};
  on_host_ += extent.size;
  extent.kind = Kind::host;
  return memory_.driver.create(extent);
}

// A source's memory may lie anywhere, so the device's headroom has no say.
bool Transaction::take_from_source() noexcept {
  const auto item = std::ranges::find(items_, true, &Item::is_new);
  if (item == items_.end()) return true;
  Extent& extent = item->extent;
  const auto chunk = reinterpret_cast<Address>(source_->allocate(extent.size, stream_));
  extent.handle = Device::ExtentHandle{chunk};
  if (chunk == 0) {
    refusal_ = Shortage::device;
  } else {
    extent.apply(ExtentEvent::created);
  }
  return chunk != 0;
}

// cudaFree waits for the whole device by itself, which covers graphs on any stream. A source may not.
DeviceStatus Transaction::release_one(const Extent& extent) noexcept {
  if (source_ == nullptr) return memory_.driver.release(extent);
  return memory_.driver.outside_captures([&] {
    const DeviceStatus status = memory_.driver.synchronize();
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    if (status.ok()) source_->free(reinterpret_cast<void*>(static_cast<Address>(extent.handle)));
    return status;
  });
}

// Finds out with a few calls whether thousands would be in vain. The driver can report too little free memory, so its
// word is checked by asking for all of it as one extent.
bool Transaction::is_hopeless(std::size_t bytes) noexcept {
  constexpr std::ptrdiff_t kFewExtents = 64;
  Driver& driver = memory_.driver;
  if (std::ranges::count(items_, true, &Item::is_new) <= kFewExtents || !maps_ || may_use_host_) return false;
  if (!driver.has_extents()) return false;
  std::size_t free = 0;
  if (driver.frozen() || !driver.call(&Device::available_memory, free).ok() || free >= bytes) return false;
  trial_ = {.extent = {.size = bytes}, .is_new = true};
  const DeviceStatus status = driver.create(trial_.extent);
  if (status.ok() && !driver.release(trial_.extent).ok()) trial_.extent.apply(ExtentEvent::created);
  return status.code == Code::out_of_memory;
}

// What a refused request has created goes back before it is booked, so that no peak counts it.
void Transaction::release_new() noexcept {
  for (Item& item : items_) {
    if (item.is_new && item.extent.state == ExtentState::mapped && memory_.driver.unmap(item.to, item.extent).ok()) {
      item.extent.apply(ExtentEvent::claimed);
      item.extent.apply(ExtentEvent::unmapped);
    }
    const bool exists = item.is_new && item.extent.state == ExtentState::spare;
    if (exists && item.to != 0 && memory_.driver.release(item.extent).ok()) item.extent.apply(ExtentEvent::released);
  }
}

bool Transaction::map(Item& item) noexcept {
  Driver& driver = memory_.driver;
  // Windows' driver, also beneath WSL, commits memory only here, and so may run short only here.
  const auto step = [&](DeviceStatus status) {
    if (status.code != Code::out_of_memory) return attempt(status, "map memory");
    refusal_ = Shortage::device;
    return false;
  };
  if (!step(driver.map(item.to, item.extent))) return false;
  item.extent.apply(ExtentEvent::mapped);
  const auto open = [&] { return step(driver.grant_access({item.to, item.to + item.extent.size})); };
  if (open()) {
    item.extent.apply(ExtentEvent::opened);
    return true;
  }
  // What cannot be unmapped, as during a capture, is kept as idle memory if it can be opened after all.
  if (driver.unmap(item.to, item.extent).ok()) {
    item.extent.apply(ExtentEvent::unmapped);
  } else {
    item.extent.apply(open() ? ExtentEvent::opened : ExtentEvent::doubted);
  }
  return false;
}

// Settling

void Transaction::settle() noexcept {
  Quota& quota = memory_.quota;
  quota.unclaim(claimed_);
  // One extent may have gone where another was, so all places are emptied before any is filled.
  for (const Item& item : items_) {
    if (item.from != 0) book_origin(item);
  }
  // Releases come first, as they did on the device, so that the peak is the true one.
  for (Item& item : items_) {
    if (!item.is_new) book(item);
  }
  memory_.announce_reserved();
  for (Item& item : items_) {
    if (item.is_new) book(item);
  }
  book(trial_);
  memory_.announce_reserved();
  if (free_memory_) quota.note_free_memory(*free_memory_);
  if (quota.on_host().current() > 0 && !std::exchange(memory_.warned_of_host, true)) {
    memory_.log.write(LogLevel::warning,
                      "device %d is too small for the job, so some blocks now lie in host memory. That is slow unless "
                      "they are cold, as an optimizer's state is (FLAGS_warmalloc_memory_scaling)",
                      memory_.driver.info().ordinal);
  }
}

void Transaction::book_origin(const Item& item) noexcept {
  const Range origin{item.from, item.from + item.extent.size};
  if (item.extent.state != ExtentState::unmapping) {
    memory_.pages.erase(origin);
    memory_.announce(MemoryEvent::Kind::unmapped, origin);
  } else if (Extent& extent = memory_.pages.at(origin); extent.state != ExtentState::lost) {
    extent.apply(ExtentEvent::restored);
  }
}

void Transaction::book(Item& item) noexcept {
  const Extent& extent = item.extent;
  if (extent.state == ExtentState::unmapping) return;

  const bool exists = extent.state != ExtentState::absent;
  if (item.from != 0 && maps_) memory_.bytes_moved += extent.size;
  if (item.from != 0 || (item.is_callers && item.is_leaving && !exists)) memory_.bytes_given_up += extent.size;
  if (item.is_new && exists) memory_.quota.meter_of(extent).add(extent.size);
  if (!item.is_new && !exists) memory_.quota.meter_of(extent).subtract(extent.size);
  if (source_ != nullptr && item.is_new == exists) memory_.quota.note_from_source(extent.size, exists);

  if (extent.state == ExtentState::spare) {
    if (!item.is_callers) memory_.reserve.put(extent);
  } else if (exists) {
    memory_.pages.insert(item.to, extent);
    memory_.announce(MemoryEvent::Kind::mapped, {item.to, item.to + extent.size});
  }
}

// After a capture's refusal it is enough to ask again.
Refusal Transaction::outcome() const {
  if (failure_.code != Code::capturing) memory_.driver.require(failure_, failed_action_);
  return refusal_;
}

}  // namespace warmalloc::internal
