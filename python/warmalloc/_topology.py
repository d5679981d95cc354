"""The processors that this process may use, by its affinity and its container's quota."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath


@dataclass(frozen=True)
class Topology:
    cores: list[list[int]]  # For each physical core, those of its logical processors that the affinity allows.
    quota: float | None  # In processors.

    @property
    def processors(self) -> int:
        return sum(map(len, self.cores))

    @property
    def usable_processors(self) -> int:
        return self.processors if self.quota is None else max(1, min(self.processors, int(self.quota)))

    @property
    def hyper_threading(self) -> bool:
        return self.processors > len(self.cores)


def read_topology(root: Path = Path("/"), affinity: Iterable[int] | None = None) -> Topology:
    cores: dict[tuple[int, str], list[int]] = {}
    for processor in sorted(os.sched_getaffinity(0) if affinity is None else affinity):
        folder = root / f"sys/devices/system/cpu/cpu{processor}/topology"
        socket = int(_read(folder / "physical_package_id") or 0)
        siblings = _read(folder / "thread_siblings_list") or str(processor)
        cores.setdefault((socket, siblings), []).append(processor)
    by_socket = [cores[key] for key in sorted(cores, key=lambda key: key[0])]
    quotas = [quota for group in _control_groups(root) if (quota := _quota_of(group))]
    return Topology(by_socket, min(quotas, default=None))


def _control_groups(root: Path) -> Iterator[Path]:
    """The folders of this process's CPU cgroup and of its ancestors, any of which may set a quota.

    A container has its own group mounted at the top, so folders further down need not exist.
    """
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
            group = PurePosixPath(path.lstrip("/"))
            yield from (mount / ancestor for ancestor in (group, *group.parents))


def _quota_of(group: Path) -> float | None:
    version_2 = _read(group / "cpu.max").split()
    quota, period = version_2 or (_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us"))
    return int(quota) / int(period) if quota.isdecimal() and period.isdecimal() else None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
