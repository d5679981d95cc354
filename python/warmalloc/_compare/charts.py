"""The report's pictures, as inline SVG that report.css styles."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from warmalloc._console import format_size

_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 14, 18, 38
_MOST_SLOTS = 20_000  # Smaller ones than these would be thinner than a pixel.
_SHADES = 4


@dataclass
class Series:
    name: str
    # Event, live bytes and reserved bytes: the peaks since the previous point.
    timeline: list[list[int]]
    max_reserved: int
    warmup_end: int | None = None
    completed: bool = True


def _ticks(top: float, most: int) -> list[float]:
    magnitude = 10.0 ** math.floor(math.log10(top / most))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor * most >= top)
    return [index * step for index in range(int(top / step) + 1)]


@dataclass
class _Frame:
    """Counts run across, and bytes run up."""

    width: int
    height: int
    max_count: int
    max_bytes: float

    def x(self, count: float) -> float:
        return round(_LEFT + (self.width - _LEFT - _RIGHT) * count / self.max_count, 2)

    def y(self, size: float) -> float:
        return round(self.height - _BOTTOM - (self.height - _BOTTOM - _TOP) * size / self.max_bytes, 2)

    def svg(self, description: str, across: str, marks: Sequence[str]) -> str:
        return (
            f'<svg viewBox="0 0 {self.width} {self.height}" role="img" aria-label="{escape(description)}">'
            f"{''.join(self._axes(across))}{''.join(marks)}</svg>"
        )

    def _axes(self, across: str) -> Iterator[str]:
        power = min(max(int(math.log2(self.max_bytes / 2)) // 10, 0), 4)
        unit, name = 1024**power, ("B", "KiB", "MiB", "GiB", "TiB")[power]
        for tick in _ticks(self.max_bytes / unit, 6):
            y = self.y(tick * unit)
            yield f'<path class="grid" d="M{_LEFT} {y}H{self.width - _RIGHT}"/>'
            yield f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{tick:g} {name}</text>'
        for tick in _ticks(self.max_count, min(self.width // 90, self.max_count)):
            anchor = "end" if self.x(tick) > self.width - 30 else "middle"
            yield f'<text x="{self.x(tick)}" y="{self.y(0) + 16}" text-anchor="{anchor}">{tick:,.0f}</text>'
        yield f'<text x="{self.x(self.max_count / 2)}" y="{self.height - 4}" text-anchor="middle">{across}</text>'


def memory_over_time(series: Series, max_events: int, max_bytes: int) -> str:
    frame = _Frame(540, 230, max(max_events, 1), max(max_bytes, 1024) * 1.03)

    def outline(column: int) -> str:
        return "".join(f"V{frame.y(point[column])}H{frame.x(point[0])}" for point in series.timeline)

    start, floor = f"M{_LEFT} {frame.y(0)}", f"V{frame.y(0)}Z"
    marks = [
        f'<path class="reserved" d="{start}{outline(2)}{floor}"/>',
        f'<path class="live" d="{start}{outline(1)}{floor}"/>',
        f'<path class="reserved-edge" d="{start}{outline(2)}"/>',
    ]
    if series.warmup_end is not None:
        x = frame.x(series.warmup_end)
        anchor = "end" if x > frame.width - 60 else "middle"
        marks.append(f'<path class="marker" d="M{x} {_TOP - 4}V{frame.y(0)}"/>')
        marks.append(f'<text x="{x}" y="{_TOP - 8}" text-anchor="{anchor}">warmup ends</text>')
    return frame.svg(f"Live and reserved memory under {series.name}", "events", marks)


def plan(replayed_plan: dict[str, Any]) -> str:
    requests = max(replayed_plan["requests"], 1)
    frame = _Frame(1104, 380, requests, max(replayed_plan["size"], 1024))
    slots = sorted(replayed_plan["slots"], key=lambda slot: -slot[1])[:_MOST_SLOTS]
    marks = []
    for index, (offset, size, birth, lifetime) in enumerate(slots):
        top = frame.y(offset + size)
        # A block that lives into the next round comes back in at the left.
        for begin, end in ((birth, min(birth + lifetime, requests)), (0, min(birth + lifetime - requests, birth))):
            if end > begin:
                marks.append(
                    f'<rect class="slot{index % _SHADES}" x="{frame.x(begin)}" y="{top}" '
                    f'width="{max(frame.x(end) - frame.x(begin), 1):.2f}" height="{frame.y(offset) - top:.2f}">'
                    f"<title>{format_size(size)} from request {birth}, for {lifetime}</title></rect>"
                )
    return frame.svg("The plan, as address against time", "large requests in one step", marks)
