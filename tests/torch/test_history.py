"""Snapshots, and the history of torch.cuda.memory._record_memory_history."""

import pickle
import time

import pytest
import torch
from torch_support import CAPACITY, GIB, MIB, block, held

as_native = pytest.mark.as_native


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


def pages(address, size):
    return set(range(address, address + size, 2 * MIB))


def mapped_pages(snapshot):
    segments = [segment for segment in snapshot["segments"] if segment["device"] == 0]
    return set().union(*(pages(segment["address"], segment["total_size"]) for segment in segments))


@as_native
def test_segment_events_lead_from_one_snapshot_to_the_next():
    early = block(100 * MIB)
    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        mapped = mapped_pages(torch.cuda.memory._snapshot())
        block(6 * GIB)
        del early
        torch.cuda.empty_cache()
        kept = [block(GIB) for _ in range(6)]
        del kept[::2]
        kept.append(block(3 * GIB))
        with torch.cuda.stream(torch.cuda.Stream()):
            block(64 * MIB)
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
            block(64 * MIB)
        del pool
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            block(64 * MIB).zero_()
        snapshot = torch.cuda.memory._snapshot()
    finally:
        torch.cuda.memory._record_memory_history(None)

    for event in snapshot["device_traces"][0]:
        touched = pages(event["addr"], event["size"])
        if event["action"] in ("segment_alloc", "segment_map"):
            assert mapped.isdisjoint(touched), event
            assert event["frames"], "it names the request that it was for"
            mapped |= touched
        elif event["action"] in ("segment_free", "segment_unmap"):
            assert touched <= mapped, event
            mapped -= touched
        elif event["action"] == "alloc":
            assert event["addr"] // (2 * MIB) * 2 * MIB in mapped, event
    assert mapped == mapped_pages(snapshot)
    assert len(mapped) * 2 * MIB == held()
    del graph
