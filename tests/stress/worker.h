// One thread of the program: it repeats a step, and now and then does something rare.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "stress/books.h"
#include "stress/receiver.h"

namespace warmalloc::stress {

constexpr unsigned kSecondsUntilHang = 120;
constexpr size_t kWarmupSteps = 4;

class Worker {
 public:
  Worker(Books& books, uint64_t seed) : books_(books), random_{std::mt19937_64(seed)} {
    for (size_t count = 1 + random_.below(3); streams_.size() < count;) {
      // The requests of several threads on one stream come in no order that repeats.
      const bool may_use_default = !scenario_.is_training || scenario_.threads == 1;
      streams_.push_back(random_.one_in(4) && may_use_default ? nullptr : create_stream());
      if (random_.one_in(2)) allocator_.declare_permanent_stream(streams_.back());
    }
    capture_stream_ = create_stream();
    invent_step();
  }

  void run(size_t requests) {
    for (size_t done = 0; done < requests; ++done) {
      alarm(kSecondsUntilHang);
      take_turn();
      if (scenario_.is_training && next_ == 0) end_training_step();
      if (calm_steps_ == 0 && random_.one_in(scenario_.rarity)) do_something_rare();
      if (!sleeping_.empty() && random_.one_in(20)) wake();
    }
  }

  void release_all() {
    for (Block*& block : slots_) release(std::exchange(block, nullptr));
    while (!kept_.empty()) release(take_any(kept_));
    while (!books_.mailbox.empty()) release(take_any(books_.mailbox));
    while (!loans_.empty()) end_loan();
    receiver_.reset();
    drop_graphs();
  }

  bool wake() {
    if (sleeping_.empty()) return true;
    const MayCauseRefusals refusals_allowed(books_);
    if (!attempt([&] { allocator_.wake(names_of(sleeping_)); })) return false;
    const Guard guard(gpu_.mutex);
    for (const int tag : std::exchange(sleeping_, {})) books_.tags[tag] = {true, books_.tags[tag].epoch + 1};
    ++counts->wakes;
    return true;
  }

 private:
  // One request of the step. The block lives until request `dies_at`, of this round or the next.
  struct Request {
    size_t size = 0, dies_at = 0;
    Stream stream = nullptr;
    std::optional<Stream> other;
  };
  struct Graph {
    int tag = 0;
    std::vector<std::function<void()>> kernels{};
  };
  struct MayCauseRefusals {
    explicit MayCauseRefusals(Books& of) : books(of) {
      books.gpu->locked([&] {
        ++books.excuses;
        ++books.ever_excuses;
      });
    }
    ~MayCauseRefusals() {
      books.gpu->locked([&] {
        --books.excuses;
        ++books.ever_excuses;
      });
    }
    Books& books;
  };

  template <class Value>
  Value take_any(std::vector<Value>& values) {
    std::swap(values[random_.below(values.size())], values.back());
    const Value value = values.back();
    values.pop_back();
    return value;
  }

  static std::vector<std::string> names_of(const std::vector<int>& tags) {
    std::vector<std::string> names;
    for (const int tag : tags) names.push_back(kTags[tag]);
    return names;
  }

  Stream create_stream() {
    Guard guard(gpu_.mutex);
    return gpu_.create_stream(guard);
  }
  Stream any_stream() { return streams_[random_.below(streams_.size())]; }
  int any_tag() { return scenario_.sleeps ? int(random_.below(kTags.size())) : 0; }
  size_t own_room() const { return size_t(scenario_.load * double(scenario_.room)) / scenario_.threads; }

  size_t any_size(size_t largest) {
    if (random_.one_in(3)) return 1 + random_.below(random_.among({size_t{4096}, kMiB}));
    if (random_.one_in(5)) return kMiB << random_.below(3);
    return kMiB + random_.below(largest);
  }

  // Returns whether the call worked. Only the errors that the scenario can explain are let pass.
  template <class Call>
  bool attempt(const Call& call) {
    try {
      call();
      return true;
    } catch (const OutOfMemory&) {
      error_ = ErrorCode::out_of_memory;
    } catch (const Error& error) {
      error_ = error.code();
      const std::string text = error.what();
      const bool is_explained = (error_ == ErrorCode::device_failure && text.find("injected") != text.npos) ||
                                (error_ == ErrorCode::asleep && scenario_.sleeps) ||
                                (error_ != ErrorCode::invalid_argument && text.find("being captured;") != text.npos) ||
                                (error_ != ErrorCode::invalid_argument && text.ends_with("being captured")) ||
                                (error_ == ErrorCode::unsupported && text.find("in host memory") != text.npos);
      if (!is_explained) fault("an unexpected error: %s", error.what());
    }
    return false;
  }

