#include "streams/pending_blocks.h"

#include <algorithm>
#include <utility>

#include "support/invariant.h"

namespace warmalloc::internal {

void PendingBlocks::add_use(Block* block, const std::shared_ptr<Timeline>& timeline) {
  auto& uses = uses_[block];
  if (std::ranges::find(uses, timeline, &Ticket::timeline) == uses.end()) uses.push_back({timeline});
  block->plain = false;
}

std::span<const Ticket> PendingBlocks::uses_of(const Block* block) const {
  const auto entry = uses_.find(block);
  return entry != uses_.end() ? std::span<const Ticket>(entry->second) : std::span<const Ticket>();
}

std::vector<PendingBlocks::Queue>::iterator PendingBlocks::queue_of(const std::shared_ptr<Timeline>& timeline) {
  return std::ranges::find(queues_, timeline, &Queue::timeline);
}

void PendingBlocks::hold(Block* block) {
  block->state = Block::State::pending;
  bytes_ += block->size;
  for (Ticket& use : uses_[block]) {
    auto queue = queue_of(use.timeline);
    if (queue == queues_.end()) queue = queues_.insert(queue, Queue{use.timeline, {}});
    use.tick = Streams::begin_free(*use.timeline);
    queue->waits.push_back({use.tick, block});
    streams_.end_free(*use.timeline);
  }
}

void PendingBlocks::reclaim_slow(absl::FunctionRef<void(Block*)> give_back) noexcept {
  const auto finish = [&](Block* block) {
    uses_.erase(block);
    bytes_ -= block->size;
    give_back(block);
  };
  while (let_go_ != nullptr) {
    kept_.erase(let_go_);
    finish(std::exchange(let_go_, let_go_->link));
  }
  if (queues_.empty()) return;
  // Among very many streams, a few are polled in turn. A request that would fail without the others waits for each.
  constexpr std::size_t kMostPolls = 32;
  next_to_poll_ = (next_to_poll_ + kMostPolls) % queues_.size();
  for (std::size_t count = 0; count < std::min(kMostPolls, queues_.size()); ++count) {
    const Queue& queue = queues_[(next_to_poll_ + count) % queues_.size()];
    streams_.reached(*queue.timeline, queue.waits.back().tick);
  }
  for (Queue& queue : queues_) {
    for (; !queue.waits.empty() && queue.waits.front().tick <= queue.timeline->done; queue.waits.pop_front()) {
      Block* block = queue.waits.front().block;
      auto& awaited = uses_.find(block)->second;
      awaited.erase(std::ranges::find(awaited, queue.timeline, &Ticket::timeline));
      if (awaited.empty() && !is_kept(block)) finish(block);
    }
  }
  std::erase_if(queues_, [](const Queue& queue) { return queue.waits.empty(); });
}

void PendingBlocks::forget(Block* block) {
  const auto entry = uses_.find(block);
  for (const Ticket& use : entry->second) {
    const auto queue = queue_of(use.timeline);
    const auto first = std::ranges::lower_bound(queue->waits, use.tick, {}, &Wait::tick);
    queue->waits.erase(std::ranges::find(first, queue->waits.end(), block, &Wait::block));
    if (queue->waits.empty()) queues_.erase(queue);
  }
  uses_.erase(entry);
  bytes_ -= block->size;
}

std::size_t PendingBlocks::kept_bytes() const {
  std::size_t bytes = 0;
  for (const Block* block : kept_) bytes += block->state == Block::State::pending ? block->size : 0;
  return bytes;
}

void PendingBlocks::keep(Block* block) {
  uses_.try_emplace(block);
  kept_.insert(block);
  block->plain = false;
}

void PendingBlocks::let_go(Block* block) noexcept {
  const bool has_uses = !uses_of(block).empty();
  if (!has_uses && block->state == Block::State::pending) {
    block->link = std::exchange(let_go_, block);  // It counts as kept until then, so that nothing else takes it.
    return;
  }
  kept_.erase(block);
  if (!has_uses) uses_.erase(block);
}

void PendingBlocks::for_each(std::size_t most, absl::FunctionRef<bool(Block*)> visit) const {
  for (const Queue& queue : queues_) {
    for (std::size_t index = 0; index < std::min(most, queue.waits.size()); ++index) {
      if (!visit(queue.waits[index].block)) return;
    }
  }
}

std::vector<Ticket> PendingBlocks::oldest_tickets() const {
  std::vector<Ticket> tickets;
  tickets.reserve(queues_.size());
  for (const Queue& queue : queues_) tickets.push_back({queue.timeline, queue.waits.front().tick});
  return tickets;
}

std::vector<Ticket> PendingBlocks::newest_tickets() const {
  std::vector<Ticket> tickets;
  tickets.reserve(queues_.size());
  for (const Queue& queue : queues_) tickets.push_back({queue.timeline, queue.waits.back().tick});
  return tickets;
}

void PendingBlocks::check() const {
  std::size_t bytes = 0;
  std::size_t awaited = 0;
  for (const auto& [block, uses] : uses_) {
    if (block->state != Block::State::pending) continue;
    bytes += block->size;
    awaited += uses.size();
  }
  for (const Queue& queue : queues_) {
    expect(!queue.waits.empty() && std::ranges::is_sorted(queue.waits, {}, &Wait::tick), "a queue is in order");
    awaited -= queue.waits.size();
  }
  expect(bytes == bytes_ && awaited == 0, "each use of a pending block is queued once");
}

}  // namespace warmalloc::internal
