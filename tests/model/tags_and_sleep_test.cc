// Random programs that tag, sleep and wake. They have books of their own, since here a live block may have no memory.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "model/choices.h"
#include "sleep/marked_device.h"
#include "warmalloc/allocator.h"

namespace warmalloc::model {
namespace {

using Address = Device::Address;
using Call = SimulatedDevice::Call;
using Names = std::vector<std::string>;

constexpr std::size_t kMiB = std::size_t{1} << 20U;
constexpr std::size_t kCapacity = 1024 * kMiB;
constexpr std::array kTags = {kDefaultTag, "weights", "cache"};

// What the programs reached.
using Counts = std::map<std::string, int>;

class SleepingProgram {
 public:
  SleepingProgram(std::uint64_t seed, Counts& counts) : choices_(seed), counts_(counts) {
    SimulatedDevice::Config config{.capacity = kCapacity, .lagging = !choices_.one_in(4)};
    config.has_extents = !choices_.one_in(8);
    if (choices_.one_in(4)) config.host_capacity = 128 * kMiB;
    Options options;
    options.log_level = LogLevel::off;
    if (choices_.one_in(5)) options.strategy = choices_.among({Strategy::auto_growth, Strategy::cuda_malloc_async});
    if (choices_.one_in(4)) options.stream_waits = StreamWaits::always;
    if (choices_.one_in(4)) options.initial_reserve = 64 * kMiB;
    device_ = std::make_shared<MarkedDevice>(config);
    allocator_.emplace(device_, options);
    streams_ = {nullptr, device_->create_stream(), device_->create_stream()};
    allocator_->declare_permanent_stream(streams_[1]);
    for (const char* tag : kTags) const TagScope makes_known(*allocator_, tag);
  }

  void run() {
    for (int left = 150; left > 0 && !testing::Test::HasFailure(); --left) {
      act();
      check();
    }
    allocator_.reset();
    EXPECT_EQ(device_->violations(), Names());
    const SimulatedDevice::Usage usage = device_->usage();
    EXPECT_EQ(usage.bytes + usage.host_bytes + usage.address_bytes, 0U);
  }

 private:
  // A block, or addresses that a graph has had.
  struct Use {
    std::size_t size = 0;
    std::string tag;
    bool keeps_contents = true;
    bool is_mapped = true;
    PoolId pool = PoolId::none;
    std::optional<std::uint64_t> mark = std::nullopt;  // Empty once a sleep may have dropped the contents.
    bool is_shared = false;
  };

  static void* pointer(Address address) { return reinterpret_cast<void*>(address); }
  Stream any_stream() { return streams_.at(choices_.below(streams_.size())); }
  auto any_block() { return std::next(live_.begin(), static_cast<long>(choices_.below(live_.size()))); }

  void act() {
    switch (choices_.below(24)) {
      case 0:
      case 1: return change(true);
      case 2:
      case 3:
      case 4:
      case 5: return change(false);
      case 6: return capture();
      case 7: return release_graph();
      case 8: return allocator_->empty_cache();
      case 9: return squeeze();
      case 10: return train();
      case 11: return use_elsewhere();
      case 12: return share();
      default:
        if (choices_.one_in(3)) return free_any();
        allocate(any_size(), any_stream(), kTags.at(choices_.below(kTags.size())), !choices_.one_in(3));
    }
  }

  std::size_t any_size() { return 1 + choices_.below(choices_.among({kMiB / 16, kMiB, 8 * kMiB, 48 * kMiB})); }

