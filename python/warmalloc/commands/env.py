"""Print the thread settings and the allocator's options, each with its source, and the driver and devices."""

import argparse
import os
import shlex
import sys

import warmalloc
from warmalloc._console import format_size, positive_count
from warmalloc._host_threads import choose_settings
from warmalloc._topology import read_topology


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trainer-count", type=positive_count, default=1, metavar="N", help="trainers on this host (default: 1)"
    )


def run(arguments: argparse.Namespace) -> int:
    _print_host_threads(arguments.trainer_count)
    print()
    cuda_devices = _print_driver_and_devices()
    print()
    sys.stdout.flush()  # What is known so far comes before any error about a flag.
    _print_options(cuda_devices)
    return 0


def _print_setting(name: str, value: str, source: str) -> None:
    print(f"{name}={shlex.quote(value) if value else ''}".ljust(48), f"# {source}")


def _print_host_threads(trainer_count: int) -> None:
    topology = read_topology()
    quota = "no CPU quota" if topology.quota is None else f"a CPU quota of {topology.quota:g}"
    print(f"# Host threads: {topology.processors} processors on {len(topology.cores)} cores, {quota}")
    for name, setting in choose_settings(trainer_count, topology, os.environ).items():
        _print_setting(name, setting.value, setting.source)


def _print_driver_and_devices() -> list[int]:
    from warmalloc._gpus import FieldError, GpuLostError, open_machine

    try:
        with open_machine() as machine:
            print(f"# Driver {machine.driver_version}, GPUs: {len(machine.gpus) + len(machine.problems)}")
            for gpu in machine.gpus:
                try:
                    used, total = gpu.memory()
                    print(f"# {gpu}, {format_size(used)} of {format_size(total)} in use")
                except (FieldError, GpuLostError) as error:
                    print(f"# {gpu}, memory: {error}")
            for problem in machine.problems:
                print(f"# {problem}")
    except warmalloc.NoDeviceError as error:
        print(f"# Driver: {error}")
        return []
    return sorted(gpu.cuda_device for gpu in machine.gpus if gpu.cuda_device is not None)


def _print_options(cuda_devices: list[int]) -> None:
    shared = warmalloc.effective_options(0)
    print(f"# Options of warmalloc {warmalloc.__version__}")
    for option in shared:
        _print_setting(option.flag, option.value, _source(option))
    for device in cuda_devices:
        for option in warmalloc.effective_options(device):
            if option not in shared:
                _print_setting(f"# On device {device}: {option.flag}", option.value, _source(option))


def _source(option: warmalloc.OptionValue) -> str:
    return "environment" if option.source == option.flag else option.source
