// What a framework can tell and ask about the blocks that overflow to the host.
#include "absl/container/flat_hash_set.h"
#include "api/instance.h"

namespace warmalloc {

using namespace internal;  // NOLINT(google-build-using-namespace): this folder is the public face of that namespace.

namespace {

// A copy would leave the block's pool, tag or chunk, and another process would not follow it.
bool may_be_copied(const CoreState& state, const Block& block) {
  const Tag tag = block.arena->tag();
  const bool is_shared =
      state.context.memory.pages.count(block.range(), [](const Extent& extent) { return extent.holds > 0; }) > 0;
  return !is_shared && !tag.in_chunks && block.arena->pool() == PoolId::none &&
         Tag{tag.name, tag.keeps_contents} == state.tags.current();
}

}  // namespace

void Allocator::mark_cold(const void* pointer) {
  Core& core = instance_->core;
  const Locked locked(core.lock());
  const Block* block = core.live_block(pointer, "mark as cold");
  if (core.state().overflow.is_on() && block->arena->pool() == PoolId::none) core.state().overflow.mark_cold(*block);
}

std::vector<MisplacedBlock> Allocator::misplaced(const std::vector<void*>& pointers) {
  Core& core = instance_->core;
  if (core.options().memory_scaling <= 1 || core.driver().frozen()) return {};
  core.require_device();
  // Another process may have come or gone since the driver was last asked.
  std::size_t free = 0;
  const bool knows_free = core.driver().call(&Device::available_memory, free).ok();

  const Locked locked(core.lock());
  CoreState& state = core.state();
  if (knows_free) state.context.memory.quota.note_free_memory(free);
  // A graph may hold any address, and a route would send the copy to its pool.
  if (state.context.captured_pools > 0 || state.arenas.pools().has_routes()) return {};
  if (state.tags.is_asleep(state.tags.current().name)) return {};
  std::vector<const Block*> blocks;
  absl::flat_hash_set<const Block*> seen;
  for (void* pointer : pointers) {
    const Block* block = state.live.find(reinterpret_cast<Address>(pointer));
    if (block != nullptr && seen.insert(block).second && may_be_copied(state, *block)) blocks.push_back(block);
  }
  return state.overflow.misplaced(blocks);
}

}  // namespace warmalloc
