#include "core/pools.h"

#include <utility>

#include "absl/strings/str_format.h"

namespace warmalloc::internal {
namespace {

[[noreturn]] void reject(PoolId pool, const char* problem) {
  throw Error(ErrorCode::invalid_argument, absl::StrFormat("pool %d %s", static_cast<std::uint64_t>(pool), problem));
}

}  // namespace

PoolId Pools::create(const PoolOptions& options) {
  const bool is_usual = options.source == nullptr && options.splits && !options.lends;
  if (options.kind != PoolKind::chunks && !is_usual) {
    throw Error(ErrorCode::invalid_argument, "only a pool of chunks takes other options than its kind");
  }
  const PoolId pool = pools_.emplace(PoolId{++last_pool_}, Pool{options}).first->first;
  if (options.lends) lenders_.push_back(pool);
  return pool;
}

void Pools::require(PoolId pool) const {
  if (!exists(pool)) reject(pool, "does not exist: it was never created, or has been released");
}

void Pools::require_created(PoolId pool) const {
  if (pool == PoolId::none || pool > PoolId{last_pool_}) reject(pool, "does not exist: it was never created");
}

const PoolOptions& Pools::options_of(PoolId pool) const {
  require(pool);
  return pools_.at(pool).options;
}

void Pools::release(PoolId pool) {
  require(pool);
  std::erase_if(routes_, [&](const OpenRoute& it) { return it.pool == pool; });
  std::erase(lenders_, pool);
  if (pools_.extract(pool).mapped().was_captured_into) --captured_;
}

void Pools::begin(PoolId pool, Route route, Allocator::StreamFilter filter) {
  require(pool);
  const bool captures = route == Route::capture;
  if (!filter) {
    reject(pool, captures ? "cannot begin a capture with an empty stream filter"
                          : "cannot be routed to with an empty stream filter");
  }
  if (captures &&
      std::ranges::any_of(routes_, [&](const OpenRoute& it) { return it.pool == pool && it.route == route; })) {
    reject(pool, "already has a capture open; call end_capture first");
  }
  routes_.push_back({pool, route, std::move(filter)});
  if (captures && !std::exchange(pools_.at(pool).was_captured_into, true)) ++captured_;
}

void Pools::end(PoolId pool, Route route) {
  require(pool);
  const auto last = std::find_if(routes_.rbegin(), routes_.rend(),
                                 [&](const OpenRoute& it) { return it.pool == pool && it.route == route; });
  if (last == routes_.rend()) reject(pool, route == Route::capture ? "has no capture open" : "has no route open");
  routes_.erase(std::next(last).base());
}

PoolId Pools::choose(const BlockRequest& request, bool is_capturing, bool is_capture_open) {
  const PoolId pool = request.pool != PoolId::none ? request.pool : routed_to(request.stream);
  if (pool != PoolId::none) {
    require(pool);
    if (is_capturing || is_capture_open) note_use_in_capture(pool);
  }
  if (is_capturing && pool == PoolId::none) {
    throw Error(ErrorCode::unsupported,
                "the stream is being captured into a graph, which needs addresses of its own; bracket the "
                "capture with Allocator::begin_capture and end_capture");
  }
  return pool;
}

void Pools::note_use_in_capture(PoolId pool) {
  if (const auto found = pools_.find(pool); found != pools_.end()) found->second.was_used_in_capture = true;
}

// The route opened last wins.
PoolId Pools::routed_to(Stream stream) const {
  for (auto route = routes_.rbegin(); route != routes_.rend(); ++route) {
    if (route->filter(stream)) return route->pool;
  }
  return PoolId::none;
}

bool Pools::may_hold_graphs(PoolId pool) const {
  const auto found = pools_.find(pool);
  if (found == pools_.end()) return false;
  const Pool& entry = found->second;
  return entry.options.kind == PoolKind::graph || entry.was_captured_into || entry.was_used_in_capture;
}

}  // namespace warmalloc::internal
