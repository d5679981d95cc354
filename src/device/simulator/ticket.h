// What a simulated export's file descriptor holds.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <optional>

#include "warmalloc/device.h"

namespace warmalloc::internal::simulator {

struct Ticket {
  static constexpr std::uint64_t kMagic = 0x7465'6b63'6974'6177;

  // Negative if the process has no descriptor left.
  int write() const {
    const int descriptor = memfd_create("warmalloc-simulated-extent", MFD_CLOEXEC);
    if (descriptor < 0 || pwrite(descriptor, this, sizeof *this, 0) == sizeof *this) return descriptor;
    close(descriptor);
    return -1;
  }

  static std::optional<Ticket> read(int descriptor) {
    Ticket ticket;
    if (pread(descriptor, &ticket, sizeof ticket, 0) != sizeof ticket || ticket.magic != kMagic) return std::nullopt;
    return ticket;
  }

  std::uint64_t magic = kMagic;
  std::uint64_t issuer = 0;  // Tells devices apart, in any process.
  std::uint64_t memory = 0;
  std::uint64_t bytes = 0;
};

}  // namespace warmalloc::internal::simulator
