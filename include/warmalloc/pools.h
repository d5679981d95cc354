/// @file
/// Private pools: memory that only the requests sent there can use. See Allocator::create_pool.
#pragma once

#include <cstddef>
#include <memory>

#include "warmalloc/export.h"
#include "warmalloc/types.h"

namespace warmalloc {

/// What a pool is made of.
enum class PoolKind {
  /// Plain chunks, which CUDA IPC and NCCL's registration accept. They are sized and cut by the rules that PyTorch has
  /// for its segments, and among equal fits the oldest chunk is reused.
  chunks,
  /// Mapped memory that grows in place, so that graphs of several sizes fit in the room of the largest.
  graph,
};

/// Gives a pool its chunks in place of the driver. They count as reserved and towards the limit, but not against the
/// size of the card, since they may lie anywhere.
///
/// The two methods run without the allocator's lock, and the destructor with it. None of them may request a block from
/// the same allocator, since a request that is short of memory waits for them to return.
class WARMALLOC_API ChunkSource {
 public:
  virtual ~ChunkSource() = default;

  /// Returns a chunk that is aligned as blocks are, or null to refuse. `stream` is that of the request.
  virtual void* allocate(std::size_t bytes, Stream stream) noexcept = 0;
  /// Takes a chunk back. The device has finished all work on it.
  virtual void free(void* chunk) noexcept = 0;
};

/// How a pool behaves. All members but `kind` concern pools of chunks.
struct PoolOptions {
  /// What the pool is made of.
  PoolKind kind = PoolKind::chunks;
  /// Where the chunks come from; null means the driver. A source may have registered its chunks with a library, so
  /// the pool keeps them until it is released or trimmed.
  std::shared_ptr<ChunkSource> source = nullptr;
  /// If false, each block takes a whole chunk.
  bool splits = true;
  /// If true, a request outside the pools that is refused may have one of this pool's free blocks.
  bool lends = false;
};

}  // namespace warmalloc
