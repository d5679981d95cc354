/* What a test tells its partner process to do, and what comes back. */
#pragma once

/* NOLINTBEGIN(modernize-*,readability-identifier-naming): this is C. */
#include "warmalloc/c_api.h"

enum verb {
  MAKE_AND_SHARE, /* `size` bytes, with `value` in the first and the last. */
  FREE_BLOCK,
  OPEN_HANDLE,
  CLOSE_BLOCK,
  READ_BYTE,
  WRITE_BYTE,
  FORK_IDLE_CHILD, /* It lives until the test closes the line. */
  BECOME_USER,
  LIMIT_DESCRIPTORS,
  FORBID_PTRACE,
  EXIT_NOW
};

/* The partner sends each order back, with the results filled in. */
struct order {
  enum verb verb;
  char* pointer;
  size_t size;
  int value;
  int status;
  warmalloc_shared_handle handle;
  char error[256];
};
/* NOLINTEND(modernize-*,readability-identifier-naming) */
