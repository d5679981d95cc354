"""The bindings. What the allocator decides is tested in C++."""

import ast
import dataclasses
import gc
import json
import pickle
import re
import sys
import threading
import weakref

import pytest

import warmalloc
from warmalloc import Allocator, SimulatedDevice

MiB, GiB = 1 << 20, 1 << 30


@pytest.fixture
def allocator():
    return Allocator(SimulatedDevice(GiB))


@pytest.mark.parametrize("strategy", ["planned", "auto_growth", "auto_growth_v2", "cuda_malloc_async"])
def test_allocates_counts_and_releases(strategy):
    allocator = Allocator(SimulatedDevice(), strategy=strategy)
    address = allocator.allocate(64 * MiB - 1)
    stats = allocator.stats()
    assert (stats.strategy, stats.phase, stats.requested, stats.allocated) == (
        strategy,
        "warmup",
        64 * MiB - 1,
        64 * MiB,
    )
    assert allocator.owns(address)

    allocator.deallocate(address)
    allocator.empty_cache()
    assert (allocator.stats().reserved, allocator.stats().max_allocated) == (0, 64 * MiB)
    allocator.reset_peak_stats()
    assert allocator.stats().max_reserved == 0


def test_lists_blocks_with_their_streams_and_pools():
    device = SimulatedDevice()
    allocator, stream = Allocator(device), device.create_stream()
    pool = allocator.create_pool()
    allocator.begin_capture(pool, stream)
    address = allocator.allocate(1000, stream)
    allocator.end_capture(pool)

    (chunk,) = allocator.chunks()
    assert (chunk.stream, chunk.pool) == (stream, pool)
    assert warmalloc.BlockInfo(address, size=1024, requested=1000, state="allocated") in chunk.blocks


def test_a_graph_pool_is_routed_to_restored_and_trimmed():
    device = SimulatedDevice()
    allocator, streams = Allocator(device), [device.create_stream(), device.create_stream()]
    pool = allocator.create_pool("graph")
    allocator.begin_routing(pool, streams[0])
    for size in (256 * MiB, 512 * MiB):
        allocator.deallocate(address := allocator.allocate(size, streams[0]))
    allocator.end_routing(pool)
    assert allocator.explain().account.pools_idle == 514 * MiB  # With the page after the block.

    assert allocator.allocate_at(pool, address, MiB, streams[0]) == address
    with pytest.raises(warmalloc.InvalidArgumentError):
        allocator.allocate_at(pool, address, MiB, streams[0])
    allocator.deallocate(address)
    allocator.trim_pool(pool)
    assert allocator.stats().reserved == 0

    allocator.begin_capture(pool, streams)
    for stream in (*streams, 0):
        allocator.allocate(MiB, stream)
    allocator.end_capture(pool)
    assert allocator.explain().account.pools_live == 2 * MiB
    allocator.check_invariants()


def test_a_pools_bad_arguments_are_named(allocator):
    with pytest.raises(warmalloc.InvalidArgumentError, match="'chunks' or 'graph'"):
        allocator.create_pool("mapped")
    with pytest.raises(warmalloc.InvalidArgumentError, match="no stream"):
        allocator.begin_routing(allocator.create_pool(), [])
    with pytest.raises(TypeError):
        allocator.begin_capture(allocator.create_pool(), None)
    with pytest.raises(warmalloc.InvalidArgumentError, match="99"):
        allocator.trim_pool(99)


def test_an_explanation_is_text_and_data(allocator):
    for _ in range(3):
        allocator.allocate(64 * MiB)
    explanation = allocator.explain()
    assert "3 blocks of 64.00 MiB" in str(explanation)
    assert (explanation.culprit, explanation.account.live, explanation.advice) == ("none", 192 * MiB, ())
    assert json.loads(json.dumps(dataclasses.asdict(explanation)))["groups"][0]["count"] == 3


def test_a_block_waits_for_a_recorded_stream():
    device = SimulatedDevice(lagging=True)
    allocator, reader = Allocator(device), device.create_stream()
    first = allocator.allocate(64 * MiB)
    device.launch(reader, first, 64 * MiB)
    allocator.record_stream(first, reader)
    allocator.deallocate(first)
    assert allocator.allocate(64 * MiB) != first
    device.finish(reader)
    assert allocator.allocate(64 * MiB) == first
    assert device.violations() == []


@pytest.mark.parametrize(
    "name", ["MemoryInfo", "BlockInfo", "ChunkInfo", "MemoryAccount", "Growth", "BlockGroup", "Explanation"]
)
def test_records_have_every_member_of_the_header(name):
    record = getattr(warmalloc, name)
    header = "".join(
        (warmalloc.include_dir() / "warmalloc" / file).read_text() for file in ("stats.h", "explanation.h")
    )
    body = re.search(rf"struct {record.__name__} {{(.*?)\n}};", header, re.S)[1]
    assert [field.name for field in dataclasses.fields(record)] == re.findall(r"^  [^/ ]+ (\w+)[ ;]", body, re.M)


