// Lets a test drive the adapter on a GPU place, beneath the decorator that Paddle's facade puts on every allocator.
#include <warmalloc/adapters/paddle.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#include "paddle/phi/core/memory/allocation/retry_allocator.h"

namespace allocation = paddle::memory::allocation;

struct Stack {
  phi::GPUPlace place;
  std::shared_ptr<warmalloc::PaddleAllocator> adapter = std::make_shared<warmalloc::PaddleAllocator>(place);
  allocation::RetryAllocator top{adapter, place, /*retry_ms=*/1};
};

extern "C" {

Stack* make_stack(int device) { return new Stack{phi::GPUPlace(device)}; }
void set_stream(Stack* stack, void* stream) { stack->adapter->SetDefaultStream(stream); }
phi::Allocation* take(Stack* stack, std::size_t size) { return stack->top.Allocate(size).release(); }
void* address(const phi::Allocation* block) { return block->ptr(); }
void record(Stack* stack, const phi::Allocation* block, void* stream) { stack->adapter->RecordStream(*block, stream); }
void give_back(phi::Allocation* block) { allocation::Allocator::AllocationDeleter(block); }
std::uint64_t release(Stack* stack) { return stack->top.Release(stack->place); }
}
