// Random sizes, and random training steps made of them.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "model/choices.h"

namespace warmalloc::model {

struct Request {
  std::size_t bytes = 0;
  std::size_t stream = 0;
  std::size_t lifetime = 1;  // In requests. It may reach into later rounds.
  std::optional<std::size_t> recorded_stream;
};

using Step = std::vector<Request>;

// Favours the edges: of the alignment, of pages, and of the 1 MiB from which requests are planned.
std::size_t choose_size(Choices& choices);

// On the first `streams` streams.
Step choose_step(Choices& choices, std::size_t streams);

}  // namespace warmalloc::model
