"""Tensors sent to other processes. Kernels do nothing on the stand-in, so bytes are written and read by copies."""

import contextlib
import pickle
import re
import sys
import time
from pathlib import Path

import pytest
import torch
from programs import receiver as program
from torch.multiprocessing.reductions import reduce_tensor
from torch_support import GIB, MIB, block, expandable_segments_off, ledger, python

import warmalloc

SIZE = 100 * MIB
ENDS = "result = [x[0].item(), x[-1].item()]"


class Receiver:
    def __init__(self, installs_warmalloc=True):
        context = torch.multiprocessing.get_context("spawn")
        self.inbox, self.outbox = context.Queue(), context.Queue()
        self.process = context.Process(
            target=program.serve, args=(self.inbox, self.outbox, installs_warmalloc), daemon=True
        )
        self.process.start()

    def run(self, source, x=None):
        self.inbox.put((source, x))
        return self.outbox.get(timeout=300)

    def close(self):
        self.process.kill()
        self.process.join()


@pytest.fixture(scope="module")
def receiver():
    with contextlib.closing(Receiver()) as started:
        yield started


def marked(size, value, device="cuda"):
    tensor = block(size, device)
    for end in (tensor[:1], tensor[-1:]):
        end.copy_(torch.tensor([value], dtype=torch.uint8))
    return tensor


def reserved_after_emptying():
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    return warmalloc.reserved()


def eventually(holds):
    """A queue's thread drops what it has sent, and a death is noticed, a moment later."""
    for _ in range(3000):
        if holds():
            return True
        time.sleep(0.01)
    return False


def descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"])
@pytest.mark.parametrize("size", [2, 3 * MIB, SIZE])
def test_a_tensor_arrives_through_a_queue_with_no_copy(receiver, size, device):
    tensor = marked(size, 7, device)
    assert receiver.run(f"{ENDS} + [str(x.device)]; x[:1].copy_(torch.tensor([9], dtype=x.dtype))", tensor) == [
        7,
        7,
        device,
    ]
    assert tensor[0].item() == 9


def test_reduce_tensor_gives_what_any_channel_can_carry(receiver):
    tensor = marked(SIZE, 7)
    message = pickle.dumps(reduce_tensor(tensor))
    assert receiver.run(f"import pickle; make, parts = pickle.loads(x); x = make(*parts); {ENDS}", message) == [7, 7]


def test_views_parameters_and_empty_tensors_keep_their_form(receiver):
    values = torch.arange(12.0).reshape(3, 4)
    whole = values.cuda()
    sent = [whole, whole[1:], torch.nn.Parameter(values.cuda()), torch.empty(0, device="cuda")]
    answer = receiver.run(
        "result = [t.tolist() for t in x], x[1].data_ptr() - x[0].data_ptr(), x[2].requires_grad", sent
    )
    assert answer == ([values.tolist(), values[1:].tolist(), values.tolist(), []], 16, True)


def test_tensors_of_one_storage_arrive_with_one_storage(receiver):
    whole = marked(SIZE, 7)
    assert receiver.run("result = x[0].is_set_to(x[1])", [whole, whole.detach()]) is True


def test_a_graphs_output_can_be_sent(receiver):
    source, graph = marked(1000, 7), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = source.clone()
    graph.replay()
    torch.cuda.synchronize()
    assert receiver.run(ENDS, output) == [7, 7]


def test_a_tensor_that_the_sender_drops_lasts_until_the_receiver_does(receiver):
    assert receiver.run("kept = x", marked(SIZE, 7)) is None
    assert eventually(lambda: reserved_after_emptying() >= SIZE and torch.cuda.memory_allocated() == 0)
    marked(SIZE, 8)
    assert receiver.run(f"x = kept; {ENDS}; del kept") == [7, 7]
    assert reserved_after_emptying() == 0


def test_a_tensor_that_is_sent_again_while_open_is_given_back_in_the_end(receiver):
    tensor = marked(SIZE, 7)
    receiver.run("kept = x", tensor)
    assert receiver.run("result = x.data_ptr() == kept.data_ptr(); del kept", tensor) is True
    del tensor
    assert eventually(lambda: reserved_after_emptying() == 0)


