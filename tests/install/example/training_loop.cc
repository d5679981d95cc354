// The allocations of a small training loop. Without a GPU, run it with FLAGS_warmalloc_device=simulated.
#include <warmalloc/warmalloc.h>

#include <cstddef>
#include <exception>
#include <iostream>
#include <vector>

namespace {

constexpr std::size_t kMiB = 1 << 20;
constexpr std::size_t kLayers = 8;

void train_one_step(warmalloc::Allocator& allocator) {
  std::vector<warmalloc::Buffer> activations;
  for (std::size_t layer = 0; layer < kLayers; ++layer) {
    const warmalloc::Buffer workspace(allocator, 32 * kMiB);
    activations.emplace_back(allocator, (layer + 1) * 4 * kMiB);
  }
  while (!activations.empty()) {
    const warmalloc::Buffer gradient(allocator, activations.back().size());
    activations.pop_back();
  }
}

}  // namespace

int main() try {
  warmalloc::Allocator& allocator = warmalloc::allocator(/*device=*/0);
  const warmalloc::Buffer weights(allocator, 256 * kMiB);
  for (int step = 1; step <= 20; ++step) {
    train_one_step(allocator);
    if (step == 3) warmalloc::set_warmup(false);
  }
  std::cout << "peak allocated " << warmalloc::max_allocated() / kMiB << " MiB, peak reserved "
            << warmalloc::max_reserved() / kMiB << " MiB\n";
} catch (const warmalloc::Error& error) {
  std::cerr << error.what() << '\n';
  return static_cast<int>(error.code());
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
