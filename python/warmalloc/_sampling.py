"""One GPU's samples, and what `warmalloc watch` reports of them."""

import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from typing import TypeVar

from warmalloc._console import format_size
from warmalloc._gpus import FieldError, Gpu, GpuLostError

Value = TypeVar("Value")


class Samples:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.lost: str | None = None  # Why it dropped out, if it did.
        self._count = 0
        self._utilisation: list[int] = []
        self._memory: list[tuple[int, int]] = []
        self._failures: Counter[tuple[str, str]] = Counter()

    def take(self) -> None:
        if self.lost:
            return
        try:
            utilisation = self._read("utilisation", self.gpu.utilisation)
            memory = self._read("memory", self.gpu.memory)
        except GpuLostError as error:
            self.lost = str(error)
            return
        self._count += 1
        self._utilisation += utilisation
        self._memory += memory

    def _read(self, field: str, query: Callable[[], Value]) -> list[Value]:
        try:
            return [query()]
        except FieldError as error:
            self._failures[field, str(error)] += 1
            return []

    def utilisation_percent(self) -> dict[str, float] | None:
        if not (values := self._utilisation):
            return None
        return {
            "mean": statistics.fmean(values),
            "max": max(values),
            "min": min(values),
            "median": statistics.median(values),
            "mode": min(statistics.multimode(values)),
        }

    def memory_bytes(self) -> dict[str, int] | None:
        if not (used := [used for used, _ in self._memory]):
            return None
        return {"mean": sum(used) // len(used), "peak": max(used), "total": self._memory[-1][1]}

    def notes(self) -> list[str]:
        notes = [
            f"{field}: {reason}" + (f" in {times} of {self._count} samples" if times < self._count else "")
            for (field, reason), times in self._failures.items()
        ]
        if self.lost:
            notes.append(f"dropped out after {self._count} samples ({self.lost})")
        return notes

    def to_json(self) -> dict[str, object]:
        return {
            **asdict(self.gpu),
            "samples": self._count,
            "utilization_percent": self.utilisation_percent(),
            "memory_bytes": self.memory_bytes(),
            "lost": self.lost is not None,
            "notes": self.notes(),
        }

    def to_text(self) -> str:
        lines = [f"samples: {self._count}"]
        if utilisation := self.utilisation_percent():
            lines.append("utilisation: " + ", ".join(f"{key} {round(n, 1):g}%" for key, n in utilisation.items()))
        if memory := self.memory_bytes():
            lines.append("memory: " + ", ".join(f"{key} {format_size(size)}" for key, size in memory.items()))
        return "\n  ".join([str(self.gpu), *lines, *self.notes()])
