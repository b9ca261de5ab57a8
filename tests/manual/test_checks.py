"""Proves that the checks of the manual can fail. These tests need bash, but no cluster.

python3 -m unittest discover tests/manual
"""

import tempfile
import unittest
from pathlib import Path

from check_links import broken_references
from check_output import Mismatch, run_page, with_actual_output
from matching import matches
from pages import PageError, parse_page
from shell import Shell


def run(text: str) -> list[Mismatch]:
    page = parse_page(text)
    with tempfile.TemporaryDirectory() as directory:
        shell = Shell(Path(directory), Path(directory), {"PATH": "/usr/bin:/bin"})
        try:
            return run_page(page, shell)
        finally:
            shell.close()


def console(*lines: str) -> str:
    return "\n".join(["```console", *lines, "```", ""])


class Matching(unittest.TestCase):
    TABLE = ["ID  STATE    TIME", "1   running  5s"]

    def test_padding_may_differ(self) -> None:
        self.assertTrue(matches(self.TABLE, ["ID    STATE      TIME ", "1     running  5s"], []))

    def test_any_other_change_fails(self) -> None:
        header, row = self.TABLE
        for changed in [
            ["ID  STATUS   TIME", row],
            ["ID  STATE    TIME  NODE", row],
            ["ID  STATE TIME", row],
            [header, "1   pending  5s"],
            [header, "2   running  5s"],
            [header, "1   running  6s"],
            [header, " " + row],
            [row, header],
            [header],
            [header, row, row],
        ]:
            with self.subTest(changed):
                self.assertFalse(matches(self.TABLE, changed, []))

    def test_only_the_named_kind_varies(self) -> None:
        header = self.TABLE[0]
        self.assertTrue(matches(self.TABLE, [header, "1  running  1m2s"], ["durations"]))
        self.assertFalse(matches(self.TABLE, [header, "1  running  -"], ["durations"]))
        self.assertFalse(matches(self.TABLE, [header, "2  running  5s"], ["durations"]))
        self.assertTrue(matches(["a", "b"], ["b", "a"], ["order"]))
        self.assertFalse(matches(["a", "b"], ["b", "b"], ["order"]))

    def test_a_timestamp_matches_only_a_timestamp(self) -> None:
        shown = ["at 2031-05-17T09:00:00Z"]
        self.assertTrue(matches(shown, ["at 2032-01-02T03:04:05Z"], []))
        self.assertFalse(matches(shown, ["at unknown"], []))

    def test_an_ellipsis_hides_only_its_own_place(self) -> None:
        shown = ["first ...", "...", "last"]
        self.assertTrue(matches(shown, ["first of all", "a", "b", "last"], []))
        self.assertFalse(matches(shown, ["second", "last"], []))
        self.assertFalse(matches(shown, ["first", "last", "more"], []))
        self.assertTrue(matches(["a  ...  z"], ["a  b c  z"], []))
        self.assertFalse(matches(["a  ...  z"], ["a  b c  y"], []))


class Running(unittest.TestCase):
    def test_files_variables_and_hidden_steps_carry_over(self) -> None:
        page = "<!-- file: a/b.txt -->\n```text\nit's\n```\n<!-- hidden: name=a/b.txt -->\n"
        self.assertEqual(run(page + console("$ cat \\", "  $name", "it's")), [])

    def test_changed_output_fails(self) -> None:
        (mismatch,) = run(console("$ echo one", "one", "$ echo two >&2", "three"))
        self.assertEqual((mismatch.command.line, mismatch.actual), (4, ["two"]))

    def test_a_changed_exit_status_fails(self) -> None:
        self.assertEqual(run("<!-- exit: 1 -->\n" + console("$ false")), [])
        self.assertEqual(run(console("$ false", "$ echo $?", "1")), [])
        self.assertEqual(len(run(console("$ true", "$ echo $?", "1"))), 1)
        for page in [
            console("$ false"),
            console("$ false | cat"),
            "<!-- exit: 1 -->\n" + console("$ true"),
            "<!-- hidden:\nfalse\ntrue\n-->\n",
        ]:
            with self.subTest(page), self.assertRaisesRegex(PageError, "exited with"):
                run(page)

    def test_waiting_repeats_a_command(self) -> None:
        wait = "<!-- hidden: until_output '^3$' sh -c 'echo >>tries; wc -l <tries' -->\n"
        self.assertEqual(run(wait + console("$ wc -l <tries", "3")), [])

    def test_a_malformed_page_is_refused(self) -> None:
        for page in [
            "<!-- hiden: true -->\n",
            "<!-- varies: everything -->\n" + console("$ true"),
            "<!-- exit: 1 -->\n```sh\nfalse\n```\n",
            console("output with no command"),
            "```console\n$ true\n",
        ]:
            with self.subTest(page), self.assertRaises(PageError):
                parse_page(page)

    def test_an_update_writes_the_real_output(self) -> None:
        page = "1. Run:\n\n   ```console\n   $ seq 2\n   old\n   $ echo 3\n   ```\n"
        expected = "1. Run:\n\n   ```console\n   $ seq 2\n   1\n   2\n   $ echo 3\n   3\n   ```\n"
        self.assertEqual(with_actual_output(page, run(page)), expected)


class Links(unittest.TestCase):
    # In pieces, or the link check would look for this page in the repository.
    PAGE = "docs" + "/guide.md"

    def errors(self, name: str, text: str) -> list[str]:
        guide = "# The `run` command, again\n```sh\n# comment\n```\n"
        return broken_references({self.PAGE: guide, name: text})

    def test_good_references_pass(self) -> None:
        links = f"[a](../{self.PAGE}#the-run-command-again) [b](../docs) [c](https://example.org)"
        self.assertEqual(self.errors("other/page.md", links + " `[d](code)`"), [])
        self.assertEqual(self.errors("main.rs", f"// See {self.PAGE}."), [])

    def test_broken_references_fail(self) -> None:
        for name, text in [
            ("page.md", "[a](missing.md)"),
            ("page.md", "![a](missing.png)"),
            ("page.md", "[a](#missing)"),
            ("page.md", f"[a]({self.PAGE}#comment)"),
            ("main.rs", f"// See {self.PAGE.replace('guide', 'missing')}."),
        ]:
            with self.subTest(text):
                self.assertEqual(len(self.errors(name, text)), 1)
