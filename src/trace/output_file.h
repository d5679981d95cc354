// The file behind a recording. Nothing that goes wrong with it may harm the process.
#pragma once

#include <sys/types.h>
#include <zlib.h>

#include <string>
#include <string_view>

namespace warmalloc::internal {

// Methods return 0 or an errno value.
class OutputFile {
 public:
  OutputFile() = default;
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  // Gives EWOULDBLOCK, and leaves the file alone, if another recording is being written to it.
  int open(const std::string& path) noexcept;
  // A path that ends in .gz gets one whole gzip member a call, so the file is valid wherever the process dies.
  int append(std::string_view text) noexcept;

 private:
  int append_compressed(std::string_view text) noexcept;
  int write_all(std::string_view bytes) const noexcept;

  int descriptor_ = -1;
  pid_t owner_ = 0;
  bool compressed_ = false;
  z_stream deflater_{};
};

}  // namespace warmalloc::internal
