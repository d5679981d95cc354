#include "strategy/planned/drafting.h"

#include <algorithm>
#include <new>
#include <utility>

#include "planning/draft.h"
#include "strategy/mapped/remap.h"
#include "support/format.h"

namespace warmalloc::internal {
namespace {

class Drafting final : public Work {
 public:
  Drafting(Shared& shared, Track& track, const Brief& brief)
      : shared_(shared),
        track_(track),
        brief_(brief),
        generation_(track.generation),
        first_(track.history().begin()),
        count_(track.history().size()) {}

  void run() noexcept override {
    guarded([&] {
      if (stage_ == Stage::copying) make_room();
      if (stage_ == Stage::searching) search();
      if (stage_ == Stage::packing) pack();
    });
  }

  bool proceed() noexcept override {
    guarded([&] {
      if (stage_ == Stage::copying) copy_slice();
      if (stage_ == Stage::surveying) survey();
    });
    return stage_ != Stage::done;
  }

  Answer settle() override;

 private:
  enum class Stage { copying, searching, surveying, packing, done };
  static constexpr std::size_t kSlice = 16384;  // Requests.

  // A job can do without a plan.
  template <class Body>
  void guarded(const Body& body) noexcept {
    try {
      body();
    } catch (const std::bad_alloc&) {
      failure_ = "the host had too little memory to make a plan";
      stage_ = Stage::done;
    }
  }

  void make_room();
  void copy_slice();
  void search();
  void survey();
  bool will_have_slot(const Block& block) const;
  void pack();
  void finish(std::optional<Draft> draft);

  Shared& shared_;
  Context& context_ = shared_.context;
  Track& track_;
  const Brief brief_;
  const std::uint64_t generation_;
  const Serial first_;
  const std::size_t count_;
  Stage stage_ = Stage::copying;

