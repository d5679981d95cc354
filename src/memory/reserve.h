// Memory that is held but has no use yet.
#pragma once

#include <cstddef>
#include <optional>

#include "absl/container/btree_map.h"
#include "memory/extent.h"

namespace warmalloc::internal {

// Spare extents make up the difference between what is in use and the floor that the user has asked to keep. They
// also carry vacated extents from one try of a request to the next.
class Reserve {
 public:
  std::size_t floor() const { return floor_; }
  void set_floor(std::size_t bytes);
  // How much of the floor has been held at some time. That is ours again, even if others have used the headroom.
  std::size_t secured() const { return secured_; }
  void note_secured(std::size_t bytes) { secured_ = bytes; }

  std::size_t spare_bytes() const { return on_device_.bytes + on_host_.bytes + chunks_.bytes; }
  // The part of that which can be mapped. Spares on the host are left over from failures, and only await release.
  std::size_t mappable_bytes() const { return on_device_.bytes; }
  std::size_t host_bytes() const { return on_host_.bytes; }
  std::size_t largest() const;

  void put(const Extent& extent);
  // The largest of at most `size` that can be mapped.
  std::optional<Extent> take_to_map(std::size_t size);
  // One to be released toward giving up `size` bytes. The host's come first, and then the best fit.
  std::optional<Extent> take_to_release(std::size_t size);

  void check() const;

 private:
  // The spares of one kind.
  struct Shelf {
    using BySize = absl::btree_multimap<std::size_t, Extent>;

    Extent take(BySize::iterator spare);

    BySize spares;
    std::size_t bytes = 0;
  };

  Shelf on_device_;
  Shelf on_host_;
  Shelf chunks_;
  std::size_t floor_ = 0;
  std::size_t secured_ = 0;
};

}  // namespace warmalloc::internal
