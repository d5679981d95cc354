// Which streams there are, and how far each has got.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "strategy/arena.h"

namespace warmalloc::internal {

// A stream's clock, and the fences that move it.
struct Timeline : StreamClock {
  enum class Life {
    permanent,  // A fence can be recorded whenever one is needed, so a free records none.
    transient,  // The handle is only known to be good during a call that names it, so every free records a fence.
    ended,      // No more fences: the last one covers all its work.
  };
  struct Mark {
    Tick tick = 0;
    Device::Fence fence{};
  };

  Life life = Life::transient;
  Tick fenced = 0;                     // The newest tick that a fence covers.
  absl::InlinedVector<Mark, 4> marks;  // Fences not yet seen to complete, oldest first.
  int waiters = 0;                     // While a thread waits unlocked, its fence must not be reused.
  bool in_capture = false;             // It lives until that ends, and its fences have to wait until then.
  bool per_thread = false;             // Its handle alone does not tell which it is.
  bool has_last_fence = false;         // For teardown.
  Tick stalled_at = 0;                 // An optional wait for this tick timed out.
  std::uint32_t number = 0;            // Its name in a trace.
  Arena* arena = nullptr;
};

inline Timeline& timeline_of(const std::shared_ptr<StreamClock>& clock) { return static_cast<Timeline&>(*clock); }

class Streams {
 public:
  struct Sighting {
    std::shared_ptr<Timeline> timeline;
    bool capturing = false;  // Only known of transient streams.
  };

  explicit Streams(Ledger& ledger);
  ~Streams();
  Streams(const Streams&) = delete;
  Streams& operator=(const Streams&) = delete;

  const std::shared_ptr<Timeline>& default_stream() const { return all_.front(); }
  const std::vector<std::shared_ptr<Timeline>>& all() const { return all_; }
  // The timeline of the stream that has this handle now.
  Sighting identify(Stream stream);
  void declare_permanent(Stream stream);
  void retire(Stream stream);
  // Drops the transient and ended timelines that nothing refers to.
  void sweep();

  // While a capture is open, fences are neither queried nor recorded late.
  void set_capture_open(bool open) { capture_open_ = open; }
  // Catches up on the fences that could not be recorded.
  void capture_ended() noexcept;

  // A free is bracketed by these. The first returns the tick that the freed memory is stamped with.
  static Tick begin_free(Timeline& timeline) noexcept;
  void end_free(Timeline& timeline) noexcept;

  // Whether the stream has finished with `tick`, as far as can be told without waiting.
  bool reached(Timeline& timeline, Tick tick) noexcept;
  // The fence to wait on for `tick`. Empty if the stream takes none, being captured or gone.
  std::optional<Timeline::Mark> mark_for(Timeline& timeline, Tick tick);
  void complete(Timeline& timeline, Tick tick) noexcept;

 private:
  std::shared_ptr<Timeline> add(Stream stream, std::uint64_t id);
  DeviceStatus record(Timeline& timeline) noexcept;
  void poll(Timeline& timeline) noexcept;

  Ledger& ledger_;
  std::vector<std::shared_ptr<Timeline>> all_;
  // A handle has several timelines if it was recycled, or if it names each thread's own default stream. A
  // permanent one comes last.
  absl::flat_hash_map<Stream, absl::InlinedVector<std::shared_ptr<Timeline>, 1>> by_handle_;
  std::vector<Device::Fence> spare_fences_;
  std::size_t fence_count_ = 0;
  std::uint32_t next_number_ = 0;
  bool capture_open_ = false;
};

}  // namespace warmalloc::internal
