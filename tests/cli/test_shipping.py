"""`nnweave compile` and `nnweave cache`, and a cache that is used far from where it was made."""

import importlib.metadata
import itertools
import os
import re
import shlex
import shutil
import stat
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import nnweave
from nnweave.cache import CacheMissWarning
from nnweave_cpu.platform import processor
from nnweave_tflite import Interpreter
from tests.core import test_weights
from tests.core.fuzz import DIGITS, IMAGES
from tests.support.corpus import REPOSITORY

PAGE = (REPOSITORY / "docs/deployment.md").read_text("utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def shell(lines, folder):
    for words in map(shlex.split, lines.splitlines()):
        command = [sys.executable, "-m", "nnweave_cli"] if words[0] == "nnweave" else words[:1]
        subprocess.run([*command, *words[1:]], cwd=folder, check=True, umask=0o077)


def install_elsewhere(site):
    """As wheels lay it out, with new times, fewer plugins and no llvmlite."""
    for name in ("nnweave", "nnweave_builtin", "nnweave_cpu", "nnweave_tflite"):
        for folder in importlib.import_module(name).__path__:
            left_out = shutil.ignore_patterns("__pycache__", "testing")
            shutil.copytree(
                folder, site / name, ignore=left_out, copy_function=shutil.copy, dirs_exist_ok=True
            )
        if name != "nnweave":
            (metadata := site / f"{name}-1.dist-info").mkdir()
            points = importlib.metadata.distribution(name).read_text("entry_points.txt")
            (metadata / "entry_points.txt").write_text(points)
    for name in ("numpy", "pluggy", "flatbuffers"):
        (site / name).symlink_to(importlib.import_module(name).__path__[0])


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "own"))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    shutil.copytree(DIGITS.parent, folder / "examples/digits")
    shell(blocks("console")[0], folder)
    return folder


@pytest.fixture
def shipped(built, tmp_path):
    return shutil.copytree(built / "model-cache", tmp_path / "shipped")


def load(path, cache, **options):
    """It must not compile."""
    return nnweave.load(path, cache_dir=cache, progress=pytest.fail, **options)


def contents(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.skipif(sys.platform != "linux", reason="it needs links, and a linker of our own")
def test_the_recipe_works_in_another_installation_without_llvmlite(built, tmp_path):
    shutil.copy(built / "model-cache.tgz", tmp_path)
    shutil.copytree(DIGITS.parent, tmp_path / "examples/digits", copy_function=shutil.copy)
    shell(blocks("console")[1], tmp_path)
    install_elsewhere(site := tmp_path / "site")
    before = contents(tmp_path / "model-cache")
    program = blocks("python")[0] + "print(*session.explain().counts, nnweave.__file__)"
    done = subprocess.run(
        [sys.executable, "-S", "-W", "error", "-c", program],
        env=os.environ | {"PYTHONPATH": str(site), "NNWEAVE_THREADS": "3"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.stdout, done.stderr) == (f"(8, 10)\ncpu {site}/nnweave/__init__.py\n", "")
    assert contents(tmp_path / "model-cache") == before


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such modes")
def test_all_users_may_read_it_whatever_the_umask(built):
    for path in (built / "model-cache", *contents(built / "model-cache")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o755 if path.is_dir() else 0o644)


def test_it_holds_no_path_of_the_source(built):
    for path in filter(Path.is_file, contents(built / "model-cache")):
        assert os.fsencode(REPOSITORY) not in path.read_bytes()


def test_stated_shapes_serve_both_loads_and_calls(shipped):
    expected = nnweave.load(DIGITS).run(IMAGES[:8])["digit"]
    for shapes in (None, {"image": (8, 16, 16, 1)}):
        scores = load(DIGITS, shipped, shapes=shapes, timeout=60).run(IMAGES[:8])["digit"]
        np.testing.assert_array_equal(scores.argmax(1), expected.argmax(1))


def other_contents(cache, monkeypatch):
    (path := cache.parent / "other.tflite").write_bytes(DIGITS.read_bytes() + bytes(4))
    return {"model": path}


def other_release(cache, monkeypatch):
    monkeypatch.setattr("nnweave.session.store.package_fingerprint", lambda *_: "other")


def other_processor(cache, monkeypatch):
    monkeypatch.setattr("nnweave_cpu.runtime.library.code_identity", lambda _: "abacus")


def damage(cache, monkeypatch):
    for path in (cache / "models").iterdir():
        path.write_bytes(path.read_bytes()[:-1])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (other_contents, "no model with these contents"),
        (other_release, "the source of nnweave differs"),
        (other_processor, "the target of cpu as .*, but here that is abacus"),
        (damage, "damaged"),
        (lambda *_: {"strict": True}, "`strict` as unset, but here that is True"),
        (lambda *_: {"shapes": {"image": (5, 16, 16, 1)}}, "`shapes` as"),
        (lambda *_: {"model": DIGITS.read_bytes()}, "not a file"),
    ],
)
def test_a_miss_warns_with_its_reason(shipped, monkeypatch, change, reason):
    arguments = {"model": DIGITS} | (change(shipped, monkeypatch) or {})
    as_errors = warnings.catch_warnings(action="error", category=CacheMissWarning)
    with as_errors, pytest.raises(CacheMissWarning, match=reason):
        nnweave.load(cache_dir=shipped, **arguments)