  // Blocks

  Block* acquire(size_t size, Stream stream, int tag = 0, PoolId pool = PoolId::none,
                 std::optional<bool> is_cold = {}) {
    if (!is_cold) is_cold = scenario_.overflows() && random_.one_in(5);
    const size_t need = size + 2 * kPage;
    Guard guard(gpu_.mutex);
    const Books::Tag tag_before = books_.tags[tag];
    const size_t others_before = books_.in_flight - (books_.ever_in_flight += need);
    const uint64_t excuses_before = books_.ever_excuses + gpu_.failures;
    books_.in_flight += need;
    guard.unlock();

    void* pointer = nullptr;
    attempt([&] {
      std::optional<TagScope> scope;
      if (tag != 0) scope.emplace(allocator_, kTags[tag], tag != kUnkeptTag);
      const bool in_chunk = pool != PoolId::none && random_.one_in(8);
      pointer = *is_cold || in_chunk ? allocator_.allocate({size, stream, PoolId::none, *is_cold, in_chunk})
                                     : allocator_.allocate(size, stream);
    });
    const auto chunks = pointer == nullptr ? allocator_.chunks() : std::vector<ChunkInfo>();

    guard.lock();
    books_.in_flight -= need;
    if (pointer == nullptr) {
      if (error_ == ErrorCode::asleep && tag_before.is_awake && tag_before.epoch == books_.tags[tag].epoch)
        fault("tag %d is said to be asleep", tag);
      counts->refusals += error_ == ErrorCode::out_of_memory;
      const bool is_excused = books_.excuses > 0 || excuses_before != books_.ever_excuses + gpu_.failures;
      if (error_ == ErrorCode::out_of_memory && !is_excused)
        judge_refusal(books_.memory_in_use(chunks), need + others_before + books_.ever_in_flight, size, tag);
      return nullptr;
    }
    const Range range{Address(pointer), Address(pointer) + size};
    books_.check_new(range, stream, pool);
    ++counts->allocations;
    if (size > kMiB) ++counts->large_allocations;
    Block& block =
        books_.live[range.end] = {.range = range, .value = ++books_.last_number, .tag = tag, .stream = stream};
    if (pool == PoolId::none) touch(block, stream);
    return &block;
  }

  // `wanted` is an upper bound on all that was asked for or let go during the request.
  void judge_refusal(size_t in_use, size_t wanted, size_t size, int tag) {
    if (!scenario_.options.page_moves || scenario_.calls_per_failure != 0) return;
    if (in_use + wanted + 8 * kMiB > books_.limit) return;
    fault("a false refusal of %zu bytes under tag %d: the handles in use hold %zu MiB, of %zu reserved and %zu allowed",
          size, tag, in_use / kMiB, gpu_.on_device / kMiB, books_.limit / kMiB);
  }

  bool has_contents(const Block& block) const {
    return block.filled_in && (block.tag != kUnkeptTag || *block.filled_in == books_.tags[block.tag].epoch);
  }

  // Queues a kernel that fills the block if it has no contents, and otherwise checks them.
  void touch(Block& block, Stream stream) {
    const Books::Tag& tag = books_.tags[block.tag];
    const bool checks = has_contents(block);
    if (!tag.is_awake || (!checks && stream != block.stream)) return;
    if (!checks) block.filled_in = tag.epoch;
    std::erase_if(block.uses, [&](Point use) { return gpu_.is_done(use); });
    block.uses.push_back(gpu_.launch(stream, std::bind(checks ? verify : fill, block.range, block.value)));
  }

  void use_on(Block& block, Stream other) {
    if (!attempt([&] { allocator_.record_stream(block.pointer(), other); })) return;
    ++counts->record_streams;
    const Guard guard(gpu_.mutex);
    gpu_.order(other, block.stream);
    touch(block, other);
  }

  // Brackets a call that gives up memory which the books have dropped already.
  template <class Call>
  void give_up(Guard& guard, const std::vector<Range>& ranges, const Call& call) {
    const size_t bytes = books_.memory_under(ranges);
    books_.in_flight += bytes;
    books_.ever_in_flight += bytes;
    guard.unlock();
    call();
    guard.lock();
    books_.in_flight -= bytes;
  }

