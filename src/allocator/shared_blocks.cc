#include "allocator/shared_blocks.h"

#include <algorithm>

namespace warmalloc::internal {

void SharedBlocks::add_use(Block* block, const std::shared_ptr<Timeline>& timeline) {
  auto& timelines = uses_[block];
  if (std::find(timelines.begin(), timelines.end(), timeline) == timelines.end()) timelines.push_back(timeline);
  block->plain = false;
}

void SharedBlocks::hold(Block* block) {
  block->state = Block::State::pending;
  pending_bytes_ += block->size;
  for (const auto& timeline : uses_[block]) {
    auto queue = std::find_if(queues_.begin(), queues_.end(), [&](const Queue& it) { return it.timeline == timeline; });
    if (queue == queues_.end()) queue = queues_.insert(queue, Queue{timeline, {}});
    queue->waits.push_back({Streams::begin_free(*timeline), block});
    streams_.end_free(*timeline);
  }
}

void SharedBlocks::reclaim_slow() noexcept {
  for (Queue& queue : queues_) {
    for (; !queue.waits.empty() && streams_.reached(*queue.timeline, queue.waits.front().tick);
         queue.waits.pop_front()) {
      Block* block = queue.waits.front().block;
      const auto entry = uses_.find(block);
      auto& awaited = entry->second;
      awaited.erase(std::find(awaited.begin(), awaited.end(), queue.timeline));
      if (!awaited.empty()) continue;
      uses_.erase(entry);
      pending_bytes_ -= block->size;
      block->arena->put_finished(block);
    }
  }
  std::erase_if(queues_, [](const Queue& queue) { return queue.waits.empty(); });
}

std::size_t SharedBlocks::pending_bytes_of(const Arena& arena) const {
  std::size_t bytes = 0;
  for (const auto& [block, timelines] : uses_) {
    if (block->arena == &arena && block->state == Block::State::pending) bytes += block->size;
  }
  return bytes;
}

std::vector<Ticket> SharedBlocks::oldest_tickets() const {
  std::vector<Ticket> tickets;
  for (const Queue& queue : queues_) {
    if (!queue.waits.empty()) tickets.push_back({queue.timeline, queue.waits.front().tick});
  }
  return tickets;
}

std::vector<Ticket> SharedBlocks::newest_tickets() const {
  std::vector<Ticket> tickets;
  for (const Queue& queue : queues_) {
    if (!queue.waits.empty()) tickets.push_back({queue.timeline, queue.waits.back().tick});
  }
  return tickets;
}

}  // namespace warmalloc::internal
