// Long and adversarial jobs, for the heuristics that the shipped traces are too short or too tame to need.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "support/units.h"
#include "warmalloc/replay.h"
#include "warmalloc/trace.h"

namespace warmalloc::bench {

struct Job {
  std::string name;
  Trace trace;
  std::size_t lag = ReplaySettings::kUsualLag;
};

class Script {
 public:
  using Kind = TraceEvent::Kind;
  static constexpr std::size_t kMiB = internal::kMiB;

  std::uint32_t allocate(std::size_t bytes) {
    const auto slot = static_cast<std::uint32_t>(trace_.slots++);
    trace_.events.push_back({.bytes = bytes, .slot = slot, .stream = stream_});
    return slot;
  }
  void free(std::uint32_t slot) { trace_.events.push_back({.slot = slot, .kind = Kind::free}); }
  void switch_to(std::uint32_t stream) {
    stream_ = stream;
    trace_.streams = std::max<std::size_t>(trace_.streams, stream + 1);
  }

  // Best fit leaves gaps between the activations that the large blocks at the peak do not fit into.
  void pass(std::size_t batch, std::size_t extra_bytes = 0) {
    std::vector<std::uint32_t> activations;
    for (std::size_t layer = 0; layer < 48; ++layer) {
      const std::uint32_t scratch = allocate(batch * 4 * kMiB + layer % 5 * kMiB);
      activations.push_back(allocate(batch * 6 * kMiB));
      free(scratch);
      if (extra_bytes != 0 && layer == 8) free(allocate(extra_bytes));
    }
    const std::uint32_t logits = allocate(batch * 40 * kMiB);
    activations.push_back(allocate(batch * 80 * kMiB));
    free(logits);
    free(allocate(batch * 60 * kMiB));
    for (; !activations.empty(); activations.pop_back()) free(activations.back());
  }

  // Warmup ends after the third.
  void end_step() {
    trace_.events.push_back({.kind = Kind::step});
    if (++steps_ == 3) trace_.events.push_back({.kind = Kind::warmup_off});
  }

  void steps(int count, std::size_t batch) {
    for (int index = 0; index < count; ++index) {
      pass(batch);
      end_step();
    }
  }

  Job finish(std::string name) { return {std::move(name), std::exchange(trace_, {})}; }