  std::vector<Request> snapshot_;
  std::optional<Step> step_;
  std::size_t until_trough_ = 0;
  std::size_t peak_ = 0;
  const std::size_t slack_ = shared_.budget.slack(false);
  const std::size_t flushed_ = excess(shared_.budget.greatest_need(), context_.memory.quota.held());
  const std::size_t bytes_moved_ = context_.memory.bytes_moved;
  Site site_;
  std::unique_ptr<AddRange> more_addresses_;
  std::unique_ptr<Slots> slots_;
  bool is_emerging_ = false;
  bool is_packed_ = false;
  const char* failure_ = "no sequence of requests has repeated for long enough; shapes may change from step to step";
};

// Touches the next slice's memory, so that copying it takes no page faults.
void Drafting::make_room() {
  const std::size_t copied = snapshot_.size();
  snapshot_.reserve(count_);
  snapshot_.resize(std::min(count_, copied + kSlice));
  snapshot_.resize(copied);
}

void Drafting::copy_slice() {
  track_.history().copy(first_ + snapshot_.size(), std::min(kSlice, count_ - snapshot_.size()), snapshot_);
  if (snapshot_.size() == count_) stage_ = Stage::searching;
}

void Drafting::search() {
  stage_ = Stage::done;
  const Options& options = context_.options;
  step_ = choose_step(snapshot_, brief_, context_.tuning);
  if (!step_) {
    is_emerging_ = context_.tuning.await_emerging_step && step_is_emerging(snapshot_);
    return;
  }

  const bool ran_quietly = brief_.quiet >= step_->period;
  if (ran_quietly && brief_.undisturbed < count_ && brief_.undisturbed < 2 * step_->period && !track_.is_joint()) {
    failure_ = "the step repeats, but its stream takes turns at its memory with others";
    return;
  }
  if ((ran_quietly && context_.tuning.plan_as_seen) || !options.page_moves) {
    finish(draft_as_seen(snapshot_, *step_, options.alignment));
  }
  if (slots_ != nullptr) return;
  if (!options.page_moves) {
    failure_ = "the step repeats, but packing it needs page moves, which are turned off";
    return;
  }
  until_trough_ = brief_.may_wait_for_trough ? requests_to_trough(snapshot_, *step_) : 0;
  failure_ = "the step repeats, and will be packed where its live memory is lowest";
  if (until_trough_ != 0) return;
  peak_ = planned_peak(snapshot_, *step_);
  stage_ = Stage::surveying;
}

// Whether the block is one of the step's, and so will soon be freed.
bool Drafting::will_have_slot(const Block& block) const {
  if (block.size < kSmallestLarge || block.track != &track_ || block.serial >= first_ + count_) return false;
  const std::size_t age = first_ + count_ - block.serial;
  const std::size_t period = step_->period;
  return age <= Step::kMaxRounds * period && step_->lifetimes[(period - age % period) % period] >= age;
}

void Drafting::survey() {
  track_.disengage();
  Heap& home = track_.home();
  const RangeSet others = shared_.kept_addresses(track_);
  std::size_t widest = 0;
  for (const AddressRange& range : home.ranges()) {
    RangeSet taken;
    for (const Block* block = range.anchor->above; block != nullptr; block = block->above) {
      const bool is_freed =
          is_free(block) || (block->state == Block::State::pending && !context_.pending.is_kept(block));
      const bool is_ours =
          track_.is_joint() ? is_freed && home.shares_with(*block->heap) : is_free(block) && block->heap == &home;
      if (is_ours || is_hole(block)) continue;
      taken.append(block->range());
      if (block->state != Block::State::allocated || !will_have_slot(*block)) {
        site_.lasting.append(block->range());
      } else if (block->size >= context_.tuning.smallest_kept_straggler) {
        site_.stragglers.push_back({block->range(), first_ + count_ - block->serial});
      }
    }
    taken.for_each_gap(range.range, [&](Range gap) {
      others.for_each_gap(gap, [&](Range part) { widest = std::max(widest, site_.gaps.emplace_back(part).size()); });
    });
    context_.memory.pages.for_each_in(range.range, [&](Range place, const Extent& /*extent*/) {
      site_.extents.push_back(place);
      return true;
    });
  }
  if (const std::size_t needed = peak_ + peak_ / 4; widest < needed) {
    more_addresses_ = std::make_unique<AddRange>(context_, home, needed, 2 * needed);
  }
  stage_ = Stage::packing;
}

void Drafting::pack() {
  stage_ = Stage::done;
  if (more_addresses_ != nullptr) {
    more_addresses_->run();
    if (!more_addresses_->range().empty()) site_.gaps.push_back(more_addresses_->range());
  }
  failure_ = "the step repeats, but a plan would take more memory than it is worth, or there are no addresses for one";
  is_packed_ = true;
  // A plan may take as much more memory than there is now as a step has been moving, which would end the moves too.
  std::size_t worth = slack_ + flushed_ + bytes_moved_ / count_ * step_->period;
  for (const Range extent : site_.extents) worth += site_.lasting.overlaps(extent) ? 0 : extent.size();
  finish(draft_packed(snapshot_, *step_, site_, context_.options.alignment,
                      context_.tuning.weigh_plans ? worth : SIZE_MAX, context_.tuning));
}

void Drafting::finish(std::optional<Draft> draft) {
  if (!draft) return;
  slots_ = std::make_unique<Slots>(Plan(std::move(draft->entries), step_->period), draft->next, context_.blocks,
                                   track_.is_joint() ? nullptr : &track_.home());
}

Answer Drafting::settle() {
  if (more_addresses_ != nullptr && !more_addresses_->range().empty()) more_addresses_->settle();
  if (track_.generation != generation_) return {};

  Planner& planner = track_.planner();
  if (slots_ == nullptr) {
    planner.end_draft(until_trough_);
    if (is_packed_) planner.note_bad_packing(*step_, brief_);
    if (!planner.has_plan()) track_.no_plan_reason = failure_;
    track_.shapes_change = until_trough_ == 0 && !is_emerging_ && (!planner.has_plan() || planner.is_failing());
    shared_.is_steady();
    return {};
  }

  std::size_t bytes = 0;
  for (const Range range : slots_->plan().addresses().ranges()) bytes += range.size();
  context_.log.write(LogLevel::info, "device %d: planned a step of %d requests (%s, %d slots) in %s",
                     context_.memory.driver.info().ordinal, step_->period, is_packed_ ? "packed" : "as it ran",
                     slots_->plan().by_address().size(), format_bytes(bytes));
  const bool keeps_previous =
      context_.tuning.keep_standby && !is_packed_ && planner.has_plan() && !planner.is_following();
  planner.note_step(*step_);
  track_.install(std::move(slots_), keeps_previous ? Track::Previous::standby : Track::Previous::dropped);
  shared_.for_each_track([&](Track& track) {
    if (&track == &track_ || !track.planner().is_following()) track.counts_when_planned = track.counts();
  });
  track_.shapes_change = false;
  ++shared_.plans_made;
  if (is_packed_) shared_.budget.note_plan();
  context_.apply(JobEvent::plan_made);
  return {};
}

}  // namespace

std::unique_ptr<Work> draft_plan(Shared& shared, Track& track, const Brief& brief) {
  return std::make_unique<Drafting>(shared, track, brief);
}

}  // namespace warmalloc::internal
