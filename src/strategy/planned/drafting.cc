// The work of looking for a step and making a plan of it.
#include <algorithm>
#include <new>
#include <utility>

#include "device/nvtx.h"
#include "planning/draft.h"
#include "strategy/planned/planned.h"
#include "support/format.h"

namespace warmalloc::internal {
namespace {

// The stages alternate between `run`, which has no lock, and `proceed`, which has:
// - copying: the history is copied under the lock, a slice at a time, so that no other thread waits for long;
// - searching: the copy is searched for a step, and a step that no longer calls the driver keeps its addresses;
// - surveying: under the lock, the heap is searched for the blocks that stay and the gaps between them;
// - packing: the step is packed into those gaps.
class Drafting final : public Work {
 public:
  Drafting(PlannedPolicy& policy, Track& track, const StepCriteria& criteria)
      : policy_(policy),
        track_(track),
        criteria_(criteria),
        generation_(track.generation),
        first_(track.history().begin()),
        count_(track.history().size()) {
    track.is_drafting = true;
    if (const auto marks = track.history().marks(); marks.size() >= 2) {
      criteria_.marked_period = marks.back() - marks[marks.size() - 2];
    }
  }

  void run() noexcept override {
    const nvtx::Span span("plan");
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

  Answer settle() override {
    track_.is_drafting = false;
    if (track_.generation != generation_) return {};

    Planner& planner = track_.planner();
    if (has_tried_packing_) planner.note_packing(*step_);
    if (slots_ == nullptr) {
      if (until_trough_ != 0) planner.wait_for_trough(first_ + count_ + until_trough_);
      // The step is to keep its addresses, so it gets memory for all of them.
      const std::size_t lacking = excess(as_seen_, track_.home().mapped_bytes()) + context_.memory.pages.cell_size();
      if (has_tried_packing_) context_.move_budget.allow_growth_to(context_.memory.quota.held() + lacking);
      track_.no_plan_reason = failure_;
      policy_.review_peak();  // Ends the warmup of a job that gets no plan.
      return {};
    }

    std::size_t bytes = 0;
    for (const Range range : slots_->plan().addresses().ranges()) bytes += range.size();
    context_.log.write(LogLevel::info, "device %d: planned a step of %d requests (%s, %d slots) in %s",
                       context_.memory.driver.info().ordinal, step_->period,
                       has_tried_packing_ ? "packed" : "as it ran", slots_->plan().by_address().size(),
                       format_bytes(bytes));
    track_.install(std::move(slots_));
    track_.is_packed = has_tried_packing_;
    policy_.note_plan_made(track_);
    return {};
  }

 private:
  enum class Stage { copying, searching, surveying, packing, done };
  static constexpr std::size_t kSlice = 16384;  // Requests.

  // A job can do without a plan, so a lack of host memory only ends the work.
  template <class Body>
  void guarded(const Body& body) noexcept {
    try {
      body();
    } catch (const std::bad_alloc&) {
      failure_ = "the host had too little memory to make a plan";
      stage_ = Stage::done;
    }
  }

  // Touches the next slice's memory, so that copying it takes no page faults.
  void make_room() {
    const std::size_t copied = snapshot_.size();
    snapshot_.reserve(count_);
    snapshot_.resize(std::min(count_, copied + kSlice));
    snapshot_.resize(copied);
  }

  void copy_slice() {
    track_.history().copy(first_ + snapshot_.size(), std::min(kSlice, count_ - snapshot_.size()), snapshot_);
    if (snapshot_.size() == count_) stage_ = Stage::searching;
  }

  // A packed plan's extents have to be moved to it. On a device that is full, moves go on whatever the allowance.
  bool may_pack() const {
    const Memory& memory = context_.memory;
    const bool is_full = memory.likely_room() < memory.quota.capacity() / kLevelPart;
    const bool may_move = track_.is_joint() || static_cast<const MappedArena&>(track_.home().owner()).may_move();
    return (is_full && context_.page_moves) || (may_move && context_.move_budget.affordable_extents() > 0);
  }

  // An evaluation runs within the memory of training's plan, and training will come back, so that plan stays.
  bool is_interlude() const {
    const Range swing = live_range(snapshot_, step_->period);
    return packed_swing_ && swing.begin == packed_swing_->begin && swing.end <= packed_swing_->end &&
           step_->coverage < History::kMaxCapacity / 2;
  }

  // A plan saves no memory that moves would not. So a step is packed only to end its moves, and otherwise keeps the
  // addresses that it has.
  void search() {
    stage_ = Stage::done;
    step_ = choose_step(snapshot_, criteria_);
    if (!step_) return;

    if (requests_since_growth_ >= step_->period) {
      if (is_interlude()) return;
      finish(draft_as_seen(snapshot_, *step_, context_.options.alignment));
      if (slots_ != nullptr) return;
    }
    failure_ = "the step repeats, and will be planned as it runs once it no longer calls the driver";
    if (!may_pack_ || step_->coverage < criteria_.evidence) return;
    if (criteria_.may_wait_for_trough && context_.tuning.pack_at_trough)
      until_trough_ = requests_to_trough(snapshot_, *step_);
    failure_ = "the step repeats, and will be packed where its live memory is lowest";
    if (until_trough_ == 0) stage_ = Stage::surveying;
  }

  // Whether the block is one of the step's, and so will soon be freed.
  bool will_have_slot(const Block& block) const {
    if (block.state != Block::State::allocated || block.track != &track_ || block.serial >= first_ + count_)
      return false;
    const std::size_t age = first_ + count_ - block.serial;
    const std::size_t period = step_->period;
    return block.serial >= first_ && age <= Step::kMaxStepsLived * period &&
           step_->lifetimes[(period - age % period) % period] >= age;
  }

  void survey() {
    track_.disengage();
    const Heap& home = track_.home();
    const Memory& memory = context_.memory;
    std::size_t live_here = 0;
    for (const AddressRange& range : home.ranges()) {
      for (const Block* block = range.anchor->above; block != nullptr; block = block->above) {
        const bool is_freed =
            is_free(block) || (block->state == Block::State::pending && !PendingBlocks::is_exported(block));
        if (track_.is_joint() ? is_freed && home.trades_with(*block->heap) : is_free(block) && block->heap == &home)
          continue;
        live_here += block->size;
        if (will_have_slot(*block)) {
          site_.stragglers.push_back({block->address, first_ + count_ - block->serial});
        } else {
          site_.lasting.append(block->range());
        }
      }
      site_.lasting.for_each_gap(range.range, [&](Range gap) { site_.gaps.push_back(gap); });
    }
    for (const auto& [end, range] : context_.ranges_by_end) site_.origins.push_back(range.range.begin);
    site_.extent_size = context_.extent_size_at(context_.allocated.high_water());
    if (context_.options.memory_scaling <= 1)
      capacity_ = excess(memory.quota.capacity(), excess(context_.allocated.current(), live_here));
    stage_ = Stage::packing;
  }

  void pack() {
    stage_ = Stage::done;
    failure_ = "the step repeats, but packing it would save no memory, so it will be planned as it runs";
    has_tried_packing_ = true;
    as_seen_ = footprint_as_seen(snapshot_, *step_, site_);
    const std::size_t most = as_seen_ > capacity_ ? capacity_ : excess(as_seen_, context_.tuning.least_packing_gain);
    finish(draft_packed(snapshot_, *step_, site_, context_.options.alignment, most));
  }

  void finish(std::optional<Draft> draft) {
    if (!draft) return;
    slots_ = std::make_unique<Slots>(Plan(std::move(draft->entries), step_->period), draft->next, context_,
                                     track_.is_joint() ? nullptr : &track_.home());
  }

  PlannedPolicy& policy_;
  Context& context_ = policy_.context();
  Track& track_;
  StepCriteria criteria_;
  const std::uint64_t generation_;
  const Serial first_;
  const std::size_t count_;
  Stage stage_ = Stage::copying;

  std::vector<Request> snapshot_;
  std::optional<Step> step_;
  std::size_t until_trough_ = 0;
  const std::size_t requests_since_growth_ = track_.requests_since_growth();
  const bool may_pack_ = may_pack();
  // The least and the most that is live in the plan in force, if that is packed.
  const std::optional<Range> packed_swing_ =
      track_.is_packed ? std::optional(track_.slots()->plan().swing()) : std::nullopt;
  std::size_t capacity_ = SIZE_MAX;  // How much memory the site can have at once.
  std::size_t as_seen_ = 0;          // How much the site needs unless the step is packed.
  Site site_;
  std::unique_ptr<Slots> slots_;
  bool has_tried_packing_ = false;
  const char* failure_ =
      "no sequence of requests has repeated for long enough and left nothing behind; shapes may change from step to "
      "step";
};

}  // namespace

std::unique_ptr<Work> draft_plan(PlannedPolicy& policy, Track& track, const StepCriteria& criteria) {
  return std::make_unique<Drafting>(policy, track, criteria);
}

}  // namespace warmalloc::internal
