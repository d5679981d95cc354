"""Statistics and the profiler."""

import contextlib
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch_support import GIB, MIB, block, held, ledger, python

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
    block(257 * MIB)
    assert api.memory_reserved() == held() == before + 258 * MIB
    api.empty_cache()
    assert api.memory_reserved() == held() == before
    assert api.max_memory_reserved() == before + 258 * MIB
    api.reset_peak_memory_stats()
    assert api.max_memory_reserved() == before


@as_native
def test_a_reserved_peak_counts_even_if_nobody_looked():
    before = held()
    block(257 * MIB)
    torch.cuda.empty_cache()
    assert torch.cuda.max_memory_reserved() == before + 258 * MIB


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
    assert after["segment.all.current"] == sum(not it["is_expandable"] for it in torch.cuda.memory_snapshot())
    assert after["num_device_alloc"] > 0
    api.reset_accumulated_memory_stats()
    assert api.memory_stats()["allocation.all.allocated"] == api.memory_stats()["num_device_alloc"] == 0


def test_memory_stats_has_warmallocs_own_figures_for_the_device_asked_about():
    kept = block(64 * MIB, "cuda:1")
    for device in (0, "cuda:1"):
        ours = {key: value for key, value in torch.cuda.memory_stats(device).items() if key.startswith("warmalloc.")}
        assert ours == warmalloc.metrics(torch.device(device).index, prefix="warmalloc.")
    assert ours["warmalloc.allocated"] >= kept.nbytes
    assert pickle.loads(pickle.dumps(torch.cuda.memory_stats)) is torch.cuda.memory_stats
    assert warmalloc.metrics()["warmalloc/allocated"] == warmalloc.allocated(0) + warmalloc.allocated(1)


@as_native
def test_memory_summary():
    tensor = block(3 * GIB)
    row = next(line for line in torch.cuda.memory_summary().splitlines() if "Allocated memory" in line)
    assert f"{tensor.numel() // MIB} MiB" in row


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


def figures_of(segments):
    """What memory_stats should say. Under expandable segments too, mapped memory is no segment and has no holes."""
    plain = [segment for segment in segments if not segment["is_expandable"]]
    split = [entry for segment in plain if len(segment["blocks"]) > 1 for entry in segment["blocks"]]
    holes = [entry["size"] for entry in split if entry["state"] == "inactive"]
    return {
        "segment.all.current": len(plain),
        "inactive_split.all.current": len(holes),
        "inactive_split_bytes.all.current": sum(holes),
        "active_bytes.all.current": sum(segment["active_size"] for segment in segments),
        "allocated_bytes.all.current": sum(segment["allocated_size"] for segment in segments),
        "reserved_bytes.all.current": sum(segment["total_size"] for segment in segments),
        "reserved_bytes.small_pool.current": sum(it["total_size"] for it in segments if it["segment_type"] == "small"),
    }


@as_native
def test_every_figure_agrees_with_a_snapshot_at_every_step():
    pool, choices, live, side = torch.cuda.MemPool(), random.Random(1), [], torch.cuda.Stream()
    for step in range(400):
        if choices.random() < len(live) / 40:
            live.pop(choices.randrange(len(live))).record_stream(choices.choice([side, torch.cuda.default_stream()]))
        else:
            with torch.cuda.use_mem_pool(pool) if step % 2 else contextlib.nullcontext():
                live.append(block(int(2 ** choices.uniform(0, 26))))
        expected, stats = figures_of(torch.cuda.memory_snapshot()), torch.cuda.memory_stats()
        assert {key: stats[key] for key in expected} == expected
    live.clear()


@as_native
def test_peaks_are_exact_though_nobody_looks():
    before, pool = torch.cuda.memory_stats(), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        tensors = [block(4096) for _ in range(9)] + [block(64 * MIB)]
    del tensors[:8:2]
    del tensors, pool
    after = torch.cuda.memory_stats()
    rise = {key: after[f"{key}.peak"] - before[f"{key}.current"] for key in ("segment.all", "inactive_split.all")}
    assert rise == {"segment.all": 2, "inactive_split.all": 5}


def test_slack_follows_the_present_need():
    choices = random.Random(1)

    def run(steps, largest):
        for _ in range(steps):
            length = choices.uniform(0.3, 1)
            activations = [block(int(largest * length * choices.uniform(0.5, 1))) for _ in range(24)]
            while activations:
                block(activations.pop().numel() // 2)

    run(300, 20 * MIB)
    weights = [block(256 * MIB) for _ in range(20)]
    run(300, 20 * MIB)
    assert torch.cuda.max_memory_reserved() <= 1.03 * torch.cuda.max_memory_allocated(), len(weights)


def test_queries_change_nothing():
    def step(*queries):
        tensors, addresses = [], []
        for size in (40, 8, 24, 100, 16, 8, 56, 32):
            tensors = [*tensors[-5:], block(size * MIB)]
            addresses.append(tensors[-1].data_ptr())
            for query in queries:
                query()
        return addresses

    def planned_step(*queries):
        before = warmalloc.stats()
        addresses = step(*queries)
        after = warmalloc.stats()
        return addresses, after.planned_requests - before.planned_requests, after.driver_calls - before.driver_calls

    assert any(planned_step()[1:] == (8, 0) for _ in range(20_000)), "it never settled"
    queries = (torch.cuda.memory_allocated, torch.cuda.memory_snapshot, torch.accelerator.get_memory_info)
    assert [planned_step(*queries) for _ in range(4)] == [planned_step() for _ in range(4)]
    assert planned_step(*queries)[1:] == (8, 0)
