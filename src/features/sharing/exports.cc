#include "features/sharing/exports.h"

#include <bit>
#include <optional>
#include <utility>

#include "strategy/chunk_arena.h"
#include "support/invariant.h"

namespace warmalloc::internal {
namespace {

// Compares in constant time, so that the time of a refusal tells nothing about the secret.
bool is_same(const Secret& one, const Secret& other) {
  unsigned difference = 0;
  for (std::size_t index = 0; index < one.size(); ++index)
    difference |= static_cast<unsigned>(one[index] ^ other[index]);
  return difference == 0;
}

// A handle's number is mixed into its secret, so that a handle whose number is damaged opens nothing.
Secret secret_for_handle(const Secret& of_block, std::uint64_t number) {
  auto words = std::bit_cast<std::array<std::uint64_t, 2>>(of_block);
  words[0] ^= number;
  return std::bit_cast<Secret>(words);
}

// For a block that is neither mapped nor in the driver's pool.
Range chunk_around(const Block* block) {
  return static_cast<const ChunkArena*>(block->arena)->chunk_at(block->address);
}

// A driver's pool has no chunks, and so its blocks are the only ones whose frees go to the stream.
bool is_in_drivers_pool(const Block& block) { return block.arena->frees_on_stream(); }

}  // namespace

SocketName Exports::start() {
  const std::lock_guard lock(server_mutex_);
  if (server_ == nullptr || !server_->is_running()) server_ = std::make_unique<Server>(*this);
  return server_->name();
}

void Exports::stop() noexcept { server_.reset(); }

bool Exports::is_named(const SocketName& name) {
  const std::lock_guard lock(server_mutex_);
  return server_ != nullptr && server_->name() == name;
}

void Exports::require_exportable(const Block& block) const {
  if (is_in_drivers_pool(block)) {
    throw Error(
        ErrorCode::unsupported,
        "a block of the strategy cuda_malloc_async cannot be shared, since a driver's pool that allows it never "
        "shrinks. Choose another strategy, or allocate the block in a private pool");
  }
  // Neither a chunk nor a block that is out ever sleeps, whatever its tag does.
  const auto entry = entries_.find(block.address);
  if (context_.range_at(block.address) == nullptr || (entry != entries_.end() && entry->second.is_held)) return;
  require_awake_(block);
  if (context_.memory.pages.count(block.range(), &Extent::is_on_host) > 0) {
    throw Error(ErrorCode::unsupported,
                "the block cannot be shared, since FLAGS_warmalloc_memory_scaling has put it in host memory");
  }
}

Claim Exports::share(Block* block, const SocketName& server) {
  require_exportable(*block);
  auto found = entries_.find(block->address);
  if (found == entries_.end()) {
    const AddressRange* range = context_.range_at(block->address);
    const Entry entry{.block = block,
                      .secret = random_bytes(),
                      .place = range != nullptr ? range->range : chunk_around(block),
                      .is_chunk = range == nullptr};
    found = entries_.emplace(block->address, entry).first;
  }
  block->plain = false;
  found->second.unopened.insert(++last_handle_);
  update(found->second);
  const Secret secret = secret_for_handle(found->second.secret, last_handle_);
  return {.exporter = server, .block = block->address, .secret = secret, .number = last_handle_};
}

void Exports::note_freed(Address block) noexcept {
  const auto found = entries_.find(block);
  if (found == entries_.end()) return;
  found->second.is_freed = true;
  found->second.unopened.clear();
  update(found->second);
}

// Brings the holds into line with the entry, and drops one that is finished.
void Exports::update(Entry& entry) noexcept {
  const bool is_out = !entry.unopened.empty() || entry.leases > 0;
  if (std::exchange(entry.is_held, is_out) != is_out) context_.memory.pages.set_held(entry.block->range(), is_out);
  if (entry.is_freed && !is_out) entries_.erase(entry.block->address);
}

void Exports::open(const Inquiry& request, Reply& reply) {
  const Address block = request.address;
  {
    const Locked locked(lock_);
    const auto found = entries_.find(block);
    if (found == entries_.end() ||
        !is_same(secret_for_handle(found->second.secret, request.handle_number), request.secret)) {
      throw Error(ErrorCode::invalid_argument, "its owner has freed it, or the handle is damaged");
    }
    Entry& entry = found->second;
    require_exportable(*entry.block);
    if (entry.leases == 0) context_.pending.note_opened(entry.block);
    ++entry.leases;
    entry.unopened.erase(request.handle_number);
    update(entry);
    reply.bytes = entry.block->requested;
    reply.place = entry.place;
    reply.is_chunk = entry.is_chunk ? 1 : 0;
  }
  if (reply.is_chunk == 0) return;
  const DeviceStatus status = driver_.call(&Device::ChunkSharing::export_chunk, reply.place.begin, reply.chunk);
  if (!status.ok()) close(block);
  driver_.require(status, "export a chunk");
}

Descriptor Exports::export_extent(Address block, Address within, Reply& reply) {
  std::optional<Device::ExtentHandle> handle;
  {
    const Locked locked(lock_);
    const Range range = entries_.at(block).block->range();
    for (const auto& [place, extent] : context_.memory.pages.extents_in({within, within + 1})) {
      if (within >= range.begin && within < range.end) handle = extent.handle;
      reply.place = place;
    }
  }
  if (!handle) throw Error(ErrorCode::invalid_argument, "the block has no extent at that address");
  // The lease holds the extent, and only this thread can end the lease.
  int number = -1;
  driver_.require(driver_.call(&Device::ExtentSharing::export_extent, *handle, number), "export an extent");
  return Descriptor::from([&] { return number; });
}

void Exports::close(Address block) noexcept {
  const Locked locked(lock_);
  Entry& entry = entries_.find(block)->second;
  if (--entry.leases > 0) return;
  Block* const closed = entry.block;
  update(entry);
  context_.pending.note_closed(closed);
}

void Exports::check() const {
  absl::flat_hash_map<Address, std::uint32_t> holds;
  for (const auto& [address, entry] : entries_) {
    const Block::State expected = entry.is_freed ? Block::State::pending : Block::State::allocated;
    expect(entry.block->address == address && (entry.block->state == expected || driver_.gone()),
           "a shared block is live, or held back");
    expect(PendingBlocks::is_exported(entry.block) == (entry.leases > 0), "an open block is kept from its arena");
    if (!entry.is_held) continue;
    for (const auto& [place, extent] : context_.memory.pages.extents_in(entry.block->range())) {
      expect(extent.state == ExtentState::mapped, "a block that is out is mapped");
      expect(extent.holds >= ++holds[place.begin], "each block that is out has a hold on its extents");
    }
  }
}

}  // namespace warmalloc::internal
