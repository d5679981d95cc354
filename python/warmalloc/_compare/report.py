"""One self-contained HTML page. It has no script and loads nothing."""

from collections.abc import Iterator
from html import escape
from importlib import resources

from warmalloc._compare import charts
from warmalloc._compare.results import Replayed, Result
from warmalloc._console import format_size

# A strategy that reserves more than this many times the live peak gets its own scale, not to flatten the others.
_SHARED_SCALE_REACH = 4


def _table(rows: list[list[str]]) -> Iterator[str]:
    yield "<div class='wide'><table><thead><tr>"
    yield from (f"<th>{escape(cell)}</th>" for cell in rows[0])
    yield "</tr></thead><tbody>"
    for row in rows[1:]:
        yield f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>"
    yield "</tbody></table></div>"


def _timelines(results: list[Result]) -> Iterator[str]:
    live = max(result.max_allocated for result in results)
    shared = max([live, *(r.max_reserved for r in results if r.max_reserved <= _SHARED_SCALE_REACH * live)])
    events = max(result.events for result in results)
    yield "<h2>Memory over time</h2>"
    yield "<p class='key'><i class='live'></i>live <i class='reserved'></i>reserved but idle</p><div class='panels'>"
    for result in results:
        caption = f"peak reserved {format_size(result.max_reserved)}"
        caption += "" if result.completed else ", ran out of memory"
        caption += ", on a scale of its own" if result.max_reserved > shared else ""
        yield f"<figure><figcaption><b>{escape(result.name)}</b> {caption}</figcaption>"
        yield charts.memory_over_time(result, events, max(shared, result.max_reserved)) + "</figure>"
    yield "</div>"


def _plans(planned: Replayed) -> Iterator[str]:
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


def page(title: str, rows: list[list[str]], notes: list[str], results: list[Result], replays: list[Replayed]) -> str:
    style = resources.files(__package__).joinpath("report.css").read_text()
    planned = next((replayed for replayed in replays if replayed["strategy"] == "planned"), None)
    return "\n".join(
        [
            "<!doctype html><html lang='en'><head><meta charset='utf-8'>",
            "<meta http-equiv='Content-Security-Policy' content=\"default-src 'none'; style-src 'unsafe-inline'\">",
            "<meta name='viewport' content='width=device-width, initial-scale=1'>",
            f"<title>warmalloc: {escape(title)}</title><style>{style}</style></head><body>",
            f"<h1>What each strategy reserves for {escape(title)}</h1>",
            *_table(rows),
            f"<ul>{''.join(f'<li>{escape(note)}.</li>' for note in notes)}</ul>",
            *_timelines(results),
            *(_plans(planned) if planned else []),
            "</body></html>\n",
        ]
    )
