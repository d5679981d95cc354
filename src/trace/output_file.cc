#include "trace/output_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <ctime>

namespace warmalloc::internal {
namespace {

// A write past the file size limit, or into a pipe with no reader, raises a signal that would end the job.
class WriteSignalsHeld {
 public:
  WriteSignalsHeld() {
    sigemptyset(&signals_);
    sigaddset(&signals_, SIGPIPE);
    sigaddset(&signals_, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &signals_, &previous_);
  }
  WriteSignalsHeld(const WriteSignalsHeld&) = delete;
  WriteSignalsHeld& operator=(const WriteSignalsHeld&) = delete;
  ~WriteSignalsHeld() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

  void discard_pending() const {
    const timespec no_wait{};
    sigtimedwait(&signals_, nullptr, &no_wait);
  }

 private:
  sigset_t signals_{};
  sigset_t previous_{};
};

}  // namespace

OutputFile::~OutputFile() {
  if (compressed_) deflateEnd(&deflater_);
  if (descriptor_ >= 0) close(descriptor_);
}

int OutputFile::open(const std::string& path) noexcept {
  // Without O_NONBLOCK, a named pipe that nobody reads would hang the job.
  const int descriptor = ::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666);
  if (descriptor < 0) return errno;
  struct stat status {};
  const bool regular = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode);
  const bool taken = regular && flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  if (taken || (regular && ftruncate(descriptor, 0) != 0) || fcntl(descriptor, F_SETFL, 0) != 0) {
    const int error = errno;
    close(descriptor);
    return error;
  }
  descriptor_ = descriptor;
  owner_ = getpid();
  if (!path.ends_with(".gz")) return 0;

  constexpr int kGzipWindow = MAX_WBITS + 16;
  constexpr int kMemoryLevel = 8;
  compressed_ =
      deflateInit2(&deflater_, Z_BEST_SPEED, Z_DEFLATED, kGzipWindow, kMemoryLevel, Z_DEFAULT_STRATEGY) == Z_OK;
  return compressed_ ? 0 : ENOMEM;
}

int OutputFile::append(std::string_view text) noexcept {
  if (getpid() != owner_) return 0;  // A forked child holds a copy of rows that its parent will write.
  return compressed_ ? append_compressed(text) : write_all(text);
}

int OutputFile::append_compressed(std::string_view text) noexcept {
  deflateReset(&deflater_);
  deflater_.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(text.data()));
  deflater_.avail_in = static_cast<uInt>(text.size());
  std::array<char, 8192> piece{};
  for (int status = Z_OK; status != Z_STREAM_END;) {
    deflater_.next_out = reinterpret_cast<Bytef*>(piece.data());
    deflater_.avail_out = piece.size();
    status = deflate(&deflater_, Z_FINISH);
    if (status != Z_OK && status != Z_STREAM_END) return EIO;
    if (const int error = write_all({piece.data(), piece.size() - deflater_.avail_out})) return error;
  }
  return 0;
}

int OutputFile::write_all(std::string_view bytes) const noexcept {
  const WriteSignalsHeld signals;
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(static_cast<std::size_t>(written));
    } else if (const int error = errno; error != EINTR) {
      if (error == EPIPE || error == EFBIG) signals.discard_pending();
      return error;
    }
  }
  return 0;
}

}  // namespace warmalloc::internal