def text_model(path, signature, body):
    text = f'<ir_version: 10, opset_import: ["": 21]> g {signature} {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def test_a_machine_uses_the_best_instruction_set_that_the_folder_holds(cli, tmp_path):
    best, *lower = processor.host_isas()
    path = text_model(tmp_path / "m.onnx", "(float[n] x) => (float[n] y)", "y = Neg(x)")

    def compiled_for():
        models = cli.json("cache", "--cache-dir", "c")["models"]
        return {model["targets"].split()[1] for model in models}

    cli("compile", path, "--cache-dir", "c", "--isa", ",".join(lower[-2:]))
    assert load(path, "c").run(np.arange(3, dtype="f"))["y"].tolist() == [0, -1, -2]
    assert compiled_for() == {*lower[-2:]}
    cli("compile", path, "--cache-dir", "c")
    assert compiled_for() == {best, *lower[-2:]}
    assert "cannot run" in cli("compile", path, "--cache-dir", "c", "--isa", "z80", status=1).stderr


def test_values_that_decide_the_form_come_from_a_sample(cli, tmp_path):
    body = "y = ReduceSum<keepdims = 0>(x, axes)"
    path = text_model(tmp_path / "m.onnx", "(float[2, 3] x, int64[1] axes) => (float[?] y)", body)
    np.savez("call.npz", x=(x := np.ones((2, 3), "f")), axes=[0])
    cli("compile", path, "--cache-dir", "c", "--inputs", "call.npz")
    session = nnweave.load(path, cache_dir="c")
    assert session.run(x, np.array([0]))["y"].tolist() == [2, 2, 2]
    with pytest.warns(CacheMissWarning, match="these shapes or values"):
        assert session.run(x, np.array([-1]))["y"].tolist() == [3, 3]


@pytest.mark.parametrize("stated", [[], ["--shape", "1,5"]], ids=str)
def test_each_branch_on_a_size_is_compiled(cli, tmp_path, stated):
    body = """one = Constant<value_ints = [1]>() columns = Shape<start = 1>(x)
        is_one = Equal(columns, one)
        y = If(is_one) <then_branch = a () => (float[] flat) { flat = Squeeze(x, one) },
                        else_branch = b () => (float[] negative) { negative = Neg(x) }>"""
    path = text_model(tmp_path / "m.onnx", "(float[m, n] x) => (y)", body)
    cli("compile", path, "--cache-dir", "c", *stated)
    for shapes in itertools.permutations([(1, 5), (7, 1), (4, 9), (1, 1)], 2):
        with warnings.catch_warnings(action="error", category=CacheMissWarning):
            session = nnweave.load(path, cache_dir="c")
            for x in (np.ones(shape, "f") for shape in shapes):
                assert np.array_equal(session.run(x)["y"], x[:, 0] if x.shape[1] == 1 else -x)
    session = nnweave.load(path, cache_dir="c")
    session.run(np.ones((1, 5), "f"))
    assert ("[1, 5]" in str(session.explain())) == bool(stated)


