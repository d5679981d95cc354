// A private pool of PyTorch's: that of one or more graphs, or a torch.cuda.MemPool.
#pragma once

#include <c10/util/ScopeExit.h>
#include <warmalloc/allocator.h>

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "blocks.h"
#include "versions.h"

namespace warmalloc::pytorch {

// Its blocks keep it alive after PyTorch's last reference has gone. Every method is thread-safe.
class Pool {
 public:
  explicit Pool(c10::MempoolId_t id) : id_(std::move(id)) {}
  virtual ~Pool() = default;

  c10::MempoolId_t id() const { return id_; }

  // Whether its blocks are the allocator's own. If not, the pool cuts them out of segments.
  virtual bool is_mapped() const = 0;

  // Throws OutOfMemory.
  virtual void* allocate(const Block& block) = 0;
  // Throws if the addresses are not the pool's, or not free.
  virtual void allocate_at(void* address, const Block& block) = 0;
  virtual void free(void* pointer, const Block& block) = 0;

  // PyTorch's last reference has gone.
  virtual void close() = 0;

  // The allocator's pools that hold its memory.
  virtual std::vector<PoolId> backing() const = 0;

 private:
  const c10::MempoolId_t id_;
};

inline c10::MempoolId_t id_of(const std::shared_ptr<Pool>& pool) { return pool != nullptr ? pool->id() : kNoPool; }

// One request from one of the allocator's pools, whatever other routes and captures are open.
inline void* allocate_from(Allocator& allocator, PoolId pool, std::size_t bytes, Stream stream) {
  // Threads that ask the same pool have equal filters, so each may close the other's route.
  static thread_local std::pair<const Allocator*, PoolId> wanted;
  const std::pair<const Allocator*, PoolId> target(&allocator, pool);
  allocator.begin_routing(pool, [target](Stream /*stream*/) { return wanted == target; });
  const auto close = c10::make_scope_exit([&, outer = std::exchange(wanted, target)] {
    wanted = outer;
    allocator.end_routing(pool);
  });
  return allocator.allocate(bytes, stream);
}

}  // namespace warmalloc::pytorch
