// Finds memory for a request that its arena has refused.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>

#include "core/live_table.h"
#include "core/reclaimer.h"

namespace warmalloc::internal {

// How far one request has got.
struct Attempt {
  // An arena has two levels of fallbacks, which `retry` opens one at each call. False once both are open.
  bool allow_next_fallback() {
    if (!can_ever_fit || retry.was_refused_twice) return false;
    retry.was_refused_twice = retry.was_refused;
    retry.was_refused = true;
    return true;
  }

  std::size_t bytes = 0;
  std::uint32_t stream_number = 0;
  PoolId pool = PoolId::none;
  Retry retry{};
  int waits = 0;
  bool can_ever_fit = true;              // False if it is larger than the card or the limit.
  bool is_counted = false;               // Among the recoveries.
  Shortage shortage = Shortage::device;  // Why it was last refused.
  bool has_made_way = false;             // Idle host pages have been released for a cold block.
  bool callback_is_spent = false;        // The callback's last call freed nothing.
  std::optional<std::chrono::steady_clock::time_point> waiting_since{};
  // Other threads keep making new memory idle, so the rounds of recovery beside them are counted, and end.
  std::uint64_t activity_seen = 0;
  int contested_rounds = 0;
};

class Recovery {
 public:
  Recovery(Context& context, const LiveTable& live, Arenas& arenas, WorkRunner& runner, Reclaimer& reclaimer)
      : context_(context), live_(live), arenas_(arenas), runner_(runner), reclaimer_(reclaimer) {}

  void begin(Attempt& attempt) const {
    attempt.activity_seen = activity();
    attempt.contested_rounds = 0;
  }

  void note_refusal(Attempt& attempt, Shortage shortage) {
    if (!std::exchange(attempt.is_counted, true)) ++recoveries_;
    attempt.shortage = shortage;
  }

  // Takes the cheapest step that might let the request through. Returns false if there is none.
  bool recover(Lock& lock, Attempt& attempt) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock) {
    return attempt.can_ever_fit && (find_memory(lock, attempt) || wait_for_frees(lock, attempt));
  }

  // The requests that have been refused at least once.
  std::uint64_t recoveries() const { return recoveries_; }

 private:
  std::uint64_t frees() const { return context_.allocations - live_.size(); }
  // Changes whenever another thread does something that bears on a shortage. That includes a wait on the device, since
  // two requests can take memory from each other again and again, with a wait each time and neither being served.
  std::uint64_t activity() const {
    return context_.allocations + frees() + arenas_.pools().released() + context_.streams.device_waits();
  }
  bool find_memory(Lock& lock, Attempt& attempt) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock);
  bool wait_for_any(Lock& lock, bool drain) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock);
  bool wait_for_frees(Lock& lock, Attempt& attempt) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock);

  Context& context_;
  const LiveTable& live_;
  Arenas& arenas_;
  WorkRunner& runner_;
  Reclaimer& reclaimer_;
  std::uint64_t recoveries_ = 0;
};

}  // namespace warmalloc::internal
