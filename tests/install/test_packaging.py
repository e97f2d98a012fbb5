"""Each distribution declares what it imports, and imports only public names of the others."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import chain

import pytest

from tests.support.corpus import REPOSITORY

MEMBERS = [REPOSITORY / "core", *sorted((REPOSITORY / "plugins").iterdir())]


def normalized(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def project(member):
    return tomllib.loads((member / "pyproject.toml").read_text("utf-8"))["project"]


def package(member):
    (folder,) = (path.parent for path in member.glob("src/*/__init__.py"))
    return folder


def imports(member):
    """Dotted names that the member's source imports from outside its own package."""
    names = set()
    for path in package(member).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.update(f"{node.module}.{alias.name}" for alias in node.names)
    own = {package(member).name, "_typeshed", *sys.stdlib_module_names}
    return {name for name in names if name.partition(".")[0] not in own}


def requirements(member):
    extras = project(member).get("optional-dependencies", {}).values()
    return chain(project(member)["dependencies"], *extras)


def declared(member):
    """Its requirements, with those of the members that it requires, whose APIs hold their types."""
    names = set(map(normalized, requirements(member)))
    required = [project(other) for other in MEMBERS if project(other)["name"] in names]
    return names | {normalized(each) for other in required for each in other["dependencies"]}


@pytest.fixture(scope="module")
def providers():
    ours = {package(member).name: [project(member)["name"]] for member in MEMBERS}
    return packages_distributions() | ours


@pytest.mark.parametrize("member", MEMBERS, ids=lambda member: member.name)
def test_imports_are_declared_and_public(member, providers):
    names = imports(member)
    assert not [name for name in names if name.startswith("nnweave") and "._" in name]
    roots = {name.partition(".")[0] for name in names}
    missing = [
        r for r in roots if not declared(member) & set(map(normalized, providers.get(r, [r])))
    ]
    assert not missing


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
