"""Hold memory on GPUs for a time, or until Ctrl-C."""

import argparse
import contextlib
import math

import warmalloc
from warmalloc._console import format_size, ordinals, seconds, ticks


def _fraction(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number above 0 and at most 1, such as 0.9, not {text!r}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--devices", type=ordinals, metavar="0,1", help="CUDA device numbers (default: all visible)")
    parser.add_argument(
        "--fraction", type=_fraction, default=0.9, help="the share of each card, less what others use (default: 0.9)"
    )
    parser.add_argument("--time", type=seconds, default=math.inf, metavar="SECONDS", help="default: until Ctrl-C")


def run(arguments: argparse.Namespace) -> int:
    # The environment may describe the job that will follow; its reserve is not this command's.
    warmalloc.set_flags({"FLAGS_initial_gpu_memory_in_mb": 0, "FLAGS_fraction_of_gpu_memory_to_use": 0})
    with contextlib.ExitStack() as claims, contextlib.suppress(KeyboardInterrupt):
        for device in arguments.devices or _visible_devices():
            allocator = warmalloc.allocator(device)
            claims.callback(allocator.empty_cache)
            claims.callback(allocator.reserve, 0)
            allocator.reserve(_share(allocator.memory_info(), arguments.fraction, device))
        for device in warmalloc.active_devices():
            info = warmalloc.memory_info(device)
            held = f"holding {format_size(info.used)} of {format_size(info.total)}"
            print(f"device {device}: {held}; {format_size(info.outside)} is in use outside warmalloc", flush=True)
        for _ in ticks("holding", arguments.time, interval=1):
            pass
    print("released")
    return 0


def _visible_devices() -> range:
    if any(option.member == "device" and option.value == "simulated" for option in warmalloc.effective_options()):
        return range(1)
    from warmalloc._core import cuda_device_count

    return range(max(1, cuda_device_count()))  # With none, opening device 0 says so.


def _share(info: warmalloc.MemoryInfo, fraction: float, device: int) -> int:
    # Strategies round a claim up, by no more than this, which must not take it past what is free.
    step = 32 << 20
    size = min(int(fraction * info.device_total) - info.outside, info.free) // step * step
    if size <= 0:
        raise warmalloc.Error(
            f"there is nothing to hold on device {device} with --fraction {fraction:g}: of its "
            f"{format_size(info.device_total)}, {format_size(info.outside)} is in use and {format_size(info.free)} "
            "is open to this process"
        )
    return size
