"""Shows that the structure check fails on each kind of violation."""

import tempfile
import unittest
from pathlib import Path

from check import check_repository

SOUND = {
    "Cargo.toml": "package.name = 'remuda'\nworkspace.members = ['common']",
    "cli/src/main.rs": "mod a;\nmod b;",
    "cli/src/a.rs": "use crate::b::B;",
    "cli/src/b.rs": "",
    "common/Cargo.toml": "package.name = 'remuda-common'",
    "common/src/lib.rs": (
        "//! # Layers\n//!\n//! - `low`: one.\n//! - `high`, `peer`: two.\n"
        "mod high;\nmod low;\nmod peer;\npub use crate::high::{Exported};\nstruct InRoot;"
    ),
    "common/src/low/mod.rs": '// crate::high\nconst TEXT: &str = "crate::high";',
    "common/src/low/inner.rs": "use super::TEXT;",
    "common/src/low/tests.rs": "use crate::high::Exported;",
    "common/src/high.rs": "use crate::{low::{peer, TEXT}};",
    "common/src/peer.rs": "#[cfg(test)]\nmod tests {\n    use crate::high;\n}",
}


def violations(changes: dict[str, str]) -> list[str]:
    with tempfile.TemporaryDirectory() as directory:
        for name, text in (SOUND | changes).items():
            path = Path(directory, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return list(check_repository(Path(directory)))


class StructureCheck(unittest.TestCase):
    def assert_reports(self, changes: dict[str, str], expected: str) -> None:
        found = violations(changes)
        self.assertEqual(len(found), 1, found)
        self.assertIn(expected, found[0])

    def test_a_sound_tree_passes(self) -> None:
        self.assertEqual(violations({}), [])

    def test_every_way_to_reach_a_higher_layer_fails(self) -> None:
        for code in [
            "use crate::high::Exported;",
            "use crate::{low::{a, b}, high};",
            "use crate::Exported;",
            "use super::super::high;",
            "fn f() { crate::high::g(); }",
        ]:
            with self.subTest(code):
                self.assert_reports({"common/src/low/inner.rs": code}, "`low` uses `high`")

    def test_a_peer_and_the_root_are_not_below(self) -> None:
        self.assert_reports({"common/src/peer.rs": "use super::high;"}, "`peer` uses `high`")
        self.assert_reports({"common/src/peer.rs": "use crate::InRoot;"}, "uses `InRoot`")

    def test_a_new_module_needs_a_layer(self) -> None:
        root = SOUND["common/src/lib.rs"] + "\nmod new;"
        self.assert_reports({"common/src/lib.rs": root}, "list `new`")

    def test_a_small_crate_has_no_cycle(self) -> None:
        self.assert_reports({"cli/src/b.rs": "use crate::a::A;"}, "import each other")

    def test_a_crate_does_not_depend_on_a_higher_one(self) -> None:
        manifest = SOUND["common/Cargo.toml"] + "\ndependencies.remuda-agent = '1'"
        self.assert_reports({"common/Cargo.toml": manifest}, "depends on remuda-agent")

    def test_confined_code_stays_in_its_directory(self) -> None:
        for code in ["use bollard::Docker;", "use nvml_wrapper::Nvml;", "impl Scheduler {}"]:
            with self.subTest(code):
                self.assert_reports({"cli/src/b.rs": code}, "belongs in")

    def test_a_directory_is_small(self) -> None:
        files = {f"tests/system/{number}.rs": "" for number in range(30)}
        self.assert_reports(files, "has 30 files")


if __name__ == "__main__":
    unittest.main()
