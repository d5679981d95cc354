// Turns a survey into an explanation.
#pragma once

#include "explain/survey.h"
#include "warmalloc/explanation.h"

namespace warmalloc::internal {

// It takes time for every block, so call it unlocked.
Explanation explain(const Survey& survey, const FrameworkNotes& notes = {});

}  // namespace warmalloc::internal
