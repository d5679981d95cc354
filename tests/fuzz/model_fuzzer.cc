// The input is a program for the model. WARMALLOC_SHOW_PROGRAM=1 prints it call by call.
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <span>

#include "fuzz/require.h"
#include "model/program.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {  // NOLINT: libFuzzer's name
  static std::FILE* const log = std::getenv("WARMALLOC_SHOW_PROGRAM") != nullptr ? stderr : nullptr;
  warmalloc::model::Choices choices(std::span(data, size));
  warmalloc::model::Coverage coverage;
  const std::string failure = run_program(choose_strategy(choices), choices, coverage, log);
  warmalloc::fuzz::require(failure.empty(), failure);
  return 0;
}
