"""What has been found so far, kept on disk as one JSON file and one Markdown page."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

PASSED, FAILED, NOT_CHECKED = "passed", "failed", "not checked"
NO_KERNELS = "kernels do not run here"

Record = dict[str, Any]


@dataclass
class Check:
    part: str
    name: str
    verdict: str
    detail: str = ""


@dataclass
class Results:
    folder: Path
    render: Callable[["Results"], str]
    pending: list[str]  # The parts that have not begun.
    machine: Record = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    assumptions: list[Check] = field(default_factory=list)
    training: dict[str, dict[str, Record]] = field(default_factory=dict)  # By job, then by allocator.
    prices: list[Record] = field(default_factory=list)
    costs: list[Record] = field(default_factory=list)
    processes: list[Record] = field(default_factory=list)

    @property
    def is_standin(self) -> bool:
        return bool(self.machine.get("is_standin"))

    def add(self, part: str, name: str, verdict: str, detail: str = "", *, needs_gpu: bool = False) -> None:
        """`needs_gpu` marks a check that a stand-in passes for nothing, since it takes kernels or real time."""
        if needs_gpu and self.is_standin and verdict == PASSED:
            verdict, detail = NOT_CHECKED, f"it ran to its end, but {NO_KERNELS}"
        self.checks.append(Check(part, name, verdict, detail))
        print(f"{verdict:<12} {part}: {name}{f' ({detail})' if detail else ''}", flush=True)
        self.save()

    def count(self, verdict: str) -> int:
        return sum(check.verdict == verdict for check in self.checks)

    def save(self) -> None:
        content = {name: value for name, value in vars(self).items() if name not in ("folder", "render")}
        self._replace("results.json", json.dumps(content, indent=1, default=asdict) + "\n")
        self._replace("results.md", self.render(self))

    def _replace(self, name: str, text: str) -> None:
        partial = self.folder / f"{name}.partial"
        partial.write_text(text, encoding="utf-8")
        partial.replace(self.folder / name)
