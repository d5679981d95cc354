// What an allocator promises, checked after every operation. It knows the public headers and nothing under src/.
#pragma once

#include <array>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "model/coverage.h"
#include "model/watched_device.h"
#include "warmalloc/allocator.h"

namespace warmalloc::model {

inline constexpr std::size_t kMiB = std::size_t{1} << 20U;

// Streams are named by index. 0 is the default stream; the others can be destroyed and replaced.
inline constexpr std::size_t kStreams = 4;
using StreamSet = std::bitset<kStreams>;

using Address = Device::Address;
using Call = SimulatedDevice::Call;

struct Setup {
  SimulatedDevice::Config device;
  Options options;
};

// Each operation does the same to an allocator and to the model's books, then compares the two. The first broken
// promise is kept in failure(). Every stream that may use a block does so until the last moment that it is allowed to.
class Model final : WatchedDevice::Observer {
 public:
  // `log` may be null. It gets a line for each operation and each driver call.
  Model(const Setup& setup, Coverage& coverage, std::FILE* log);
  ~Model();

  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  const std::string& failure() const { return failure_; }
  const SimulatedDevice& device() const { return *device_; }
  const Stats& stats() const { return last_; }

  // Gives 0 if the request is refused.
  Address allocate(std::size_t bytes, std::size_t stream);
  void deallocate(Address address);
  void record_stream(Address address, std::size_t stream);
  // Frees an address and records a stream on it, unless it is that of a live block.
  void misuse(Address address);

  void finish_stream(std::size_t stream);
  void finish_all();
  void block_stream(std::size_t stream, bool blocked);
  void declare_permanent(std::size_t stream);
  // Destroys the stream with its work unfinished, and makes another with the same handle.
  void replace_stream(std::size_t stream, bool retire_needlessly);

  void begin_capture(StreamSet streams, bool share_last_pool);
  void end_capture();
  void release_oldest_pool();

  void set_warmup(bool on);
  void empty_cache(std::size_t keep_bytes);
  void reserve(std::size_t bytes);
  void set_limit(std::size_t bytes);
  void reset_peak_stats();
  void enable_peer();

  void set_neighbour_bytes(std::size_t bytes);
  void inject(const SimulatedDevice::Failure& failure);
  void clear_failures();
  // Runs `other_thread` inside the allocator's waits, unmaps and frees, which promise to hold no lock.
  void interleave(std::function<void()> other_thread);
  void on_out_of_memory(std::function<bool()> callback);

  // Compares the listing of chunks and plans with the books, in time linear in their size.
  void check_listing();
  // Destroys the allocator, and checks that the device has everything back, unless it refuses meanwhile.
  void close(bool free_blocks_first);

 private:
  static constexpr int kPeer = 1;

  struct Block {
    std::size_t requested = 0;
    std::size_t size = 0;
    std::size_t stream = 0;
    StreamSet users;  // Its own stream and the recorded ones, until they are destroyed.
    PoolId pool = PoolId::none;
  };

  // Addresses that a graph may touch whenever it is replayed.
  struct GraphRange {
    Address begin = 0;
    Address end = 0;
    PoolId pool = PoolId::none;
    StreamSet captured_users;  // Streams that used it in the open capture, and which nothing orders among themselves.
  };

  struct Capture {
    PoolId pool = PoolId::none;
    StreamSet streams;
  };

  // Counts and logs an operation at its start, and checks the books at its end.
  class Operation {
   public:
    template <class... Arguments>
    Operation(Model& model, const absl::FormatSpec<Arguments...>& format, const Arguments&... arguments)
        : model_(model) {
      if (model.log_ != nullptr) {
        absl::FPrintF(model.log_, "%*s%s\n", 4 * model.depth_, "", absl::StrFormat(format, arguments...));
      }
      ++model.coverage_.operations;
      if (model.depth_++ == 0) model.disturbed_ = false;
    }
    ~Operation() {
      --model_.depth_;
      model_.check_books();
    }

    Operation(const Operation&) = delete;
    Operation& operator=(const Operation&) = delete;

   private:
    Model& model_;
  };

  template <class... Arguments>
  void require(bool promise, const absl::FormatSpec<Arguments...>& format, const Arguments&... arguments) {
    if (promise || !failure_.empty()) return;
    failure_ = absl::StrFormat(format, arguments...);
    if (log_ != nullptr) absl::FPrintF(log_, "BROKEN: %s\n", failure_);
  }
  void require_equal(const char* name, std::uint64_t reported, std::uint64_t expected) {
    require(reported == expected, "%s is %d, not %d", name, reported, expected);
  }

  static void* pointer(Address address) { return reinterpret_cast<void*>(address); }
  std::size_t limit() const;
  bool has_room_for(std::size_t total) const;
  bool overlaps_live_block(Address address, std::size_t bytes) const;
  void use_everything_on(std::size_t stream);
  void admit(Address address, std::size_t bytes, std::size_t stream);
  void note_device_error(const Error& error);

  void on_call(Call call) override;
  void on_release(Address address, std::size_t bytes) override;
  void on_growth() override;

  void check_new_block(Address address, const Block& block);
  void check_refusal(const OutOfMemory& error, std::size_t bytes);
  void check_books();
  void check_against_device(const Stats& stats);
  void check_plan(const PlanInfo& plan);
  void follow_plans(const Stats& stats);

  Setup setup_;
  Coverage& coverage_;
  std::FILE* log_;
  std::string failure_;
  std::shared_ptr<WatchedDevice> device_;
  std::unique_ptr<Allocator> allocator_;

  std::array<Stream, kStreams> streams_{};
  StreamSet permanent_;
  std::map<Address, Block> live_;
  std::vector<PoolId> pools_;
  std::vector<GraphRange> graph_ranges_;
  std::optional<Capture> capture_;

  Stats expected_;
  Stats last_;  // As reported after the operation before.
  std::size_t own_limit_ = 0;
  std::size_t neighbour_bytes_ = 0;
  bool neighbour_seen_ = false;
  bool reserve_is_short_ = false;
  bool peer_enabled_ = false;

  std::function<void()> other_thread_;
  int depth_ = 0;  // Of operations inside operations.
  bool freeing_ = false;
  bool inside_release_ = false;
  bool disturbed_ = false;  // Whether another operation ran inside the outermost one.

  std::uint64_t planned_in_a_row_ = 0;
  bool off_plan_ = false;
  std::uint64_t plans_checked_ = 0;
};

}  // namespace warmalloc::model
