// Copies what an explanation needs out of the allocator. None of it changes anything.
#pragma once

#include "allocator/arenas.h"
#include "allocator/live_table.h"
#include "explain/survey.h"
#include "support/lock.h"

namespace warmalloc::internal {

// The figures and the options. Of `refusal` it keeps what concerns the request.
Survey survey_figures(Lock& lock, Context& context, const Arenas& arenas, const OutOfMemory::Details& refusal)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock);

// The rest, which takes time for every block.
void survey_blocks(Survey& survey, const Context& context, const Arenas& arenas, const LiveTable& live);

}  // namespace warmalloc::internal
