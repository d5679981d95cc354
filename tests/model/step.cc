#include "model/step.h"

#include <array>

#include "model/model.h"

namespace warmalloc::model {
namespace {

std::size_t choose_large_size(Choices& choices) {
  switch (choices.below(8)) {
    case 0:
    case 1: return choices.between(1, 8) * kMiB;
    case 2: return choices.between(1, 4) * 2 * kMiB + choices.among<std::size_t>({0, 1, 256, 512, 513}) - 256;
    case 3: return choices.between(1, 6) * 4 * kMiB;
    default: return kMiB + choices.below(1024) * 4096 + choices.below(2) * 300;
  }
}

std::size_t choose_small_size(Choices& choices) {
  switch (choices.below(4)) {
    case 0: return choices.among<std::size_t>({1, 255, 256, 257, 512, 513});
    case 1: return kMiB - choices.among<std::size_t>({1, 255, 256, 257, 512});
    case 2: return choices.between(1, 255) * 4096;
    default: return choices.between(1, 16384);
  }
}

// Temporaries, activations that the backward pass frees in reverse, and outputs that live into the next round.
std::size_t choose_lifetime(Choices& choices, std::size_t index, std::size_t length) {
  switch (choices.below(16)) {
    case 10:
    case 11:
    case 12: return 2 * index < length ? length - 2 * index : 1;
    case 13: return length - index;
    case 14: return choices.between(1, length);
    case 15: return choices.one_in(4) ? length + choices.below(length) : 1;
    default: return choices.between(1, 3);
  }
}

}  // namespace

std::size_t choose_size(Choices& choices) {
  return choices.one_in(3) ? choose_small_size(choices) : choose_large_size(choices);
}

Step choose_step(Choices& choices, std::size_t streams) {
  // Layers repeat their shapes, which is what makes the true period hard to find.
  std::array<std::size_t, 8> shapes{};
  for (std::size_t& shape : shapes) shape = choose_large_size(choices);
  const std::size_t main_stream = choices.one_in(3) ? choices.below(streams) : 0;
  const std::size_t odds_of_other_stream = choices.one_in(4) ? choices.among<std::size_t>({3, 1}) : 0;
  const bool records_streams = choices.one_in(4);

  Step step(choices.between(2, choices.among<std::size_t>({12, 12, 40, 40, 100, 100, 400})));
  for (std::size_t index = 0; index < step.size(); ++index) {
    Request& request = step[index];
    request.bytes = choices.one_in(4) ? choose_size(choices) : shapes[choices.below(shapes.size())];
    request.stream =
        odds_of_other_stream != 0 && choices.one_in(odds_of_other_stream) ? choices.below(streams) : main_stream;
    request.lifetime = choose_lifetime(choices, index, step.size());
    if (records_streams && choices.one_in(8)) request.recorded_stream = choices.below(streams);
  }
  return step;
}

}  // namespace warmalloc::model
