"""Reads a page of the manual as a list of steps. check_output.py describes the conventions."""

import re
import shlex
import textwrap
from dataclasses import dataclass, field

from matching import VARIABLE_KINDS

BLOCK_OR_DIRECTIVE = re.compile(
    r"^(?P<indent> *)```(?P<language>\w*)\n(?P<body>.*?)^(?P=indent)```$"
    r"|^ *<!-- *(?P<directive>\w+):(?P<argument>.*?)-->$",
    re.MULTILINE | re.DOTALL,
)


class PageError(Exception):
    """The page is malformed, or does not match the product."""


@dataclass
class Command:
    line: int
    indent: str
    text: str
    varies: list[str]
    output: list[str] = field(default_factory=list)
    # None if the page itself shows the exit status, with `echo $?`.
    status: int | None = 0


@dataclass
class Hidden:
    line: int
    script: str


@dataclass
class File:
    line: int
    name: str
    content: str


@dataclass
class Page:
    cluster_flags: list[str] = field(default_factory=lambda: ["--fake-gpus", "4"])
    steps: list[Command | Hidden | File] = field(default_factory=list)


def parse_page(text: str) -> Page:
    page = Page()
    # The directives that apply to the next block.
    pending: dict[str, str] = {}
    console_blocks = 0
    for found in BLOCK_OR_DIRECTIVE.finditer(text):
        line = text.count("\n", 0, found.start()) + 1
        match found["directive"]:
            case None:
                indent = found["indent"]
                body = [row.removeprefix(indent) for row in found["body"].splitlines()]
                if found["language"] == "console":
                    console_blocks += 1
                    page.steps += parse_console(line + 1, indent, body, pending)
                elif "file" in pending:
                    page.steps.append(File(line, pending.pop("file"), "\n".join(body) + "\n"))
                if pending:
                    raise PageError(f"line {line}: this block cannot have {', '.join(pending)}")
            case "cluster":
                page.cluster_flags = shlex.split(found["argument"])
            case "hidden":
                page.steps.append(Hidden(line, textwrap.dedent(found["argument"]).strip()))
            case "file" | "exit" | "varies" as name:
                pending[name] = found["argument"].strip()
            case name:
                raise PageError(f"line {line}: `{name}` is not a directive")
    if pending:
        raise PageError(f"no block follows the last {', '.join(pending)}")
    if console_blocks != len(re.findall(r"^[ >]*(?:```|~~~)+ *console", text, re.MULTILINE)):
        raise PageError("a console block is quoted, unclosed or oddly fenced, so it would not run")
    return page


def parse_console(
    first_line: int, indent: str, body: list[str], directives: dict[str, str]
) -> list[Command]:
    """Removes the directives that it uses."""
    varies = directives.pop("varies", "").split()
    for kind in varies:
        if kind not in VARIABLE_KINDS:
            raise PageError(f"line {first_line}: `varies` takes {', '.join(VARIABLE_KINDS)}")
    if not body or not body[0].startswith("$ "):
        raise PageError(f"line {first_line}: a console block must start with `$ `")

    commands: list[Command] = []
    for line, row in enumerate(body, first_line):
        if commands and commands[-1].text.endswith("\\"):
            commands[-1].text += "\n" + row
        elif row.startswith("$ "):
            if commands and row == "$ echo $?":
                commands[-1].status = None
            commands.append(Command(line, indent, row.removeprefix("$ "), varies))
        else:
            commands[-1].output.append(row)
    commands[-1].status = int(directives.pop("exit", "0"))
    return commands
