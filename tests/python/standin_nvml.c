// A stand-in for NVML with two GPUs and known samples, and for the CUDA driver calls that name them.
// CUDA lists them in the opposite order. STANDIN_NVML names a fault:
//   no_driver, no_gpus, old_driver (no second version of the memory query), unreachable (GPU 0, from the start),
//   unsupported (GPU 1's utilisation), flaky (the same, once), lost (GPU 0 after two samples, which renumbers GPU 1).
// At its seventh sample GPU 1 creates the file "sampled". With CUDA_VISIBLE_DEVICES set, CUDA sees GPU 1 alone.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kNotSupported = 3, kNotFound = 6, kNoDriver = 9, kTimeout = 10, kNoFunction = 13, kLost = 15, kSamples = 6 };

typedef struct {
  const char* name;
  const char* uuid;
  unsigned char uuid_byte;
  unsigned utilisation[kSamples];
  uint64_t used_gib[kSamples];
  uint64_t total_gib;
  unsigned samples;
} Gpu;

static Gpu gpus[] = {
    {"Stand-in A",
     "GPU-aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa",
     0xaa,
     {10, 90, 20, 20, 60, 40},
     {1, 2, 9, 4, 5, 3},
     80,
     0},
    {"Stand-in B",
     "GPU-bbbbbbbb-bbbb-bbbb-bbbb-bbbbbbbbbbbb",
     0xbb,
     {99, 99, 0, 99, 99, 99},
     {7, 7, 7, 7, 7, 7},
     24,
     0},
};

static int fault(const char* name) { return getenv("STANDIN_NVML") && strcmp(getenv("STANDIN_NVML"), name) == 0; }
static int first_is_gone(void) { return fault("lost") && gpus[0].samples >= 2; }
static int copy_text(char* to, unsigned capacity, const char* text) { return snprintf(to, capacity, "%s", text) < 0; }

int nvmlInitWithFlags(unsigned flags) { return fault("no_driver") ? kNoDriver : 0; }
int nvmlShutdown(void) { return 0; }
const char* nvmlErrorString(int code) { return "error"; }
int nvmlSystemGetDriverVersion(char* to, unsigned capacity) { return copy_text(to, capacity, "580.12.34"); }
int nvmlDeviceGetName(Gpu* gpu, char* to, unsigned capacity) { return copy_text(to, capacity, gpu->name); }
int nvmlDeviceGetUUID(Gpu* gpu, char* to, unsigned capacity) { return copy_text(to, capacity, gpu->uuid); }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = fault("no_gpus") ? 0 : 2 - first_is_gone();
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu** gpu) {
  index += first_is_gone();
  if (index > 1) return kNotFound;
  *gpu = &gpus[index];
  return index == 0 && fault("unreachable") ? kLost : 0;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, Gpu** gpu) {
  *gpu = &gpus[strcmp(uuid, gpus[0].uuid) != 0];
  return *gpu == &gpus[0] && first_is_gone() ? kLost : 0;
}

int nvmlDeviceGetUtilizationRates(Gpu* gpu, unsigned rates[2]) {
  rates[0] = gpu->utilisation[gpu->samples % kSamples];
  rates[1] = 1;
  if (gpu == &gpus[1] && fault("unsupported")) return kNotSupported;
  return gpu == &gpus[1] && fault("flaky") && gpu->samples == 2 ? kTimeout : 0;
}

// The memory query ends a sample.
static void read_memory(Gpu* gpu, uint64_t* total, uint64_t* used) {
  *total = gpu->total_gib << 30;
  *used = gpu->used_gib[gpu->samples++ % kSamples] << 30;
  if (gpu == &gpus[1] && gpu->samples == kSamples + 1) fclose(fopen("sampled", "w"));
}

int nvmlDeviceGetMemoryInfo(Gpu* gpu, uint64_t total_free_used[3]) {
  read_memory(gpu, &total_free_used[0], &total_free_used[2]);
  return 0;
}

int nvmlDeviceGetMemoryInfo_v2(Gpu* gpu, uint64_t version_total_reserved_free_used[5]) {
  if (fault("old_driver")) return kNoFunction;
  read_memory(gpu, &version_total_reserved_free_used[1], &version_total_reserved_free_used[4]);
  return 0;
}

int cuInit(unsigned flags) { return 0; }

int cuDeviceGetCount(int* count) {
  *count = getenv("CUDA_VISIBLE_DEVICES") ? 1 : 2;
  return 0;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = 1 - ordinal;
  return 0;
}

int cuDeviceGetUuid(unsigned char uuid[16], int device) {
  memset(uuid, gpus[device].uuid_byte, 16);
  return 0;
}
