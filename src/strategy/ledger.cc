#include "strategy/ledger.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/strings/str_format.h"
#include "support/format.h"

namespace warmalloc::internal {
namespace {

using Cause = OutOfMemory::Cause;
using Code = DeviceStatus::Code;

constexpr std::size_t kPieceSize = 64 * kMiB;

template <class Item>
void make_capacity(std::vector<Item>& items, std::size_t count) {
  if (items.capacity() < count) items.reserve(2 * count);
}

}  // namespace

class Ledger::DropBallast final : public Chore {
 public:
  explicit DropBallast(Ledger& ledger) : ledger_(ledger) {}

  // Takes ballast out of the ledger until it has `bytes`.
  void fill(std::size_t bytes) {
    std::size_t taken = 0;
    for (; taken < bytes && !ledger_.spare_pages_.empty(); taken += ledger_.info_.page_size) {
      pages_.push_back(ledger_.spare_pages_.back());
      ledger_.spare_pages_.pop_back();
    }
    for (; taken < bytes && !ledger_.pieces_.empty(); taken += pieces_.back().size) {
      pieces_.push_back(ledger_.pieces_.back());
      ledger_.pieces_.pop_back();
      ledger_.piece_bytes_ -= pieces_.back().size;
    }
  }

  DeviceStatus run(Device& device) noexcept override {
    for (; pages_dropped_ < pages_.size(); ++pages_dropped_) {
      if (const auto status = device.destroy_page(pages_[pages_dropped_].handle); !status.ok()) return status;
    }
    for (; pieces_dropped_ < pieces_.size(); ++pieces_dropped_) {
      if (const auto status = device.free(pieces_[pieces_dropped_].address); !status.ok()) return status;
    }
    return {};
  }

  void settle(bool succeeded) noexcept override {
    ledger_.count_calls(pages_dropped_ + pieces_dropped_ + (succeeded ? 0 : 1));
    ledger_.page_count_ -= pages_dropped_;
    ledger_.piece_count_ -= pieces_dropped_;
    for (std::size_t i = 0; i < pages_.size(); ++i) {
      if (i < pages_dropped_) {
        (pages_[i].on_host ? ledger_.on_host_ : ledger_.reserved_).subtract(ledger_.info_.page_size);
      } else {
        ledger_.spare_pages_.push_back(pages_[i]);
      }
    }
    for (std::size_t i = 0; i < pieces_.size(); ++i) {
      if (i < pieces_dropped_) {
        ledger_.reserved_.subtract(pieces_[i].size);
      } else {
        ledger_.pieces_.push_back(pieces_[i]);
        ledger_.piece_bytes_ += pieces_[i].size;
      }
    }
  }

