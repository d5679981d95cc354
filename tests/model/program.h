// Random programs, run against the model.
#pragma once

#include <cstdio>
#include <string>

#include "model/choices.h"
#include "model/coverage.h"
#include "warmalloc/types.h"

namespace warmalloc::model {

// Whether a program asks for listings on its way. It makes the same choices in both cases.
enum class Queries { made, left_out };

// Runs one program on a new allocator and adds to `coverage`. Returns the first broken promise, or nothing.
std::string run_program(Strategy strategy, Choices& choices, Coverage& coverage, std::FILE* log = nullptr,
                        Queries queries = Queries::made);

// Half of the choices are `planned`, which has the most to get wrong.
Strategy choose_strategy(Choices& choices);

}  // namespace warmalloc::model
