// Trains a small network with libtorch, on warmalloc.
#include <ATen/Functions.h>
#include <ATen/core/grad_mode.h>
#include <warmalloc/adapters/libtorch.h>

#include <iostream>
#include <vector>

int main() try {
  warmalloc::install_in_libtorch();

  std::vector<at::Tensor> layers(8);
  for (at::Tensor& weights : layers) weights = at::randn({2048, 2048}, at::kCUDA).requires_grad_();
  for (int step = 0; step < 30; ++step) {
    at::Tensor activations = at::randn({8192, 2048}, at::kCUDA);
    for (const at::Tensor& weights : layers) activations = activations.mm(weights).relu();
    activations.square().mean().backward();

    const at::NoGradGuard no_grad;
    for (at::Tensor& weights : layers) {
      weights.sub_(weights.grad(), /*alpha=*/0.01);
      weights.mutable_grad().reset();
    }
  }
  std::cout << c10::cuda::CUDACachingAllocator::name() << ": " << (warmalloc::max_reserved() >> 20)
            << " MiB reserved for " << (warmalloc::max_allocated() >> 20) << " MiB\n";
} catch (const warmalloc::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
