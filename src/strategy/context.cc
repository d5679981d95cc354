#include "strategy/context.h"

#include "strategy/arena.h"
#include "strategy/mapped/mapped_arena.h"
#include "support/libraries.h"

namespace warmalloc::internal {

Context::Context(Device& device, Options settings)
    : options(std::move(settings)), log(options.log_level), memory(device, options, log) {
  memory.announce = [this](MemoryEvent::Kind kind, Range place) {
    if (observers.any()) observers.notify(describe_memory(kind, place));
  };
}

void Context::look_for_registration_cache() {
  if (!page_moves || !is_registration_cache_loaded()) return;
  page_moves = false;
  log.write(LogLevel::warning,
            "libfabric is loaded, and its cache of registrations would not notice moved memory. So device %d unmaps "
            "memory only when PyTorch's allocator would, and reserves about what expandable segments do",
            memory.driver.info().ordinal);
}

void Context::recount_cached_cells() {
  const std::size_t cell = memory.pages.cell_size();
  for (auto& [end, around] : ranges_by_end) {
    const std::span<const Range> kept = memory.pages.mapped().overlapping(around.range);
    if (!kept.empty()) around.cells_cached = (std::min(end, kept.back().end) - around.range.begin + cell - 1) / cell;
  }
}

void Context::collect_pending() noexcept {
  if (frozen() || memory.driver.gone()) return;
  pending.reclaim([this](Block* block) {
    announce(MemoryEvent::Kind::reusable, *block);
    block->arena->put_finished(block);
  });
}

void Context::take_pending(Block* block) {
  announce(MemoryEvent::Kind::reusable, *block);
  pending.forget(block);
}

void Context::announce_slow(MemoryEvent::Kind kind, const Block& block, const Timeline* stream) const noexcept {
  if (stream == nullptr) stream = block.arena->timeline().get();
  observers.notify(
      {kind, block.address, block.size, block.requested, stream->handle, stream->number, block.arena->pool()});
}

MemoryEvent Context::describe_memory(MemoryEvent::Kind kind, Range place) const {
  MemoryEvent event{.kind = kind, .address = place.begin, .size = place.size()};
  if (const AddressRange* range = place.begin != 0 ? range_at(place.begin) : nullptr) {
    const auto& arena = static_cast<const MappedArena&>(range->home->owner());
    event.stream = arena.timeline()->handle;
    event.stream_number = arena.timeline()->number;
    event.pool = arena.pool();
    event.is_small = range->home == &arena.small();
  }
  return event;
}

}  // namespace warmalloc::internal
