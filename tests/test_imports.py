"""No module of a crate imports, however indirectly, a module that imports it."""

import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

pytestmark = pytest.mark.host_only
CRATES = Path(__file__).parents[1] / "crates"
PUBLIC = r"pub (?:async )?(?:struct|enum|trait|type|const fn|const|fn) (\w+)"


def expand(tree):
    """The paths in a `use` tree, such as `a::{b, c::{d, self}}`."""
    while group := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        leaves = [group[1] + leaf.strip() for leaf in group[2].split(",") if leaf.strip()]
        tree = tree.replace(group[0], ", ".join(leaves))
    return [path.split()[0].removesuffix("::self").split("::") for path in tree.split(", ")]


def module_of(file):
    parts = file.with_suffix("").parts
    return parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts


def imports_of(sources):
    """By module, the modules that define what it uses. Re-exports are followed."""
    imported, exported = {module: [] for module in sources}, {}
    for module, source in sources.items():
        code = re.sub(r"//.*", "", source).split("#[cfg(test)]\nmod tests {")[0]
        uses = re.findall(r"^\s*(pub\S* )?use ([^;]+);", code, re.MULTILINE)
        body = re.sub(r"\b(use|mod) [^;]+;|pub\(in .*?\)", "", code)
        inline = re.findall(r"\b(?:crate|super)(?:::\w+)+", body)
        for is_public, tree in uses + [("", path) for path in inline]:
            for path in expand(tree):
                if path[0] not in ("crate", "self", "super") and (*module, path[0]) not in sources:
                    continue
                start = () if path[0] == "crate" else module[: len(module) - path.count("super")]
                full = (*start, *(part for part in path if part not in ("crate", "self", "super")))
                if is_public:
                    is_glob = full[-1] == "*"
                    names = re.findall(PUBLIC, sources[full[:-1]]) if is_glob else full[-1:]
                    exported |= {(*module, name): (*full[:-1], name) for name in names}
                if not is_public or full[-1] in re.findall(r"\w+", body):
                    imported[module].append(full)

    def home(path):
        depth = max(depth for depth in range(len(path) + 1) if path[:depth] in sources)
        origin = exported.get(path[: depth + 1], path)
        return path[:depth] if origin == path else home(origin)

    return {module: set(map(home, paths)) - {module} for module, paths in imported.items()}


def circle_among(sources):
    try:
        TopologicalSorter(imports_of(sources)).prepare()
    except CycleError as error:
        return ["::".join(("crate", *module)) for module in reversed(error.args[1])]


@pytest.mark.parametrize("root", ["pub use a::A;", "pub use a::*;"])
def test_a_circle_through_a_re_export_is_found(root):
    sources = {(): root, ("a",): "use crate::b::{self, B}; pub struct A;", ("b",): "use crate::A;"}
    assert set(circle_among(sources)) == {"crate::a", "crate::b"}


@pytest.mark.parametrize("crate", sorted(path.name for path in CRATES.glob("*")))
def test_a_crate_has_no_circle_of_imports(crate):
    root = CRATES / crate / "src"
    modules = {module_of(file.relative_to(root)): file for file in root.rglob("*.rs")}
    sources = {name: file.read_text() for name, file in modules.items() if "tests" not in name}
    assert circle_among(sources) is None
