#!/usr/bin/python3
"""Checks that the repository's references to its own pages lead somewhere.

    tests/manual/check_links.py

- In every Markdown file, each relative link must name a tracked file or directory, and each
  `#anchor` must name a heading of its page, spelt as GitHub spells it. Code is not searched for
  links, and links to other sites are not followed.
- In every text file, each path of a Markdown page that starts with `docs/` must exist, and so must
  its anchor. Such a path is relative to the root of the repository.

Files that git would add count as tracked.
"""

import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

ROOT = Path(__file__).resolve().parents[2]

CODE_BLOCK_OR_COMMENT = re.compile(r"^ *```.*?^ *```$|^ *<!--.*?-->", re.MULTILINE | re.DOTALL)
CODE_SPAN = re.compile(r"`[^`\n]*`")
HEADING = re.compile(r"^#{1,6} +(.+)$", re.MULTILINE)
# An inline link or image, or the definition of a reference link.
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)|^\[[^\]]+\]: +(\S+)", re.MULTILINE)
URL_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*:")
PAGE_MENTION = re.compile(r"(?<![\w-])docs/[\w/-]+\.md(#[\w-]+)?")
URL = re.compile(r"https?://\S+")


def without_code_blocks(markdown: str) -> str:
    """Line numbers stay the same."""
    return CODE_BLOCK_OR_COMMENT.sub(lambda found: "\n" * found[0].count("\n"), markdown)


def anchors(markdown: str) -> set[str]:
    result = set()
    seen: Counter[str] = Counter()
    for heading in HEADING.findall(without_code_blocks(markdown)):
        text = re.sub(r"\]\([^)]*\)", "", heading).strip().lower()
        slug = re.sub(r"[^\w -]", "", text).replace(" ", "-")
        result.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
        seen[slug] += 1
    return result


def references(name: str, text: str) -> Iterator[tuple[int, str, str]]:
    """Yields each reference's line number, its target, and the directory it is relative to."""
    if name.endswith(".md"):
        prose = CODE_SPAN.sub("", without_code_blocks(text))
        for found in LINK.finditer(prose):
            target = found[1] or found[2]
            if not URL_SCHEME.match(target):
                yield prose.count("\n", 0, found.start()) + 1, target, os.path.dirname(name)
    without_urls = URL.sub("", text)
    for found in PAGE_MENTION.finditer(without_urls):
        yield without_urls.count("\n", 0, found.start()) + 1, found[0], ""


def broken_references(files: dict[str, str]) -> list[str]:
    """`files` has the text of each file, by its path from the root of the repository."""
    directories = {str(parent) for name in files for parent in Path(name).parents}
    errors = []
    for name, text in files.items():
        for line, target, base in references(name, text):
            path, _, anchor = unquote(target).partition("#")
            resolved = os.path.normpath(os.path.join(base, path)) if path else name
            if resolved not in files and resolved not in directories:
                errors.append(f"{name}:{line}: {target}: no such file")
            elif anchor and anchor not in anchors(files.get(resolved, "")):
                errors.append(f"{name}:{line}: {target}: no such heading")
    return list(dict.fromkeys(errors))


def repository_files() -> dict[str, str]:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listed = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    names = [name for name in listed.stdout.split("\0") if (ROOT / name).is_file()]
    return {name: (ROOT / name).read_text(errors="replace") for name in names}


def main() -> int:
    errors = broken_references(repository_files())
    for error in errors:
        print(error)
    return int(bool(errors))


if __name__ == "__main__":
    sys.exit(main())
