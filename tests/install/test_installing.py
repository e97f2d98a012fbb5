"""Installing in clean environments, without asking an index for our names."""

import json
import sys
import zipfile

import pytest

from tests.support.corpus import REPOSITORY
from tests.support.environments import Environment, call, logging_index, uv

pytestmark = pytest.mark.xdist_group("wheels")

DIGITS = REPOSITORY / "examples/digits"
MODEL = DIGITS / "digits.tflite"
CLASSIFY = """
import sys, numpy, nnweave
model, data, *backends = sys.argv[1:]
data = numpy.load(data)
session = nnweave.load(model, **({"backends": backends} if backends else {}))
print((session.run(data["image"])["digit"].argmax(axis=1) == data["label"]).mean())
"""
SLOW = pytest.mark.slow
OLDEST_PIP = "pip==23.0"
INSTALLERS = ["uv", pytest.param(OLDEST_PIP, marks=SLOW), pytest.param("pip", marks=SLOW)]
WITHOUT_LLVM = [
    REPOSITORY / folder
    for folder in ("libs/graph", "libs/system", "core", "plugins/builtin", "plugins/tflite")
]


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """By distribution, each built from its sdist as for an index."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--all-packages", "--out-dir", folder, cwd=REPOSITORY)
    return {path.name.partition("-")[0]: path for path in folder.glob("*.whl")}


def classify(environment, *backends, check=True):
    done = environment.python(CLASSIFY, MODEL, DIGITS / "held_out.npz", *backends, check=check)
    assert done.returncode or float(done.stdout) > 0.95
    return done


def assert_complete(environment):
    printed = environment.run("nnweave", "run", MODEL, DIGITS / "7.png", "--range=0,1", "--json")
    assert json.loads(printed.stdout)["outputs"][0]["top"][0]["index"] == 7
    status = json.loads(environment.run("nnweave", "plugins", "--json").stdout)
    folders = {folder.name for folder in (REPOSITORY / "plugins").iterdir()} - {"cli"}
    assert {plugin["name"] for plugin in status["plugins"] if plugin["state"] == "ok"} == folders


def test_wheels_are_typed_and_name_no_folder(wheels):
    for name, path in wheels.items():
        with zipfile.ZipFile(path) as wheel:
            (metadata,) = (wheel.read(n).decode() for n in wheel.namelist() if "METADATA" in n)
            assert "file://" not in metadata
            if name == "nnweave":
                assert metadata.count("Requires-Dist: nnweave-") == len(wheels) - 1
            elif name not in (
                "nnweave_graph",
                "nnweave_system",
                "nnweave_testing",
            ):  # the core marks `nnweave`
                assert any(member.endswith("/py.typed") for member in wheel.namelist())


def test_the_core_alone_says_what_to_install(wheels, tmp_path):
    environment = Environment(tmp_path)
    environment.pip("install", *(wheels[f"nnweave_{n}"] for n in ("graph", "system", "core")))
    message = classify(environment, check=False).stderr.splitlines()[-1]
    assert message.startswith("nnweave.errors.")
    assert "install nnweave-" in message


def test_without_llvm_and_with_each_backend_by_itself(wheels, tmp_path):
    environment = Environment(tmp_path)
    environment.pip(
        "install",
        *(wheels[f"nnweave_{n}"] for n in ("graph", "system", "core", "builtin", "tflite")),
    )
    assert "llvmlite" not in environment.pip("list").stdout
    classify(environment)
    for backend in "acl_sim", "trix", "cpu":
        libraries = [wheels["nnweave_compiler"]] if backend == "cpu" else []
        environment.pip("install", wheels[f"nnweave_{backend}"], *libraries)
        classify(environment, backend)
        environment.pip("uninstall", f"nnweave_{backend}")
        assert backend in classify(environment, backend, check=False).stderr.splitlines()[-1]
    classify(environment)


def install(installer, folder, *requirements):
    """A new environment with these. Any index that the installer consults sees each name."""
    if installer == OLDEST_PIP and sys.version_info >= (3, 12):
        pytest.skip("pip 23.0 is older than this Python")
    folder.mkdir(exist_ok=True)
    environment = Environment(folder)
    with logging_index() as (index, asked):
        arguments = "install", "--extra-index-url", index, *requirements
        if installer == "uv":
            environment.pip(*arguments)
        else:
            environment.pip("install", installer)
            environment.run("pip", *arguments, "--no-compile")
    assert "numpy" in asked
    assert not [name for name in asked if "nnweave" in name]
    return environment


@pytest.fixture
def git_url():
    if not (REPOSITORY / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{REPOSITORY.as_uri()}"


@pytest.mark.parametrize("installer", INSTALLERS)
def test_the_last_commit_from_a_git_url(installer, git_url, tmp_path):
    assert_complete(install(installer, tmp_path, git_url))


@SLOW
@pytest.mark.parametrize("installer", INSTALLERS)
def test_a_pinned_commit_twice(installer, git_url, tmp_path):
    """The second time, the root's wheel comes from the cache and pip's clone is gone."""
    commit = call("git", "rev-parse", "HEAD", cwd=REPOSITORY).stdout.strip()
    for folder in "first", "second":
        assert_complete(install(installer, tmp_path / folder, f"{git_url}@{commit}"))


@pytest.mark.parametrize("installer", INSTALLERS)
def test_the_checkout(installer, tmp_path):
    assert_complete(install(installer, tmp_path, REPOSITORY))


@pytest.mark.parametrize("installer", INSTALLERS)
def test_all_wheels(installer, wheels, tmp_path):
    assert_complete(install(installer, tmp_path, *wheels.values()))


@SLOW
def test_a_wheelhouse_installs_offline(tmp_path):
    environment = Environment(tmp_path)
    environment.pip("install", "pip")
    environment.run("pip", "wheel", "--wheel-dir=wheels", REPOSITORY)
    environment.run("pip", "install", "--no-index", "--find-links=wheels", "nnweave")
    assert_complete(environment)


@SLOW
@pytest.mark.parametrize("installer", INSTALLERS)
@pytest.mark.parametrize("flags", [(), ("-e",)], ids=["copied", "editable"])
def test_some_folders(installer, flags, tmp_path):
    requirements = [word for folder in reversed(WITHOUT_LLVM) for word in (*flags, folder)]
    classify(install(installer, tmp_path, *requirements))


@SLOW
def test_the_readmes_first_command_in_a_fresh_clone(tmp_path):
    call("git", "clone", REPOSITORY, "clone", cwd=tmp_path)
    readme = (REPOSITORY / "README.md").read_text("utf-8")
    command = next(
        line for line in readme.splitlines() if line.startswith("python3 dev.py nnweave")
    )
    done = call(sys.executable, *command.split()[1:], cwd=tmp_path / "clone")
    assert done.stdout.split("class ")[1].startswith("7")
