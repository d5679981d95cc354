"""One self-contained HTML page. It has no script and loads nothing."""

from collections.abc import Iterator
from html import escape
from importlib import resources
from typing import Any

from warmalloc._compare import charts
from warmalloc._compare.history import Conversion, Group
from warmalloc._console import format_size

# A strategy that reserves more than this many times the live peak gets its own scale, not to flatten the others.
_SHARED_SCALE_REACH = 4
_MOST_GROUPS = 15

# What `warmalloc-replay --page-data` writes, or a part of it.
Data = dict[str, Any]


def _table(rows: list[list[str]]) -> Iterator[str]:
    yield "<div class='wide'><table><thead><tr>"
    yield from (f"<th>{escape(cell)}</th>" for cell in rows[0])
    yield "</tr></thead><tbody>"
    for row in rows[1:]:
        yield f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>"
    yield "</tbody></table></div>"


def _as_recorded(reserved: list[tuple[int, int]], replayed: list[list[int]]) -> charts.Series:
    """PyTorch's own levels, at the points of a replay's timeline."""
    timeline, index = [], 0
    for event, live, _ in replayed:
        highest = reserved[index][1]
        while index + 1 < len(reserved) and reserved[index + 1][0] < event:
            index += 1
            highest = max(highest, reserved[index][1])
        timeline.append([event, live, highest])
    return charts.Series("PyTorch, as recorded", timeline, max(level for _, level in reserved))


def _timelines(rows: list[Data], conversion: Conversion | None) -> Iterator[str]:
    longest = max(rows, key=lambda row: row["events"])
    panels = []
    for row in rows:
        warmup_end = None if row["strategy"].startswith("pytorch") else row["warmup_end"]
        panels.append(
            charts.Series(row["strategy"], row["timeline"], row["max_reserved"], warmup_end, row["completed"])
        )
    if conversion and conversion.reserved:
        panels.append(_as_recorded(conversion.reserved, longest["timeline"]))
    live = longest["max_requested"]
    shared = max([live, *(each.max_reserved for each in panels if each.max_reserved <= _SHARED_SCALE_REACH * live)])
    yield "<h2>Memory over time</h2>"
    yield "<p class='key'><i class='live'></i>live <i class='reserved'></i>reserved but idle</p><div class='panels'>"
    for series in panels:
        caption = f"peak reserved {format_size(series.max_reserved)}"
        caption += "" if series.completed else ", ran out of memory"
        caption += ", on a scale of its own" if series.max_reserved > shared else ""
        yield f"<figure><figcaption><b>{escape(series.name)}</b> {caption}</figcaption>"
        yield charts.memory_over_time(series, longest["events"], max(shared, series.max_reserved)) + "</figure>"
    yield "</div>"


def _live_at_peak(data: Data, conversion: Conversion | None) -> Iterator[str]:
    by_line = conversion.live_at_peak if conversion else []
    groups = by_line or [Group(format_size(size), count, size * count) for size, count in data["live_at_peak"]]
    groups = sorted(groups, key=lambda group: -group.size)
    if rest := groups[_MOST_GROUPS:]:
        blocks, size = sum(group.blocks for group in rest), sum(group.size for group in rest)
        groups[_MOST_GROUPS:] = [Group(f"{len(rest):,} more", blocks, size)]
    total = max(sum(group.size for group in groups), 1)
    yield "<h2>Live at the peak</h2>"
    if not by_line:
        yield "<p>By size. A PyTorch snapshot that has stacks is shown by line of code.</p>"
    yield "<div class='wide'><table class='peak'><thead><tr>"
    yield "<th>allocated at</th>" if by_line else "<th>size of a block</th>"
    yield "<th>blocks</th><th>in all</th><th>share</th><th></th></tr></thead><tbody>"
    for group in groups:
        share = f"{group.size / total:.1%}"
        yield f"<tr><td>{escape(group.name)}</td><td>{group.blocks:,}</td><td>{format_size(group.size)}</td>"
        yield f"<td>{share}</td><td><i class='live' style='width:{share}'></i></td></tr>"
    yield "</tbody></table></div>"


def _plans(planned: Data) -> Iterator[str]:
    yield "<h2>The plan</h2>"
    if not planned["plans"]:
        yield f"<p>There was none at the end of the trace: {escape(planned['no_plan_reason'])}</p>"
        return
    yield (
        "<p>Each rectangle is a block: its addresses run up, and its life runs across. "
        f"The plan served {planned['plan_share']:.1%} of the large requests since it was made.</p>"
    )
    for plan in planned["plans"]:
        yield f"<figure><figcaption><b>{len(plan['slots']):,} blocks</b> in {format_size(plan['size'])}</figcaption>"
        yield charts.plan(plan) + "</figure>"


def page(title: str, data: Data, conversion: Conversion | None) -> str:
    style = resources.files(__package__).joinpath("report.css").read_text()
    planned = next((row for row in data["rows"] if row["strategy"] == "planned"), None)
    notes = [warning[0].upper() + warning[1:] for warning in data["rows"][0]["warnings"]] + data["remarks"]
    summary, counts = data["tables"]
    return "\n".join(
        [
            "<!doctype html><html lang='en'><head><meta charset='utf-8'>",
            "<meta http-equiv='Content-Security-Policy' content=\"default-src 'none'; style-src 'unsafe-inline'\">",
            "<meta name='viewport' content='width=device-width, initial-scale=1'>",
            f"<title>warmalloc: {escape(title)}</title><style>{style}</style></head><body>",
            f"<h1>What each strategy reserves for {escape(title)}</h1>",
            f"<p class='verdict'>{escape(data['verdict'])}.</p>",
            *_table(summary),
            f"<ul>{''.join(f'<li>{escape(note)}.</li>' for note in notes)}</ul>",
            *_timelines(data["rows"], conversion),
            *_live_at_peak(data, conversion),
            "<h2>Driver work</h2>",
            *_table(counts),
            *(_plans(planned) if planned else []),
            "</body></html>\n",
        ]
    )
