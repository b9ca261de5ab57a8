"""Decides whether a command's output is what a page shows."""

import re

# Each match is replaced by the name of its kind, in the page and in the output alike.
ALWAYS_MASKED = {
    "time": r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z",
    "port": r"(?<=127\.0\.0\.1:)\d+|(?<=localhost:)\d+",
    "token": r"\bremuda_[a-z-]+_[\w-]{20,}",
    "key": r"\bage1[0-9a-z]{16,}",
    "id": r"\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|\b[0-9a-f]{8,}\b",
}
MASKED_ON_REQUEST = {
    "durations": r"\b(\d+(\.\d+)?(ms|[dhms]))+\b",
    "sizes": r"\b\d+(\.\d+)? (B|[KMGTP]iB)\b",
    "numbers": r"-?\b\d+(\.\d+)?\b",
}
VARIABLE_KINDS = [*MASKED_ON_REQUEST, "order"]
ELLIPSIS = "..."


def normalise(lines: list[str], varies: list[str]) -> list[str]:
    requested = {kind: mask for kind, mask in MASKED_ON_REQUEST.items() if kind in varies}
    result = []
    for line in lines:
        for kind, mask in (ALWAYS_MASKED | requested).items():
            line = re.sub(mask, f"<{kind}>", line)
        # Columns are at least two spaces apart, and words within a column are one space apart.
        result.append(re.sub(r"(?<=\S) {2,}", "  ", line.rstrip()))
    return sorted(result) if "order" in varies else result


def line_pattern(line: str) -> str:
    if line.strip() == ELLIPSIS:
        return r"(?:.*\n)*"
    parts = re.split(rf" *{re.escape(ELLIPSIS)} *", line)
    return ".*".join(map(re.escape, parts)) + r"\n"


def matches(shown: list[str], actual: list[str], varies: list[str]) -> bool:
    pattern = "".join(line_pattern(line) for line in normalise(shown, varies))
    text = "".join(line + "\n" for line in normalise(actual, varies))
    return re.fullmatch(pattern, text) is not None
