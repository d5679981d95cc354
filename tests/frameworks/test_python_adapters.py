"""The real numba-cuda, cuda.core and RMM. Copies and fills move data, in place of kernels."""

import ctypes
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import cuda.core
import numba.cuda
import numpy as np
import pytest
import rmm
from cuda.bindings import driver
from rmm.pylibrmm.stream import Stream as RmmStream

import warmalloc

EXAMPLE = Path(__file__).parents[2] / "examples/one_pool/three_libraries.py"
MIB = 1 << 20
SIZE = 64 * MIB
TOUCHED = 4096  # The stand-in skips large copies.


class Numba:
    """Each of these three classes gives a block as its address and a function that frees it on a stream."""

    def allocate(self, size, stream, device=0):
        with numba.cuda.gpus[device]:
            arrays = [numba.cuda.device_array(size, "uint8", stream=numba.cuda.external_stream(int(stream.handle)))]
        return arrays[0].__cuda_array_interface__["data"][0], lambda _stream: arrays.clear()


class CudaCore:
    def allocate(self, size, stream, device=0):
        buffer = cuda.core.Device(device).allocate(size, stream=stream)
        return int(buffer.handle), buffer.close


class Rmm:
    def allocate(self, size, stream, device=0):
        resource = rmm.mr.get_per_device_resource(device)
        address = resource.allocate(size, RmmStream(stream))
        return address, lambda stream: resource.deallocate(address, size, RmmStream(stream))


def each(*libraries):
    return pytest.mark.parametrize("library", [kind() for kind in libraries], ids=lambda made: type(made).__name__)


@pytest.fixture(autouse=True)
def _installed(standin):
    warmalloc.numba.install()
    for device in (1, 0):
        cuda.core.Device(device).set_current()
        warmalloc.cuda_core.install(device)
        warmalloc.rmm.install(device)
    yield
    standin.nullgpu_set_lag(0)
    assert standin.nullgpu_take_fault() == 0
    assert warmalloc.allocated(0) == warmalloc.allocated(1) == 0


@pytest.fixture
def host_waits(standin):
    """Leaves all work queued until it is waited for, and counts those waits."""
    standin.nullgpu_set_lag(10**9)
    standin.nullgpu_ledger.restype = ctypes.c_char_p
    return lambda: json.loads(standin.nullgpu_ledger())["order"]["host_waits"]


def new_stream():
    return cuda.core.Device().create_stream(options=cuda.core.StreamOptions(nonblocking=True))


def check(result):
    assert result[0] == driver.CUresult.CUDA_SUCCESS


def fill(address, value, stream):
    check(driver.cuMemsetD8Async(address, value, TOUCHED, stream.handle))


def run(code, **variables):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@each(Numba, CudaCore, Rmm)
@pytest.mark.parametrize("device", [0, 1])
def test_blocks_come_from_their_devices_allocator(library, device):
    cuda.core.Device(device).set_current()
    stream = new_stream()
    address, free = library.allocate(4096, stream, device)
    assert warmalloc.allocator(device).owns(address)
    assert (warmalloc.allocated(device), warmalloc.allocated(1 - device)) == (4096, 0)
    _, free_nothing = library.allocate(0, stream, device)
    free_nothing(stream)
    cuda.core.Device(1 - device).set_current()
    free(stream)


@each(Numba, CudaCore, Rmm)
@pytest.mark.parametrize("is_short", [False, True])
def test_a_block_is_not_overwritten_while_another_stream_reads_it(library, is_short, host_waits):
    """With room, the successor gets other memory and the host never waits. In a shortage it gets the same, later."""
    own, reader = new_stream(), new_stream()
    copy = cuda.core.Device().allocate(TOUCHED, stream=reader)
    source, free = library.allocate(SIZE, own)
    fill(source, 1, own)
    own.sync()
    if is_short:
        warmalloc.allocator().set_limit(warmalloc.reserved())
    before = host_waits()

    check(driver.cuMemcpyAsync(copy.handle, source, TOUCHED, reader.handle))
    free(reader)
    assert host_waits() == before
    successor, free = library.allocate(SIZE, own)
    assert is_short or host_waits() == before
    assert (successor == source) == is_short

    fill(successor, 2, own)
    own.sync()
    reader.sync()
    assert ctypes.string_at(int(copy.handle), TOUCHED) == b"\1" * TOUCHED
    free(own)


