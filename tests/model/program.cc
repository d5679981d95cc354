#include "model/program.h"

#include <functional>
#include <queue>
#include <utility>
#include <vector>

#include "model/model.h"
#include "model/step.h"

namespace warmalloc::model {
namespace {

Setup choose_setup(Strategy strategy, Choices& choices) {
  Setup setup;
  SimulatedDevice::Config& device = setup.device;
  device.capacity = choices.among<std::size_t>({2048, 2048, 512, 256, 128}) * kMiB;
  device.lagging = !choices.one_in(6);
  device.pool_granularity = choices.among<std::size_t>({32, 2}) * kMiB;
  if (choices.one_in(8)) device.page_size = choices.among<std::size_t>({kMiB / 2, 4 * kMiB, 0});

  Options& options = setup.options;
  options.strategy = strategy;
  options.log_level = LogLevel::off;
  options.alignment = choices.among<std::size_t>({256, 512});
  options.page_moves = !choices.one_in(8);
  options.free_idle_chunk = choices.one_in(8);
  options.free_when_no_cache_hit = choices.one_in(8);
  if (choices.one_in(4)) options.chunk_size = choices.between(1, 32) * kMiB;
  if (choices.one_in(4)) options.memory_limit = choices.between(64, 320) * kMiB;
  if (choices.one_in(8)) options.headroom = choices.between(1, 32) * kMiB;
  if (choices.one_in(8)) options.initial_reserve = choices.between(1, 32) * kMiB;
  if (strategy == Strategy::planned && device.page_size != 0 && choices.one_in(8)) options.memory_scaling = 2;
  return setup;
}

// Alternates bursts of unrelated operations with rounds of a step, which it follows, bends and replaces.
class Program {
 public:
  Program(const Setup& setup, Choices& choices, Coverage& coverage, std::FILE* log)
      : choices_(choices), capacity_(setup.device.capacity), model_(setup, coverage, log) {}

  std::string run() {
    injects_failures_ = choices_.one_in(5);
    if (choices_.one_in(4)) model_.interleave([this] { act_as_other_thread(); });
    if (choices_.one_in(4)) model_.on_out_of_memory([this] { return free_loose_block(); });
    step_ = choose_step(choices_);
    for (std::size_t episodes = choices_.between(4, 40); episodes > 0 && running(); --episodes) {
      run_episode();
      // Not always: a listing takes `planned` off its fast path.
      if (choices_.one_in(2)) model_.check_listing();
    }
    model_.clear_failures();
    if (model_.failure().empty()) model_.close(!choices_.one_in(4));
    return model_.failure();
  }

 private:
  using Death = std::pair<std::size_t, Address>;

  bool running() const { return model_.failure().empty() && !choices_.exhausted(); }
  std::size_t any_stream() { return choices_.one_in(2) ? choices_.below(kStreams) : 0; }

  void run_episode() {
    switch (choices_.below(16)) {
      case 10: return capture();
      case 11:
      case 12: return burst(choices_.between(1, 150));
      case 13: return free_everything();
      case 14: step_ = choose_step(choices_); return train();
      case 15: step_[choices_.below(step_.size())].bytes = choose_size(choices_); return train();
      default: return train();
    }
  }

  // Enough faithful rounds to make or rejoin a plan, then some that deviate.
  void train() {
    const std::size_t rounds = 2 + choices_.between(1, 10) * 64 / step_.size();
    const std::size_t warmup_rounds = choices_.one_in(2) ? choices_.below(4) : rounds;
    const bool synchronizes = choices_.one_in(2);
    for (std::size_t round = 0; round < rounds && model_.failure().empty(); ++round) {
      if (round == warmup_rounds) model_.set_warmup(false);
      for (const Request& request : step_) serve(request);
      if (synchronizes) model_.finish_all();
    }
    for (std::size_t left = choices_.below(3); left > 0 && running(); --left) run_deviating_round();
    if (choices_.one_in(2)) model_.finish_all();
  }

  void run_deviating_round() {
    for (std::size_t index = 0; index < step_.size() && running(); ++index) {
      Request request = step_[index];
      if (!choices_.one_in(1 + step_.size() / 3)) {
        serve(request);
        continue;
      }
      switch (choices_.below(12)) {
        case 0:
        case 1: request.lifetime += choices_.between(1, 3 * step_.size()); break;
        case 2: request.lifetime = 1; break;
        case 3: request.bytes = choose_size(choices_); break;
        case 4: request.bytes += 512 * choices_.below(3) - (request.bytes > 512 ? 512 : 0); break;
        case 5: request.stream = choices_.below(kStreams); break;
        case 6: request.recorded_stream = choices_.below(kStreams); break;
        case 7: keep(model_.allocate(request.bytes, request.stream)); continue;
        case 8: index += choices_.below(step_.size()); continue;
        case 9:
          for (const Request& extra : choose_step(choices_)) serve(extra);
          break;
        default: burst(choices_.between(1, 4));
      }
      serve(request);
    }
  }

  void serve(const Request& request) {
    if (const Address address = model_.allocate(request.bytes, request.stream); address != 0) {
      if (request.recorded_stream) model_.record_stream(address, *request.recorded_stream);
      deaths_.emplace(clock_ + request.lifetime, address);
    }
    ++clock_;
    while (!deaths_.empty() && deaths_.top().first <= clock_) free_next_due();
  }