 private:
  Ledger& ledger_;
  std::vector<Page> pages_;
  std::vector<Piece> pieces_;
  std::size_t pages_dropped_ = 0;
  std::size_t pieces_dropped_ = 0;
};

Ledger::Ledger(Device& device, const Options& options, const Log& log)
    : device_(device), options_(options), log_(log), info_(device.info()) {}

Ledger::~Ledger() {
  for (const Page& page : spare_pages_) tear_down([&] { return device_.destroy_page(page.handle); });
  for (const Piece& piece : pieces_) tear_down([&] { return device_.free(piece.address); });
  for (const Piece& range : stray_addresses_)
    tear_down([&] { return device_.free_addresses(range.address, range.size); });
}

DeviceStatus Ledger::observe(DeviceStatus status) noexcept {
  if (status.code == Code::shut_down) device_gone_ = true;
  return status;
}

DeviceStatus Ledger::count(DeviceStatus status) noexcept {
  ++driver_calls_;
  return observe(status);
}

void Ledger::require(DeviceStatus status, const char* action) const {
  if (status.ok()) return;
  throw Error(status.code == Code::unsupported ? ErrorCode::unsupported : ErrorCode::device_failure,
              absl::StrFormat("device %d could not %s: %s", info_.ordinal, action, status.message));
}

std::size_t Ledger::limit() const {
  if (options_.memory_limit == 0 || extra_limit_ == 0) return options_.memory_limit + extra_limit_;
  return std::min(options_.memory_limit, extra_limit_);
}

std::size_t Ledger::room_under_limit() const { return limit() == 0 ? SIZE_MAX : excess(limit(), reserved_.current()); }

std::size_t Ledger::share() const { return limit() == 0 ? info_.total_memory : std::min(limit(), info_.total_memory); }

std::size_t Ledger::ceiling() const {
  return static_cast<std::size_t>(static_cast<double>(share()) * options_.memory_scaling);
}

Ledger::Room Ledger::device_room() {
  std::size_t free = 0;
  const DeviceStatus status = observe(device_.available_memory(free));
  if (!status.ok()) {
    // The figure is only advice, and vGPU libraries refuse it at times. The headroom cannot do without it.
    if (options_.headroom != 0 || device_gone_) require(status, "tell how much memory is free");
    free = excess(info_.total_memory, reserved_.current());
  }
  // A reserve that is let go only to be taken in another shape is ours again, even if others have used the headroom.
  const std::size_t own = std::min(free, excess(claimed_, reserved_.current()));
  // The driver can report too little, so without a headroom only a try can tell.
  if (options_.headroom == 0) free = excess(info_.total_memory, reserved_.current());
  const std::size_t beside_headroom = std::max(own, excess(free, options_.headroom));
  if (room_under_limit() <= beside_headroom) return {room_under_limit(), Cause::limit};
  return {beside_headroom, options_.headroom != 0 ? Cause::headroom : Cause::device};
}

// What may go to the host once the device has taken `device_bytes` more.
std::size_t Ledger::host_room(std::size_t device_bytes) const {
  return options_.memory_scaling > 1 ? excess(ceiling(), held() + device_bytes) : 0;
}

Refusal Ledger::admit(std::size_t bytes) {
  if (bytes > room_under_limit()) return Cause::limit;
  if (options_.headroom == 0) return {};
  const Room room = device_room();
  return bytes > room.bytes ? Refusal(room.bound_by) : Refusal();
}

MemoryInfo Ledger::memory_info() {
  std::size_t free = 0;
  if (device_gone_) require({Code::shut_down, "its driver has shut down"}, "tell how much memory is free");
  require(observe(device_.available_memory(free)), "tell how much memory is free");
  return {.total = share(),
          .used = reserved_.current(),
          .free = std::min(room_under_limit(), excess(free, options_.headroom)),
          .outside = excess(info_.total_memory, free + reserved_.current()),
          .device_total = info_.total_memory};
}

Refusal Ledger::allocate_chunk(std::size_t bytes, Address& address) {
  if (const Refusal refusal = admit(bytes)) return refusal;
  const DeviceStatus status = count(device_.allocate(bytes, address));
  if (status.code == Code::out_of_memory) return Cause::device;
  require(status, "allocate a chunk");
  charge(bytes);
  log_.write(LogLevel::debug, "device %d: took a chunk of %s", info_.ordinal, format_bytes(bytes));
  return {};
}

void Ledger::free_addresses(Address address, std::size_t bytes) noexcept {
  if (device_gone_ || count(device_.free_addresses(address, bytes)).ok()) return;
  try {
    stray_addresses_.push_back({address, bytes});
  } catch (const std::bad_alloc&) {
    log_.write(LogLevel::warning, "device %d: %d bytes of addresses stay reserved", info_.ordinal, bytes);
  }
}

void Ledger::refund(std::size_t bytes) noexcept {
  reserved_.subtract(bytes);
  releases_ += bytes;
}

Ledger::Creatable Ledger::creatable_pages(std::size_t wanted) {
  const std::size_t on_device = round_down(device_room().bytes, info_.page_size);
  return {std::min(wanted, on_device / info_.page_size),
          std::min(wanted, (on_device + host_room(on_device)) / info_.page_size)};
}

// Returns false if there is no memory left at that location.
bool Ledger::create_page(Device::PageLocation location) {
  make_capacity(spare_pages_, page_count_ + 1);
  Page page{.on_host = location == Device::PageLocation::host};
  const DeviceStatus status = count(device_.create_page(location, page.handle));
  if (status.code == Code::out_of_memory) return false;
  require(status, "create a page");
  ++page_count_;
  spare_pages_.push_back(page);
  (page.on_host ? on_host_ : reserved_).add(info_.page_size);
  return true;
}

Refusal Ledger::stock_pages(std::size_t count) {
  if (spare_pages() >= count) return {};
  const std::size_t bytes = (count - spare_pages()) * info_.page_size;
  const Room room = device_room();
  std::size_t on_device = round_down(room.bytes, info_.page_size);
  // Checking first keeps a hopeless request from filling the card, page by page, only to give it all back.
  if (bytes > on_device + host_room(on_device)) return room.bound_by;

  for (; spare_pages() < count && on_device > 0; on_device -= info_.page_size) {
    if (!create_page(Device::PageLocation::device)) break;
  }
  while (spare_pages() < count) {
    if (host_room(0) < info_.page_size || !create_page(Device::PageLocation::host)) return Cause::device;
    if (std::exchange(warned_of_host_, true)) continue;
    log_.write(LogLevel::warning,
               "device %d is full at %s, so further pages are in host memory, which is many times slower "
               "(FLAGS_warmalloc_memory_scaling)",
               info_.ordinal, format_bytes(reserved_.current()));
  }
  return {};
}

Page Ledger::take_page() noexcept {
  const Page page = spare_pages_.back();
  spare_pages_.pop_back();
  return page;
}

void Ledger::return_page(Page page) noexcept {
  spare_pages_.push_back(page);
  releases_ += info_.page_size;
}

void Ledger::set_floor(std::size_t bytes, bool as_pages) {
  floor_ = bytes;
  claimed_ = std::min(claimed_, bytes);
  floor_as_pages_ = as_pages;
}

Refusal Ledger::add_piece(std::size_t bytes) {
  make_capacity(pieces_, piece_count_ + 1);
  Address address = 0;
  if (const Refusal refusal = allocate_chunk(bytes, address)) return refusal;
  ++piece_count_;
  pieces_.push_back({address, bytes});
  piece_bytes_ += bytes;
  return {};
}

Refusal Ledger::top_up() {
  const std::size_t unit = floor_as_pages_ ? info_.page_size : kMinAlignment;
  const auto missing = [&] { return round_up(excess(floor_, reserved_.current()), unit); };
  if (missing() > 0) {
    if (const Room room = device_room(); missing() > room.bytes) return room.bound_by;
  }
  while (missing() > 0) {
    if (floor_as_pages_) {
      if (!create_page(Device::PageLocation::device)) return Cause::device;
    } else if (const Refusal refusal = add_piece(std::min(missing(), kPieceSize))) {
      return refusal;
    }
  }
  claimed_ = round_up(floor_, unit);
  return {};
}

std::size_t Ledger::spare_host_bytes() const {
  if (on_host_.current() == 0) return 0;
  const auto on_host = [](const Page& page) { return page.on_host; };
  return std::count_if(spare_pages_.begin(), spare_pages_.end(), on_host) * info_.page_size;
}

void Ledger::shed(std::size_t target, Chores& chores) {
  if (ballast() == 0 || held() <= target) return;
  // The last go first, and a page on the host is worth least.
  if (on_host_.current() > 0) {
    std::partition(spare_pages_.begin(), spare_pages_.end(), [](const Page& page) { return !page.on_host; });
  }
  auto chore = std::make_unique<DropBallast>(*this);
  DropBallast& drop = *chore;
  chores.push_back(std::move(chore));
  drop.fill(held() - target);
}

}  // namespace warmalloc::internal