  // Gives 0 if it is refused.
  Address allocate(std::size_t size, Stream stream, const std::string& tag, bool keeps, PoolId pool = PoolId::none) {
    const TagScope scope(*allocator_, tag, keeps);
    Address address = 0;
    try {
      address = reinterpret_cast<Address>(allocator_->allocate(size, stream));
    } catch (const OutOfMemory&) {
      return 0;
    } catch (const Error& error) {
      EXPECT_TRUE(error.code() == ErrorCode::asleep && asleep_.contains(tag)) << error.what();
      ++counts_["requests while asleep"];
      return 0;
    }
    EXPECT_FALSE(asleep_.contains(tag));
    EXPECT_TRUE(device_->is_backed(pointer(address), size));
    EXPECT_FALSE(device_->is_busy_elsewhere(pointer(address), size, stream));
    const auto after = live_.lower_bound(address + size);
    EXPECT_TRUE(after == live_.begin() || std::prev(after)->first + std::prev(after)->second.size <= address);
    std::erase_if(of_graphs_, [&](const auto& entry) {
      const bool overlaps = entry.first < address + size && address < entry.first + entry.second.size;
      EXPECT_TRUE(!overlaps || entry.second.pool == pool) << "a graph's addresses were handed out";
      return overlaps;
    });

    device_->launch(stream, pointer(address), size);
    for (const Address edge : {address, address + size - 1}) device_->write(edge, next_mark_);
    live_[address] = {size, tag, keeps, device_->page_at(pointer(address)).has_value(), pool, next_mark_++};
    return address;
  }

  void free(Address address) {
    auto block = live_.extract(address);
    block.mapped().is_shared = false;
    if (asleep_.contains(block.mapped().tag)) ++counts_["frees while asleep"];
    EXPECT_TRUE(allocator_->deallocate(pointer(address)));
    if (std::ranges::count(pools_, block.mapped().pool) > 0) of_graphs_.insert(std::move(block));
  }

  void free_any() {
    if (!live_.empty()) free(any_block()->first);
  }

  void use_elsewhere() {
    if (live_.empty()) return;
    const auto& [address, block] = *any_block();
    if (asleep_.contains(block.tag)) return;
    Stream stream = any_stream();
    device_->launch(stream, pointer(address), block.size);
    allocator_->record_stream(pointer(address), stream);
  }

  // A handle that waits to be opened holds the block's extents.
  void share() {
    if (live_.empty()) return;
    auto& [address, block] = *any_block();
    if (asleep_.contains(block.tag) || !block.is_mapped) return;
    static_cast<void>(allocator_->share(pointer(address)));
    block.is_shared = true;
  }

  // Enough of one step to make a plan, or to go on with it.
  void train() {
    for (int step = 0; step < 10 && !asleep_.contains(kDefaultTag); ++step) {
      std::vector<Address> blocks;
      for (std::size_t index = 0; index < 16; ++index) {
        blocks.push_back(allocate((1 + index * 5 % 7) * kMiB, nullptr, kDefaultTag, true));
      }
      std::erase(blocks, 0);
      if (!blocks.empty() && choices_.one_in(8)) blocks.pop_back();
      for (const Address address : blocks) free(address);
    }
  }

  void capture() {
    if (pools_.empty() || choices_.one_in(2)) pools_.push_back(allocator_->create_pool(PoolKind::graph));
    const std::string tag = kTags.at(choices_.below(kTags.size()));
    allocator_->begin_capture(pools_.back(), streams_[2]);
    device_->begin_capture(streams_[2]);
    for (int count = 0; count < 4; ++count) {
      const Address address = allocate(any_size(), streams_[2], tag, true, pools_.back());
      if (address != 0 && choices_.one_in(2)) free(address);
    }
    EXPECT_THROW(allocator_->sleep(), Error);
    device_->end_capture(streams_[2]);
    allocator_->end_capture(pools_.back());
  }

  void release_graph() {
    if (pools_.empty()) return;
    std::erase_if(of_graphs_, [&](const auto& entry) { return entry.second.pool == pools_.back(); });
    allocator_->release_pool(pools_.back());
    pools_.pop_back();
  }

  void squeeze() {
    device_->set_neighbour_bytes(0);
    const std::size_t free = kCapacity - device_->usage().bytes;
    if (choices_.one_in(2)) device_->set_neighbour_bytes(free - std::min(free, choices_.below(32) * kMiB));
  }

