"""Configuration and plugins."""

import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import version

import pydantic
import pytest

import nnweave
from nnweave import RuntimeConfig
from nnweave.errors import BackendUnavailable, ConfigError
from tests.core.test_placement import diamond
from tests.support.mocks import Mock, Model, load, plugin, runtime


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_arguments_beat_the_environment_which_beats_the_file(folder, monkeypatch):
    lines = ["threads = 3", 'executor = "dataflow"', "strict = true", "[limits]", "rank = 5"]
    lines += ["[backend_options.a]", "x = 1", "y = 1"]
    (folder / "nnweave.toml").write_text("\r\n".join(lines), encoding="utf-8-sig")
    for name, value in [
        ("THREADS", "4"),
        ("EXECUTOR", "parallel"),
        ("BACKENDS", "a, b"),
        ("LIMITS__DEPTH", "2"),
        ("BACKEND_OPTIONS__A__Y", "2"),
        ("PLACEMENT", '{"CONV_2D": "a"}'),
    ]:
        monkeypatch.setenv(f"NNWEAVE_{name}", value)
    config = RuntimeConfig(threads=5, limits={"nodes": 9})
    assert (config.threads, config.executor, config.strict) == (5, "parallel", True)
    assert (config.backends, config.placement) == (("a", "b"), {"CONV_2D": "a"})
    assert (config.limits.rank, config.limits.depth, config.limits.nodes) == (5, 2, 9)
    assert RuntimeConfig.isolated(threads=5).executor == "linear"
    assert {key: int(n) for key, n in config.backend_options["a"].items()} == {"x": 1, "y": 2}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"thread": 2}, 'no option "thread"; did you mean "threads"'),
        ({"threads": 0}, "threads: .*greater than 0, but is 0"),
        ({"backends": ["biultin"]}, 'no backend "biultin"; did you mean "builtin"'),
        ({"executor": "paralel"}, 'did you mean "parallel"'),
        ({"planner": "x"}, "there are: interval_colouring, first_fit, bump"),
        ({"observers": ["trace"]}, 'did you mean "tracing"'),
        ({"limits": {"node": 1}}, 'limits: .*did you mean "nodes"'),
        ({"backend_options": {"builtin": {"x": 1}}}, 'backend_options.builtin: .* no option "x"'),
        ({"shapes": {"xx": (1,)}}, 'did you mean "x"'),
    ],
)
def test_a_wrong_option_gets_the_nearest_right_one(options, complaint):
    with pytest.raises(nnweave.Error, match=complaint):
        load(Model(diamond, x=(2, 3)), **options)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("treads = 1", 'did you mean "threads"'),
        ("threads = ", "expected TOML"),
        ('custom_operators = ["os.getcwd"]', "instance of CustomOperator"),
        ('progress = "os.getcwd"', "callable"),
        ('cache_dir = "."', "NNWEAVE_CACHE_DIR"),
    ],
)
def test_a_bad_file_is_named_and_cannot_bring_code(folder, text, complaint):
    (folder / "nnweave.toml").write_text(text)
    with pytest.raises(ConfigError, match=f"^nnweave.toml: .*{complaint}"):
        RuntimeConfig()


def test_paths_in_options_do_not_move_with_the_working_folder(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder / "hôme"))
    monkeypatch.setenv("NNWEAVE_CACHE_DIR", "~/my cache")
    monkeypatch.setenv("NNWEAVE_TIMINGS", "timings.json")
    config = RuntimeConfig()
    assert (config.cache_dir, config.timings) == (folder / "hôme/my cache", folder / "timings.json")


def test_a_misspelt_variable_warns_and_a_foreign_one_does_not(monkeypatch, recwarn):
    monkeypatch.setenv("NNWEAVE_SOMETHING_ELSE", "1")
    RuntimeConfig()
    assert not recwarn
    monkeypatch.setenv("NNWEAVE_THREAD", "1")
    with pytest.warns(UserWarning, match="did you mean NNWEAVE_THREADS"):
        RuntimeConfig()


@dataclass(frozen=True)
class Plain:
    depth: int = 1


class Modelled(pydantic.BaseModel):
    depth: int = 1


@pytest.mark.parametrize("options_type", [Plain, Modelled])
def test_a_backends_options_are_validated(options_type):
    backend, seen = Mock("a"), []
    backend.options_type, backend.create_model_context = options_type, seen.append
    for given in ({}, {"depth": "3"}):
        load(Model(diamond, x=(2, 3)), backend, backend_options={"a": given})
    assert [context.options.depth for context in seen] == [1, 3]
    with pytest.raises(ConfigError, match=r"backend_options\.a\.depth: .*integer.*'deep'"):
        load(Model(diamond, x=(2, 3)), backend, backend_options={"a": {"depth": "deep"}})


class Broken:
    @nnweave.hookimpl
    def nnweave_backends(self):
        raise ImportError("no module named vendor_sdk")


class Misspelt:
    @nnweave.hookimpl
    def nnweave_backend(self):
        return []


def test_each_troubled_plugin_is_reported_and_harms_no_other():
    future = Mock("future")
    future.api_version = (1, 99)
    offers = [plugin(backends=[backend]) for backend in (future, Mock("a"), Mock("a"))]
    rt = nnweave.Runtime(RuntimeConfig(plugins=["builtin"]), [Broken(), Misspelt(), *offers])
    status = [plugin for plugin in rt.status() if plugin.state != "disabled"]
    states = ["broken", "broken", "incompatible", "ok", "duplicate", "ok"]
    assert [plugin.state for plugin in status] == states
    assert status[3].backends[0].devices == ("mock 0",)
    assert status[5].version == version("nnweave-builtin")
    assert rt.load(Model(diamond, x=(2, 3))).backends == ("a", "builtin")
    with pytest.raises(ConfigError, match=r"(?s)vendor_sdk.*needs API 1\.99"):
        rt.load(Model(diamond, x=(2, 3)), backends=["future"])


def test_two_runtimes_do_not_affect_each_other():
    assert (list(runtime(Mock("a")).backends), list(runtime().backends)) == (
        ["a", "builtin"],
        ["builtin"],
    )


def test_the_core_alone_says_what_to_install():
    with pytest.raises(BackendUnavailable, match="install nnweave-builtin"):
        nnweave.load(b"a model", plugins=[])


def test_start_up_imports_nothing_heavy():
    script = "import sys, nnweave as n; n.Runtime(n.RuntimeConfig(threads=1)); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"pydantic", "onnx", "llvmlite", "asyncio", "click", "nnweave.ops"} & set(modules)
