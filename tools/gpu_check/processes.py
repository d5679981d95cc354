"""Runs the parts' processes, each within its own time limit and that of the whole check."""

import contextlib
import json
import os
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from gpu_check.results import FAILED, NOT_CHECKED, Record, Results

# For ending the last process, and for removing the scratch folder.
_SECONDS_TO_WIND_UP = 10
_SECONDS_TO_DIE = 2
_LOG_CHARACTERS = 4000
# The user's own settings would change what is compared.
_SETTINGS = ("FLAGS_", "PYTORCH_", "WARMALLOC_", "CUDA_DEVICE_MEMORY_LIMIT", "CUDA_LAUNCH_BLOCKING")


@dataclass
class Process:
    name: str
    popen: "subprocess.Popen[bytes]"
    output: Path
    log: Path

    def kill(self) -> None:
        """Ends its children too. One that is stuck in the driver may never die, so the wait has a limit."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(_SECONDS_TO_DIE)


@dataclass
class Outcome:
    output: str
    records: list[Record]  # The JSON lines in it.
    status: int | None  # None if it was stopped.
    problem: str
    cut_short: bool  # By the end of the whole check, and so through no fault of its own.

    def report_problem(self, results: Results, part: str, name: str) -> None:
        results.add(part, name, NOT_CHECKED if self.cut_short else FAILED, self.problem)


class Runner:
    def __init__(self, bundle: Path, scratch: Path, seconds: float, patience: float = 1) -> None:
        self.bundle = bundle
        self.scratch = scratch
        self.running: dict[str, Process] = {}
        self._deadline = time.monotonic() + seconds - min(_SECONDS_TO_WIND_UP, seconds / 2)
        self._patience = patience
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS)}
        # A stand-in runtime then moves every byte that the checks compare.
        self._environment.setdefault("NULLGPU_COPY_LIMIT_BYTES", str(64 << 20))

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.running.values():
            process.kill()

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def start(self, name: str, command: list[str | Path], **variables: str) -> Process:
        """A process may wait at a gate, by reading its standard input, which `finish` closes."""
        folders = [self.bundle / "warmalloc/lib", os.environ.get("LD_LIBRARY_PATH")]
        if Path(command[0]).is_relative_to(self.bundle):  # Python's jobs must find PyTorch's own runtime first.
            folders.append(self.bundle / "warmalloc/lib/cuda")
        environment = self._environment | variables | {"LD_LIBRARY_PATH": ":".join(map(str, filter(None, folders)))}
        output, log = self.scratch / f"{name}.out", self.scratch / f"{name}.log"
        with output.open("wb") as stdout, log.open("wb") as stderr:
            popen = subprocess.Popen(
                command,
                env=environment,
                cwd=self.scratch,
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        self.running[name] = Process(name, popen, output, log)
        return self.running[name]

    def finish(self, process: Process, results: Results, seconds: float) -> Outcome:
        start, limit, left = time.monotonic(), seconds * self._patience, self.seconds_left()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.popen.communicate(timeout=max(min(limit, left), 0))
        status = process.popen.poll()
        self.running.pop(process.name).kill()

        output, log = (path.read_text(errors="replace") for path in (process.output, process.log))
        entry: Record = {"name": process.name, "status": status, "seconds": round(time.monotonic() - start, 1)}
        entry["log"] = (log if status == 0 else output + log)[-_LOG_CHARACTERS:]
        results.processes.append(entry)
        if status is None:
            problem = "no time was left" if left < limit else f"it did not end within {limit:.0f} s"
        else:
            ending = f"it died of {signal.strsignal(-status)}" if status < 0 else f"it exited with {status}"
            problem = ": ".join([ending, *log.strip().splitlines()[-1:]])
        return Outcome(output, _records_in(output), status, problem, cut_short=status is None and left < limit)

    def run(self, name: str, command: list[str | Path], results: Results, seconds: float, **variables: str) -> Outcome:
        return self.finish(self.start(name, command, **variables), results, seconds)


def _records_in(output: str) -> list[Record]:
    """Libraries print lines of their own, and the last line may be cut off."""
    records = []
    for line in output.splitlines():
        if line.startswith('{"kind":'):
            with contextlib.suppress(json.JSONDecodeError):
                records.append(json.loads(line))
    return records
