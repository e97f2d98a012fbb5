import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

from tests.support import peers
from tests.support.corpus import corpus_file

MODEL = "digits.tflite"
SEVEN = MODEL, "7.png", "--range", "0,1"


def save_onnx(text):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}'), "m.onnx")
    return "m.onnx"


@pytest.mark.parametrize("digit", [0, 3, 7])
def test_the_example_reads_its_digits(cli, digit):
    lines = cli("run", MODEL, f"image={digit}.png", "--range=0,1").stdout.splitlines()
    assert lines[0].startswith("digit  float32[1, 10]")
    assert lines[1].split()[:2] == ["class", str(digit)]
    assert len(lines) == 6


def test_saved_outputs_are_litert_s(cli):
    pytest.importorskip("ai_edge_litert")
    cli("run", MODEL, "held_out.npz", "-o", "out.npz")
    cli("run", MODEL, "held_out.npz", "-o", "out.npy")
    images = np.load("held_out.npz")["image"]
    (expected,) = peers.start_litert(MODEL, [images.shape])([images])
    for saved in np.load("out.npz")["digit"], np.load("out.npy"):
        np.testing.assert_allclose(saved, expected, atol=1e-4)  # float sums in another order


def test_labels_and_inner_tensors(cli):
    Path("names.txt").write_text("\r\n".join(f"n°\xa0{i}" for i in range(10)) + "\r\n", "utf-8-sig")
    options = "--labels", "names.txt", "--top", "10", "--tensor", "conv1", "--tensor", "logits"
    conv1, logits = cli.json("run", *SEVEN, *options)["outputs"]
    assert (conv1["shape"], conv1["min"]) == ([1, 8, 8, 16], 0)
    assert logits["top"][0]["label"] == "n°\xa07"
    assert "n°\xa07" in cli("run", *SEVEN, *options).stdout
    assert all(entry["label"] == f"n°\xa0{entry['index']}" for entry in logits["top"])


def test_labels_and_scaling_come_from_metadata(cli):
    cat, person = corpus_file("photo_cat.png"), corpus_file("photo_astronaut.png")
    assert " cat" in cli("run", corpus_file("mobilenetv2_uint8.tflite"), cat).stdout.splitlines()[1]
    segmenter = "run", corpus_file("selfie_segmentation_f16.tflite"), person
    assert cli.json(*segmenter) == cli.json(*segmenter, "--range=0,1")


@pytest.mark.parametrize(("image", "label"), [("no_person", 0), ("person", 1)])
def test_pictures_that_hold_int8_bytes(cli, image, label):
    files = corpus_file("person_detect_int8.tflite"), corpus_file(f"image_{image}_96.bmp")
    (output,) = cli.json("run", *files, "--raw-pixels")["outputs"]
    assert output["top"][0]["index"] == label
    assert 0.5 < output["top"][0]["score"] < 1


def test_only_scores_are_listed_as_classes(cli):
    model = save_onnx("g (float[3] x) => (float[3] p, float[3] y) {p = Softmax(x) y = Log(x)}")
    np.save("x.npy", [-1.0, 0.0, 1.0])
    scores, others = cli.json("run", model, "x.npy")["outputs"]
    assert [entry["index"] for entry in scores["top"]] == [2, 1, 0]
    assert "top" not in others
    assert others["values"] == [None, None, 0]
    assert "values nan -inf 0" in cli("run", model, "x.npy").stdout


def test_shapes_by_name_and_by_order(cli):
    model = save_onnx("g (float[n, k] a, float[k, m] b) => (float[n, m] y) {y = MatMul(a, b)}")
    assert cli.json("run", model)["outputs"][0]["shape"] == [1, 64]
    shaped = cli.json("run", model, "--shape", "3x5", "--shape", "a=2,3")
    assert shaped["outputs"][0]["shape"] == [2, 5]


@pytest.mark.parametrize("target", [MODEL, "7.png", "./7.png", "link.npz"])
def test_no_input_is_overwritten(cli, target):
    Path("link.npz").symlink_to("7.png")
    before = Path(target).read_bytes()
    assert "also an input" in cli("run", *SEVEN, "-o", target, status=1).stderr
    assert Path(target).read_bytes() == before


@pytest.mark.parametrize(
    "command",
    [
        *("run m.onnx -o", "profile m.onnx --trace", "compare m.onnx --html", "convert m.onnx -o"),
        *("calibrate m.onnx x.npy -o", "quantize m.onnx x.npy -o"),
    ],
)
def test_external_weights_are_an_input_too(cli, command):
    model = onnx.load(save_onnx("g (float[1, 4] x) => (float[1, 4] y) {y = MatMul(x, w)}"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(4, dtype="f4"), "w"))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="w.tflite", size_threshold=0)
    np.save("x.npy", np.ones((1, 4), "f4"))
    cli("run", "m.onnx")  # from now on the cache has it, and no loader runs
    assert "also an input" in cli(*command.split(), "w.tflite", status=1).stderr
    assert Path("w.tflite").read_bytes() == np.eye(4, dtype="f4").tobytes()


@pytest.mark.parametrize("command", ["profile", "compare"])
def test_a_closed_pipe_costs_no_file_and_prints_no_traceback(cli, command):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = command, MODEL, "--backends=builtin", "--html=page.html"
    with os.fdopen(writer) as pipe:
        errors = subprocess.run(
            [sys.executable, "-m", "nnweave_cli", *arguments], stdout=pipe, stderr=subprocess.PIPE
        ).stderr
    assert b"Error" not in errors
    assert Path("page.html").read_text("utf-8").endswith("</html>")