  void free_next_due() {
    last_freed_ = deaths_.top().second;
    deaths_.pop();
    model_.deallocate(last_freed_);
  }

  void capture() {
    const std::size_t stream = choices_.between(1, kStreams - 1);
    model_.begin_capture(StreamSet(choices_.one_in(3) ? choices_.below(1U << kStreams) : 0).set(stream),
                         choices_.one_in(3));
    if (choices_.one_in(3)) {
      for (Request request : step_) {
        request.stream = stream;
        serve(request);
      }
    }
    for (std::size_t left = choices_.between(1, 30); left > 0 && running(); --left) {
      if (choices_.one_in(3)) keep(model_.allocate(choose_size(choices_), stream));
      burst(1);
    }
    model_.end_capture();
    if (choices_.one_in(2)) model_.release_oldest_pool();
  }

  void free_everything() {
    while (!deaths_.empty()) free_next_due();
    while (free_loose_block()) {
    }
    if (choices_.one_in(2)) model_.empty_cache(0);
    // Whatever the cache looks like now, nearly all of the memory is to be had in one piece.
    if (choices_.one_in(2)) keep(model_.allocate(choices_.between(48, 256) * kMiB, any_stream()));
    free_loose_block();
  }

  void burst(std::size_t operations) {
    for (; operations > 0 && running(); --operations) {
      const std::size_t kind = choices_.below(16);
      if (kind < 12) {
        use_blocks();
      } else if (kind < 15) {
        use_streams();
      } else {
        change_conditions();
      }
    }
  }

  void use_blocks() {
    const std::size_t kind = choices_.below(16);
    if (kind < 7 || loose_.empty()) {
      const std::size_t bytes = choices_.one_in(64) ? choices_.below(40) * 4 * kMiB : choose_size(choices_);
      keep(model_.allocate(bytes, any_stream()));
    } else if (kind < 14) {
      free_loose_block();
    } else {
      const Address address = loose_[choices_.below(loose_.size())];
      model_.record_stream(address, choices_.below(kStreams));
    }
  }

  void use_streams() {
    const std::size_t stream = choices_.below(kStreams);
    switch (choices_.below(12)) {
      case 6: return model_.finish_all();
      case 7:
      case 8: return model_.replace_stream(stream, choices_.one_in(3));
      case 9: return model_.declare_permanent(stream);
      case 10:
      case 11: return model_.block_stream(stream, choices_.one_in(3));
      default: return model_.finish_stream(stream);
    }
  }

  void change_conditions() {
    switch (choices_.below(14)) {
      case 0: return model_.empty_cache(0);
      case 1: return model_.empty_cache(choices_.below(128) * kMiB);
      case 2: return model_.set_warmup(choices_.one_in(2));
      case 3: return model_.set_limit(choices_.one_in(3) ? choices_.between(32, 400) * kMiB : 0);
      case 4: return model_.reserve(choices_.one_in(2) ? choices_.between(1, 160) * kMiB : 0);
      case 5: return model_.set_neighbour_bytes(choices_.one_in(2) ? capacity_ / 8 * choices_.below(8) : 0);
      case 6: return model_.reset_peak_stats();
      case 7: return model_.release_oldest_pool();
      case 8: return model_.misuse(last_freed_);
      case 9:
        return model_.misuse((deaths_.empty() ? 0 : deaths_.top().second) + choices_.among<Address>({256, 1, kMiB}));
      case 10: return model_.enable_peer();
      default:
        if (injects_failures_) inject_failure();
    }
  }

  // Calls that give something back are left to the sweep in tests/safety: when they fail, a leak is no fault.
  void inject_failure() {
    model_.inject({
        .call =
            choices_.among({Call::allocate, Call::create_page, Call::map_page, Call::grant_access,
                            Call::reserve_addresses, Call::pool_allocate, Call::available_memory, Call::inspect_stream,
                            Call::create_fence, Call::record_fence, Call::query_fence, Call::wait_fence}),
        .nth = choices_.between(1, 6),

    });
  }

  void act_as_other_thread() {
    if (!choices_.one_in(4)) return;
    if (choices_.one_in(16)) return model_.empty_cache(0);
    for (std::size_t left = choices_.between(1, 3); left > 0; --left) use_blocks();
  }

  void keep(Address address) {
    if (address != 0) loose_.push_back(address);
  }

  bool free_loose_block() {
    if (loose_.empty()) return false;
    std::swap(loose_[choices_.below(loose_.size())], loose_.back());
    last_freed_ = loose_.back();
    loose_.pop_back();
    model_.deallocate(last_freed_);
    return true;
  }

  Choices& choices_;
  std::size_t capacity_;
  bool injects_failures_ = false;
  Step step_;
  std::size_t clock_ = 0;  // Counts the requests of steps.
  std::priority_queue<Death, std::vector<Death>, std::greater<>> deaths_;
  std::vector<Address> loose_;  // Live blocks that belong to no step.
  Address last_freed_ = 0;
  Model model_;
};

}  // namespace

std::string run_program(Strategy strategy, Choices& choices, Coverage& coverage, std::FILE* log) {
  return Program(choose_setup(strategy, choices), choices, coverage, log).run();
}

Strategy choose_strategy(Choices& choices) {
  if (!choices.one_in(2)) return Strategy::planned;
  return choices.among({Strategy::auto_growth, Strategy::auto_growth_v2, Strategy::cuda_malloc_async});
}

}  // namespace warmalloc::model