@each(CudaCore, Rmm)
def test_a_block_is_reused_at_once_on_its_own_stream(library, host_waits):
    stream, before = new_stream(), host_waits()
    first, free = library.allocate(SIZE, stream)
    fill(first, 1, stream)
    free(stream)
    second, free = library.allocate(SIZE, stream)
    assert (second, host_waits()) == (first, before)
    free(stream)


def test_both_handles_of_the_legacy_stream_are_one_stream(host_waits):
    first, free = CudaCore().allocate(SIZE, cuda.core.LEGACY_DEFAULT_STREAM)
    fill(first, 1, cuda.core.LEGACY_DEFAULT_STREAM)
    free(None)
    second = warmalloc.allocator().allocate(SIZE, stream=0)
    warmalloc.allocator().deallocate(second)
    assert second == first


def test_a_block_can_be_freed_after_its_own_stream_is_destroyed(capfd):
    own, other = new_stream(), new_stream()
    first, free = Rmm().allocate(SIZE, own)
    own.close()
    free(other)
    second, free = Rmm().allocate(SIZE, other)
    free(other)
    assert (second, capfd.readouterr().err) == (first, "")


def test_a_free_waits_for_a_stream_that_the_allocator_cannot_follow(monkeypatch, host_waits):
    def fail(*_arguments):
        raise warmalloc.DeviceError

    monkeypatch.setattr(warmalloc.Allocator, "hand_over", fail)
    own, other = new_stream(), new_stream()
    address, free = CudaCore().allocate(SIZE, own)
    fill(address, 1, other)
    before = host_waits()
    free(other)
    assert host_waits() == before + 1


@each(Numba, CudaCore, Rmm)
def test_a_shortage_is_a_memory_error_with_warmallocs_report(library):
    warmalloc.allocator().set_limit(SIZE)
    with pytest.raises(MemoryError, match="warmalloc: out of memory"):
        library.allocate(2 * SIZE, new_stream())


@pytest.mark.parametrize("module", ["cuda_core", "rmm"])
def test_a_missing_gpu_is_refused_at_once(module):
    with pytest.raises(warmalloc.NoDeviceError):
        getattr(warmalloc, module).install(2)


def test_cuda_core_describes_and_copies_its_buffers():
    cuda.core.Device(1).set_current()
    stream = new_stream()
    buffer = warmalloc.cuda_core.MemoryResource(1).allocate(TOUCHED, stream=stream)
    assert (buffer.device_id, buffer.is_device_accessible, buffer.is_host_accessible) == (1, True, False)
    buffer.fill(7, stream=stream)
    copy = buffer.copy_to(stream=stream)
    stream.sync()
    assert ctypes.string_at(int(copy.handle), TOUCHED) == b"\7" * TOUCHED
    assert warmalloc.allocated(1) == 2 * TOUCHED


def test_cuda_core_refuses_bad_arguments():
    resource = warmalloc.cuda_core.MemoryResource()
    with pytest.raises(TypeError, match="not NoneType"):
        resource.allocate(MIB, stream=None)
    with pytest.raises(warmalloc.InvalidPointerError):
        resource.deallocate(4096, MIB, stream=new_stream())


def test_cuda_core_allocates_in_a_capture_only_if_it_is_bracketed():
    device, allocator = cuda.core.Device(), warmalloc.allocator()
    builder = device.create_graph_builder().begin_building()
    with pytest.raises(warmalloc.UnsupportedError):
        device.allocate(MIB, stream=builder)
    builder.end_building()

    builder, pool = device.create_graph_builder(), allocator.create_pool("graph")
    allocator.begin_capture(pool, int(builder.stream.handle))
    buffer = device.allocate(MIB, stream=builder.begin_building())
    assert warmalloc.allocated() == MIB
    buffer.close(builder)
    builder.end_building()
    allocator.release_pool(pool)


