"""What the subcommands share: argument types, sizes in words, and waiting with a progress bar."""

import argparse
import itertools
import math
import signal
import sys
import time
from collections.abc import Iterator

# How long past its duration a loop may run to catch up, when its turns take longer than their interval.
_GRACE_SECONDS = 5


def error_line(error: BaseException) -> str:
    return "warmalloc: " + str(error).removeprefix("warmalloc: ")


def format_size(size: float) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 1 << shift:
            return f"{size / (1 << shift):.2f} {unit}"
    return f"{size:.0f} B"


def positive_count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def seconds(text: str) -> float:
    try:
        if 0 < (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, not {text!r}")


def ordinals(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and len(word) < 5 for word in words):
        raise argparse.ArgumentTypeError(f"expected CUDA device numbers such as 0,1, not {text!r}")
    return list(dict.fromkeys(map(int, words)))


def ticks(activity: str, duration: float, interval: float) -> Iterator[None]:
    """Yields once for each interval, at its start or as soon after as possible, and returns when `duration` is over.

    It shows progress on standard error, and makes SIGTERM raise KeyboardInterrupt as Ctrl-C does.
    """
    from tqdm import tqdm

    endless = math.isinf(duration)
    layout = "{desc}: {elapsed}, until Ctrl-C" if endless else "{l_bar}{bar}| {elapsed}<{remaining}"
    refresh_seconds = 0.2 if sys.stderr.isatty() else 60  # A log file should not fill up with bars.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    start = time.monotonic()
    with tqdm(desc=activity, total=duration, bar_format=layout, mininterval=refresh_seconds, miniters=0) as bar:
        for tick in itertools.count(1):
            yield
            end = min(tick * interval, duration)
            while (elapsed := time.monotonic() - start) < end:
                bar.update(elapsed - bar.n)
                time.sleep(min(end - elapsed, 0.2))
            if math.isclose(end, duration) or elapsed > duration + _GRACE_SECONDS:
                bar.n = duration
                return
