"""Tags, sleep and wake. On the stand-in device memory is host memory, so the bytes are real."""

import gc
import weakref

import pytest

import warmalloc

MIB = 1 << 20


@pytest.fixture
def allocator():
    device = warmalloc.SimulatedDevice(1024 * MIB)
    yield warmalloc.Allocator(device)
    assert device.violations() == []


def test_real_bytes_come_through_a_sleep_on_every_device(standin):
    standin.check(
        """
        import random
        def write(device, size):
            address, data = warmalloc.allocator(device).allocate(size), random.Random(size).randbytes(size)
            ctypes.memmove(address, data, size)
            return address, data
        def held():
            return [device["current_bytes"] for device in ledger()["devices"]]
        def is_intact(address, data):
            return ctypes.string_at(address, len(data)) == data

        kept = [write(0, size) for size in (1, 70_001, 5 * MiB + 3)]
        with warmalloc.tag("weights"):
            kept += [write(1, 19 * MiB + 1), write(0, 3 * MiB)]  # The second device's allocator is made in here.
        with warmalloc.tag("kv_cache", keep_contents=False):
            cache = write(0, 8 * MiB)

        for _ in range(2):
            before = sum(held())
            report = warmalloc.sleep()
            assert held() == [0, 0] and report.released == before and report.unreleased == ()
            assert 27 * MiB < report.saved < 28 * MiB
            assert set_neighbour(warmalloc.memory_info(1).free - 4 * MiB, 1)
            assert "Nothing is lost" in str(raised(warmalloc.OutOfMemoryError, warmalloc.wake))
            assert held() == [0, 0]
            assert set_neighbour(0, 1)

            warmalloc.wake(["weights"])
            assert all(is_intact(*block) for block in kept)
            assert not process.nullgpu_can_access(0, ctypes.c_void_p(cache[0]), ctypes.c_size_t(1))
            warmalloc.wake(["kv_cache"])
            assert not is_intact(*cache)
        assert process.nullgpu_take_fault() == 0
        """,
        NULLGPU_DEVICES=2,
    )


def test_a_tag_holds_for_an_allocator_that_is_made_inside_it(simulator):
    simulator.check("""
        with warmalloc.tag("weights"):
            assert warmalloc.sleep(["weights"]).released == 0 and warmalloc.active_devices() == []
            warmalloc.allocator(3).allocate(64 * MiB)
        warmalloc.allocator(3).allocate(MiB)
        assert warmalloc.sleep(["weights"]) == warmalloc.SleepReport(64 * MiB, 64 * MiB, ())
        assert warmalloc.stats(3).asleep == warmalloc.stats(3).saved == 64 * MiB
    """)


def test_an_exception_ends_the_tag(allocator):
    with pytest.raises(KeyError), allocator.tag("cache", keep_contents=False):
        raise KeyError
    allocator.allocate(MIB)
    assert allocator.sleep().saved == MIB


def test_a_request_while_asleep_raises_and_a_free_works(allocator):
    address = allocator.allocate(64 * MIB)
    allocator.sleep()
    with pytest.raises(warmalloc.AsleepError, match="asleep"):
        allocator.allocate(1)
    allocator.deallocate(address)
    allocator.wake()
    assert allocator.stats().reserved == 0


def test_the_report_says_what_stayed_and_why():
    allocator = warmalloc.Allocator(warmalloc.SimulatedDevice(), strategy="auto_growth")
    allocator.allocate(64 * MIB)
    (part,) = allocator.sleep().unreleased
    assert (part.device, part.cause, part.size) == (0, "strategy", 64 * MIB)
    assert "auto_growth" in part.reason


def test_a_lack_of_host_memory_is_told_from_one_of_device_memory():
    allocator = warmalloc.Allocator(warmalloc.SimulatedDevice(400 << 30))
    allocator.allocate(300 << 30)
    with pytest.raises(warmalloc.OutOfMemoryError) as caught:
        allocator.sleep()
    assert (caught.value.cause, caught.value.request) == ("host", 300 << 30)


@pytest.mark.parametrize("tags", ["weights", b"weights", 7, [7], [None]])
def test_tags_must_be_a_list_of_names(allocator, tags):
    for change in (allocator.sleep, allocator.wake):
        with pytest.raises(TypeError):
            change(tags)


def test_any_iterable_of_known_tags_will_do(allocator):
    with allocator.tag("weights"):
        allocator.allocate(2 * MIB)
    assert allocator.sleep({"weights"}).released == 2 * MIB
    with pytest.raises(warmalloc.InvalidArgumentError, match='no tag "cache"'):
        allocator.wake(name for name in ("weights", "cache"))


def test_a_tag_keeps_its_allocator_alive():
    allocator = warmalloc.Allocator(warmalloc.SimulatedDevice())
    tag, reference = allocator.tag("weights"), weakref.ref(allocator)
    del allocator
    gc.collect()
    with tag:
        assert reference() is not None
