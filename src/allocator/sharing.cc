// The allocator's part in sharing blocks between processes. The rest is in src/sharing.
#include "absl/strings/str_format.h"
#include "allocator/core.h"

namespace warmalloc {
namespace internal {

SharedHandle Core::share(const void* pointer) {
  require_device();
  const SocketName name = exports_.start();
  const Locked locked(lock_);
  Block* block = live_.find(reinterpret_cast<Address>(pointer));
  if (block == nullptr) {
    throw Error(ErrorCode::invalid_pointer,
                absl::StrFormat("cannot share %p: it has been freed, or is not a block of device %d's allocator",
                                pointer, driver_.info().ordinal));
  }
  return to_handle({.exporter = name, .block = block->address, .secret = exports_.share(block)});
}

SharedBlock Core::open_shared(const SharedHandle& handle) {
  const Claim claim = to_claim(handle);
  require_device();
  return imports_.open(claim, exports_.is_named(claim.exporter));
}

bool Core::release_shared(void* pointer) noexcept { return imports_.close(reinterpret_cast<Address>(pointer)); }

bool Core::close_shared(void* pointer) noexcept {
  if (pointer == nullptr || release_shared(pointer)) return true;
  context_.log.write(LogLevel::error, "cannot close %p: it is not a shared block that is open on device %d", pointer,
                     driver_.info().ordinal);
  return false;
}

void Core::finish_closing(Lock& lock) noexcept {
  if (imports_.is_behind()) unlocked(lock, [&] { imports_.catch_up(); });
}

}  // namespace internal

SharedHandle Allocator::share(const void* pointer) { return core_->share(pointer); }
SharedBlock Allocator::open_shared(const SharedHandle& handle) { return core_->open_shared(handle); }
bool Allocator::close_shared(void* pointer) noexcept { return core_->close_shared(pointer); }

}  // namespace warmalloc
