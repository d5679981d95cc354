"""Sizes and places the OpenMP and MKL threads of trainers that share a host."""

import os
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

from warmalloc._errors import InvalidArgumentError
from warmalloc._topology import Topology, read_topology

# Pairs of a rank on this host and the number of ranks on it: torchrun and its like, Open MPI, MPICH, Paddle, Slurm.
_LAUNCHERS = (
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("PADDLE_LOCAL_RANK", "PADDLE_LOCAL_SIZE"),
    ("SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"),
)
_OTHER_WAYS_TO_PIN = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")

# Lists what earlier calls exported, which a later one, even in a child process, must not take for the user's choice.
_EXPORTED = "WARMALLOC_EXPORTED_THREAD_SETTINGS"
_USER = "environment"


@dataclass(frozen=True)
class Setting:
    value: str  # Empty if the variable is to stay unset.
    source: str


def configure_host_threads(trainer_count: int = 1) -> dict[str, str]:
    """Sets OMP_NUM_THREADS, MKL_NUM_THREADS, OMP_DYNAMIC and KMP_AFFINITY, and returns the values in force.

    `trainer_count` is the number of trainers on this host. What the user has set stays. Call it before importing
    NumPy or a framework, which read the variables when they load.
    """
    settings = choose_settings(trainer_count, read_topology(), os.environ)
    values = {name: setting.value for name, setting in settings.items() if setting.value}
    changes = {name: value for name, value in values.items() if os.environ.get(name) != value}
    if changes and (loaded := [name for name in ("torch", "paddle", "numpy") if name in sys.modules]):
        warnings.warn(
            f"{loaded[0]} is already imported and keeps its threads: call configure_host_threads() before importing it",
            RuntimeWarning,
            stacklevel=2,
        )
    os.environ.update(changes)
    for name in settings.keys() - values.keys():
        os.environ.pop(name, None)
    os.environ[_EXPORTED] = " ".join(f"{name}={values[name]}" for name in values if settings[name].source != _USER)
    return values


def choose_settings(trainer_count: int, topology: Topology, environment: Mapping[str, str]) -> dict[str, Setting]:
    if not isinstance(trainer_count, int) or trainer_count < 1:
        raise InvalidArgumentError(f"trainer_count must be a whole number of at least 1, not {trainer_count!r}")
    exported = environment.get(_EXPORTED, "").split()
    environment = {name: value for name, value in environment.items() if f"{name}={value}" not in exported}
    threads = Setting(
        str(max(1, topology.usable_processors // trainer_count)),
        f"usable processors ({topology.usable_processors}) / trainers ({trainer_count})",
    )
    # MKL_NUM_THREADS outranks OMP_NUM_THREADS in MKL and PyTorch, so another value would override the user's.
    users_threads = environment.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    settings = {
        "OMP_NUM_THREADS": threads,
        "MKL_NUM_THREADS": Setting(users_threads, "follows OMP_NUM_THREADS") if users_threads else threads,
        "OMP_DYNAMIC": Setting("true" if topology.hyper_threading else "false", _hyper_threading_is(topology)),
        "KMP_AFFINITY": _choose_affinity(trainer_count, topology, environment),
    }
    return {
        name: Setting(environment[name], _USER) if environment.get(name) else setting
        for name, setting in settings.items()
    }


def _choose_affinity(trainer_count: int, topology: Topology, environment: Mapping[str, str]) -> Setting:
    for name in _OTHER_WAYS_TO_PIN:
        if environment.get(name):
            return Setting("", f"left unset, since it would override {name}")
    if topology.usable_processors < topology.processors:
        return Setting("none", "not pinned: under a CPU quota, other containers use the same cores")

    rank, launched = _local_rank(environment, trainer_count)
    ranks = max(trainer_count, launched)
    if ranks == 1 and not rank:
        return Setting(f"granularity=fine,compact,{int(topology.hyper_threading)},0", _hyper_threading_is(topology))
    # Where the launcher started fewer, each of its processes starts several trainers, which inherit one rank.
    if rank is None or rank >= ranks or launched < ranks:
        return Setting("none", "not pinned: this trainer's place among those on the host is not known")
    if len(topology.cores) < ranks:
        return Setting("none", "not pinned: there are more trainers than cores")

    # An offset into `compact` would put two ranks on one core's siblings, so each rank lists its own cores. First
    # siblings come before second ones, as under `compact,1`.
    cores = topology.cores[rank * len(topology.cores) // ranks : (rank + 1) * len(topology.cores) // ranks]
    order = sorted((sibling, processor) for core in cores for sibling, processor in enumerate(core))
    processors = ",".join(str(processor) for _, processor in order)
    return Setting(f"granularity=fine,proclist=[{processors}],explicit", f"the cores of local rank {rank} of {ranks}")


def _local_rank(environment: Mapping[str, str], trainer_count: int) -> tuple[int | None, int]:
    for rank_name, count_name in _LAUNCHERS:
        rank, count = environment.get(rank_name, ""), environment.get(count_name, "")
        if rank.isdecimal() and count.isdecimal():
            return int(rank), int(count)
        if rank.isdecimal():  # Without a count, only rank 0 can be a lone process that starts the trainers itself.
            return int(rank), trainer_count if int(rank) > 0 else 1
    return None, 1


def _hyper_threading_is(topology: Topology) -> str:
    return f"hyper-threading is {'on' if topology.hyper_threading else 'off'}"
