// A framework's library, which sends warmalloc's log to a logger of its own.
#include <absl/strings/str_cat.h>
#include <warmalloc/warmalloc.h>

#include <iostream>

static_assert(WARMALLOC_VERSION >= 200);

extern "C" void free_twice() {
  warmalloc::set_log_handler(
      [](warmalloc::LogLevel, const char* message) { std::cout << absl::StrCat("framework: ", message) << std::endl; });
  void* block = warmalloc::allocator().allocate(1);
  warmalloc::deallocate(block);
  warmalloc::deallocate(block);
}
