"""Snapshots dumped by PyTorch's own allocator go through `warmalloc compare`. Run as a program, this dumps them."""

import json
import sys
from pathlib import Path

import pytest
from torch_support import MIB, python

STEPS = 8


def dump_snapshots(folder):
    import torch

    memory = torch.cuda.memory

    def dump(name):
        memory._dump_snapshot(str(folder / f"{name}.pickle"))
        stats = [torch.cuda.memory_stats(device) for device in (0, 1)]
        peaks = [[each["requested_bytes.all.peak"], each["reserved_bytes.all.peak"]] for each in stats]
        (folder / f"{name}.json").write_text(json.dumps(peaks))

    def restart_history(**settings):
        memory._record_memory_history(None)
        for device in (0, 1):
            torch.cuda.reset_peak_memory_stats(device)
        memory._record_memory_history(stacks="python", **settings)

    def train(model, optimizer):
        for _ in range(STEPS):
            with torch.cuda.stream(side):
                batch = torch.empty(1500, 1000, device="cuda")
            batch.record_stream(torch.cuda.current_stream())
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()

    torch.cuda.init()
    side = torch.cuda.Stream()
    dump("no_history")

    restart_history()
    model = torch.nn.Sequential(torch.nn.Linear(1000, 3001), torch.nn.ReLU(), torch.nn.Linear(3001, 700)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer)
    other = torch.empty(5 * MIB + 1, dtype=torch.uint8, device="cuda:1")
    dump("whole")

    torch.cuda.empty_cache()
    memory._set_allocator_settings("expandable_segments:True")
    restart_history()
    del other
    train(model, optimizer)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 40, device="cuda")
    memory._snapshot()
    torch.cuda.empty_cache()
    dump("late")


@pytest.fixture(scope="module")
def dumped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("snapshots")
    python(__file__, folder)
    return folder


@pytest.mark.parametrize("device", [0, 1])
@pytest.mark.parametrize("name", ["whole", "late"])
def test_the_peaks_are_pytorchs_own(dumped, name, device):
    done = python("-m", "warmalloc", "compare", dumped / f"{name}.pickle", "--json", "--device", device)
    expected = json.loads((dumped / f"{name}.json").read_text())[device]
    for result in json.loads(done.stdout):
        assert [result["max_requested"], result["pytorch_max_reserved"]] == expected


def test_the_table_has_pytorch_and_the_steps(dumped):
    table = python("-m", "warmalloc", "compare", dumped / "late.pickle").stdout
    assert "PyTorch, as recorded" in table
    assert "The history starts late" in table
    assert f"repeating sizes suggest {STEPS}" in table


def test_a_snapshot_without_history_says_how_to_record_one(dumped):
    done = python("-m", "warmalloc", "compare", dumped / "no_history.pickle", status=1)
    assert "_record_memory_history()" in done.stderr


if __name__ == "__main__":
    dump_snapshots(Path(sys.argv[1]))
