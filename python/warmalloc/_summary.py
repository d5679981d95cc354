"""The lines that end `warmalloc run`."""

import math
from collections.abc import Mapping

from warmalloc._console import format_size
from warmalloc._records import Stats


def not_used(cause: str) -> list[str]:
    return [f"not used: {cause}", "peak allocated 0 B, peak reserved 0 B", "no plan"]


def summarise(by_device: Mapping[int, Stats]) -> list[str]:
    """Figures of several devices are added up."""
    devices = list(by_device.values())
    strategies = " and ".join(dict.fromkeys(stats.strategy for stats in devices))
    place = f"device{'s' if len(devices) > 1 else ''} {', '.join(map(str, by_device))}"
    work = _count(sum(stats.allocations for stats in devices), "allocation")
    work += ", " + _count(sum(stats.driver_calls for stats in devices), "driver call")
    if failures := sum(stats.out_of_memory_errors for stats in devices):
        work += f", {failures:,} out of memory"
    return [f"{strategies} on {place}: {work}", _peaks(devices), _phase(devices), _cost(devices), *_late_calls(devices)]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _peaks(devices: list[Stats]) -> str:
    allocated = sum(stats.max_allocated for stats in devices)
    reserved = sum(stats.max_reserved for stats in devices)
    line = f"peak allocated {format_size(allocated)}, peak reserved {format_size(reserved)}"
    if on_host := sum(stats.max_on_host for stats in devices):
        return f"{line} and {format_size(on_host)} on the host"
    return f"{line} ({reserved / allocated:.3f} times)" if allocated else line


def _phase(devices: list[Stats]) -> str:
    if planned := [stats for stats in devices if stats.phase == "planned"]:
        share = math.floor(1000 * min(stats.plan_share for stats in planned)) / 1000  # So that 100.0% means all.
        return f"the plan served {share:.1%} of large requests since it was made"
    if devices[0].strategy == "planned":
        return f"no plan: {devices[0].no_plan_reason}"
    if all(stats.phase == "warmup" for stats in devices):
        return "warmup was never ended with warmalloc.set_warmup(False)"
    return f"peak reserved after warmup {format_size(sum(stats.max_reserved_after_warmup for stats in devices))}"


def _cost(devices: list[Stats]) -> str:
    milliseconds = 1000 * sum(stats.driver_seconds for stats in devices)
    source = "priced" if any(stats.driver_time_is_priced for stats in devices) else "measured"
    host_waits = _count(sum(stats.waits for stats in devices), "host wait")
    stream_waits = _count(sum(stats.stream_waits for stats in devices), "stream wait")
    parts = [
        f"{milliseconds:,.1f} ms in the driver ({source})",
        f"{_count(sum(s.handles_mapped for s in devices), 'handle')} mapped, {sum(s.handles for s in devices):,} held",
        f"{host_waits}, {stream_waits}",
    ]
    if recoveries := sum(stats.recoveries for stats in devices):
        parts.append(f"{_count(recoveries, 'request')} refused at first")
    return "; ".join(parts)


def _late_calls(devices: list[Stats]) -> list[str]:
    """A plan that serves every request can still cost time in every step, as when the job empties the cache."""
    calls = sum(stats.settled_driver_calls for stats in devices)
    if not calls:
        return []
    reason = max(devices, key=lambda stats: stats.settled_driver_calls).driver_call_reason
    return [f"settled steps still called the driver, {_count(calls, 'time')}; the latest cause: {reason}"]
