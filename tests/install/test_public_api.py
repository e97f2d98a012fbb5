"""Our plugins and examples use only what other people's may: the names in docs/api.md."""

import ast
import runpy
from importlib import import_module

import pytest

from tests.support.corpus import REPOSITORY

FOLDERS = [*sorted(REPOSITORY.glob("plugins/*")), REPOSITORY / "examples"]


@pytest.fixture(scope="module")
def public():
    groups = runpy.run_path(REPOSITORY / "docs/generate.py")["PUBLIC_MODULES"].values()
    modules = [name for group in groups for name in group]
    return {*modules, *(f"{m}.{name}" for m in modules for name in import_module(m).__all__)}


def names_used(source, modules):
    """What it imports from nnweave's packages, and reads from those of these modules."""
    nodes, bound = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            bound |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    read = (
        f"{bound[node.value.id]}.{node.attr}"
        for node in nodes
        if isinstance(node, ast.Attribute)
        and bound.get(getattr(node.value, "id", None)) in modules
        and not node.attr.startswith("__")
    )
    return {name for name in (*bound.values(), *read) if name.startswith("nnweave")}


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_only_public_names_are_used(folder, public):
    own = {path.parent.name for path in folder.glob("**/src/*/__init__.py")}
    modules = {name.rpartition(".")[0] for name in public}
    used = {n for path in folder.rglob("*.py") for n in names_used(path.read_bytes(), modules)}
    assert {name for name in used - public if name.partition(".")[0] not in own} == set()


def test_private_names_are_found():
    source = "from nnweave import ops\nfrom nnweave.ir.dims import static\nops.window.Pair"
    found = {"nnweave.ops", "nnweave.ir.dims.static", "nnweave.ops.window"}
    assert names_used(source, {"nnweave.ops"}) == found
