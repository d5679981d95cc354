"""The lines that end `warmalloc run`."""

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
    work = f"{sum(s.allocations for s in devices):,} allocations, {sum(s.driver_calls for s in devices):,} driver calls"
    if failures := sum(stats.out_of_memory_errors for stats in devices):
        work += f", {failures:,} out of memory"
    return [f"{strategies} on {place}: {work}", _peaks(devices), _phase(devices)]


def _peaks(devices: list[Stats]) -> str:
    allocated = sum(stats.max_allocated for stats in devices)
    reserved = sum(stats.max_reserved for stats in devices)
    line = f"peak allocated {format_size(allocated)}, peak reserved {format_size(reserved)}"
    if on_host := sum(stats.max_on_host for stats in devices):
        return f"{line} and {format_size(on_host)} on the host"
    return f"{line} ({reserved / allocated:.3f} times)" if allocated else line


def _phase(devices: list[Stats]) -> str:
    if planned := [stats for stats in devices if stats.phase == "planned"]:
        return f"the plan served {min(stats.plan_share for stats in planned):.1%} of large requests since it was made"
    if devices[0].strategy == "planned":
        return f"no plan: {devices[0].no_plan_reason}"
    if all(stats.phase == "warmup" for stats in devices):
        return "warmup was never ended with warmalloc.set_warmup(False)"
    return f"peak reserved after warmup {format_size(sum(stats.max_reserved_after_warmup for stats in devices))}"
