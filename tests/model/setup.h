// Random devices, options and driver failures.
#pragma once

#include <cstddef>

#include "model/choices.h"
#include "model/model.h"

namespace warmalloc::model {

// For a limit, a reserve and the like. Not always a round number.
std::size_t choose_amount(Choices& choices, std::size_t least_mib, std::size_t most_mib);

Setup choose_setup(Strategy strategy, Choices& choices);

SimulatedDevice::Failure choose_failure(Choices& choices);
// Whether it can hit a call that gives something back, or a rollback.
bool may_cause_leaks(const SimulatedDevice::Failure& failure);

}  // namespace warmalloc::model
