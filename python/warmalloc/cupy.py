"""Serves CuPy's arrays from the process-wide allocators."""

import gc

import cupy

import warmalloc

__all__ = ["OutOfMemoryError", "install", "record_stream"]

# CuPy destroys a stream with its last reference, but a stream has to outlive the blocks that were used on it. The
# references are kept here, by address, because the collector finalises the members of a cycle in any order.
_streams_of_blocks: dict[int, list[cupy.cuda.Stream]] = {}


class OutOfMemoryError(warmalloc.OutOfMemoryError, cupy.cuda.memory.OutOfMemoryError):  # type: ignore[misc]
    """Caught by the handlers of either library."""

    def __init__(self, message: str, **details: object) -> None:
        MemoryError.__init__(self, message)
        self.__dict__.update(details)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self.args, vars(self)


def install() -> None:
    """Makes warmalloc CuPy's allocator. Arrays that exist already stay in CuPy's own pool."""
    warmalloc.effective_options()  # Reports a bad flag or a missing library now.
    cupy.cuda.set_allocator(_allocate)


def record_stream(array: cupy.ndarray, stream: cupy.cuda.Stream) -> None:
    """Says that `stream` uses the array too, so that its memory is not reused before that stream's work is done."""
    memory = array.data.mem
    if memory.size == 0:
        return
    streams = _streams_of_blocks.get(memory.ptr)
    if streams is None:
        raise warmalloc.InvalidPointerError("the array was made before install(), or by another library than CuPy")
    warmalloc.allocator(memory.device_id).record_stream(memory.ptr, stream.ptr)
    if not any(stream is kept for kept in streams):
        streams.append(stream)


class _Block:
    """Frees a block when CuPy drops its last pointer into it."""

    def __init__(self, allocator: "warmalloc.Allocator", address: int, stream: cupy.cuda.Stream) -> None:
        self._allocator = allocator
        self._address = address
        self._registry = _streams_of_blocks  # At exit the module's names may be gone before the arrays are.
        self._registry[address] = [stream]

    def __del__(self) -> None:
        # Removed first, since another thread may be given the address as soon as it is free.
        streams = self._registry.pop(self._address)
        self._allocator.deallocate(self._address)
        del streams


def _allocate(size: int) -> cupy.cuda.MemoryPointer:
    device = cupy.cuda.runtime.getDevice()
    allocator = warmalloc.allocator(device)
    stream = cupy.cuda.get_current_stream(device)
    address = _allocate_or_collect(allocator, size, stream.ptr)
    owner = _Block(allocator, address, stream) if address else None
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, owner, device), 0)


def _allocate_or_collect(allocator: "warmalloc.Allocator", size: int, stream: int) -> int:
    try:
        return allocator.allocate(size, stream)
    except warmalloc.OutOfMemoryError:
        gc.collect()  # As CuPy's own pool does: arrays in dead cycles may hold the memory.
    try:
        return allocator.allocate(size, stream)
    except warmalloc.OutOfMemoryError as shortage:
        raise OutOfMemoryError(str(shortage), **vars(shortage)) from None
