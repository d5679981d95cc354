"""CUDA graphs, torch.compile's use of them, MemPool, and sharing with other processes."""

import ctypes
import gc

import pytest
import torch
from torch_support import CAPACITY, GIB, MIB, block, held, ledger, overlap, standin

import warmalloc

as_native = pytest.mark.as_native
SIZE = 64 * MIB


def capture_scratch(pool=None):
    """A graph, and the address of a block that it uses and has freed."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        address = block(SIZE).zero_().data_ptr()
    return graph, address


def is_mapped(address):
    attributes = (ctypes.c_int * 64)()
    assert standin.cudaPointerGetAttributes(attributes, ctypes.c_void_p(address)) == 0
    return attributes[0] != 0


@as_native
def test_a_graph_keeps_its_addresses_until_it_is_gone():
    graph, address = capture_scratch()
    torch.cuda.empty_cache()
    others = [block(SIZE) for _ in range(4)]
    assert is_mapped(address)
    assert not any(overlap(other.data_ptr(), address, SIZE) for other in others)
    graph.replay()
    del graph, others
    torch.cuda.empty_cache()
    assert held() < SIZE


@as_native
def test_graphs_share_a_pool_only_when_asked():
    first, address = capture_scratch()
    sharing, shared_address = capture_scratch(first.pool())
    apart, other_address = capture_scratch()
    assert address == shared_address != other_address
    assert sharing.pool() == first.pool() != apart.pool()
    del first, apart
    torch.cuda.empty_cache()
    assert is_mapped(address)
    assert SIZE <= held() < 2 * SIZE


@as_native
def test_an_output_outlives_its_graph():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = block(SIZE)
    del graph
    torch.cuda.empty_cache()
    assert is_mapped(output.data_ptr())
    assert SIZE <= torch.cuda.memory_allocated() <= torch.cuda.memory_reserved() == held()


@as_native
def test_a_whole_training_step_is_captured():
    model = torch.nn.Sequential(torch.nn.Linear(512, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 512)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    batch = torch.ones(256, 512, device="cuda")

    def step():
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    graph.replay()
    private = [segment for segment in torch.cuda.memory_snapshot() if segment["segment_pool_id"] == graph.pool()]
    gradient = model[0].weight.grad.data_ptr()  # Autograd's thread allocated it.
    assert any(0 <= gradient - segment["address"] < segment["total_size"] for segment in private)


@as_native
def test_blocks_freed_during_a_capture_do_not_break_it():
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    failures = ledger()["failures"]
    early = block(SIZE)
    early.record_stream(side)
    with torch.cuda.graph(graph):
        early.record_stream(torch.cuda.current_stream())
        del early
        side.wait_stream(torch.cuda.current_stream())
        block(SIZE).record_stream(side)
        torch.cuda.current_stream().wait_stream(side)
    assert ledger()["failures"] == failures
    del graph
    torch.cuda.empty_cache()
    assert held() < SIZE


@as_native
def test_running_out_during_a_capture():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(torch.OutOfMemoryError):
            block(2 * CAPACITY)
        output = block(SIZE)
    graph.replay()
    assert is_mapped(output.data_ptr())


@as_native
def test_a_dead_graph_gives_way_to_a_large_request():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        block(6 * GIB)
    del graph
    assert block(6 * GIB).data_ptr() != 0


def test_the_limit_and_the_statistics_cover_graphs():
    graph, _ = capture_scratch()
    assert warmalloc.reserved() == held() >= SIZE
    warmalloc.allocator(0).set_limit(GIB)
    try:
        second = torch.cuda.CUDAGraph()
        with pytest.raises(torch.OutOfMemoryError, match="warmalloc"), torch.cuda.graph(second, pool=graph.pool()):
            block(2 * GIB)
    finally:
        warmalloc.allocator(0).set_limit(0)


@pytest.mark.filterwarnings("ignore:The program sets")
def test_expandable_segments_do_not_escape_the_limit():
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    _graph, _ = capture_scratch()
    assert warmalloc.reserved() == held() >= SIZE


def test_another_library_allocates_privately_inside_a_graph():
    allocator, graph = warmalloc.allocator(0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        address = allocator.allocate(SIZE, torch.cuda.current_stream().cuda_stream)
        allocator.deallocate(address)
    torch.cuda.empty_cache()
    assert is_mapped(address)
    del graph
    torch.cuda.empty_cache()
    assert held() < SIZE


@pytest.mark.filterwarnings("ignore")
def test_reduce_overhead_records_replays_and_branches():
    from torch._inductor import config, cudagraph_trees

    # The stand-in runs no Triton kernels, and products of matrices need none.
    cube = torch.compile(lambda x: x @ x @ x, mode="reduce-overhead")
    square = torch.compile(lambda x: x @ x, mode="reduce-overhead")
    gram = torch.compile(lambda x: x @ x.T, mode="reduce-overhead")
    matrix = torch.ones(1024, 1024, device="cuda")
    # With these on, PyTorch checks the pool against its own books at each step.
    with config.patch({"triton.slow_path_cudagraph_asserts": True, "fx_graph_cache": False, "compile_threads": 1}):
        outputs = []
        for second in [square] * 4 + [gram] * 4:
            torch.compiler.cudagraph_mark_step_begin()
            outputs.append(second(cube(matrix)).data_ptr())
    manager = cudagraph_trees.get_manager(0)
    assert manager.debug_checkpointing_counter > 0, "no checkpoint was restored"
    assert outputs[-1] == outputs[-2]
    assert warmalloc.reserved() == held()
    del manager, matrix
    torch.compiler.reset()
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    assert torch.cuda.memory_allocated() < MIB


@as_native
def test_a_mem_pool_keeps_its_blocks_apart_and_frees_them_with_itself():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        assert pool.use_count() == 2
        address = block(SIZE).data_ptr()
    assert pool.use_count() == 1
    torch.cuda.empty_cache()
    assert not overlap(block(SIZE).data_ptr(), address, SIZE)
    with torch.cuda.use_mem_pool(pool):
        assert block(SIZE).data_ptr() == address
    assert [segment["address"] for segment in pool.snapshot()] == [address]
    before = held()
    del pool
    assert held() == before - SIZE


def test_the_cache_gives_way_to_a_mem_pool():
    block(6 * GIB)
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
        assert block(6 * GIB).data_ptr() != 0


@as_native
def test_a_mem_pool_lends_its_memory_if_made_to():
    pool = torch.cuda.MemPool(use_on_oom=True)
    with torch.cuda.use_mem_pool(pool):
        address = block(6 * GIB).data_ptr()
    assert block(5 * GIB).data_ptr() == address
    assert pool.use_count() == 1


@as_native
def test_a_mem_pool_that_does_not_split():
    pool = torch.cuda.MemPool(no_split=True)
    with torch.cuda.use_mem_pool(pool):
        tensors = [block(4 * MIB), block(4 * MIB)]
    assert len(pool.snapshot()) == len(tensors)


own_segments = []


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
def allocate(size, device, stream):
    address = ctypes.c_void_p()
    standin.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(size))
    own_segments.append(address.value)
    return address.value


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
def free(address, size, device, stream):
    own_segments.remove(address)
    standin.cudaFree(ctypes.c_void_p(address))


@as_native
def test_a_mem_pool_with_its_own_allocator():
    own = torch._C._cuda_customAllocator(*(ctypes.cast(hook, ctypes.c_void_p).value for hook in (allocate, free)))
    pool = torch.cuda.MemPool(own)
    with torch.cuda.use_mem_pool(pool):
        tensor = block(SIZE)
    assert own_segments == [tensor.data_ptr()]
    assert torch.cuda.memory_reserved() == held()
    del tensor, pool
    assert own_segments == []


def test_sharing_a_tensor_names_the_remedy():
    with pytest.raises(RuntimeError, match="use_mem_pool"):
        block(SIZE).untyped_storage()._share_cuda_()


@as_native
def test_a_tensor_of_a_mem_pool_can_be_exported():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        first, second = block(4096), block(4096)
    _, handle, size, offset, counter_file, counter_offset, *_ = second.untyped_storage()._share_cuda_()
    torch.UntypedStorage._release_ipc_counter_cuda(counter_file, counter_offset)
    assert handle
    assert (size, offset) == (4096, second.data_ptr() - first.data_ptr())
    del first, second
