"""Statistics, limits, running out of memory, the profiler and snapshots."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch_support import CAPACITY, GIB, MIB, block, held, ledger, python

import warmalloc

as_native = pytest.mark.as_native
both_modules = pytest.mark.parametrize("api", [torch.cuda, torch.accelerator], ids=["cuda", "accelerator"])


def test_the_native_allocator_passes_the_tests_marked_as_native(request):
    result = python("-m", "pytest", "-q", "-pno:cacheprovider", request.path.parent, "--native", "-m", "as_native")
    assert " passed" in result.stdout


def test_tensors_come_from_the_process_wide_allocator():
    tensor = block(1000)
    assert torch.cuda.get_allocator_backend() == "warmalloc"
    assert warmalloc.allocator(0).owns(tensor.data_ptr())


@as_native
@both_modules
def test_allocated_and_its_peak(api):
    before = api.memory_allocated()
    large, small, empty = block(256 * MIB), block(1), block(0)
    assert empty.data_ptr() == 0
    assert api.memory_allocated() - before == 256 * MIB + 512
    del large
    assert api.memory_allocated() - before == 512
    assert api.max_memory_allocated() - before == 256 * MIB + 512
    api.reset_peak_memory_stats()
    assert api.max_memory_allocated() - before == 512
    del small
    assert api.memory_allocated() == before


@as_native
@both_modules
def test_reserved_follows_the_driver(api):
    before = held()
    block(256 * MIB)
    assert api.memory_reserved() == held() == before + 256 * MIB
    api.empty_cache()
    assert api.memory_reserved() == held() == before
    assert api.max_memory_reserved() == before + 256 * MIB
    api.reset_peak_memory_stats()
    assert api.max_memory_reserved() == before


@as_native
def test_a_reserved_peak_counts_even_if_nobody_looked():
    before = held()
    block(256 * MIB)
    torch.cuda.empty_cache()
    assert torch.cuda.max_memory_reserved() == before + 256 * MIB


@as_native
@both_modules
def test_memory_stats_by_size_class(api):
    before = api.memory_stats()
    kept = [block(1000), block(MIB), block(64 * MIB)]
    block(32 * MIB)
    after = api.memory_stats()
    expected = {
        "allocation.all.allocated": 4,
        "allocation.all.freed": 1,
        "allocation.small_pool.current": 2,
        "allocation.large_pool.peak": 2,
        "active.all.current": len(kept),
        "allocated_bytes.small_pool.current": 1024 + MIB,
        "requested_bytes.small_pool.current": 1000 + MIB,
        "active_bytes.large_pool.current": 64 * MIB,
        "allocated_bytes.large_pool.freed": 32 * MIB,
    }
    assert {key: after[key] - before[key] for key in expected} == expected
    assert after["reserved_bytes.large_pool.peak"] - before["reserved_bytes.large_pool.peak"] >= 96 * MIB
    assert after["segment.all.current"] == len(torch.cuda.memory_snapshot())
    assert after["num_device_alloc"] > 0
    api.reset_accumulated_memory_stats()
    assert api.memory_stats()["allocation.all.allocated"] == api.memory_stats()["num_device_alloc"] == 0


@as_native
def test_memory_summary():
    tensor = block(3 * GIB)
    row = next(line for line in torch.cuda.memory_summary().splitlines() if "Allocated memory" in line)
    assert f"{tensor.numel() // MIB} MiB" in row


@as_native
def test_memory_fraction():
    torch.cuda.set_per_process_memory_fraction(0.25)
    try:
        assert torch.cuda.get_per_process_memory_fraction() == 0.25
        kept = block(CAPACITY // 8)
        with pytest.raises(torch.OutOfMemoryError):
            block(CAPACITY // 4)
        assert held() <= CAPACITY // 4
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert block(CAPACITY // 2).data_ptr() != kept.data_ptr()


def test_a_fraction_of_zero_allows_nothing():
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            block(64 * MIB)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@as_native
@pytest.mark.parametrize("size", [2 * CAPACITY, 1 << 62])
def test_training_goes_on_after_running_out(size):
    model = torch.nn.Linear(256, 256, device="cuda")
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\."):
        block(size)
    model(torch.ones(8, 256, device="cuda")).sum().backward()
    assert model.weight.grad.shape == (256, 256)
    assert block(MIB).data_ptr() != 0


def test_the_error_carries_our_message():
    with pytest.raises(warmalloc.OutOfMemoryError) as ours:
        warmalloc.allocator(0).allocate(2 * CAPACITY)
    with pytest.raises(torch.OutOfMemoryError) as theirs:
        block(2 * CAPACITY)
    assert str(ours.value) in str(theirs.value)


@as_native
def test_failures_are_counted_and_observed():
    seen = []
    torch._C._cuda_attach_out_of_memory_observer(lambda device, size, total, free: seen.append((device, size, total)))
    with pytest.raises(torch.OutOfMemoryError):
        block(2 * CAPACITY)
    assert seen == [(0, 2 * CAPACITY, CAPACITY)]
    assert torch.cuda.memory_stats()["num_ooms"] == 1


@as_native
def test_cudnn_benchmark():
    convolution = torch.nn.Conv2d(3, 16, 3, device="cuda")
    images = torch.ones(4, 3, 32, 32, device="cuda", requires_grad=True)
    queries = ledger()["calls"].get("cudaMemGetInfo", 0)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        convolution(images).sum().backward()
    assert images.grad.shape == images.shape
    assert ledger()["calls"]["cudaMemGetInfo"] > queries, "it never asked how large a workspace may be"


@as_native
def test_the_profiler_sees_each_block_once():
    pool = torch.cuda.MemPool()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        block(48 * MIB)
        with torch.cuda.use_mem_pool(pool):
            block(32 * MIB)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert [event.nbytes() // MIB for event in events] == [48, -48, 32, -32]
    assert {event.device_type() for event in events} == {torch.autograd.DeviceType.CUDA}


def blocks_by_address(segments):
    return {entry["address"]: entry for segment in segments for entry in segment["blocks"]}


@as_native
def test_a_snapshot_tiles_the_reserved_memory():
    tensors = [block(size) for size in (100, 64 * MIB, 3 * MIB, 5000)]
    del tensors[1]
    segments = torch.cuda.memory_snapshot()
    assert sum(segment["total_size"] for segment in segments) == torch.cuda.memory_reserved()
    assert sum(segment["allocated_size"] for segment in segments) == torch.cuda.memory_allocated()
    assert all(sum(entry["size"] for entry in segment["blocks"]) == segment["total_size"] for segment in segments)
    for tensor in tensors:
        entry = blocks_by_address(segments)[tensor.data_ptr()]
        assert (entry["state"], entry["requested_size"]) == ("active_allocated", tensor.numel())


@as_native
def test_history_has_events_stacks_and_times(tmp_path):
    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        kept, dropped = block(4 * MIB), block(6 * MIB).data_ptr()
        with pytest.raises(torch.OutOfMemoryError):
            block(2 * CAPACITY)
        torch.cuda.memory._dump_snapshot(tmp_path / "snapshot.pickle")
    finally:
        torch.cuda.memory._record_memory_history(None)
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())
    events = [event for event in snapshot["device_traces"][0] if not event["action"].startswith(("segment", "snap"))]
    assert [(event["action"], event.get("addr"), event["size"]) for event in events] == [
        ("alloc", kept.data_ptr(), 4 * MIB),
        ("alloc", dropped, 6 * MIB),
        ("free_requested", dropped, 6 * MIB),
        ("free_completed", dropped, 6 * MIB),
        ("oom", None, 2 * CAPACITY),
    ]
    assert events[0]["time_us"] / 1e6 == pytest.approx(time.time(), abs=3600)
    assert events[0]["frames"][0]["name"] == "block"
    assert blocks_by_address(snapshot["segments"])[kept.data_ptr()]["frames"][0]["name"] == "block"
    assert "4.0MiB" in torch.cuda._memory_viz.trace(snapshot)


@as_native
def test_history_keeps_the_latest_entries_and_their_labels():
    block(MIB)
    torch.cuda.memory._record_memory_history(context=None, max_entries=4)
    try:
        torch.cuda.memory._set_memory_metadata("label")
        for size in range(1, 10):
            block(size)
        events = torch.cuda.memory._snapshot()["device_traces"][0]
    finally:
        torch.cuda.memory._set_memory_metadata("")
        torch.cuda.memory._record_memory_history(None)
    assert len(events) == 4
    assert [(event["size"], event["user_metadata"]) for event in events if event["action"] == "alloc"] == [(9, "label")]


@pytest.mark.skipif(torch.__version__ < "2.14", reason="older releases have no annotations")
@as_native
def test_history_skips_actions_and_takes_annotations():
    torch.cuda.memory._record_memory_history(context=None, skip_actions=["free_requested", "free_completed"])
    try:
        tensor = block(100)
        torch._C._cuda_annotateMemory(tensor.data_ptr(), "note")
        del tensor
        events = torch.cuda.memory._snapshot()["device_traces"][0]
    finally:
        torch.cuda.memory._record_memory_history(None)
    seen = [(event["action"], event["user_metadata"]) for event in events if event["size"] == 100]
    assert seen == [("alloc", ""), ("annotate", "note")]


@as_native
def test_threads_keep_the_counters_right():
    def churn(size):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(500):
                block(size).record_stream(torch.cuda.default_stream())

    before = torch.cuda.memory_allocated()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, [100, 5000, MIB, 8 * MIB]))
    stats = torch.cuda.memory_stats()
    assert stats["allocation.all.allocated"] == stats["allocation.all.freed"] == 2000
    assert torch.cuda.memory_allocated() == before


@as_native
def test_raw_blocks():
    before = torch.cuda.memory_allocated()
    address = torch.cuda.caching_allocator_alloc(2 * MIB, stream=torch.cuda.Stream())
    assert torch.cuda.memory_allocated() == before + 2 * MIB
    torch.cuda.caching_allocator_delete(address)
    assert torch.cuda.memory_allocated() == before
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.cuda.caching_allocator_delete(address)


def test_turning_the_cache_off_is_refused():
    with pytest.raises(RuntimeError, match="run without warmalloc"):
        torch.cuda.memory.caching_allocator_enable(False)