  void release(Block* block, bool checks = true) {
    if (block == nullptr) return;
    Guard guard(gpu_.mutex);
    if (checks) touch(*block, block->stream);
    const Block gone = books_.live.extract(block->range.end).mapped();
    for (const Point use : gone.uses) books_.freed_uses.push_back({gone.range, use});
    give_up(guard, {gone.range}, [&] {
      if (!allocator_.deallocate(gone.pointer())) fault("deallocate refuses a live block");
    });
    ++counts->frees;
  }

  // The step

  void invent_step() {
    for (Block*& block : slots_) release(std::exchange(block, nullptr));
    const size_t length = 12 + random_.below(scenario_.is_training ? 36 : 100);
    step_.assign(length, {});
    slots_.assign(length, nullptr);
    deaths_.assign(length, {});
    const size_t largest = own_room() * 8 / length;
    for (size_t index = 0; index < length; ++index) {
      Request& request = step_[index];
      const bool is_activation = index < length / 2 && random_.one_in(2);
      request.size = any_size(is_activation ? largest : largest / 2);
      if (scenario_.is_training && !random_.one_in(4)) request.size += kMiB;  // Only large requests are planned.
      request.dies_at =
          (is_activation ? length - index : index + 1 + random_.below(random_.one_in(12) ? length - 1 : 4)) % length;
      request.stream = streams_[scenario_.has_side_streams && random_.one_in(2) ? index * streams_.size() / length : 0];
      if (scenario_.has_side_streams && random_.one_in(8)) request.other = any_stream();
      deaths_[request.dies_at].push_back(index);
    }
    next_ = 0;
  }

  void take_turn() {
    for (const size_t index : deaths_[next_]) release(std::exchange(slots_[index], nullptr));
    const Request& request = step_[next_];
    const size_t size = random_.one_in(scenario_.noise) ? any_size(2 * request.size) : request.size;
    Block* const block = slots_[next_] = acquire(size, request.stream);
    if (block != nullptr && request.other) use_on(*block, *request.other);
    next_ = (next_ + 1) % step_.size();
    if (next_ == 0 && scenario_.overflows()) replace_misplaced_blocks();
  }

  // As a framework does with an optimizer's state.
  void replace_misplaced_blocks() {
    std::vector<void*> pointers;
    for (const Block* block : kept_) pointers.push_back(block->pointer());
    if (!pointers.empty()) allocator_.mark_cold(pointers[random_.below(pointers.size())]);
    allocator_.mark_step();
    for (const MisplacedBlock& misplaced : allocator_.misplaced(pointers)) {
      Block*& old = *std::ranges::find(kept_, misplaced.pointer, &Block::pointer);
      if (Block* copy = acquire(old->range.size(), any_stream(), 0, PoolId::none, misplaced.is_cold)) {
        release(std::exchange(old, copy));
        ++counts->replacements;
      }
    }
  }

  void end_training_step() {
    if (++steps_ == kWarmupSteps) allocator_.set_warmup(false);
    if (calm_steps_-- > 0) return;
    calm_steps_ = 8 + random_.below(16);
    wake();
    while (!kept_.empty()) release(take_any(kept_));
    while (!loans_.empty()) end_loan();
    drop_graphs();
  }

  // The rest

  void do_something_rare() {
    switch (random_.below(12)) {
      case 0:
      case 1:
      case 2: return keep_a_block();
      case 3: return pass_a_block();
      case 4: return call_on_a_fresh_stream();
      case 5: return scenario_.captures ? use_graphs() : void();
      case 6: return scenario_.sleeps ? sleep() : void();
      case 7:
      case 8: return scenario_.shares ? use_sharing() : void();
      case 9: return scenario_.trims ? trim() : void();
      case 10: return scenario_.changes_limits ? change_limits() : void();
      default: return random_.one_in(20) ? invent_step() : query();
    }
  }

  void keep_a_block() {
    while (kept_.size() > random_.below(24)) release(take_any(kept_));
    if (Block* block = acquire(any_size(own_room() / 8), any_stream(), any_tag())) kept_.push_back(block);
    if (!kept_.empty() && random_.one_in(3)) use_on(*kept_[random_.below(kept_.size())], any_stream());
  }

  void pass_a_block() {
    Guard guard(gpu_.mutex);
    if (!kept_.empty()) books_.mailbox.push_back(take_any(kept_));
    if (books_.mailbox.size() < 3) return;
    kept_.push_back(take_any(books_.mailbox));
    guard.unlock();
    use_on(*kept_.back(), any_stream());
  }