def test_a_sample_serves_other_sizes_of_a_model_that_branches_on_one(cli, tmp_path):
    body = """sum = ReduceSum(x, axes) size = Size(sum) few = Constant<value_int = 9>()
        is_small = Less(size, few)
        y = If(is_small) <then_branch = a () => (float[] flat) { flat = Squeeze(sum, axes) },
                          else_branch = b () => (float[] negative) { negative = Neg(sum) }>"""
    path = text_model(tmp_path / "m.onnx", "(float[m, n] x, int64[1] axes) => (y)", body)
    np.savez("call.npz", x=np.ones((2, 3), "f"), axes=[0])
    cli("compile", path, "--cache-dir", "c", "--inputs", "call.npz")
    with warnings.catch_warnings(action="error", category=CacheMissWarning):
        session = nnweave.load(path, cache_dir="c")
        assert session.run(np.ones((7, 2), "f"), np.array([0]))["y"].tolist() == [7, 7]


def test_a_model_may_be_compiled_with_states(cli, tmp_path):
    signature = "(float[2] x, float[2] total) => (float[2] y, float[2] sum)"
    path = text_model(tmp_path / "m.onnx", signature, "sum = Add(x, total) y = Neg(sum)")
    cli("compile", path, "--cache-dir", "c", "--state", "total=sum")
    session = load(path, "c", states={"total": "sum"})
    assert [session.run(np.ones(2, "f"))["y"][0] for _ in range(2)] == [-1, -2]


def test_a_simulator_that_builds_graphs_of_its_own_does_not_warn(cli):
    cli("quantize", "digits.tflite", "held_out.npz", "-o", "q.tflite")
    cli("compile", "q.tflite", "--cache-dir", "c", "--backends", "trix,cpu")
    with warnings.catch_warnings(action="error", category=CacheMissWarning):
        session = nnweave.load("q.tflite", cache_dir="c", backends=["trix", "cpu"])
    assert any("trix" in operator.backends for operator in session.explain().operators)


def test_every_signature_is_compiled(cli, tmp_path):
    from tests.tflite.test_signatures import trainable, vector

    (path := tmp_path / "m.tflite").write_bytes(trainable("infer", "restore", "train"))
    cli("compile", path, "--cache-dir", "c")
    session = load(path, "c")
    session.signature("restore").run(vector(2))
    assert session.signature("infer").run(vector(3))["y"].tolist() == [6, 6, 6]
    assert load(path, "c", signature="train").signatures == session.signatures


def test_what_cannot_be_shipped_is_an_error(cli):
    command = "compile", "digits.tflite", "--cache-dir", "c", "--backends"
    assert "could not be kept" in cli(*command, "acl_sim", status=1).stderr
    assert "no model has" in cli(*command, "builtin", "--shape", "imag=1,2", status=1).stderr
    assert "ranks of [1, 2]" in cli(*command, "builtin", "--shape", "1,2", status=1).stderr
    assert "digits" in cli(*command, "builtin", "--shape", "1,9,9,7", status=1).stderr


def test_clearing_spares_running_sessions_and_the_users_files(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("nnweave.weights.MAP_ABOVE_BYTES", 0)
    path, cache = test_weights.save(tmp_path / "m.onnx", branch=True), tmp_path / "c"
    sessions = [nnweave.load(path, cache_dir=cache) for _ in ("cold", "warm")]
    for session in sessions:
        test_weights.check(session)
    report = cli.json("cache", "--cache-dir", cache)
    sizes = {folder["name"]: folder["bytes"] for folder in report["folders"]}
    assert sizes["weights"] == 12 << 20 <= max(x["weight_bytes"] for x in report["models"])
    assert "m.onnx" in cli("cache", "--cache-dir", cache).stdout
    (cache / "blobs").mkdir()
    kept = {cache / "models/notes.txt", cache / "blobs" / ("a" * 40)}
    for file in kept:
        file.touch()
    cli("cache", "--cache-dir", cache, "--clear")
    assert {*filter(Path.is_file, contents(cache))} == kept
    for session in sessions:
        for rows in (1, 2):
            test_weights.check(session, rows)


def test_listing_makes_no_folder(cli):
    assert cli.json("cache", "--cache-dir", "absent")["folders"] == []
    assert not Path("absent").exists()


def test_it_serves_the_stand_in_for_litert(shipped):
    Interpreter(DIGITS, cache_dir=shipped, progress=pytest.fail).allocate_tensors()
