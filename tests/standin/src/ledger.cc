// The machine itself: its lock, its ledger, injected failures, and the hooks of nullgpu.h.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "machine.h"
#include "nullgpu.h"

namespace nullgpu {
namespace {

std::string to_json(const Usage& usage) {
  return "\"current_bytes\": " + std::to_string(usage.current) + ", \"peak_bytes\": " + std::to_string(usage.peak);
}

template <class Items, class Format>
std::string joined(const Items& items, Format format) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ", ") + format(item);
  return text;
}

__attribute__((destructor)) void write_ledger_at_exit() {
  const char* pattern = std::getenv("NULLGPU_LEDGER");
  // Child processes inherit the variable; those that never touched the GPU write nothing.
  if (!pattern || !*pattern || !Locked()->was_used()) return;
  std::string path = pattern;
  if (const auto at = path.find("%p"); at != path.npos) path.replace(at, 2, std::to_string(getpid()));
  std::FILE* file = std::fopen(path.c_str(), "w");
  if (!file) return std::perror(("nullgpu: " + path).c_str());
  std::fprintf(file, "%s\n", Locked()->ledger().c_str());
  std::fclose(file);
}

std::recursive_mutex machine_mutex;

}  // namespace

Locked::Locked() : lock_(machine_mutex) {}

Machine* Locked::operator->() const {
  // Never destroyed: programs free device memory from their own static destructors.
  static Machine* const machine = new Machine;
  return machine;
}

Machine::Machine() : devices_(device_count()), neighbours_(device_count()) {
  for (int device = 0; device < device_count(); ++device) pools_[default_pool(device)].device = device;
}

CUresult Machine::begin_call(const char* name) {
  ++calls_[name];
  use_current_context();
  if (fault_) return fault_;
  if (failure_.times == 0 || (!failure_.name.empty() && failure_.name != name)) return CUDA_SUCCESS;
  if (failure_.nth > 1) {
    --failure_.nth;
    return CUDA_SUCCESS;
  }
  if (failure_.times > 0) --failure_.times;
  return failure_.error;
}

void Machine::count_work(const char* kind, std::size_t bytes) {
  Tally& tally = work_[kind];
  ++tally.handles;
  tally.bytes += bytes;
}

void Machine::reset_peak() {
  for (Usage& usage : devices_) usage.peak = usage.current;
  total_.peak = total_.current;
  host_.peak = host_.current;
}

std::string Machine::ledger() const {
  const auto quoted = [](const std::string& name) { return '"' + name + '"'; };
  const auto count = [&](const auto& entry) { return quoted(entry.first) + ": " + std::to_string(entry.second); };
  const auto object = [](const Usage& usage) { return "{" + to_json(usage) + "}"; };
  const auto tally = [&](const auto& entry) {
    return quoted(entry.first) + ": {\"handles\": " + std::to_string(entry.second.handles) +
           ", \"bytes\": " + std::to_string(entry.second.bytes) + "}";
  };
  return "{" + to_json(total_) + ", \"work\": {" + joined(work_, tally) + "}, \"order\": {" + joined(order_, count) +
         "}, \"devices\": [" + joined(devices_, object) + "], \"pinned_host\": " + object(host_) +
         ", \"events\": " + std::to_string(events_.size()) + ", \"calls\": {" + joined(calls_, count) +
         "}, \"failures\": {" + joined(failures_, count) + "}, \"stubs_called\": [" + joined(stubs_, quoted) + "]}";
}

}  // namespace nullgpu

extern "C" {

const char* nullgpu_ledger() {
  thread_local std::string text;
  text = nullgpu::Locked()->ledger();
  return text.c_str();
}

void nullgpu_reset_peak() { nullgpu::Locked()->reset_peak(); }

void nullgpu_fail(const char* function, long nth, long times, int error) {
  nullgpu::Locked()->set_failure({function ? function : "", nth, times, CUresult(error)});
}

int nullgpu_set_neighbour(int device, size_t bytes) { return nullgpu::Locked()->set_neighbour(device, bytes); }
void nullgpu_set_lag(int milliseconds) { nullgpu::Locked()->set_lag(milliseconds); }
unsigned long long nullgpu_take_used_devices() { return nullgpu::used_devices.exchange(0); }
int nullgpu_take_fault() { return nullgpu::Locked()->take_fault(); }

int nullgpu_can_access(int device, const void* pointer, size_t bytes) {
  return nullgpu::Locked()->can_access(device, nullgpu::Address(pointer), bytes);
}

void nullgpu_note_stub(const char* name) { nullgpu::Locked()->note_stub(name); }

}  // extern "C"
