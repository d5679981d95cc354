"""The results as a Markdown page."""

from collections.abc import Iterable, Sequence

from gpu_check.results import FAILED, NO_KERNELS, NOT_CHECKED, PASSED, Check, Record, Results

_MIB = 1 << 20


def summary(results: Results) -> str:
    text = ", ".join(f"{results.count(verdict)} {verdict}" for verdict in (PASSED, FAILED, NOT_CHECKED)) + "."
    if results.is_standin:
        text += f" This is no GPU: {NO_KERNELS}, so nothing is settled."
    if results.pending:
        text += f" Not begun: {', '.join(results.pending)}."
    return text


def render(results: Results) -> str:
    failures = [check for check in results.checks if check.verdict == FAILED]
    training = [(job, name, *_figures(run)) for job, runs in results.training.items() for name, run in runs.items()]
    sections = {
        "Machine": _table(["Item", "Value"], results.machine.items()),
        "Failures": _checks(failures),
        "What is assumed of the driver": _table(
            ["Assumption", "Verdict", "Evidence"], [(row.name, row.verdict, row.detail) for row in results.assumptions]
        ),
        "Training": _table(
            ["Job", "Allocator", "Peak reserved, MiB", "Over allocated", "Settled", "Median step", "Worst step"],
            training,
        ),
        "Prices, in microseconds": _table(
            ["Call", "MiB", "Live handles", "Assumed", "Idle", "Beside a kernel", "Another thread's longest launch"],
            map(_price, results.prices),
        ),
        "Other calls, and an allocation with its free, in microseconds": _table(
            ["What", "Name", "Time"], [(c["kind"], c["name"], f"{c['microseconds']:.3f}") for c in results.costs]
        ),
        "Every check": _checks(results.checks),
    }
    filled = [f"## {title}\n\n{table}\n" for title, table in sections.items() if table]
    return "\n".join([f"# warmalloc's GPU check\n\n{summary(results)}\n", *filled])


def _checks(checks: Iterable[Check]) -> str:
    return _table(["Part", "Check", "Verdict", "Detail"], [(c.part, c.name, c.verdict, c.detail) for c in checks])


def _figures(run: Record) -> list[str]:
    if "problem" in run:
        return [run["problem"], "", "", "", ""]
    memory = [f"{run['peak_reserved'] / _MIB:,.0f}", f"{run['peak_reserved'] / run['peak_allocated']:.3f}"]
    settled = "never" if run["first_settled_step"] is None else f"step {run['first_settled_step']}"
    if "step_seconds" not in run:
        return [*memory, settled, NOT_CHECKED, NOT_CHECKED]
    if run["first_settled_step"] is not None:
        settled += f", after {run['seconds_to_settle']:.2f} s"
    return [*memory, settled, *(f"{run[key] * 1000:.1f} ms" for key in ("median_step_seconds", "worst_step_seconds"))]


def _price(price: Record) -> list[object]:
    assumed, idle, beside, launch = (f"{price[k]:.1f}" for k in ("assumed", "idle", "beside_kernel", "longest_launch"))
    beside = "waits for it" if price["waits_for_kernel"] else beside
    return [price["call"], price["bytes"] // _MIB, price["live_handles"], assumed, idle, beside, launch]


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Empty if there are no rows."""
    body = [_row(row) for row in rows]
    return "\n".join([_row(header), "|---" * len(header) + "|", *body]) if body else ""


def _row(cells: Sequence[object]) -> str:
    return "| " + " | ".join(" ".join(str(cell).replace("|", r"\|").split()) for cell in cells) + " |"