  // Sometimes a driver call fails, or another thread frees, in the middle of it.
  void change(bool to_sleep) {
    Names tags;
    for (const char* tag : kTags) {
      if (!choices_.one_in(3)) tags.emplace_back(tag);
    }
    const bool fails = choices_.one_in(4);
    const auto calls = {Call::synchronize, Call::copy_to_host, Call::copy_from_host, Call::create_extent,
                        Call::map_extent,  Call::grant_access, Call::unmap_pages,    Call::destroy_extent};
    if (fails) device_->inject({.call = choices_.among(calls), .nth = choices_.between(1, 3)});
    device_->set_hook([&](Call call) {
      if (std::ranges::count(calls, call) > 0 && choices_.one_in(16)) free_any();
    });
    const Stats before = allocator_->stats();
    try {
      to_sleep ? sleep(tags, fails) : wake(tags);
    } catch (const OutOfMemory&) {
      ++counts_[to_sleep ? "sleeps refused" : "wakes refused"];
      EXPECT_EQ(allocator_->stats().saved, before.saved);
      EXPECT_TRUE(fails || allocator_->stats().reserved <= std::max(before.reserved, before.reserve_floor));
    } catch (const Error& error) {
      EXPECT_TRUE(fails) << error.what();
      ++counts_["driver failures"];
    }
    device_->set_hook(nullptr);
    device_->clear_failures();
  }

  void sleep(const Names& tags, bool may_fail) {
    const bool has_plan = allocator_->stats().phase == Phase::planned;
    std::set<std::string> with_pins;
    for (const auto& [address, use] : live_) {
      if (use.is_shared) with_pins.insert(use.tag);
    }
    const SleepReport report = allocator_->sleep(tags);
    asleep_.insert(tags.begin(), tags.end());
    ++counts_[has_plan ? "sleeps with a plan" : "sleeps without a plan"];
    std::size_t unreleased = 0;
    for (const Unreleased& part : report.unreleased) unreleased += part.size;
    if (tags.size() == kTags.size()) {
      EXPECT_EQ(unreleased, device_->usage().bytes);
    }
    for (auto* uses : {&live_, &of_graphs_}) {
      for (auto& [address, use] : *uses) {
        if (std::ranges::count(tags, use.tag) == 0 || !use.is_mapped) continue;
        counts_["shared blocks kept awake"] += use.is_shared ? 1 : 0;
        if (use.is_shared) continue;
        EXPECT_TRUE(may_fail || with_pins.contains(use.tag) || !device_->is_backed(pointer(address), 1))
            << "a block has not gone to sleep";
        if (!use.keeps_contents) use.mark.reset();
      }
    }
  }

  void wake(const Names& tags) {
    allocator_->wake(tags);
    for (const std::string& tag : tags) counts_["tags woken"] += static_cast<int>(asleep_.erase(tag));
    if (!tags.empty()) asleep_.erase(kDefaultTag);
  }

  void check() {
    allocator_->check_invariants();
    EXPECT_EQ(device_->violations(), Names());
    const Stats stats = allocator_->stats();
    EXPECT_EQ(stats.reserved, device_->usage().bytes);
    EXPECT_EQ(stats.saved, device_->usage().host_bytes);
    EXPECT_TRUE(!asleep_.empty() || stats.saved + stats.asleep == 0);
    for (const auto* uses : {&live_, &of_graphs_}) {
      for (const auto& [address, use] : *uses) {
        if (asleep_.contains(use.tag) && use.is_mapped && !use.is_shared) continue;
        ASSERT_TRUE(device_->is_backed(pointer(address), use.size));
        if (!use.mark) continue;
        ASSERT_EQ(device_->read(address), use.mark);
        ASSERT_EQ(device_->read(address + use.size - 1), use.mark);
      }
    }
  }

  Choices choices_;
  Counts& counts_;
  std::shared_ptr<MarkedDevice> device_;
  std::optional<Allocator> allocator_;
  std::array<Stream, 3> streams_{};
  std::map<Address, Use> live_;
  std::map<Address, Use> of_graphs_;  // Freed, but a graph may still read them.
  std::vector<PoolId> pools_;
  std::set<std::string> asleep_;
  std::uint64_t next_mark_ = 1;
};

TEST(RandomPrograms, NothingIsLostWhileTagsSleepAndWake) {
  Counts counts;
  for (std::uint64_t seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    SleepingProgram(seed, counts).run();
  }
  for (const char* event :
       {"sleeps with a plan", "sleeps without a plan", "tags woken", "sleeps refused", "wakes refused",
        "driver failures", "requests while asleep", "frees while asleep", "shared blocks kept awake"}) {
    EXPECT_GT(counts[event], 2) << event;
  }
}

}  // namespace
}  // namespace warmalloc::model
