// The remedies for a miss in mapped memory. `serve`, at the end, has them in their order.
#include "strategy/mapped/miss.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "strategy/chunk_arena.h"

namespace warmalloc::internal {
namespace {

// Asks the driver how much memory is free.
class Look final : public Work {
 public:
  explicit Look(Memory& memory) : memory_(memory) { asks_for_free_memory = true; }

  void run() noexcept override { status_ = memory_.driver.call(&Device::available_memory, free_); }
  Answer settle() override {
    if (status_.ok()) memory_.quota.note_free_memory(free_);
    return {};
  }

 private:
  Memory& memory_;
  std::size_t free_ = 0;
  DeviceStatus status_{DeviceStatus::Code::not_ready};
};

// Among very many arenas, each miss takes the next few in turn.
void choose_donors(Miss& miss) {
  miss.donors.clear();
  if (miss.arena.role() == MappedArena::Role::pool) return;
  Context& context = miss.context;
  const std::size_t all = context.donors.size();
  for (std::size_t count = miss.retry.was_refused ? all : std::min(all, kMostDonors); count > 0; --count) {
    MappedArena* donor = context.donors[context.next_donor++ % all];
    if (donor == &miss.arena) continue;
    if (miss.retry.was_refused || donor->is_resting()) donor->expose_idle_memory();
    miss.donors.push_back(donor);
  }
}

// The first address of a gap that a block may have. An oversize extent is whole pages, so that of the live block below
// may reach a little into the gap. A block there would pin the whole extent once its owner had been freed.
Address first_usable(const Memory& memory, const Block& gap) {
  for (const Range place : memory.pages.oversize_split_by({gap.address, gap.address + 1})) {
    if (place.end - gap.address < memory.page_size()) return place.end;
  }
  return gap.address;
}

// The window at the start of the best fit, or of the next gap if the usable part of the best fit is too small.
std::optional<Window> best_fit(const Miss& miss) {
  const Memory& memory = miss.context.memory;
  std::optional<Window> window;
  const auto fails = [&](Block* gap) {
    const Address begin = first_usable(memory, *gap);
    const Range range{begin, begin + miss.size};
    if (range.end <= gap->end()) window = {.range = range, .first = gap, .missing = memory.pages.missing(range)};
    return !window;
  };
  Block* gap = miss.heap().best_fit(miss.size);
  if (gap != nullptr && fails(gap)) miss.heap().gaps().for_each_fit(miss.size, fails);
  return window;
}

// Some gap or pending block that overlaps the slot.
Block* find_in_slot(const Miss& miss, Range slot) {
  Block* found = nullptr;
  std::size_t visits = 0;
  const auto visit = [&](Block* block) {
    if (block->heap != nullptr && block->range().overlaps(slot)) found = block;
    return found == nullptr && ++visits % kMostVisits != 0;
  };
  miss.heap().gaps().for_each_largest(visit);
  for (MappedArena* donor : miss.donors) {
    if (found == nullptr) donor->large().gaps().for_each_largest(visit);
  }
  if (found == nullptr) miss.context.pending.for_each(kMostVisits, visit);
  return found;
}

// Streams that overlap in time and put blocks among each other's cut up all their heaps. So on a roomy device addresses
// change streams in two cases only: between side streams that take turns, and where each call of a server brings a new
// stream, which then follows a transient one that need not come back.
bool may_take_addresses(const Miss& miss, MappedArena& donor, bool takes_turns) {
  if (!miss.heap().trades_with(donor.heap_for(miss.size))) return false;
  if (miss.cannot_fit(miss.size)) return true;
  // Streams at work that took each other's small blocks would keep emptying each other's size lists.
  if (miss.context.streams_share) return miss.size > kLargestSmall || donor.is_resting();
  if (takes_turns && donor.timeline()->handle != nullptr) return true;
  return miss.heap().ranges().empty() && donor.is_resting() && donor.timeline()->life != Timeline::Life::permanent;
}

// The best window within `reach`: at the slot if the miss has one, and otherwise anywhere.
std::optional<Window> find_window(const Miss& miss, Reach reach) {
  // Memory that covers only a part of the request is not worth a block among another stream's, while there is a choice.
  const bool takes_part =
      miss.slot || reach == Reach::own || miss.context.streams_share || (!miss.window && miss.retry.was_refused);
  WindowSearch search(miss.context, miss.heap(), miss.size, reach, miss.cannot_fit(miss.size),
                      takes_part ? SIZE_MAX : 0);
  const auto most = [&](std::size_t bound) { return miss.retry.was_refused ? SIZE_MAX : bound; };
  if (miss.slot) {
    if (Block* block = find_in_slot(miss, *miss.slot)) search.try_at(block, miss.slot->begin);
    return search.best();
  }
  if (reach == Reach::own) {
    search.try_gaps(miss.heap(), most(kMostCandidates));
    return search.best();
  }
  const bool takes_turns = miss.size > kLargestSmall && miss.arena.takes_turns(Turns::taken);
  for (MappedArena* donor : miss.donors) {
    if (takes_turns && donor->timeline()->handle != nullptr) donor->expose_idle_memory();
    if (!search.is_ideal() && may_take_addresses(miss, *donor, takes_turns))
      search.try_gaps(donor->heap_for(miss.size), most(kMostCandidatesOfDonor));
  }
  if (reach == Reach::waiting) {
    miss.context.pending.for_each(most(kMostCandidates), [&](Block* block) {
      if (block->heap != nullptr) search.try_around(block);
      return true;
    });
  }
  return search.best();
}

// Replaces the window by one within `reach` that lacks less memory, if there is one.
void detour(Miss& miss, Reach reach) {
  if (miss.missing() == 0) return;
  const std::optional<Window> other = find_window(miss, reach);
  if (other && (!miss.window || other->missing < miss.window->missing)) miss.window = other;
}

// A wait on the device can deadlock a job whose streams depend on each other, so none is made while growing would fit.
bool may_wait_on_device(const Miss& miss) {
  const bool always = miss.context.options.stream_waits == StreamWaits::always && miss.size > kLargestSmall;
  return miss.context.streams_share && !(miss.slot && miss.window) && (always || miss.may_not_fit(miss.missing()));
}

// Null if the host may not wait, or if a wait would bring nothing.
std::unique_ptr<Work> wait_for_pending(const Miss& miss) {
  const Context& context = miss.context;
  if (miss.missing() == 0 || !context.pending.awaits_streams() || !miss.retry.may_wait) return nullptr;
  if (context.frozen() || !may_wait_for_others(miss)) return nullptr;
  auto wait = std::make_unique<Wait>();
  wait->tickets = context.pending.newest_tickets();
  std::erase_if(wait->tickets, [](const Ticket& ticket) { return ticket.timeline->is_stalled(); });
  return wait->tickets.empty() ? nullptr : std::move(wait);
}

}  // namespace

// The remedies go from the cheapest to the dearest. If the last is refused, Core::serve comes back here twice more,
// with `retry` saying so, before its recovery releases whatever is idle.
std::optional<Answer> serve(Miss& miss) {
  Context& context = miss.context;
  // No miss after all: `take` leaves these requests to this function, since a cache hit serves only its own arena.
  if (!miss.slot && miss.arena.prefers_chunks(miss.size)) {
    return Answer{.block = miss.arena.plain_chunks()->take(miss.size)};
  }
  miss.arena.note_miss();
  choose_donors(miss);

  // 1. The plan's slot, or else the best fit, whether or not it has memory.
  miss.window = miss.slot ? find_window(miss, Reach::finished) : best_fit(miss);

  // 2. Other addresses of this heap that lack less.
  if (!miss.slot && (miss.may_detour || miss.retry.was_refused_twice || context.streams_share))
    detour(miss, Reach::own);

  // 3. Memory that another stream has finished with, where it lies.
  if (!miss.slot) detour(miss, Reach::finished);

  // The rest depends on whether growing would fit, and another process may have left since the driver was last asked.
  const bool is_in_doubt = miss.may_not_fit(miss.missing()) && !miss.cannot_fit(miss.missing());
  if (is_in_doubt && !miss.retry.knows_free_memory && !context.frozen())
    return Answer{.work = std::make_unique<Look>(context.memory)};

  // 4. In a shortage, memory that another stream is still using. This stream then waits for that one, on the device.
  if (may_wait_on_device(miss)) detour(miss, Reach::waiting);
  if (!miss.window && miss.slot) return std::nullopt;
  if (!miss.window) return Answer{.work = add_range_for(context, miss.heap(), miss.size)};

  // 5. In a shortage, the host waits for the pending blocks, since only then can their extents be moved.
  if (auto wait = wait_for_pending(miss)) return Answer{.work = std::move(wait)};

  // 6. Extents for the pages that have none: idle ones from elsewhere, or new ones.
  if (!take_over(context, miss.heap(), *miss.window)) return Answer{};
  return back(miss, *miss.window);
}

}  // namespace warmalloc::internal