def test_every_statistic_arrives_with_its_declared_type(allocator):
    stats = allocator.stats()
    for field in dataclasses.fields(stats):
        assert type(getattr(stats, field.name)) is type(field.default), field.name


def test_out_of_memory_is_a_memory_error_with_details(allocator):
    allocator.set_limit(128 * MiB)
    with pytest.raises(MemoryError, match="out of memory") as raised:
        allocator.allocate(256 * MiB)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.cause, error.request, error.limit, error.device_total) == ("limit", 256 * MiB, 128 * MiB, GiB)
    assert allocator.allocate(MiB)


def test_misuse_raises_and_changes_nothing(allocator):
    address = allocator.allocate(MiB)
    with pytest.raises(warmalloc.InvalidPointerError):
        allocator.deallocate(address + 256)
    with pytest.raises(warmalloc.InvalidPointerError):
        allocator.record_stream(address + 256, 0)
    for size in (-1, 1 << 64):
        with pytest.raises(warmalloc.InvalidArgumentError, match=str(size)):
            allocator.allocate(size)
    with pytest.raises(TypeError):
        allocator.allocate(1.5)
    with pytest.raises(TypeError, match="SimulatedDevice"):
        Allocator("cuda")
    assert allocator.stats().allocated == MiB


def test_options_can_be_read_back():
    allocator = Allocator(SimulatedDevice(), strategy="AUTO_GROWTH", memory_limit=GiB, free_idle_chunk=True)
    changed = {option.member: option.value for option in allocator.options() if option.source == "program"}
    assert changed == {"strategy": "auto_growth", "memory_limit": "1024", "free_idle_chunk": "true"}


@pytest.mark.parametrize(("name", "value"), [("stream_waits", "always"), ("graph_pools", "chunks")])
def test_an_option_with_named_values_takes_its_name(name, value):
    options = Allocator(SimulatedDevice(), **{name: value}).options()
    assert [(option.member, option.value) for option in options if option.source == "program"] == [(name, value)]


