// The blocks that this allocator has shared.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "features/sharing/server.h"
#include "strategy/context.h"
#include "support/lock.h"

namespace warmalloc::internal {

// A block is *out* while a process has it open, and while any of its handles has yet to be opened for the first time.
// Meanwhile its extents are held. If it is freed while it is open, it stays pending until it is closed.
class Exports {
 public:
  // Throws if the block's tag is asleep, or on its way into or out of a sleep.
  using RequireAwake = std::function<void(const Block&)>;

  Exports(Context& context, Lock& lock, RequireAwake require_awake)
      : context_(context), lock_(lock), require_awake_(std::move(require_awake)) {}

  // These three are called without the lock. The first returns the server's name.
  SocketName start();
  void stop() noexcept;
  bool is_named(const SocketName& name);

  // The server's thread calls these three, without the lock. What the first two throw goes to the importer.
  void open(const Inquiry& request, Reply& reply);
  Descriptor export_extent(Address block, Address within, Reply& reply);
  void close(Address block) noexcept;

  // The rest is called with the lock held. The server has been started.
  Claim share(Block* block, const SocketName& server);
  // Once the block is open nowhere, its handle opens nothing.
  void note_freed(Address block) noexcept;
  void check() const;

 private:
  struct Entry {
    Block* block = nullptr;
    Secret secret{};
    Range place;  // Its chunk, or its range of addresses.
    bool is_chunk = false;
    bool is_freed = false;
    bool is_held = false;
    std::size_t leases = 0;
    absl::flat_hash_set<std::uint64_t> unopened{};  // The numbers of the handles that are on their way.
  };

  void require_exportable(const Block& block) const;
  void update(Entry& entry) noexcept;

  Context& context_;
  Driver& driver_ = context_.memory.driver;
  Lock& lock_;
  RequireAwake require_awake_;
  absl::flat_hash_map<Address, Entry> entries_;
  std::uint64_t last_handle_ = 0;
  std::mutex server_mutex_;
  std::unique_ptr<Server> server_;
};

}  // namespace warmalloc::internal
