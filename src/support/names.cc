#include "warmalloc/stats.h"
#include "warmalloc/types.h"

namespace warmalloc {

const char* to_string(Strategy strategy) noexcept {
  switch (strategy) {
    case Strategy::planned: return "planned";
    case Strategy::auto_growth: return "auto_growth";
    case Strategy::auto_growth_v2: return "auto_growth_v2";
    case Strategy::cuda_malloc_async: return "cuda_malloc_async";
  }
  return "unknown";
}

const char* to_string(Phase phase) noexcept {
  switch (phase) {
    case Phase::warmup: return "warmup";
    case Phase::steady: return "steady";
    case Phase::planned: return "planned";
  }
  return "unknown";
}

}  // namespace warmalloc
