/* A C program as it was compiled for version 0.1. It carries that version's declarations in place of today's header,
 * so it passes only while the binary interface holds. */
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct stats {
  uint64_t allocated, reserved, max_allocated, max_reserved, requested, pending, on_host, max_requested, max_on_host;
  uint64_t max_allocated_in_warmup, max_allocated_after_warmup, max_reserved_in_warmup, max_reserved_after_warmup;
  uint64_t limit, reserve_floor, address_space, allocations, frees, driver_calls, waits, out_of_memory_errors;
  uint64_t large_requests, planned_requests, pages_moved, plans_made;
  double plan_share;
  const char* strategy;
  const char* phase;
  char no_plan_reason[256];
};

struct memory_info {
  uint64_t total, used, free, outside, device_total;
};

int warmalloc_malloc(void** ptr, size_t bytes, int device, void* stream);
int warmalloc_free(void* ptr);
int warmalloc_record_stream(void* ptr, void* stream);
int warmalloc_set_warmup(int on);
int warmalloc_empty_cache(void);
const char* warmalloc_last_error(void);
int warmalloc_set_flag(const char* name, const char* value);
int warmalloc_reserve(size_t bytes, int device);
int warmalloc_declare_permanent_stream(int device, void* stream);
int warmalloc_retire_stream(int device, void* stream);
int warmalloc_get_stats(struct stats* out, size_t size, int device);
int warmalloc_reset_peak_stats(int device);
int warmalloc_get_memory_info(struct memory_info* out, size_t size, int device);

#define MIB ((uint64_t)1 << 20)
#define CHECK(condition) check((condition), #condition, __LINE__)

static void check(int holds, const char* text, int line) {
  if (holds) return;
  fprintf(stderr, "program.c:%d: %s is false. Last error: %s\n", line, text, warmalloc_last_error());
  exit(1);
}

int main(void) {
  struct {
    struct stats stats;
    uint64_t after;
  } out = {.after = 12345};
  struct memory_info info;
  void* block = NULL;
  void* refused = NULL;

  CHECK(warmalloc_set_flag("FLAGS_warmalloc_device", "simulated") == 0);
  CHECK(warmalloc_set_flag("FLAGS_gpu_memory_limit_mb", "64") == 0);
  CHECK(warmalloc_declare_permanent_stream(0, NULL) == 0 && warmalloc_reserve(16 * MIB, 0) == 0);
  CHECK(warmalloc_malloc(&block, 1000, 0, NULL) == 0 && warmalloc_record_stream(block, NULL) == 0);
  CHECK(warmalloc_malloc(&refused, 128 * MIB, 0, NULL) == 1 && refused == NULL && *warmalloc_last_error() != 0);
  CHECK(warmalloc_set_flag("FLAGS_gpu_memory_limit_mb", "32") == 4);

  CHECK(warmalloc_get_stats(&out.stats, sizeof out.stats, 0) == 0 && out.after == 12345);
  CHECK(out.stats.allocated == 1024 && out.stats.requested == 1000 && out.stats.max_requested == 1000);
  CHECK(out.stats.limit == 64 * MIB && out.stats.reserve_floor == 16 * MIB && out.stats.reserved >= 16 * MIB);
  CHECK(out.stats.allocations == 1 && out.stats.frees == 0 && out.stats.out_of_memory_errors == 1);
  CHECK(strcmp(out.stats.strategy, "planned") == 0 && strcmp(out.stats.phase, "warmup") == 0);
  CHECK(warmalloc_get_memory_info(&info, sizeof info, 0) == 0);
  CHECK(info.total == 64 * MIB && info.used == out.stats.reserved && info.device_total == 80 * 1024 * MIB);

  CHECK(warmalloc_free(block) == 0);
  CHECK(warmalloc_free(block) == 3);
  CHECK(warmalloc_set_warmup(0) == 0 && warmalloc_reserve(0, 0) == 0 && warmalloc_empty_cache() == 0);
  CHECK(warmalloc_retire_stream(0, NULL) == 0 && warmalloc_reset_peak_stats(0) == 0);
  CHECK(warmalloc_get_stats(&out.stats, sizeof out.stats, 0) == 0 && out.stats.max_reserved == 0);
  return 0;
}
