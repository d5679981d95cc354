#include "strategy/debug/quarantine.h"

#include <exception>
#include <vector>

namespace warmalloc::internal {
namespace {

// It reads as NaN in the floating-point types, and as -1 in the signed integers.
constexpr unsigned char kPoison = 0xFF;
constexpr std::size_t kMostBlocks = 4096;
constexpr std::size_t kPartOfDevice = 16;

}  // namespace

// Looks at the oldest blocks, and gives them back even if it cannot, as during a capture or if a stream is stuck.
class Quarantine::Check final : public Work {
 public:
  Check(Quarantine& quarantine, bool is_of_all) : context_(quarantine.context_), is_of_all_(is_of_all) {
    while (is_of_all ? !quarantine.held_.empty() : quarantine.exceeds(2)) {
      const Block& block = *quarantine.held_.front();
      Record& record = records_.emplace_back(quarantine.records_.extract(block.address)).mapped();
      quarantine.held_.pop_front();
      quarantine.held_bytes_ -= block.size;
      record.bounds.reset();
      if (!quarantine.is_mapped(block)) record.poisoned_from = block.end();
      set_held(record, true);
      if (!is_of_all) tickets.push_back({block.arena->timeline(), record.poisoned_at});
    }
  }

  void run() noexcept override {
    const nvtx::Span span("check freed blocks");
    Driver& driver = context_.memory.driver;
    // Work on a stream that the allocator was not told of has to run before its write can show.
    DeviceStatus status = is_of_all_ ? driver.synchronize() : DeviceStatus{};
    for (const auto& node : records_) {
      const Record& record = node.mapped();
      const std::size_t bytes = record.block->end() - record.poisoned_from;
      if (!status.ok() || bytes == 0) continue;
      std::size_t intact = bytes;
      status = driver.call(&Device::Poisoning::count_leading, record.poisoned_from, bytes, kPoison, intact);
      if (intact < bytes) report(record, record.poisoned_from + intact - record.block->address);
    }
    if (status.code != DeviceStatus::Code::failed) return;
    context_.log.write(LogLevel::error, "device %d could not check its freed blocks: %s", driver.info().ordinal,
                       status.message);
  }

  Answer settle() override {
    for (const auto& node : records_) {
      set_held(node.mapped(), false);
      Block* block = node.mapped().block;
      block->arena->put(block);
    }
    return {};
  }

 private:
  // Keeps a sleep on another thread from unmapping what is being read.
  void set_held(const Record& record, bool is_held) {
    if (record.poisoned_from < record.block->end()) context_.memory.pages.set_held(record.block->range(), is_held);
  }

  void report(const Record& record, std::size_t offset) const noexcept {
    const Block& block = *record.block;
    const char* fault = offset < block.requested
                            ? "after it was freed. Either a pointer has outlived it, or another stream has used it "
                              "without record_stream"
                            : "past its end";
    const auto write = [&](const std::string& made, const std::string& freed) {
      context_.log.write(LogLevel::error,
                         "device %d: the block of %d bytes at %#x was written at offset %d, %s.\n  Made at:%.3800s\n"
                         "  Freed at:%.3800s",
                         context_.memory.driver.info().ordinal, block.requested, block.address, offset, fault, made,
                         freed);
    };
    try {
      write(record.made.text(), record.freed.text());
    } catch (const std::exception&) {
      write(" unknown", " unknown");
    }
  }

  Context& context_;
  bool is_of_all_;
  std::vector<Records::node_type> records_;
};

Quarantine::Quarantine(Context& context) : context_(context) {
  Place::here();  // The first walk of a stack loads a library, which must not happen under the allocator's lock.
  // Only a sleep unmaps memory beneath a block, and poison need not survive that.
  const auto forget_poison = [this](const MemoryEvent& event) {
    if (event.kind != MemoryEvent::Kind::unmapped) return;
    for (auto above = records_.lower_bound(event.address + event.size); above != records_.begin();) {
      Record& record = (--above)->second;
      if (record.block->end() <= event.address) return;
      record.poisoned_from = record.block->end();
    }
  };
  // Seeing hits also sends each request and free down the slow path, which is the one that tells the arena.
  context.observers.add(forget_poison, /*sees_hits=*/true);
}

void Quarantine::note_allocated(Block* block) {
  Record& record = records_[block->address];
  record.block = block;
  record.poisoned_from = block->end();
  record.made = Place::here();
  poison(record, block->address + block->requested);
  record.bounds.emplace(block->address, block->size, block->requested);
}

void Quarantine::hold(Block* block, bool may_queue) {
  Record& record = records_.at(block->address);
  record.bounds.reset();
  // A graph may write a freed block and still be correct: see Context::keeps_idle_memory.
  if (may_queue && !context_.keeps_idle_memory(*block->arena->timeline()) && poison(record, block->address)) {
    record.bounds.emplace(block->address, block->size, 0);
  }
  block->state = Block::State::cached;
  held_.push_back(block);
  held_bytes_ += block->size;
}

// Extends the poison down to `from`, behind the work that is queued on the block's stream.
bool Quarantine::poison(Record& record, Address from) {
  if (from == record.poisoned_from || context_.frozen() || !is_mapped(*record.block)) return false;
  Timeline& stream = *record.block->arena->timeline();
  const DeviceStatus status = context_.memory.driver.call(&Device::Poisoning::fill, from, record.poisoned_from - from,
                                                          kPoison, stream.handle, stream.id);
  if (!status.ok()) return false;
  record.poisoned_from = from;
  // The fence also keeps the memory from other streams until the fill has run, even if its own is destroyed first.
  record.poisoned_at = context_.streams.stamp(stream);
  return true;
}

// False while the block sleeps, and on its way into or out of a sleep.
bool Quarantine::is_mapped(const Block& block) const {
  return context_.memory.pages.count(block.range(), [](const Extent& it) { return it.state != ExtentState::mapped; }) ==
         0;
}

// The newest block always stays, however large, since a stream that lacks record_stream may not have written it yet.
bool Quarantine::exceeds(std::size_t divisor) const {
  if (held_.size() <= 1) return false;
  return held_.size() > kMostBlocks / divisor ||
         held_bytes_ > context_.memory.quota.ceiling() / kPartOfDevice / divisor;
}

std::unique_ptr<Work> Quarantine::make_room() {
  return exceeds(1) && !context_.frozen() ? std::make_unique<Check>(*this, false) : nullptr;
}

std::unique_ptr<Work> Quarantine::end() { return !held_.empty() ? std::make_unique<Check>(*this, true) : nullptr; }

}  // namespace warmalloc::internal
