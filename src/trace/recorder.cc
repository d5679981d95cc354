#include "trace/recorder.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cstdlib>
#include <new>
#include <optional>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "trace/format.h"
#include "trace/output_file.h"

namespace warmalloc::internal {
namespace {

using Warn = std::function<void(const std::string&)>;

std::string rank() {
  for (const char* name : {"RANK", "PADDLE_TRAINER_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"}) {
    const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
    if (value != nullptr && *value != '\0') return value;
  }
  return "0";
}

std::string expand_placeholders(const std::string& path, int device) {
  return absl::StrReplaceAll(
      path, {{"%%", "%"}, {"%r", rank()}, {"%p", std::to_string(getpid())}, {"%d", std::to_string(device)}});
}

// job.csv.gz becomes job-PID-DEVICE.csv.gz.
std::string made_unique(std::string path, int device) {
  const std::size_t name = path.rfind('/') + 1;
  return path.insert(std::min(path.find('.', name + 1), path.size()), absl::StrCat("-", getpid(), "-", device));
}

class FileRecorder final : public Recorder {
 public:
  explicit FileRecorder(Warn warn) : warn_(std::move(warn)) {}
  FileRecorder(const FileRecorder&) = delete;
  FileRecorder& operator=(const FileRecorder&) = delete;
  ~FileRecorder() override { flush(); }

  bool open(const std::string& path, int device, std::size_t alignment) {
    path_ = path;
    int error = file_.open(path_);
    if (error == EWOULDBLOCK) {
      path_ = made_unique(path, device);
      warn_(absl::StrCat("another allocator is recording to ", path, ", so this one records to ", path_,
                         ". Put %r, %p or %d in FLAGS_warmalloc_trace to choose the names."));
      error = file_.open(path_);
    }
    if (error == 0) {
      error = file_.append(absl::StrCat("# ", std::string(trace_format::kVersionLabel), trace_format::kNewestVersion,
                                        "\n# ", std::string(trace_format::kAlignmentLabel), alignment,
                                        "\nevent,id,bytes,stream,pool\n"));
    }
    if (error != 0) stop(error);
    return error == 0;
  }

  void record(const MemoryEvent& event) noexcept override {
    using Kind = MemoryEvent::Kind;
    if (stopped_) return;
    switch (event.kind) {
      case Kind::allocated: return add_request(event);
      case Kind::refused:
        return add(trace_format::kRefused, {kBlank, event.requested, event.stream_number, cell(event.pool)});
      case Kind::used: return add(trace_format::kUse, {ids_[event.address], kBlank, event.stream_number});
      case Kind::freed:
        add(trace_format::kFree, {ids_[event.address]});
        ids_.erase(event.address);
        return;
      case Kind::warmup_on: return add(trace_format::kWarmupOn, {});
      case Kind::warmup_off: return add(trace_format::kWarmupOff, {});
      case Kind::step_marked: return add(trace_format::kStep, {});
      case Kind::cache_emptied: return add(trace_format::kEmptyCache, {kBlank, event.size});
      case Kind::graph_pool_created: return add_pool_event(trace_format::kGraphPool, event.pool);
      case Kind::capture_begun: return add_pool_event(trace_format::kBeginCapture, event.pool);
      case Kind::capture_ended: return add_pool_event(trace_format::kEndCapture, event.pool);
      case Kind::pool_released: return add_pool_event(trace_format::kReleasePool, event.pool);
      default: return;
    }
  }

  // Leaves a whole trace in the file. Rows may still follow, as static destructors free their blocks.
  void flush() noexcept override {
    if (ended_) return;
    add(trace_format::kEnd, {});
    write_buffer();
    ended_ = true;
  }

 private:
  using Cell = std::optional<std::uint64_t>;
  static constexpr Cell kBlank = std::nullopt;
  static constexpr std::size_t kLongestRow = 128;

  static Cell cell(PoolId pool) { return pool == PoolId::none ? kBlank : static_cast<std::uint64_t>(pool); }

  // A block's id, unlike its address, is never reused.
  void add_request(const MemoryEvent& event) noexcept {
    try {
      ids_[event.address] = ++last_id_;
      add(trace_format::kAllocate, {last_id_, event.requested, event.stream_number, cell(event.pool)});
    } catch (const std::bad_alloc&) {
      stop(ENOMEM);
    }
  }

  void add_pool_event(std::string_view event, PoolId pool) noexcept {
    add(event, {kBlank, kBlank, kBlank, cell(pool)});
  }

  // The cells are id, bytes, stream and pool.
  void add(std::string_view event, const std::array<Cell, 4>& cells) noexcept {
    if (buffer_.size() - filled_ < kLongestRow) write_buffer();
    char* out = std::copy(event.begin(), event.end(), buffer_.data() + filled_);
    for (const Cell& value : cells) {
      *out++ = ',';
      if (value) out = std::to_chars(out, buffer_.data() + buffer_.size(), *value).ptr;
    }
    *out++ = '\n';
    filled_ = static_cast<std::size_t>(out - buffer_.data());
    ended_ = false;
  }

  void write_buffer() noexcept {
    const std::string_view rows(buffer_.data(), std::exchange(filled_, 0));
    if (stopped_) return;
    if (const int error = file_.append(rows)) stop(error);
  }

  void stop(int error) noexcept {
    stopped_ = true;
    try {
      warn_(absl::StrCat("cannot write the trace ", path_, ": ", std::generic_category().message(error),
                         ". The job goes on without recording."));
    } catch (...) {  // NOLINT(bugprone-empty-catch): losing the warning is better than losing the job.
    }
  }

  Warn warn_;
  std::string path_;
  OutputFile file_;
  absl::flat_hash_map<std::uintptr_t, std::uint64_t> ids_;  // Of the live blocks.
  std::uint64_t last_id_ = 0;
  bool stopped_ = false;
  bool ended_ = false;
  std::size_t filled_ = 0;
  std::array<char, std::size_t{64} << 10U> buffer_{};
};

}  // namespace

std::unique_ptr<Recorder> open_recorder(const std::string& path, int device, Warn warn, std::size_t alignment) {
  auto recorder = std::make_unique<FileRecorder>(std::move(warn));
  if (!recorder->open(expand_placeholders(path, device), device, alignment)) return nullptr;
  return recorder;
}

}  // namespace warmalloc::internal
