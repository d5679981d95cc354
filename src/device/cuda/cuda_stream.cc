#include "device/cuda_stream.h"

#include "absl/strings/str_format.h"
#include "device/cuda/context.h"
#include "warmalloc/errors.h"

namespace warmalloc::internal {

std::shared_ptr<void> create_cuda_stream(int ordinal) {
  cuda::Context context;
  cudaStream_t stream = nullptr;
  DeviceStatus status = context.open(cuda::Driver::load(), ordinal);
  if (status.ok()) status = context.run([&] { return cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking); });
  if (!status.ok()) {
    throw Error(ErrorCode::device_failure,
                absl::StrFormat("cannot create a stream on GPU %d: %s", ordinal, status.message));
  }
  return {stream,
          [context](cudaStream_t owned) { static_cast<void>(context.run([&] { return cudaStreamDestroy(owned); })); }};
}

}  // namespace warmalloc::internal