def test_an_rmm_buffer_is_freed_with_its_last_reference():
    buffer = rmm.DeviceBuffer(size=MIB, mr=warmalloc.rmm.memory_resource())
    assert warmalloc.allocator().owns(buffer.ptr)
    del buffer
    assert warmalloc.allocated() == 0


def test_a_numba_view_keeps_its_array_and_its_values():
    view = numba.cuda.to_device(np.arange(512))[508:]
    assert warmalloc.allocated() == 4096
    assert view.copy_to_host().tolist() == [508, 509, 510, 511]


def test_numba_waits_for_the_last_user_of_another_librarys_block(host_waits):
    warmalloc.allocator().set_limit(SIZE)
    theirs, ours = new_stream(), new_stream()
    address, free = CudaCore().allocate(SIZE, theirs)
    fill(address, 1, theirs)
    free(theirs)

    address, free = Numba().allocate(SIZE, ours)
    fill(address, 2, ours)
    ours.sync()
    theirs.sync()
    assert ctypes.string_at(address, TOUCHED) == b"\2" * TOUCHED
    free(ours)


def test_numba_can_defer_frees_and_reset_its_context():
    with numba.cuda.defer_cleanup():
        with numba.cuda.defer_cleanup():
            numba.cuda.device_array(MIB, "uint8")
        assert warmalloc.allocated() == MIB
    assert warmalloc.allocated() == 0

    array = numba.cuda.device_array(MIB, "uint8")
    numba.cuda.current_context().reset()
    assert warmalloc.allocated() == 0
    del array


def test_numba_sees_the_quota_and_gets_no_ipc_handle():
    warmalloc.allocator().set_limit(4 * SIZE)
    array = numba.cuda.device_array(SIZE, "uint8")
    numba.cuda.device_array(SIZE, "uint8")
    assert numba.cuda.current_context().get_memory_info() == (3 * SIZE, 4 * SIZE)
    with pytest.raises(warmalloc.UnsupportedError):
        numba.cuda.current_context().get_ipc_handle(array.gpu_data)


def test_numba_is_refused_too_late_or_on_an_old_driver(monkeypatch):
    context = numba.cuda.current_context()
    monkeypatch.setattr(context, "memory_manager", object())
    with pytest.raises(warmalloc.UnsupportedError, match="earlier"):
        warmalloc.numba.install()
    monkeypatch.setattr(numba.cuda.cudadrv.driver.Driver, "get_version", lambda _self: (12, 4))
    with pytest.raises(warmalloc.UnsupportedError, match=r"12\.5"):
        warmalloc.numba.MemoryManager(context=context).initialize()


def test_the_example_reserves_its_memory_once():
    assert run(EXAMPLE.read_text()) == "3 requests, 1026 MiB reserved\n"  # With the page after the block.


def test_blocks_may_be_alive_at_exit_even_in_a_cycle():
    code = """
        import cuda.core, numba.cuda, rmm, warmalloc
        warmalloc.cuda_core.install()
        device = cuda.core.Device()
        device.set_current()
        def blocks():
            yield numba.cuda.device_array(256, "uint8")
            yield device.allocate(256, stream=device.create_stream())
            yield rmm.DeviceBuffer(size=256, mr=warmalloc.rmm.memory_resource())
        plain, cycle = list(blocks()), list(blocks())
        cycle.append(cycle)
        warmalloc.rmm.kept = list(blocks())
        print(warmalloc.allocated())
    """
    assert run(code, NUMBA_CUDA_MEMORY_MANAGER="warmalloc.numba") == f"{9 * 256}\n"


def test_rmms_callbacks_outlast_the_module_that_made_them():
    code = """
        import gc, rmm, warmalloc
        cycle = [rmm.DeviceBuffer(size=256, mr=warmalloc.rmm.memory_resource())]
        cycle.append(cycle)
        warmalloc.rmm.memory_resource.cache_clear()  # As exit does.
        del cycle
        gc.collect()
        print(warmalloc.allocated())
    """
    assert run(code, PYTHONMALLOC="debug") == "0\n"
