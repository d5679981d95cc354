// A batch of driver calls that is prepared under the allocator's lock, and made without it.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "memory/memory.h"

namespace warmalloc::internal {

// Preparing claims the extents and the room under the quota, so no other thread can meet them. `run` unmaps, releases,
// creates and maps, in that order, and stops at the first failure. `settle` books how far it got, and must be called
// even if `run` was not.
class Transaction {
 public:
  // With a `source`, chunks come from there and go back there. It is told that they are for `stream`.
  explicit Transaction(Memory& memory, ChunkSource* source = nullptr, Stream stream = nullptr)
      : memory_(memory), source_(source), stream_(stream) {}
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;

  // Unmaps the extent that is exactly at `place`. It becomes a spare, unless one of the next two says otherwise.
  // One that is asleep is forgotten at once.
  void vacate(Range place);
  void release_vacated();
  // Puts an extent at each of `places`: a vacated one, a spare or a new one. Only where old extents have to be used up
  // does a place get several. Vacated extents that are left over are released.
  void back(std::span<const Range> places, Tier tier);
  // In place of `back`, for a transaction that gives memory up: puts a spare or a new extent at each of these single
  // pages if there is room, and leaves the vacated extents to go where they would have gone.
  void back_pages(std::span<const Range> pages);

  // These return the number by which to ask about the chunk afterwards.
  std::size_t take_chunk(std::size_t size);
  std::size_t free_chunk(Range chunk);
  // Empty if the chunk was not taken, or has been freed.
  std::optional<Address> chunk(std::size_t number) const;

  // Releases spares, as far as there are any, until they come to `bytes`. Returns what they do come to.
  std::size_t release_spares(std::size_t bytes);
  // Creates `bytes` of spares, as extents to map or as plain chunks.
  void add_spares(std::size_t bytes, Extent::Kind kind);

  bool empty() const { return items_.empty(); }
  // Whether preparing has shown that there is no room, so that running would do nothing.
  bool is_refused() const { return refusal_.has_value(); }
  // Whether every call has been made.
  bool succeeded() const { return succeeded_; }

  void run() noexcept;
  void settle() noexcept;
  // After `settle`. Throws Error if a call failed for another reason than a shortage or a capture.
  Refusal outcome() const;

 private:
  struct Item {
    Extent extent;
    Address from = 0;  // Where it is to be unmapped.
    Address to = 0;    // Where it is to be mapped.
    bool is_new = false;
    bool is_leaving = false;  // It is to be released.
    bool is_callers = false;  // A chunk that belongs to the caller, not the reserve, whatever happens.
  };

  void add_new(std::size_t size, Extent::Kind kind);
  void claim_room(Tier tier);
  bool attempt(DeviceStatus status, const char* action) noexcept;
  bool unmap_and_release() noexcept;
  bool create() noexcept;
  bool create_one(Extent& extent, std::size_t& room, std::size_t to_come) noexcept;
  DeviceStatus create_on_host(Extent& extent, std::size_t to_come) noexcept;
  bool take_from_source() noexcept;
  DeviceStatus release_one(const Extent& extent) noexcept;
  bool is_hopeless(std::size_t bytes) noexcept;
  void release_new() noexcept;
  bool map(Item& item) noexcept;
  void book_origin(const Item& item) noexcept;
  void book(Item& item) noexcept;

  Memory& memory_;
  ChunkSource* source_;
  Stream stream_;
  std::vector<Item> items_;
  Item trial_{.extent = {}, .is_new = true};  // Of is_hopeless. It outlasts that only if its release fails.
  bool maps_ = false;
  std::size_t claimed_ = 0;
  std::size_t device_room_ = 0;  // What the quota lets it create on the device.
  bool may_use_host_ = false;
  std::size_t on_host_ = memory_.quota.on_host().current();  // With what it has created there.
  std::size_t exempt_from_headroom_ = 0;  // What it releases, and what the reserve has secured before.
  std::size_t created_before_ = memory_.quota.created();
  bool looks_at_device_ = false;
  std::optional<std::size_t> free_memory_;
  bool succeeded_ = false;
  Refusal refusal_;
  DeviceStatus failure_;
  const char* failed_action_ = "";
};

}  // namespace warmalloc::internal
