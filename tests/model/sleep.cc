#include "model/sleep.h"

#include <ctime>

// NOLINTBEGIN: the linker's names for --wrap=nanosleep
extern "C" int __real_nanosleep(const timespec* time, timespec* left);

extern "C" int __wrap_nanosleep(const timespec* time, timespec* left) {
  if (!warmalloc::model::in_place_of_sleep) return __real_nanosleep(time, left);
  warmalloc::model::in_place_of_sleep();
  return 0;
}
// NOLINTEND