def test_thousands_of_tensors_take_no_descriptors(receiver):
    count = "import os; result = len(os.listdir('/proc/self/fd'))"
    receiver.run("kept = [x]", marked(2, 0))
    ours, theirs = descriptors(), receiver.run(count)
    tensors = [marked(MIB if number % 2 else 512, number % 251) for number in range(3000)]
    assert receiver.run("kept += x; result = [t[-1].item() for t in x]", tensors) == [n % 251 for n in range(3000)]
    assert descriptors() <= ours
    assert receiver.run(count) <= theirs
    receiver.run("del kept")
    del tensors
    assert eventually(lambda: reserved_after_emptying() == 0)


def test_killing_the_other_process_harms_neither_what_it_sent_nor_what_it_held():
    with contextlib.closing(Receiver()) as other:
        other.run("kept = x", marked(SIZE, 7))
        received = other.run("result = torch.tensor([5, 6]).cuda()")
        assert reserved_after_emptying() >= SIZE
    assert received.tolist() == [5, 6]
    assert eventually(lambda: reserved_after_emptying() == 0)
    releases = ledger()["work"]["release"]["handles"]
    del received
    assert ledger()["work"]["release"]["handles"] == releases + 1


@pytest.mark.filterwarnings("ignore:expandable_segments is off")
@pytest.mark.parametrize("in_a_mem_pool", [True, False])
def test_only_plain_memory_reaches_a_process_with_pytorchs_own_allocator(receiver, in_a_mem_pool):
    mapped = marked(4096, 8)
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool) if in_a_mem_pool else expandable_segments_off():
        tensors = [marked(4096, 6), marked(4096, 7)]
    with contextlib.closing(Receiver(installs_warmalloc=False)) as native:
        assert native.run(f"{ENDS}, torch.cuda.get_allocator_backend()", tensors[1]) == ([7, 7], "native")
        assert native.run("result = torch.tensor([5, 6]).cuda()").tolist() == [5, 6]
        make, parts = reduce_tensor(mapped)
        assert "future version" in native.run("x[0](*x[1])", (make, parts))
        make(*parts)  # Or PyTorch would keep the memory for a receiver that never comes.
    assert receiver.run(ENDS, tensors[0]) == [6, 6]
    del tensors


def test_a_tensor_stays_awake_while_another_process_has_it(receiver):
    tensor = marked(SIZE, 7)
    receiver.run("kept = x", tensor)
    try:
        assert [kept.cause for kept in warmalloc.sleep().unreleased] == ["shared"]
        assert receiver.run(f"x = kept; {ENDS}; del kept") == [7, 7]
        assert warmalloc.sleep().unreleased == ()
    finally:
        warmalloc.wake()
    assert tensor[-1].item() == 7


def test_a_wake_collects_the_sent_tensors_that_nobody_holds():
    with warmalloc.tag("optimizer", keep_contents=False):
        state = block(6 * GIB)
    warmalloc.sleep(["optimizer"])
    try:
        sent = [block(GIB).untyped_storage()._share_cuda_() for _ in range(4)]
        for _, handle, _, _, counter_file, counter, *_ in sent:  # As a receiver does when it lets go.
            assert handle.startswith(b"warmalloc:")
            torch.UntypedStorage._release_ipc_counter_cuda(counter_file, counter)
    finally:
        warmalloc.wake()
    assert torch.cuda.memory_allocated() == state.nbytes


def test_a_trainer_and_two_generators_take_turns_on_a_device_too_small_for_all(tmp_path):
    example = Path(__file__).parents[2] / "examples/serving/take_turns.py"
    card = {"NULLGPU_CARD": str(tmp_path), "NULLGPU_MEMORY_GIB": "1", "NULLGPU_COPY_LIMIT_BYTES": str(4 * MIB)}
    output = python("-m", "warmalloc", "run", sys.executable, example, **card).stdout
    assert output.count("a cache does not fit") == output.count("and 4 MiB wait") == 3
    assert len(set(re.findall(r"all three have the weights (\w+)", output))) == 3
