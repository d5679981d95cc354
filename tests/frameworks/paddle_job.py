"""Trains examples/paddle's model on warmalloc through all that could disturb its values, and prints what it saw."""

import dataclasses
import itertools
import json
import sys
from pathlib import Path

sys.path.append(sys.argv[1])

import paddle
import train

import warmalloc


def be_refused():
    try:
        paddle.zeros([1 << 30])
    except MemoryError as error:
        return str(error)


def sleep_and_wake():
    live = warmalloc.allocated()
    report = warmalloc.sleep()
    held = warmalloc.reserved()
    warmalloc.wake()
    return {"live": live, "saved": report.saved, "held": held}


# They come one a step, when weights and the optimiser's state are live and the plan is in use. What each returns is
# printed under its name.
DISTURBANCES = {"empty_cache": warmalloc.empty_cache, "refusal": be_refused, "sleep": sleep_and_wake}

train.load_extension(Path(sys.argv[1], "cpu_place.cc")).use_warmalloc()
steps = train.train()
losses = list(itertools.islice(steps, len(train.LENGTHS) - len(DISTURBANCES)))
seen = {}
for name, disturb in DISTURBANCES.items():
    seen[name] = disturb()
    losses.append(next(steps))
print(json.dumps({"losses": losses, "stats": dataclasses.asdict(warmalloc.stats()), **seen}))
