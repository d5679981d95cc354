"""The real CuPy on the stand-in runtime, where copies move data and kernels do nothing."""

import textwrap
from pathlib import Path

import pytest

CUPY = Path(__file__).parents[2] / "build/libraries/cupy"


@pytest.fixture
def check(standin):
    if not CUPY.exists():
        pytest.skip("run scripts/fetch-test-libraries")
    standin.add_to_path(CUPY)
    prelude = "import cupy, gc, numpy, weakref\nwarmalloc.cupy.install()\n"
    return lambda code, **variables: standin.check(prelude + textwrap.dedent(code), **variables)


def test_arrays_come_from_their_devices_allocator(check):
    code = """
        with cupy.cuda.Device(1):
            array = cupy.empty(1024, "float32")
        view, nothing = array[10:], cupy.empty(0)
        del array
        assert (warmalloc.allocated(0), warmalloc.allocated(1)) == (0, 4096)
        assert cupy.get_default_memory_pool().total_bytes() == 0
        del view
        assert warmalloc.allocated(1) == 0
        alive_at_exit = cupy.asarray(numpy.arange(4))
        print(alive_at_exit.get(), warmalloc.allocated(0))
    """
    result = check(code, NULLGPU_DEVICES=2)
    assert (result.stdout, result.stderr) == ("[0 1 2 3] 256\n", "")


@pytest.mark.parametrize("strategy", ["planned", "auto_growth", "cuda_malloc_async"])
def test_arrays_on_two_gpus_can_be_used_together(check, strategy):
    """Once a library has enabled peers by itself, either GPU reaches both old and new arrays of the other."""
    code = """
        def on(device):
            with cupy.cuda.Device(device):
                return cupy.empty(64 * MiB, "uint8")
        def reaches(device, array):
            return process.nullgpu_can_access(device, ctypes.c_void_p(array.data.ptr), ctypes.c_size_t(array.nbytes))
        arrays = [on(0), on(1), on(0), on(1)]
        for device in (0, 1):
            with cupy.cuda.Device(device):
                cupy.cuda.runtime.deviceEnablePeerAccess(1 - device)  # Raises if it has been enabled already.
        assert all(reaches(device, array) for device in (0, 1) for array in arrays)
        assert not any(reaches(2, array) for array in arrays)
        arrays[0][:4].set(numpy.arange(4, dtype="uint8"))
        with cupy.cuda.Device(1):
            arrays[1].data.copy_from_device(arrays[0].data, 4)
            print(arrays[1][:4].get())
    """
    result = check(code, NULLGPU_DEVICES=3, FLAGS_warmalloc_strategy=strategy)
    assert (result.stdout, result.stderr) == ("[0 1 2 3]\n", "")


def test_a_stream_lives_as_long_as_its_blocks(check):
    code = """
        with cupy.cuda.Stream() as owner:
            array = cupy.empty(MiB)
        user = cupy.cuda.Stream()
        warmalloc.cupy.record_stream(array[1:], user)
        assert [chunk.stream for chunk in warmalloc.allocator().chunks()] == [owner.ptr]
        streams = [weakref.ref(owner), weakref.ref(user)]
        cycle = [array, owner, user]
        cycle.append(cycle)
        del owner, user, array
        assert all(stream() for stream in streams)
        del cycle
        gc.collect()
        print([stream() for stream in streams], warmalloc.allocated())
    """
    result = check(code)
    assert (result.stdout, result.stderr) == ("[None, None] 0\n", "")


@pytest.mark.parametrize(("recorded", "seen"), [(True, 1), (False, 2)])
def test_a_block_is_not_recycled_while_a_recorded_stream_reads_it(check, recorded, seen):
    """Without record_stream the copy must see the wrong data, or this test shows nothing."""
    code = f"""
        size, reader = 4 * MiB, cupy.cuda.Stream(non_blocking=True)
        source, copy = cupy.empty(size, "uint8"), cupy.empty(size, "uint8")
        source.data.memset(1, size)
        process.nullgpu_set_lag(10**9)
        copy.data.copy_from_device_async(source.data, size, reader)
        if {recorded}:
            warmalloc.cupy.record_stream(source, reader)
        address = source.data.ptr
        del source

        successor = cupy.empty(size, "uint8")
        successor.data.memset(2, size)
        cupy.cuda.Stream.null.synchronize()
        reader.synchronize()
        print(*numpy.unique(copy.get()))
        # It comes back once the rest of its extent has been used up.
        later = [successor, *(cupy.empty(size, "uint8") for _ in range(4))]
        assert address in [array.data.ptr for array in later]
    """
    assert check(code, NULLGPU_COPY_LIMIT_BYTES=1 << 30).stdout == f"{seen}\n"


def test_out_of_memory_collects_garbage_then_raises_what_both_libraries_catch(check):
    code = """
        import pickle
        gc.disable()
        cycle = [cupy.empty(768 * MiB, "uint8")]
        cycle.append(cycle)
        del cycle
        array = cupy.empty(768 * MiB, "uint8")
        error = pickle.loads(pickle.dumps(raised(cupy.cuda.memory.OutOfMemoryError, cupy.empty, GiB // 2, "uint8")))
        assert isinstance(error, warmalloc.OutOfMemoryError) and error.request == GiB // 2
        print(error)
    """
    assert "warmalloc: out of memory" in check(code, NULLGPU_MEMORY_GIB=1).stdout
