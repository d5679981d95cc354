"""Sample each GPU's utilisation and memory, and summarise them."""

import argparse
import json
import sys
from typing import TYPE_CHECKING

from warmalloc._console import ordinals, seconds, ticks
from warmalloc._errors import InvalidArgumentError, NoDeviceError

if TYPE_CHECKING:
    from warmalloc._gpus import Gpu, Machine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-d", "--d", "--duration", dest="duration", type=seconds, default=30, metavar="SECONDS", help="default: 30"
    )
    parser.add_argument(
        "-l", "--l", "--interval", dest="interval", type=seconds, default=1, metavar="SECONDS", help="default: 1"
    )
    parser.add_argument("--devices", type=ordinals, metavar="0,1", help="CUDA device numbers (default: every GPU)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    from warmalloc._gpus import open_machine
    from warmalloc._sampling import Samples

    if arguments.interval > arguments.duration:
        raise InvalidArgumentError(
            f"the interval ({arguments.interval:g} s) is longer than the duration ({arguments.duration:g} s): "
            "lower --interval or raise --duration"
        )
    with open_machine() as machine:
        watched = [Samples(gpu) for gpu in _select(machine, arguments.devices)]
        interrupted = False
        try:
            for _ in ticks("watching", arguments.duration, arguments.interval):
                for samples in watched:
                    samples.take()
                if all(samples.lost for samples in watched):
                    break
        except KeyboardInterrupt:
            interrupted = True

    gpu_count = len(machine.gpus) + len(machine.problems)
    if arguments.json:
        report = {
            "driver_version": machine.driver_version,
            "gpu_count": gpu_count,
            "duration": arguments.duration,
            "interval": arguments.interval,
            "interrupted": interrupted,
            "gpus": [samples.to_json() for samples in watched],
        }
        print(json.dumps(report, indent=2))
    else:
        print(f"GPUs: {gpu_count}, driver {machine.driver_version}" + (" (stopped early)" if interrupted else ""))
        print(*(samples.to_text() for samples in watched), sep="\n")

    problems = [f"{samples.gpu} dropped out ({samples.lost})" for samples in watched if samples.lost]
    if arguments.devices is None:
        problems += machine.problems
    for problem in problems:
        print(f"warmalloc: {problem}", file=sys.stderr)
    return 1 if problems else 0


def _select(machine: "Machine", cuda_devices: list[int] | None) -> "list[Gpu]":
    if not machine.gpus:
        raise NoDeviceError("; ".join([f"driver {machine.driver_version} has no usable GPU", *machine.problems]))
    if cuda_devices is None:
        return machine.gpus
    visible = {gpu.cuda_device: gpu for gpu in machine.gpus if gpu.cuda_device is not None}
    for device in cuda_devices:
        if device not in visible:
            raise NoDeviceError(f"there is no CUDA device {device}; this process sees {sorted(visible)}")
    return [visible[device] for device in cuda_devices]
