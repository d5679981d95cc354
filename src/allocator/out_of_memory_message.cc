#include "allocator/out_of_memory_message.h"

#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "support/format.h"
#include "support/units.h"

namespace warmalloc::internal {
namespace {

using Cause = OutOfMemory::Cause;

std::string explain_cause(const OutOfMemory::Details& details, const Options& options) {
  const std::string card =
      absl::StrFormat("%s of its %s free, with %s in use outside this allocator", format_bytes(details.device_free),
                      format_bytes(details.device_total),
                      format_bytes(excess(details.device_total, details.device_free + details.reserved)));
  if (details.cause == Cause::device) return "The cause is the device, which has " + card;
  if (details.cause == Cause::limit) {
    return absl::StrFormat("The cause is the limit of %s; the card has %s", format_bytes(details.limit), card);
  }
  return absl::StrFormat("The cause is the device, which has %s, and must keep a headroom of %s", card,
                         format_bytes(options.headroom));
}

std::vector<const char*> remedies(const OutOfMemory::Details& details, const Options& options, Strategy strategy,
                                  bool capture_open) {
  std::vector<const char*> ideas;
  if (details.request > details.device_total) ideas.push_back("checking the size, which is more than the whole card");
  if (details.cause == Cause::limit) {
    ideas.push_back(
        "a higher limit (FLAGS_gpu_memory_limit_mb, CUDA_DEVICE_MEMORY_LIMIT, set_limit or PyTorch's "
        "memory fraction)");
  }
  if (details.cause == Cause::headroom) ideas.push_back("a smaller FLAGS_warmalloc_headroom");
  if (excess(details.reserved, details.allocated) >= details.request) {
    if (capture_open) {
      ideas.push_back("empty_cache before the capture, since nothing is released during it");
    } else if (strategy != Strategy::planned) {
      ideas.push_back("FLAGS_warmalloc_strategy=planned, which can put scattered free memory to use");
    } else if (!options.page_moves) {
      ideas.push_back("FLAGS_warmalloc_page_moves=1 or empty_cache, to put scattered free memory to use");
    }
  }
  ideas.push_back("a smaller batch or activation checkpointing");
  return ideas;
}

}  // namespace

std::string out_of_memory_message(const OutOfMemory::Details& details, const Options& options, Strategy strategy,
                                  bool capture_open, bool lacks_addresses) {
  if (lacks_addresses) {
    return absl::StrFormat(
        "warmalloc: out of memory on device %d: requested %s, with %s allocated and %s reserved. The cause is a lack "
        "of "
        "virtual addresses, not of device memory. Try a higher ulimit -v; or FLAGS_warmalloc_strategy=auto_growth.",
        details.device, format_bytes(details.request), format_bytes(details.allocated), format_bytes(details.reserved));
  }
  return absl::StrFormat(
      "warmalloc: out of memory on device %d: requested %s, with %s allocated, %s reserved and a largest free block of "
      "%s. %s. Try %s.",
      details.device, format_bytes(details.request), format_bytes(details.allocated), format_bytes(details.reserved),
      format_bytes(details.largest_free_block), explain_cause(details, options),
      absl::StrJoin(remedies(details, options, strategy, capture_open), "; or "));
}

}  // namespace warmalloc::internal