  void call_on_a_fresh_stream() {
    const Stream stream = create_stream();
    std::vector<Block*> blocks;
    const int tag = random_.one_in(3) ? any_tag() : 0;
    for (size_t count = 1 + random_.below(5); count > 0; --count)
      blocks.push_back(acquire(any_size(own_room() / 10), stream, tag));
    if (blocks[0] != nullptr && random_.one_in(2)) use_on(*blocks[0], any_stream());
    // A retired stream's blocks may outlive it.
    const bool is_retired = random_.one_in(3) && attempt([&] { allocator_.retire_stream(stream); });
    const auto destroy = [&] { gpu_.locked([&] { gpu_.destroy_stream(stream); }); };
    if (is_retired) destroy();
    for (Block* block : blocks) release(block, !is_retired);
    if (!is_retired) destroy();
  }

  void use_graphs() {
    if (graphs_.size() > random_.below(8)) return drop_graphs();
    if (graphs_.empty() || random_.one_in(2)) capture();
    const Guard guard(gpu_.mutex);
    for (const Graph& graph : graphs_) {
      if (!books_.tags[graph.tag].is_awake) continue;
      last_replay_ = gpu_.launch(streams_[0], [kernels = graph.kernels] {
        for (const auto& kernel : kernels) kernel();
      });
      ++counts->replays;
    }
  }

  void capture() {
    const MayCauseRefusals refusals_allowed(books_);
    if (pool_ == PoolId::none) pool_ = allocator_.create_pool(random_.one_in(4) ? PoolKind::chunks : PoolKind::graph);
    gpu_.locked([&] { books_.pools.insert(pool_); });
    if (!attempt([&] { allocator_.begin_capture(pool_, capture_stream_); })) return;
    const auto set_capturing = [&](bool on) {
      const Guard guard(gpu_.mutex);
      gpu_.streams[capture_stream_].capturing = on;
      gpu_.open_captures += on ? 1 : -1;
    };
    set_capturing(true);
    Graph graph{.tag = any_tag()};
    std::vector<Block*> blocks;
    for (size_t count = 2 + random_.below(10); count > 0; --count) {
      if (Block* block = acquire(any_size(own_room() / 16), capture_stream_, graph.tag, pool_)) {
        graph.kernels.push_back(std::bind(fill, block->range, block->value));
        blocks.push_back(block);
        gpu_.locked([&] {
          books_.protections[graph_protections_.emplace_back(block->value)] = {block->range, pool_, graph.tag};
        });
      }
      while (blocks.size() > (count == 1 ? 1 : random_.below(5))) {
        Block* const block = take_any(blocks);
        graph.kernels.push_back(std::bind(verify, block->range, block->value));
        release(block, false);
      }
      if (random_.one_in(4)) take_turn();
    }
    set_capturing(false);
    allocator_.end_capture(pool_);
    outputs_.insert(outputs_.end(), blocks.begin(), blocks.end());
    graphs_.push_back(std::move(graph));
    ++counts->captures;
  }

  void drop_graphs() {
    if (pool_ == PoolId::none) return;
    const MayCauseRefusals refusals_allowed(books_);
    Guard guard(gpu_.mutex);
    gpu_.wait(guard, last_replay_);
    for (const uint64_t number : std::exchange(graph_protections_, {})) books_.protections.erase(number);
    books_.pools.erase(pool_);
    guard.unlock();
    graphs_.clear();
    if (random_.one_in(4)) attempt([&] { allocator_.trim_pool(pool_); });
    if (random_.one_in(2)) allocator_.release_pool(std::exchange(pool_, PoolId::none));
    while (!outputs_.empty()) release(take_any(outputs_), false);
    if (pool_ != PoolId::none) allocator_.release_pool(std::exchange(pool_, PoolId::none));
  }

  // No kernel touches these tags until this thread has woken them. All threads go on allocating and freeing.
  void sleep() {
    if (!sleeping_.empty()) return;
    const MayCauseRefusals refusals_allowed(books_);
    const bool wants_all = random_.one_in(4);
    Guard guard(gpu_.mutex);
    for (int tag = 0; tag < int(kTags.size()); ++tag) {
      if (!books_.tags[tag].is_awake || !(wants_all || random_.one_in(tag == 0 ? 4 : 2))) continue;
      books_.tags[tag] = {false, books_.tags[tag].epoch + 1};
      sleeping_.push_back(tag);
    }
    guard.unlock();
    if (attempt(
            [&] { sleeping_.size() == kTags.size() ? allocator_.sleep() : allocator_.sleep(names_of(sleeping_)); })) {
      ++counts->sleeps;
      return;
    }
    // "A call that raises has changed nothing."
    guard.lock();
    for (const int tag : std::exchange(sleeping_, {})) books_.tags[tag] = {true, books_.tags[tag].epoch + 1};
  }