 private:
  Trace trace_;
  std::uint32_t stream_ = 0;
  int steps_ = 0;
};

// Four threads serve calls side by side, each on a stream of its own. `size_of` gives a call's size on a stream.
template <class SizeOf>
Job threads_of_a_server(std::string name, std::size_t lag, const SizeOf& size_of) {
  constexpr std::size_t kLayers = 12;
  struct Call {
    std::size_t size = 0;
    std::vector<std::uint32_t> cache;
  };
  std::array<Call, 4> calls;
  Script script;
  std::mt19937 random(1);
  for (int turn = 1; turn <= 8000; ++turn) {
    const std::uint32_t thread = random() % calls.size();
    Call& call = calls[thread];
    script.switch_to(1 + thread);
    if (call.cache.empty()) call.size = size_of(thread, random);
    const std::uint32_t hidden = script.allocate(4 * call.size);
    call.cache.push_back(script.allocate(call.size));
    script.free(script.allocate(3 * call.size));
    script.free(hidden);
    if (call.cache.size() == kLayers) {
      for (const std::uint32_t slot : std::exchange(call.cache, {})) script.free(slot);
    }
    if (turn % 200 == 0) script.end_step();
  }
  Job job = script.finish(std::move(name));
  job.lag = lag;
  return job;
}

inline Job threads_that_repeat_a_call(std::size_t lag) {
  return threads_of_a_server("threads that each repeat a call", lag,
                             [](std::size_t thread, std::mt19937&) { return (40 + 7 * thread) * Script::kMiB; });
}

inline Job threads_with_calls_of_any_size(std::size_t lag) {
  return threads_of_a_server("threads with calls of any size", lag,
                             [](std::size_t, std::mt19937& random) { return (4 + random() % 60) * Script::kMiB; });
}

inline Job threads_with_a_rare_large_call(std::size_t lag) {
  return threads_of_a_server("threads with a large call now and then", lag, [](std::size_t, std::mt19937& random) {
    return (random() % 32 == 0 ? 96 + random() % 32 : 4 + random() % 12) * Script::kMiB;
  });
}

inline std::vector<Job> generated_jobs() {
  constexpr std::size_t kMiB = Script::kMiB;
  std::vector<Job> jobs;

  Script epochs;
  for (int epoch = 0; epoch < 6; ++epoch) {
    epochs.steps(12, 16);
    epochs.steps(24, 9);
  }
  jobs.push_back(epochs.finish("long evaluations"));

  Script growth;
  growth.steps(8, 16);
  growth.steps(40, 24);
  jobs.push_back(growth.finish("a batch that grows for good"));

  // Each batch is as long as its longest sample, up to a limit that one in eight reaches.
  Script lengths;
  std::mt19937 random(1);
  for (int layer = 0; layer < 40; ++layer) lengths.allocate(256 * kMiB);
  for (int step = 0; step < 300; ++step) lengths.steps(1, std::min<std::size_t>(64, 8 + random() % 64));
  jobs.push_back(lengths.finish("batches of random length"));

  // Gradient buckets are rebuilt early in the second step.
  Script buckets;
  for (std::size_t step = 0; step < 10; ++step) {
    buckets.pass(16, step < 2 ? (25 + step) * kMiB : 0);
    buckets.end_step();
  }
  jobs.push_back(buckets.finish("first steps that differ"));

  // It goes through many equal parameters, one at a time.
  Script optimizer;
  for (int step = 0; step < 10; ++step) {
    optimizer.pass(16);
    for (int parameter = 0; parameter < 150; ++parameter) {
      const std::uint32_t update = optimizer.allocate(12 * kMiB);
      optimizer.free(optimizer.allocate(12 * kMiB + 512));
      optimizer.free(update);
    }
    optimizer.end_step();
  }
  jobs.push_back(optimizer.finish("an optimizer's long loop"));

  Script outputs;
  std::uint32_t output = outputs.allocate(1024 * kMiB);
  for (int step = 0; step < 12; ++step) {
    const std::uint32_t next = outputs.allocate(1024 * kMiB);
    outputs.pass(16);
    outputs.free(std::exchange(output, next));
    outputs.end_step();
  }
  jobs.push_back(outputs.finish("an output that is kept"));

  Script model;
  for (int layer = 0; layer < 160; ++layer) model.allocate(256 * kMiB);
  model.steps(8, 4);
  jobs.push_back(model.finish("a large model"));

  Script scalars;
  std::vector<std::uint32_t> temporaries;
  for (int index = 0; index < 2048; ++index) {
    temporaries.push_back(scalars.allocate(1000 * 1024));
    scalars.allocate(512);
  }
  for (const std::uint32_t slot : temporaries) scalars.free(slot);
  scalars.allocate(2048 * kMiB);
  jobs.push_back(scalars.finish("scalars that are kept"));

  // PyTorch hands out 32 streams in turn.
  Script calls;
  for (std::uint32_t call = 0; call < 80; ++call) {
    calls.switch_to(1 + call % 32);
    for (int layer = 0; layer < 48; ++layer) {
      const std::uint32_t input = calls.allocate(128 * kMiB);
      const std::uint32_t hidden = calls.allocate(512 * kMiB);
      calls.free(calls.allocate(256 * kMiB));
      calls.free(input);
      calls.free(hidden);
    }
    calls.end_step();
  }
  jobs.push_back(calls.finish("a fresh stream for each call"));
  jobs.back().lag = 0;

  jobs.push_back(threads_that_repeat_a_call(16));
  jobs.push_back(threads_with_calls_of_any_size(64));
  jobs.push_back(threads_with_a_rare_large_call(256));
  return jobs;
}

}  // namespace warmalloc::bench