@pytest.mark.parametrize(
    ("name", "value"),
    [("stratgy", 1), ("strategy", "best"), ("headroom", -1), ("headroom", 0.5), ("page_moves", "no"), ("alignment", 3)],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(warmalloc.InvalidOptionError, match=name):
        Allocator(SimulatedDevice(), **{name: value})


def test_the_callback_can_free_and_have_the_request_tried_again(allocator):
    blocks, requests = [allocator.allocate(768 * MiB)], []

    def evict(shortage):
        requests.append(shortage.request)
        allocator.deallocate(blocks.pop())
        return True

    allocator.set_out_of_memory_callback(evict)
    assert allocator.allocate(512 * MiB)
    allocator.set_out_of_memory_callback(None)
    with pytest.raises(MemoryError):
        allocator.allocate(768 * MiB)
    assert requests == [512 * MiB]


def test_a_callback_that_raises_is_reported_and_the_shortage_stands(allocator, monkeypatch):
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", lambda event: reported.append(event.exc_type))
    allocator.allocate(768 * MiB)
    allocator.set_out_of_memory_callback(lambda _: 1 / 0)
    with pytest.raises(warmalloc.OutOfMemoryError):
        allocator.allocate(512 * MiB)
    assert reported == [ZeroDivisionError]


def test_a_callback_does_not_keep_its_allocator_alive():
    device = SimulatedDevice(GiB)
    allocator = Allocator(device, initial_reserve=GiB)
    allocator.set_out_of_memory_callback(lambda _, itself=allocator: False)
    reference = weakref.ref(allocator)
    del allocator
    gc.collect()
    assert reference() is None
    assert device.set_neighbour_bytes(GiB)


def test_other_threads_run_while_a_request_waits():
    allocator = Allocator(SimulatedDevice(GiB), retry_time_ms=20_000)
    release = threading.Timer(0.2, allocator.deallocate, [allocator.allocate(768 * MiB)])
    release.start()
    assert allocator.allocate(512 * MiB)
    release.join()


def test_python_and_c_share_the_process_wide_allocators(simulator):
    code = """
        c = ctypes.CDLL(str(warmalloc.library_dir() / "libwarmalloc.so"))
        block = ctypes.c_void_p()
        assert c.warmalloc_malloc(ctypes.byref(block), ctypes.c_size_t(8 * MiB), 1, None) == 0
        assert (warmalloc.active_devices(), warmalloc.allocated(1), warmalloc.allocated(0)) == ([1], 8 * MiB, 0)
        assert warmalloc.allocator(1) is warmalloc.allocator(1)

        warmalloc.allocator(1).set_out_of_memory_callback(lambda _: warmalloc.allocator(1).deallocate(hog) or True)
        hog = warmalloc.allocator(1).allocate(60 * GiB)
        assert c.warmalloc_malloc(ctypes.byref(block), ctypes.c_size_t(40 * GiB), 1, None) == 0
        assert warmalloc.max_reserved(1) >= warmalloc.max_allocated(1) == 60 * GiB + 8 * MiB

        warmalloc._set_warmup(False)
        assert warmalloc.stats(1).phase == "steady"
        warmalloc.set_warmup(True)
        assert warmalloc.stats(1).phase == "warmup"
        warmalloc.allocator(1).deallocate(block.value)
        warmalloc.empty_cache()
        warmalloc.reset_peak_stats(1)
        print(warmalloc.max_reserved(1) // MiB)
    """
    assert simulator.check(code).stdout == "20\n"  # The cell under the block that is left.


def test_flags_can_be_set_until_an_allocator_exists(simulator):
    code = """
        warmalloc.set_flags({"FLAGS_use_auto_growth_v2": True, "FLAGS_gpu_memory_limit_mb": 64})
        assert {option.member: option.value for option in warmalloc.effective_options()}["memory_limit"] == "64"
        assert warmalloc.allocator().stats().strategy == "auto_growth_v2"
        print(raised(warmalloc.InvalidOptionError, warmalloc.set_flags, {"FLAGS_gpu_memory_limit_mb": 128}))
    """
    assert "FLAGS_gpu_memory_limit_mb" in simulator.check(code).stdout


def test_metrics_are_flat_numbers_whose_keys_never_change(standin):
    code = """
        unused = warmalloc.metrics()
        warmalloc.allocator(1).allocate(4 * MiB), warmalloc.mark_step()
        assert warmalloc.metrics() == warmalloc.metrics(1) != warmalloc.metrics(0)
        warmalloc.allocator(0).allocate(8 * MiB), warmalloc.mark_step()
        both = json.loads(json.dumps(warmalloc.metrics()))
        assert both.keys() == unused.keys() and {type(value) for value in both.values()} == {int, float}
        print(both["warmalloc/allocated"] // MiB, both["warmalloc/steps"], warmalloc.metrics(1, prefix="")["steps"])
    """
    assert standin.check(code, NULLGPU_DEVICES=2).stdout == "12 1 2\n"


def test_no_gpu_is_an_error_and_never_a_simulation(python):
    code = "print(raised(warmalloc.NoDeviceError, warmalloc.allocator), warmalloc.max_reserved())"
    assert python.check(code, CUDA_VISIBLE_DEVICES="").stdout.endswith(" 0\n")


def test_runs_on_the_cuda_device(standin):
    code = """
        allocator = warmalloc.Allocator(1)
        address = allocator.allocate(60 * MiB)
        assert process.nullgpu_can_access(1, ctypes.c_void_p(address), ctypes.c_size_t(60 * MiB))
        del allocator
        print(ledger()["peak_bytes"] // MiB, ledger()["current_bytes"])
    """
    assert standin.check(code, NULLGPU_DEVICES=2).stdout == "60 0\n"


def test_exit_is_clean_while_daemon_threads_allocate(simulator):
    code = """
        import threading
        c = ctypes.CDLL(str(warmalloc.library_dir() / "libwarmalloc.so"))
        allocator, started = warmalloc.allocator(), threading.Barrier(5)
        allocator.allocate(60 * GiB)
        allocator.set_out_of_memory_callback(lambda _: False)
        def churn():
            started.wait()
            while True:
                allocator.deallocate(allocator.allocate(MiB))
                allocator.stats()
                raised(MemoryError, allocator.allocate, 40 * GiB)
                c.warmalloc_malloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(40 * GiB), 0, None)
        for _ in range(4):
            threading.Thread(target=churn, daemon=True).start()
        started.wait()
        threading.Event().wait(0.05)
    """
    assert simulator.check(code).stderr == ""


def test_importing_loads_no_native_library(python):
    assert python.check("print('libwarmalloc' in open('/proc/self/maps').read())").stdout == "False\n"


def test_every_public_name_exists():
    assert [name for name in warmalloc.__all__ if not hasattr(warmalloc, name)] == []


def test_the_stub_matches_the_extension():
    """pybind11 hides signatures from mypy's stubtest, but spells them out in each docstring."""
    from warmalloc import _core

    def parameters(function):
        arguments = function.args
        names = [argument.arg for argument in arguments.args + arguments.kwonlyargs]
        defaults = [ast.literal_eval(value) for value in arguments.defaults + arguments.kw_defaults]
        return names, defaults, len(arguments.kwonlyargs), arguments.kwarg is not None

    def in_stub(scope):
        return {
            node.name: in_stub(node) if isinstance(node, ast.ClassDef) else parameters(node)
            for node in scope.body
            if isinstance(node, ast.ClassDef | ast.FunctionDef)
        }

    def in_extension(scope):
        found = {}
        for name, value in vars(scope).items():
            if isinstance(value, type):
                found[name] = in_extension(value)
            elif callable(value) and (value.__doc__ or "").startswith(f"{name}("):
                found[name] = parameters(ast.parse(f"def {value.__doc__.splitlines()[0]}: ...").body[0])
        return found

    stub = warmalloc.library_dir().parent / "_core.pyi"
    assert in_stub(ast.parse(stub.read_text())) == in_extension(_core)


def test_none_is_no_value_for_a_flag_or_for_warmup(simulator):
    simulator.check("""
        assert "cannot be None" in str(raised(ValueError, warmalloc.set_flags, {"FLAGS_warmalloc_trace": None}))
        assert raised(TypeError, warmalloc.set_warmup, None)
    """)
