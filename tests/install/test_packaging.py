"""Each distribution declares what it imports, and keeps to its layer."""

import ast
import re
import shutil
import sys
import tomllib
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from itertools import chain

import pytest

import nnweave
from tests.support.corpus import REPOSITORY

MEMBERS = [
    REPOSITORY / "core",
    *sorted(REPOSITORY.glob("libs/*")),
    *sorted(REPOSITORY.glob("plugins/*")),
]


def normalized(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def project(member):
    return tomllib.loads((member / "pyproject.toml").read_text("utf-8"))["project"]


def modules(member):
    """What it adds to Python's path: its package, or its parts of the package `nnweave`."""
    (folder,) = (member / "src").iterdir()
    parts = (path.stem for path in folder.iterdir() if not path.name.startswith("_"))
    return [f"nnweave.{part}" for part in parts] if folder.name == "nnweave" else [folder.name]


def imports(member):
    """Dotted names that the member's source imports from outside the standard library."""
    names = set()
    for path in (member / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.update(f"{node.module}.{alias.name}" for alias in node.names)
    return {n for n in names if n.partition(".")[0] not in {"_typeshed", *sys.stdlib_module_names}}


def requirements(member):
    extras = project(member).get("optional-dependencies", {}).values()
    return chain(project(member)["dependencies"], *extras)


def declared(member):
    """Its requirements, with those of the members that it requires, whose APIs hold their types."""
    names = {project(member)["name"], *map(normalized, requirements(member))}
    required = [project(other) for other in MEMBERS if project(other)["name"] in names]
    return names | {normalized(each) for other in required for each in other["dependencies"]}


@pytest.fixture(scope="module")
def providers():
    ours = {module: [project(member)["name"]] for member in MEMBERS for module in modules(member)}
    return packages_distributions() | ours | {"nnweave": ["nnweave-core"]}


@pytest.mark.parametrize("member", MEMBERS, ids=lambda member: member.name)
def test_imports_are_declared(member, providers):
    def distributions(name):
        root, *rest = name.split(".")
        return providers.get(".".join([root, *rest[:1]])) or providers.get(root, [root])

    allowed = declared(member)
    assert not [n for n in imports(member) if allowed.isdisjoint(map(normalized, distributions(n)))]


@pytest.fixture
def in_one_folder(tmp_path, monkeypatch):
    """The package `nnweave` as wheels install it, since import-linter reads only one folder."""
    for folder in nnweave.__path__:
        shutil.copytree(folder, tmp_path / "nnweave", dirs_exist_ok=True)
    monkeypatch.setattr(nnweave.__spec__, "submodule_search_locations", [str(tmp_path / "nnweave")])


@pytest.mark.usefixtures("in_one_folder")
def test_import_linter_finds_the_layers_kept(monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    assert pytest.importorskip("importlinter.cli").lint_imports(no_cache=True) == 0


@pytest.mark.usefixtures("in_one_folder")
def test_no_two_files_import_each_other_even_through_others():
    roots = {module.partition(".")[0] for member in MEMBERS for module in modules(member)}
    graph = pytest.importorskip("grimp").build_graph(*roots, cache_dir=None)
    assert "nnweave.ir.graph" in graph.modules
    edges = {name: graph.find_modules_directly_imported_by(name) - {name} for name in graph.modules}
    TopologicalSorter(edges).prepare()  # which raises, and names the cycle


@pytest.mark.parametrize("member", MEMBERS, ids=lambda member: member.name)
def test_requirements_are_bounded_and_ours_cannot_come_from_pypi(member):
    root = project(REPOSITORY)
    assert "+" in root["version"]  # PyPI refuses such a version
    for field in "version", "requires-python", "classifiers":
        assert project(member)[field] == root[field]
    for requirement in requirements(member):
        if requirement.startswith("nnweave"):
            assert requirement.endswith(f"=={root['version']}")
        else:
            assert ">=" in requirement