def test_ctrl_c_during_the_imports_prints_no_traceback(cli):
    Path("click.py").write_text("raise KeyboardInterrupt")  # `-m` looks in this folder first
    ended = subprocess.run([sys.executable, "-m", "nnweave_cli"], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr.strip()) == (1, "Aborted!")


def test_a_warning_is_one_line_of_text(cli):
    model = onnx.load(save_onnx("g (float[1, 3] x) => (float[1, 3] y) {y = Log(x)}"))
    model.graph.output[0].name = model.graph.node[0].output[0] = "y\x1b[0m"
    onnx.save(model, "m.onnx")
    np.save("x.npy", -np.ones((1, 3), "f4"))
    with warnings.catch_warnings(action="always"):
        said = cli("calibrate", "m.onnx", "x.npy", "--backends=builtin").stderr
    assert 'Warning: m.onnx: no finite value to record in "y\\x1b[0m"' in said.splitlines()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("run absent.tflite", 1, "absent.tflite: cannot read"),
        ("run 7.png", 1, "7.png: expected a model"),
        ("run digits.tflite absent.npy", 1, "absent.npy: No such file"),
        ("bench digits.tflite .", 1, "Is a directory"),
        ("run digits.tflite 7.png", 1, "--range LOW,HIGH"),
        ("run digits.tflite 7.png 3.png", 1, "takes 1 input(s) but got 2"),
        ("run digits.tflite image=~nobody-at-all/x", 1, "No such file"),
        ("run digits.tflite picture=7.png", 1, 'no input "picture"'),
        ("run digits.tflite flat.npy", 1, "[256]"),
        ("run digits.tflite -o absent/out.npz", 1, "there is no folder absent"),
        ("run digits.tflite -o pipe", 1, "not an ordinary file"),
        ("run digits.tflite --labels 7.png", 1, "7.png: save it as UTF-8"),
        ("run digits.tflite --labels train.py", 1, "classes, but the outputs are [1, 10]"),
        ("run digits.tflite --backends buitin", 1, 'did you mean "builtin"'),
        ("run digits.tflite --executor paralel", 1, 'did you mean "parallel"'),
        ("run digits.tflite --backends builtin --option builtin.speed=9", 1, "speed"),
        ("run digits.tflite --shape 1,2 --shape 3", 1, "2 shapes were given for 1 input"),
        ("run digits.tflite --shape 1,a", 2, "expected sizes"),
        ("run digits.tflite --range 0,nan", 2, "expected numbers"),
        ("run digits.tflite --background blurple", 2, "expected a colour"),
        ("run digits.tflite --threads 0", 2, "--threads"),
        ("rnu", 2, 'did you mean "run"'),
        ("new-backend ../up", 1, "cannot name a backend"),
        ("new-backend cpu", 1, "already installed"),
    ],
)
def test_bad_input_gets_a_message(cli, arguments, status, message):
    np.save("flat.npy", np.zeros(256))
    os.mkfifo("pipe")
    before = sorted(Path().iterdir())
    result = cli(*arguments.split(), status=status)
    assert message in result.stderr
    assert not result.stdout
    assert sorted(Path().iterdir()) == before


@pytest.mark.parametrize("command", ["run", "bench", "explain", "profile"])
def test_names_cannot_steer_the_terminal(cli, command):
    model = onnx.load(save_onnx("g (float[3] x) => (float[3] y) {y = Neg(x)}"))
    (node,), (x,), (y,) = model.graph.node, model.graph.input, model.graph.output
    node.name, x.name, y.name = (f"\x1b]0;{name}\a[/red]" for name in "nxy")
    node.input[0], node.output[0] = x.name, y.name
    onnx.save(model, "m.onnx")
    printed = cli(command, "m.onnx", *["--seconds=0"] * (command in ("bench", "profile"))).output
    assert "\\x1b]0;x\\x07[/red]" in printed
    assert not {"\x1b", "\a"} & set(printed)


def test_a_folder_gives_a_run_for_each_file(cli):
    Path("in/more").mkdir(parents=True)
    for name, copy in ("3.png", "a.b.png"), ("7.png", "more/c.png"), ("train.py", "notes"):
        shutil.copy(name, Path("in", copy))
    command = "run", "digits.tflite", "image=in", "--range=0,1"
    found = {Path(r["file"]).name: r["outputs"][0]["top"][0] for r in cli.json(*command)["files"]}
    assert {name: top["index"] for name, top in found.items()} == {"a.b.png": 3, "c.png": 7}
    assert "Skipped 1 file" in cli(*command, "-o", "out/{name}").stderr
    assert np.load("out/a.b.npz")["digit"].argmax() == 3
    assert np.load("out/more/c.npz")["digit"].argmax() == 7

    assert "{name}.npy" in cli(*command, "-o", "all.npy", status=1).stderr
    assert "also an input" in cli(*command, "-o", "in/{name}.png", status=1).stderr
    assert "cannot write .doc" in cli(*command, "-o", "new/{name}.doc", status=1).stderr
    Path("in/more/c.jpg").write_bytes(b"damaged")
    assert "rename one" in cli(*command, "-o", "new/{name}.npy", status=1).stderr
    assert "c.jpg: expected" in cli(*command, status=1).stderr
    assert not Path("new").exists()
