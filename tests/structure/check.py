"""Checks that the source keeps to the structure that docs/internals/architecture.md describes.

Each crate lists its top-level modules in the header of its `lib.rs` or `main.rs`, lowest first:

    //! # Layers
    //!
    //! - `base`: ids and units.
    //! - `node`, `job`: modules on one line are peers, and do not use each other.

A module may use only the modules on earlier lines, and nothing that the crate's root defines.
Tests may use any layer. A crate with few modules needs no list, but may have no import cycle.
"""

import graphlib
import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

MAX_FILES_PER_DIRECTORY = 22
MAX_MODULES_WITHOUT_LAYERS = 12

# Crates, lowest first. A crate may depend only on those of earlier lines.
CRATE_LAYERS = [
    ["remuda-wire"],
    ["remuda-common", "remuda-init"],
    ["remuda-client", "remuda-submit", "remuda-scheduler"],
    ["remuda-bundles", "remuda-simulator", "remuda-slurm"],
    ["remuda-agent", "remuda-coordinator"],
    ["remuda-portal"],
    ["remuda"],
]

# Code that belongs in one directory alone.
CONFINED = {
    r"\bbollard\b": "agent/src/runtime/docker",
    r"\bnvml_wrapper\b": "agent/src/gpu/nvidia",
    r"\bimpl(<[^>]*>)? (\w+::)*Scheduler\b": "coordinator/scheduler/src/engine",
}

COMMENT_OR_TEXT = re.compile(
    r"""//[^\n]*|\br(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL
)
INLINE_TESTS = re.compile(r"^#\[cfg\(test\)\]\nmod \w+ \{.*?^\}", re.DOTALL | re.MULTILINE)


def code_of(path: Path) -> str:
    """A file's code, without its comments, literals and inline tests."""
    return INLINE_TESTS.sub("", COMMENT_OR_TEXT.sub("", path.read_text()))


def first_segments(paths: str) -> Iterator[str]:
    """`a` and `c` for `{a::b, c::{d, e}} ...`, and `a` for `a::b ...`."""
    tokens = (token[0] for token in re.finditer(r"\w+|[{},*]", paths))
    previous = next(tokens)
    if previous != "{":
        yield previous
        return
    depth = 1
    for token in tokens:
        if token == "{":
            depth += 1
        elif token == "}":
            depth -= 1
        elif depth == 1 and previous in ("{", ","):
            yield token
        if depth == 0:
            return
        previous = token


def names_used_from_root(source: Path, path: Path) -> set[str]:
    """What a file reaches through `crate::`, or through enough of `super::` to get there."""
    depth = len(path.relative_to(source).parts)
    if path.name == "mod.rs":
        depth -= 1
    code = code_of(path)
    starts = re.finditer(rf"(?<![\w:])(crate::|(super::){{{depth}}})(?!super)", code)
    return {name for start in starts for name in first_segments(code[start.end() :])}


def read_layers(root: Path) -> dict[str, int]:
    """The layer of each module that the crate's header lists."""
    _, _, section = root.read_text().partition("//! # Layers\n")
    lines = re.findall(r"^//! - ((?:`\w+`(?:, )?)+):", section, re.MULTILINE)
    return {name: layer for layer, line in enumerate(lines) for name in re.findall(r"\w+", line)}


def read_imports(root: Path) -> dict[str, list[tuple[Path, str]]]:
    """For each top-level module, which of its files use which other module or item of the root."""
    source = root.parent
    root_code = code_of(root)
    modules = set(re.findall(r"\bmod (\w+);", root_code)) - {"tests"}

    # A name that the root imports or re-exports counts as a use of the module that it comes from.
    origins: dict[str, str] = {}
    for declaration in re.findall(r"\buse ([^;]*);", root_code):
        origin = None
        for word in re.findall(r"\w+", declaration):
            if word in modules:
                origin = word
            elif origin:
                origins[word] = origin

    imports: dict[str, list[tuple[Path, str]]] = {module: [] for module in modules}
    for path in sorted(source.rglob("*.rs")):
        parts = path.relative_to(source).with_suffix("").parts
        if parts[0] not in modules or "tests" in parts:
            continue
        for name in sorted(names_used_from_root(source, path)):
            used = origins.get(name, name)
            if used != parts[0]:
                imports[parts[0]].append((path, used))
    return imports


def check_modules(root: Path) -> Iterator[str]:
    imports = read_imports(root)
    layers = read_layers(root)
    if not layers and len(imports) <= MAX_MODULES_WITHOUT_LAYERS:
        graph = {module: {used for _, used in uses} for module, uses in imports.items()}
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            yield f"{root}: modules import each other: {' <- '.join(error.args[1])}"
        return

    for module in sorted(layers.keys() - imports.keys()):
        yield f"{root}: the layers list `{module}`, which is not a module"
    for module, uses in sorted(imports.items()):
        if module not in layers:
            yield f"{root}: list `{module}` under `# Layers` in this file's header"
            continue
        for path, used in uses:
            if layers.get(used, len(layers)) >= layers[module]:
                yield f"{path}: `{module}` uses `{used}`, which is not in a layer below it"


def check_dependencies(manifest: Path) -> Iterator[str]:
    layers = {name: layer for layer, names in enumerate(CRATE_LAYERS) for name in names}
    tables = tomllib.loads(manifest.read_text())
    crate = tables["package"]["name"]
    if crate not in layers:
        yield f"{manifest}: add {crate} to CRATE_LAYERS in tests/structure/check.py"
        return
    for dependency in tables.get("dependencies", {}):
        if layers.get(dependency, -1) >= layers[crate]:
            yield f"{manifest}: {crate} depends on {dependency}, which is not in a layer below it"


def check_directories(source: Path) -> Iterator[str]:
    for directory in sorted({path.parent for path in source.rglob("*.rs")}):
        count = len(list(directory.glob("*.rs")))
        if count > MAX_FILES_PER_DIRECTORY:
            yield f"{directory}: has {count} files; group them by what they do"


def check_confinement(repository: Path, source: Path) -> Iterator[str]:
    for path in sorted(source.rglob("*.rs")):
        code = code_of(path)
        for pattern, directory in CONFINED.items():
            found = re.search(pattern, code)
            if found and not path.is_relative_to(repository / directory):
                yield f"{path}: `{found[0]}` belongs in {directory} alone"


def check_repository(repository: Path) -> Iterator[str]:
    workspace = tomllib.loads((repository / "Cargo.toml").read_text())["workspace"]
    sources = {repository: repository / "cli/src"}
    for member in workspace["members"]:
        if not member.startswith("tests/"):
            sources[repository / member] = repository / member / "src"

    for crate, source in sources.items():
        yield from check_dependencies(crate / "Cargo.toml")
        yield from check_directories(source)
        yield from check_confinement(repository, source)
        for root in (source / "lib.rs", source / "main.rs"):
            if root.exists():
                yield from check_modules(root)
    yield from check_directories(repository / "tests")


def main() -> int:
    violations = list(check_repository(Path()))
    for violation in violations:
        print(violation, file=sys.stderr)
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
