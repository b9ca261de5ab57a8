"""The result of each check, and the report that lists them."""

from __future__ import annotations

import textwrap
from collections import Counter
from dataclasses import dataclass

PASSED = "passed"
FAILED = "FAILED"
NOT_TESTED = "not tested"


class Failed(Exception):
    """remuda, or a GPU, did the wrong thing. The message says what."""


class NotTested(Exception):
    """The machine lacks something that a check needs. The message says what."""


@dataclass
class Result:
    name: str
    verdict: str
    reason: str


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failed(otherwise)


def render(facts: dict[str, str], results: list[Result]) -> str:
    lines = ["remuda hardware report", ""]
    for label, text in facts.items():
        lines.append(f"{label:<12}{text}")
    lines.append("")
    indent = " " * 14
    for result in results:
        lines.append(f"{result.verdict:<12}{result.name}")
        lines += textwrap.wrap(result.reason, 100, initial_indent=indent, subsequent_indent=indent)
    counts = Counter(result.verdict for result in results)
    lines.append("")
    lines.append(
        f"{counts[PASSED]} passed, {counts[FAILED]} failed, {counts[NOT_TESTED]} not tested"
    )
    return "\n".join(lines) + "\n"
