// All that the plug-in keeps for one device.
#pragma once

#include "blocks.h"
#include "captures.h"
#include "explanation.h"
#include "gpu.h"
#include "history.h"
#include "pools.h"
#include "routes.h"
#include "segment_log.h"
#include "statistics.h"

namespace warmalloc::pytorch {

struct DeviceState {
  DeviceState(c10::DeviceIndex index, BlockTable& blocks, History& history)
      : gpu(index, [this, &blocks, index] { return take_notes(blocks, pools, index); }),
        captures(gpu),
        pools(gpu, captures, history),
        routes(gpu, captures, pools),
        segment_log(gpu, pools, history),
        statistics(gpu, pools, blocks) {}

  // From the block's pool, if it has one. Throws OutOfMemory.
  void* place(const Block& block) {
    return block.pool == nullptr ? gpu.allocator().allocate(block.requested, block.stream)
                                 : block.pool->allocate(block);
  }

  void give_back(void* pointer, const Block& block) {
    block.pool == nullptr ? gpu.free(pointer, block.users) : block.pool->free(pointer, block);
  }

  Gpu gpu;
  Captures captures;
  Pools pools;
  Routes routes;
  SegmentLog segment_log;
  Statistics statistics;
};

}  // namespace warmalloc::pytorch
