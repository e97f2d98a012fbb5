"""bench, explain, profile and plugins, and how the command finds its subcommands."""

import json
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import nnweave
from nnweave import compose, ops
from nnweave.backend import StepProfile
from nnweave.ir import Bindings, Builder, Origin, TensorType, float32
from nnweave.observer import JobInfo, JobProfile, SubgraphRun, Work
from nnweave_builtin.observers import Profiler
from nnweave_cli import console
from nnweave_cli.profiling import identify
from tests.support.corpus import corpus_file
from tests.support.environments import call

MODEL = "digits.tflite"
KINDS = ["CONV_2D", "CONV_2D", "RESHAPE", "FULLY_CONNECTED", "SOFTMAX"]
PLUGIN = """
import nnweave

def load():
    import click
    print("loading")
    return click.command()(lambda: print("hello"))

@nnweave.hookimpl
def nnweave_commands():
    return [nnweave.Command("greet", "Say hello.", load)]
"""


@pytest.fixture
def two_more_plugins(tmp_path, monkeypatch):
    """One that offers a command, and one that cannot be imported."""
    (record := tmp_path / "site/extra-1.5.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: extra\nVersion: 1.5\n")
    (record / "entry_points.txt").write_text("[nnweave.plugins]\ngreeter = greeter\nbad = gone\n")
    (record.parent / "greeter.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(record.parent)


def test_bench(cli):
    report = cli.json("bench", MODEL, "--runs", "7", "--shape", "4,16,16,1")
    assert (report["runs"], report["shapes"]) == (7, {"image": [4, 16, 16, 1]})
    figures = report["seconds"]
    assert 0 < figures["min"] <= figures["median"] <= figures["p90"] <= figures["p99"]
    assert "runs a second" in cli("bench", MODEL, "7.png", "--range=0,1", "--seconds=0").stdout


def test_explain(cli):
    report = cli.json("explain", MODEL, "--backends", "builtin")
    assert report["inputs"][0]["shape"] == ["batch", 16, 16, 1]
    assert [operator["origin"]["kind"] for operator in report["operators"]] == KINDS
    assert all(operator["backends"] == ["builtin"] for operator in report["operators"])
    assert cli("explain", MODEL).stdout.startswith('input  "image" float32[batch, 16, 16, 1]\n')


@pytest.mark.parametrize("backend", ["cpu", "builtin"])
def test_profile_accounts_for_the_files_operators(cli, backend):
    arguments = "profile", MODEL, "--backends", backend, "--seconds=0", "--sort=time"
    rows = cli.json(*arguments, "--trace", "trace.json")["rows"]
    names = {origin["name"] for row in rows for origin in row["origins"]}
    assert names >= {"conv1", "conv2", "logits", "digit"}
    assert {row["backend"] for row in rows} == {backend}
    assert sum(row["share"] for row in rows) == pytest.approx(1)
    assert rows == sorted(rows, key=lambda row: -row["time_ns"])
    multiply_adds = 8 * 8 * 16 * 9 + 4 * 4 * 32 * 9 * 16 + 512 * 10
    # Backends differ in whether they count activations and the softmax.
    assert sum(row["flops"] for row in rows) == pytest.approx(2 * multiply_adds, rel=0.05)
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert sum(event.get("cat") == "subgraph" for event in events) == 1
    assert f"{backend} 100.0%" in cli(*arguments).stdout


def test_profile_feeds_the_scheduler(cli):
    Path("nnweave.toml").write_text('timings = "times.json"')
    cli("profile", MODEL, "--seconds=0", "--save-timings")
    assert "Conv2D/float32" in Path("times.json").read_text()


@pytest.mark.usefixtures("two_more_plugins")
def test_plugins_shows_why_one_is_broken(cli):
    plugins = {plugin["name"]: plugin for plugin in cli.json("plugins")["plugins"]}
    assert plugins["builtin"]["backends"][0]["capabilities"]["reference"]
    assert (plugins["greeter"]["version"], plugins["greeter"]["state"]) == ("1.5", "ok")
    assert "broken: ModuleNotFoundError: No module named 'gone'" in cli("plugins").stdout


@pytest.mark.usefixtures("two_more_plugins")
def test_a_plugins_command_is_loaded_only_to_run(cli):
    listing = cli("--help").stdout
    assert "Say hello." in listing
    assert "loading" not in listing
    assert cli("greet").stdout == "loading\nhello\n"


def test_a_run_imports_nothing_that_it_does_not_use(cli):
    command = sys.executable, "-X", "importtime", "-m", "nnweave_cli", "run", MODEL
    lines = call(*command, "--backends=builtin", cwd=".").stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "nnweave_cli.summary" in imported
    assert not imported & {"llvmlite", "onnx", "PIL", "pydantic", "rich", "soundfile", "pytest"}


def test_only_a_long_step_shows_progress(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(console, "PATIENCE_SECONDS", 1000)
    with console.progress("quick"):
        pass
    assert not capsys.readouterr().err

    monkeypatch.setattr(console, "PATIENCE_SECONDS", 0)
    shown = ""
    with console.progress("preparing [/model]"):
        for _ in range(600):
            if "preparing [/model]" in (shown := shown + capsys.readouterr().err):
                break
            threading.Event().wait(0.05)
    assert "preparing [/model]" in shown


def test_profile_shows_each_device_and_its_counters(cli):
    model = corpus_file("kws_dscnn_int8.tflite")
    arguments = "profile", model, "--backends=trix,builtin", "--shape=4,49,10,1", "--seconds=0"
    report = cli.json(*arguments)
    assert [lane["name"] for lane in report["lanes"]] == [f"trix:{n}" for n in range(4)]
    text = cli(*arguments).stdout
    assert "trix:3  busy" in text
    assert all(counter["name"] in text.splitlines()[0] for counter in report["counters"]["trix"])


def test_a_fused_kernel_goes_by_its_main_operator():
    b = Builder(nnweave.Runtime().evaluate)
    x = b.input(TensorType(float32, (1, 6, 6, 4)))
    with b.source(Origin(0, "MUL", "scale")):
        x = b.add(ops.Mul(), x, b.constant(2, float32))
    with b.source(Origin(1, "FULLY_CONNECTED", "dense")):
        x = compose.fully_connected(b, x, b.constant(np.ones((8, 4)), float32), None)
    first, second = (Work.of(node) for node in b.finish([x]).nodes)
    job, profiler = JobInfo("fused", "cpu", (first, second)), Profiler()
    for duration in range(1, 101):
        step = StepProfile("gemm", job.origins, 0, duration)
        profiler.job_end(
            run := SubgraphRun("", "", None), job, JobProfile(0, 0, [step], Bindings({}))
        )
        profiler.subgraph_end(run, failed=False)
    (row,) = profiler.rows()
    assert identify(row) == ("0,1", "FULLY_CONNECTED+MUL", "dense")
    assert (row.inputs[:2], row.outputs) == (
        ("float32[1, 6, 6, 4]", "float32[8, 4]"),
        ("float32[1, 6, 6, 8]",),
    )
    assert (row.time_ns, row.spread_ns) == (pytest.approx(50.5), (11, 51, 90))