  void use_sharing() {
    if (loans_.size() > random_.below(12)) return end_loan();
    if (receiver_ && random_.one_in(40)) return kill_receiver();
    const std::vector<Block*>& choice = kept_.empty() || random_.one_in(2) ? slots_ : kept_;
    Block* const block = choice[random_.below(choice.size())];
    if (block == nullptr) return;
    Guard guard(gpu_.mutex);
    for (const Point use : std::vector(block->uses)) gpu_.wait(guard, use);
    guard.unlock();
    Order order{.opens = true, .range = block->range};
    if (!attempt([&] { order.handle = allocator_.share(block->pointer()); })) return;
    guard.lock();
    order.value = has_contents(*block) ? block->value : 0;
    order.loan = ++books_.last_number;
    guard.unlock();
    if (!receiver_) receiver_.emplace();
    const ErrorCode code = receiver_->ask(order);
    if (code == ErrorCode::device_failure && scenario_.calls_per_failure != 0) return;
    if (code != ErrorCode::ok) fault("a handle that waited to be opened gives error %d", int(code));
    guard.lock();
    books_.protections[loans_.emplace_back(order.loan)] = {block->range};
    ++counts->shares;
  }

  void end_loan() {
    const uint64_t loan = take_any(loans_);
    Guard guard(gpu_.mutex);
    give_up(guard, {books_.protections.extract(loan).mapped().range}, [&] { receiver_->ask({.loan = loan}); });
  }

  // The owner learns of it a moment later.
  void kill_receiver() {
    const MayCauseRefusals refusals_allowed(books_);
    Guard guard(gpu_.mutex);
    for (const uint64_t loan : std::exchange(loans_, {})) books_.protections.erase(loan);
    guard.unlock();
    receiver_.reset();
    usleep(50000);
    ++counts->kills;
  }

  void trim() {
    ++counts->other_calls;
    if (random_.one_in(3)) return allocator_.set_warmup(random_.one_in(4) && !scenario_.is_training);
    attempt([&] { allocator_.empty_cache(random_.one_in(2) ? 0 : random_.below(scenario_.room)); });
  }

  void change_limits() {
    ++counts->other_calls;
    const MayCauseRefusals refusals_allowed(books_);
    const size_t bytes = random_.one_in(2) ? 0 : scenario_.room / 2 + random_.below(scenario_.room / 2);
    if (random_.one_in(2)) return void(attempt([&] { allocator_.reserve(bytes); }));
    static std::mutex one_at_a_time;
    const std::lock_guard turn(one_at_a_time);
    allocator_.set_limit(bytes);
    gpu_.locked([&] { books_.limit = bytes != 0 ? bytes : scenario_.room; });
  }

  void query() {
    ++counts->other_calls;
    attempt([&] {
      switch (random_.below(6)) {
        case 0: return void(allocator_.chunks());
        case 1: return void(allocator_.explain());
        case 2: return void(allocator_.plans());
        case 3: return void(allocator_.largest_free_block(any_stream()));
        case 4: return allocator_.enable_peer_access(1);
        default: return void(allocator_.stats());
      }
    });
  }

  Books& books_;
  const Scenario& scenario_ = books_.scenario;
  HostDevice& gpu_ = *books_.gpu;
  Allocator& allocator_ = *books_.allocator;
  Random random_;
  ErrorCode error_ = ErrorCode::ok;
  std::vector<Stream> streams_;
  std::vector<Request> step_;
  std::vector<std::vector<size_t>> deaths_;
  std::vector<Block*> slots_, kept_, outputs_;
  size_t next_ = 0;
  size_t steps_ = 0;
  size_t calm_steps_ = scenario_.is_training ? 16 : 0;  // Until the next step with rare operations.
  Stream capture_stream_ = nullptr;
  PoolId pool_ = PoolId::none;
  std::vector<Graph> graphs_;
  std::vector<uint64_t> graph_protections_, loans_;
  Point last_replay_;
  std::vector<int> sleeping_;
  std::optional<Receiver> receiver_;
};

}  // namespace warmalloc::stress
