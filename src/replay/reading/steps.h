// Where a trace's steps and its warmup end, when the file does not say.
#pragma once

#include <cstddef>

#include "warmalloc/trace.h"

namespace warmalloc::internal {

// Puts a warmup_off after step 3, after step 1 of fewer than five, or a third of the way through fewer than two.
void end_warmup_by_convention(Trace& trace);

// Replaces the trace's own warmup events. Throws Error(invalid_argument) if it has fewer steps.
void end_warmup_after(Trace& trace, std::size_t steps);

// Marks steps in a trace that has none, if most of it is one sequence of large sizes, over and over.
void estimate_steps(Trace& trace);

}  // namespace warmalloc::internal
