"""Gives a verdict on each row of the table in docs/safety.md of what is assumed of the driver."""

import itertools
import re
from pathlib import Path

from gpu_check.results import FAILED, NOT_CHECKED, PASSED, Check, Results

# For each assumption, texts from the names of the checks that settle it.
Evidence = dict[str, list[str]]


def read(page: Path) -> Evidence:
    table = page.read_text(encoding="utf-8").split("\n| Assumption |")[1].splitlines()[2:]
    rows = [line.strip("| ").split(" | ") for line in itertools.takewhile(bool, table)]
    return {assumption: re.findall("`(.+?)`", checks) for assumption, checks in rows}


def conclude(evidence: Evidence, results: Results) -> None:
    results.assumptions = [Check("assumptions", name, *_judge(texts, results)) for name, texts in evidence.items()]


def _judge(texts: list[str], results: Results) -> tuple[str, str]:
    if not texts:
        return NOT_CHECKED, "no check on one GPU settles it"
    evidence = [check for check in results.checks if any(text in check.name for text in texts)]
    if failed := [check.name for check in evidence if check.verdict == FAILED]:
        return FAILED, ", ".join(failed)
    if missing := [text for text in texts if not any(text in c.name and c.verdict == PASSED for c in evidence)]:
        return NOT_CHECKED, f"no result from: {', '.join(missing)}"
    if results.is_standin:
        return NOT_CHECKED, "a stand-in behaves as it was written to"
    return PASSED, ", ".join(texts)
