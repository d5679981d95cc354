// Private pools, and which streams' requests go to them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "warmalloc/allocator.h"

namespace warmalloc::internal {

// Methods throw Error(invalid_argument) for a pool that does not exist or is in the wrong state.
class Pools {
 public:
  // A capture is a route that also freezes the allocator.
  enum class Route : std::uint8_t { plain, capture };

  // Keeps `captured` at the number of pools that have been captured into and still exist.
  explicit Pools(std::size_t& captured) : captured_(captured) {}

  PoolId create(const PoolOptions& options);
  void release(PoolId pool);
  void begin(PoolId pool, Route route, Allocator::StreamFilter filter);
  void end(PoolId pool, Route route);

  // The pool that serves the request, if any. Throws Error(unsupported) if its stream `is_capturing` and there is none.
  PoolId choose(const BlockRequest& request, bool is_capturing, bool is_capture_open);
  // The pool that the open routes give a request on `stream`, if any.
  PoolId routed_to(Stream stream) const;
  bool has_routes() const { return !routes_.empty(); }
  bool capture_open() const { return std::ranges::count(routes_, Route::capture, &OpenRoute::route) > 0; }
  // One of its blocks has been allocated or freed while a capture was open, so a graph may use it.
  void note_use_in_capture(PoolId pool);

  bool exists(PoolId pool) const { return pools_.contains(pool); }
  void require(PoolId pool) const;
  void require_created(PoolId pool) const;
  const PoolOptions& options_of(PoolId pool) const;
  bool has_source(PoolId pool) const { return exists(pool) && options_of(pool).source != nullptr; }
  // A graph may use its pool's free blocks at every launch, so they are not idle.
  bool may_hold_graphs(PoolId pool) const;
  // Oldest first.
  const std::vector<PoolId>& lenders() const { return lenders_; }
  std::uint64_t released() const { return last_pool_ - pools_.size(); }

 private:
  struct Pool {
    PoolOptions options;
    bool was_captured_into = false;
    bool was_used_in_capture = false;
  };
  struct OpenRoute {
    PoolId pool = PoolId::none;
    Route route = Route::plain;
    Allocator::StreamFilter filter;
  };

  std::size_t& captured_;
  absl::flat_hash_map<PoolId, Pool> pools_;
  std::vector<PoolId> lenders_;
  std::vector<OpenRoute> routes_;
  std::uint64_t last_pool_ = 0;
};

}  // namespace warmalloc::internal
