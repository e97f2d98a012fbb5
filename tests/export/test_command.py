"""`nnweave export`, and what a C programmer does with its files."""

import subprocess

import numpy as np
import pytest
from click.testing import CliRunner

import nnweave
from nnweave_cli.main import main
from tests.support.corpus import REPOSITORY, corpus_file
from tests.support.toolchains import STRICT, call
from tests.tflite.harness import Case, out

DIGITS = REPOSITORY / "examples/digits/digits.tflite"


def run(*arguments, status=0):
    result = CliRunner().invoke(main, ["export", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library") / "new" / "folder"
    run(DIGITS, "-o", folder)
    call("gcc", *STRICT, "main.c", "digits.o", "-o", "digits", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def images():
    return np.load(DIGITS.with_name("held_out.npz"))["image"][:2].astype(np.float32)


def test_the_example_gives_the_session_s_answer(library, images):
    images[:1].tofile(library / "in.bin")
    printed = call(library / "digits", library / "in.bin", library / "out.bin").decode()
    (expected,) = nnweave.load(DIGITS, shapes={"image": (1, 16, 16, 1)}).run(images[:1]).values()
    np.testing.assert_array_equal(np.fromfile(library / "out.bin", np.float32), expected[0])
    assert printed.split() == ["output0:", *(f"{score:g}" for score in expected[0])]


def test_the_example_refuses_a_file_of_another_size(library, images):
    images.tofile(library / "two.bin")
    done = subprocess.run([library / "digits", library / "two.bin"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "expected exactly 1024 bytes" in done.stderr


def test_only_the_entry_is_visible_and_nothing_is_writable(library):
    symbols = [line.split()[-2:] for line in call("nm", library / "digits.o").decode().splitlines()]
    assert [name for kind, name in symbols if kind.isupper()] == ["digits_run"]
    assert {kind for kind, _ in symbols} == {"T", "t", "r"}


def test_it_links_into_a_shared_library_from_c_plus_plus(library):
    source = b'#include "digits.h"\nint f(void *a, float *x) { return digits_run(a, x, x + 256); }'
    flags = "-shared", "-fPIC", "-Wl,--no-undefined,--fatal-warnings,-z,text"
    call("g++", *flags, "digits.o", "-xc++", "-", "-o", "f.so", cwd=library, input=source)


def test_a_users_main_is_kept(tmp_path):
    example = tmp_path / "main.c"
    for name in ("first", "second"):
        run(DIGITS, "--until", "conv1", "--name", name, "-o", tmp_path)
        assert f"{name}_run(" in example.read_text()
    example.write_text(edited := example.read_text() + "/* mine */")
    assert "Kept" in run(DIGITS, "--until", "conv1", "-o", tmp_path)
    assert example.read_text() == edited


@pytest.mark.parametrize(
    ("model", "other", "message"),
    [("net.o", "notes", "also an input"), ("net.tflite", "net.h", "did not write this file")],
)
def test_the_model_and_a_users_header_are_never_replaced(model, other, message, tmp_path):
    before = {model: DIGITS.read_bytes(), other: b"extern const unsigned char net[];"}
    for name, contents in before.items():
        (tmp_path / name).write_bytes(contents)
    assert message in run(tmp_path / model, "--until", "conv1", "-o", tmp_path, status=1)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_same_model_gives_the_same_bytes(library, tmp_path):
    run(DIGITS, "-o", tmp_path)
    assert (tmp_path / "digits.o").read_bytes() == (library / "digits.o").read_bytes()


def test_float_io(tmp_path):
    model, x = corpus_file("hello_world_int8.tflite"), np.float32([[1.5], [4]])
    run(model, "--float-io", "--shape", "2,1", "--name", "sine", "-o", tmp_path)
    x.tofile(tmp_path / "x")
    call("gcc", *STRICT, "main.c", "sine.o", cwd=tmp_path)
    call(tmp_path / "a.out", "x", "y", cwd=tmp_path)
    (expected,) = nnweave.load(model, float_io=True).run(x).values()
    np.testing.assert_array_equal(np.fromfile(tmp_path / "y", np.float32), expected.ravel())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "aarch46-linux-gnu"], 'did you mean "aarch64"'),
        (["--target", "a b"], "a triple such as"),
        (["--target", "aarch64-aix"], "Linux, Android"),
        (["--target", "arm-linux-gnueabi"], "hard-float"),
        (["--target", "aarch64", "--cpu", "haswell"], "it has neon, "),
        (["--name", "my model"], "letters, digits"),
        (["--name", "main"], "none of main"),
        (["--until", "conv9"], 'no tensor "conv9"'),
        (["--constant", "picture=1"], 'no input "picture"'),
        (["--constant", "image=1"], "must fit that type and shape"),
        (["--constant", 'image="x"'], "must be numbers"),
        (["--shape", "1,16"], "digits.tflite: "),
    ],
)
def test_a_bad_option_writes_nothing(options, message, tmp_path):
    assert message in run(DIGITS, *options, "-o", tmp_path / "out", status=1)
    assert not list(tmp_path.iterdir())


def test_an_operator_outside_generated_code_is_named_with_the_remedy(tmp_path):
    case = Case("UNIQUE", [np.ones(5, np.int32)], [out(np.int32), out(np.int32)])
    (tmp_path / "net.tflite").write_bytes(case.model())
    output = run(tmp_path / "net.tflite", "-o", tmp_path, status=1)
    assert "node 0 (UNIQUE" in output
    assert "--until" in output


def test_an_input_that_decides_the_graph_is_named_with_the_remedy(tmp_path):
    options = "--shape", "input=1,576", "--shape", "state=2,1,128", "-o", tmp_path
    assert "--constant 'sr=VALUE'" in run(corpus_file("silero_vad_f32.onnx"), *options, status=1)
