#include "features/sleep/survey.h"

#include <algorithm>
#include <iterator>

#include "absl/strings/str_format.h"
#include "options/mapping.h"

namespace warmalloc::internal {
namespace {

using Cause = Unreleased::Cause;

// The chunks that the tags' blocks may lie in. A tag's arena has addresses of its own, so a change of one tag among
// many looks at no others. But streams take each other's untagged memory, and a pool may borrow the cache's.
std::vector<ChunkInfo> chunks_around(const Arenas& arenas, const TagNames& names) {
  std::vector<ChunkInfo> chunks;
  std::vector<Arena*> chosen = arenas.of_tags(names);
  const auto is_pools = [](const Arena* arena) { return arena->pool() != PoolId::none; };
  if (!names.contains(TagName::untagged) && std::ranges::any_of(chosen, is_pools)) {
    std::ranges::copy(arenas.of_tags({TagName::untagged}), std::back_inserter(chosen));
  }
  for (const Arena* arena : chosen) arena->list(chunks);
  std::ranges::sort(chunks, {}, &ChunkInfo::address);
  return chunks;
}

// Visits the device extents under the tags' blocks, lowest first. A pool may have borrowed extents in another's range,
// so it goes by the blocks. `visit` also learns whether the extent could be one with that before it.
template <class Visit>
void for_each_extent(const Context& context, const Arenas& arenas, const TagNames& names, const Visit& visit) {
  for (const AddressRange* range : find_ranges(context, arenas, names)) {
    Run last;
    for (const Block* block = range->anchor->above; block != nullptr; block = block->above) {
      const Arena& arena = *block->arena;
      if (block->end() <= last.range.end || !names.contains(arena.tag().name)) continue;
      for (const auto& [place, extent] : context.memory.pages.extents_in(block->range())) {
        if (place.end <= last.range.end) continue;
        const bool is_alike = !last.range.empty() && last.tag == arena.tag() && last.pool == arena.pool();
        last = {place, arena.tag(), arena.pool()};
        if (extent.kind == Extent::Kind::device) visit(last, extent, is_alike);
      }
    }
  }
}

std::size_t bytes_in_chunks(const Context& context, const Arena& arena) {
  std::vector<ChunkInfo> chunks;
  arena.list(chunks);
  std::size_t bytes = 0;
  for (const ChunkInfo& chunk : chunks) bytes += context.range_at(chunk.address) == nullptr ? chunk.size : 0;
  return bytes;
}

// A driver's pool lists only its live blocks, so the strategy's part is what nothing else accounts for.
std::size_t bytes_of_strategy(const Context& context, const Arenas& arenas) {
  if (arenas.policy().strategy() == Strategy::planned) return 0;
  const Memory& memory = context.memory;
  std::size_t others =
      memory.reserve.spare_bytes() + memory.pages.mapped().count(kAllAddresses) - memory.pages.asleep_bytes();
  for (const auto& arena : arenas.all()) others += arena->is_main() ? 0 : bytes_in_chunks(context, *arena);
  return excess(memory.quota.held(), others);
}

std::string reason_for(Cause cause, const Context& context, const Arenas& arenas, const std::string& failure) {
  switch (cause) {
    case Cause::shared: return "it is shared with another process, or lies in an extent with a block that is";
    case Cause::chunk_pool:
      return "it is in plain chunks, whose addresses would be lost: those of a MemPool or of create_pool(), a graph's "
             "under FLAGS_warmalloc_graph_pools=chunks, or those taken while expandable_segments was off";
    case Cause::strategy:
      if (context.memory.page_size() == 0) return "the device has no virtual memory calls, so addresses would be lost";
      return absl::StrFormat(
          "the strategy %s has no mapped memory, so addresses would be lost; use planned, or a tag%s",
          to_string(arenas.policy().strategy()),
          may_map_memory(context.options) ? "" : " without FLAGS_warmalloc_graph_pools=chunks");
    case Cause::driver: break;
  }
  return failure.empty() ? "the driver has not taken it back" : failure;
}

}  // namespace

std::vector<const AddressRange*> find_ranges(const Context& context, const Arenas& arenas, const TagNames& names) {
  std::vector<const AddressRange*> ranges;
  for (const ChunkInfo& chunk : chunks_around(arenas, names)) {
    const AddressRange* range = context.range_at(chunk.address);
    if (range != nullptr && (ranges.empty() || ranges.back() != range)) ranges.push_back(range);
  }
  return ranges;
}

std::vector<Run> find_runs(const Context& context, const Arenas& arenas, const TagNames& names, ExtentState state) {
  std::vector<Run> runs;
  for_each_extent(context, arenas, names, [&](const Run& place, const Extent& extent, bool is_alike) {
    if (extent.state != state || extent.holds > 0) return;
    if (is_alike && !runs.empty() && runs.back().range.end == place.range.begin) {
      runs.back().range.end = place.range.end;
    } else {
      runs.push_back(place);
    }
  });
  return runs;
}

RangesByTag contents_of(const std::vector<Run>& runs, const Context& context, const Arenas& arenas,
                        const TagNames& names) {
  std::vector<Range> blocks;
  for (const ChunkInfo& chunk : chunks_around(arenas, names)) {
    for (const BlockInfo& block : chunk.blocks) {
      if (block.state == BlockState::allocated) blocks.push_back({block.address, block.address + block.size});
    }
  }

  RangesByTag contents;
  for (const Run& run : runs) {
    if (!run.tag.keeps_contents) continue;
    // One graph may leave its results for another in blocks that count as free.
    if (arenas.pools().may_hold_graphs(run.pool)) {
      contents[run.tag.name].push_back(run.range);
      continue;
    }
    const auto first = std::ranges::upper_bound(blocks, run.range.begin, {}, &Range::end);
    for (auto block = first; block != blocks.end() && block->begin < run.range.end; ++block) {
      std::vector<Range>& pieces = contents[run.tag.name];
      const Range part = intersection(*block, run.range);
      // Copying a small gap costs less than another call.
      if (block != first && part.begin - pieces.back().end < context.memory.page_size()) {
        pieces.back().end = part.end;
      } else {
        pieces.push_back(part);
      }
    }
  }
  return contents;
}

std::vector<ChunkInfo> awake_parts(const std::vector<ChunkInfo>& chunks, const PageTable& pages) {
  RangeSet asleep;
  for (const auto& [place, extent] : pages.extents_in(kAllAddresses)) {
    if (extent.is_asleep()) asleep.append(place);
  }
  std::vector<ChunkInfo> parts;
  for (const ChunkInfo& chunk : chunks) {
    asleep.for_each_gap({chunk.address, chunk.address + chunk.size}, [&](Range awake) {
      parts.push_back({awake.begin, awake.size(), chunk.stream, chunk.pool, {}, chunk.is_small});
      for (const BlockInfo& block : chunk.blocks) {
        const Range part = intersection({block.address, block.address + block.size}, awake);
        if (part.empty()) continue;
        parts.back().blocks.push_back({part.begin, part.size(), std::min(block.requested, part.size()), block.state});
      }
    });
  }
  return parts;
}

void announce_sleeping_blocks(const Context& context, const Arenas& arenas, const TagNames& names) {
  if (!context.observers.sees_hits()) return;
  for (const ChunkInfo& chunk : chunks_around(arenas, names)) {
    for (const BlockInfo& block : chunk.blocks) {
      if (block.state == BlockState::free) continue;
      const std::size_t asleep =
          context.memory.pages.count({block.address, block.address + block.size}, &Extent::is_asleep);
      context.observers.notify(
          {MemoryEvent::Kind::asleep, block.address, asleep, block.requested, chunk.stream, 0, chunk.pool});
    }
  }
}

std::vector<Unreleased> find_unreleased(const Context& context, const Arenas& arenas, const TagNames& names,
                                        const std::string& failure) {
  absl::btree_map<Cause, std::size_t> sizes;
  for_each_extent(context, arenas, names, [&](const Run& /*place*/, const Extent& extent, bool /*is_alike*/) {
    if (!extent.is_asleep()) sizes[extent.holds > 0 ? Cause::shared : Cause::driver] += extent.size;
  });
  sizes[Cause::driver] += context.memory.reserve.spare_bytes() - context.memory.reserve.host_bytes();
  for (const Arena* arena : arenas.of_tags(names)) {
    if (arena->is_main()) continue;
    const bool was_asked_for = arena->pool() != PoolId::none || arena->tag().in_chunks;
    sizes[was_asked_for ? Cause::chunk_pool : Cause::strategy] += bytes_in_chunks(context, *arena);
  }
  if (names.contains(TagName::untagged)) sizes[Cause::strategy] += bytes_of_strategy(context, arenas);

  std::vector<Unreleased> unreleased;
  for (const auto& [cause, size] : sizes) {
    if (size == 0) continue;
    unreleased.push_back(
        {context.memory.driver.info().ordinal, cause, size, reason_for(cause, context, arenas, failure)});
  }
  return unreleased;
}

}  // namespace warmalloc::internal
