// Decides what is to blame, and what to try.
#pragma once

#include <string>
#include <vector>

#include "explain/survey.h"
#include "warmalloc/explanation.h"

namespace warmalloc::internal {

struct Diagnosis {
  Culprit culprit = Culprit::none;
  std::vector<std::string> advice;
};

// Of `findings` it reads the account, the growth and the groups.
Diagnosis diagnose(const Survey& survey, const Explanation& findings);

}  // namespace warmalloc::internal
