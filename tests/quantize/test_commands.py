import shutil
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from onnx import helper

import nnweave
import nnweave_quantize as nq
from nnweave_builtin.observers.minmax_file import MinMaxFile
from tests.quantize.models import RUNTIME, tflite
from tests.support.browser import browser  # noqa: F401

MODEL, DATA = "digits.tflite", "held_out.npz"


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_from_a_folder_of_pictures_to_a_file_that_classifies(cli, images):
    Path("pictures").mkdir()
    for name in ("0.png", "3.png", "7.png", "train.py"):
        shutil.copy(name, "pictures")
    assert "Skipped 1 file" in cli("calibrate", MODEL, "pictures", "--range", "0,1").stderr
    report = cli.json("calibrate", MODEL, DATA, "--append")
    assert (report["samples"], report["runs_in_file"]) == (300, 303)
    assert report["ranges"]["image"] == [images.min(), images.max()]
    report = cli.json("quantize", MODEL, "minmax.bin", "-o", "q.circle", "--keep-float", "SOFTMAX")
    assert (report["samples"], report["float_layers"]) == (303, {"digit": "chosen"})
    assert Path("q.circle").read_bytes()[4:8] == b"CIR0"
    assert (
        cli.json("run", "q.circle", "7.png", "--range", "0,1")["outputs"][0]["top"][0]["index"] == 7
    )


def test_labels_come_from_the_data_or_a_file(cli, held_out):
    np.savez("few.npz", image=held_out["image"][:9], truth=held_out["label"][:9])
    np.save("labels.npy", held_out["label"][:9])
    text = "\r\n".join(map(str, held_out["label"][:9]))
    Path("labels.txt").write_text(text, "utf-8-sig")
    command = "quantize", MODEL, "few.npz", "-o", "q.tflite", "--max-drop", "0", "--labels"
    np.savetxt("floats.txt", held_out["label"][:9])
    for labels in ("truth", "labels.npy", "labels.txt", "floats.txt"):
        assert "drop is 0.00 points, from an accuracy of 100.00%" in cli(*command, labels).stdout
    np.savetxt("floats.txt", held_out["label"][:9] / 10 + 0.01)
    assert "must be the number of a class" in cli(*command, "floats.txt", status=1).stderr
    assert "neither a file nor an array" in cli(*command, "truht", status=1).stderr
    assert "a class number on each line" in cli(*command, "train.py", status=1).stderr


def test_convert_keeps_the_results(cli, images):
    cli("convert", MODEL, "-o", "same.circle")
    before, after = (nnweave.load(name).run(images[:3]) for name in (MODEL, "same.circle"))
    np.testing.assert_equal(after, before)


def test_free_sizes_that_cannot_be_written_ask_for_shapes(cli):
    text = "g (float[1, h, w] x) => (float[h, w] y) {s = Shape<start=1>(x) y = Reshape(x, s)}"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}'), "m.onnx")
    for command in (["convert", "m.onnx"], ["quantize", "m.onnx", DATA]):
        assert "with --shape" in cli(*command, "-o", "m.tflite", status=1).stderr
    cli("convert", "m.onnx", "-o", "m.tflite", "--shape=1,2,3")


def test_each_operator_that_the_format_lacks_is_named(cli):
    nodes = [
        helper.make_node("Det", ["x"], ["d"], "first"),
        helper.make_node("Abs", ["d"], ["a"], "fine"),
        helper.make_node("Det", ["a"], ["y"], "second"),
    ]
    edges = ([helper.make_tensor_value_info(*e)] for e in (("x", 1, [2] * 4), ("y", 1, [])))
    Path("m.onnx").write_bytes(
        helper.make_model(helper.make_graph(nodes, "", *edges)).SerializeToString()
    )
    for command in (["convert", "m.onnx"], ["quantize", "m.onnx", DATA]):
        message = cli(*command, "-o", "m.tflite", status=1).stderr
        assert '"first"' in message and '"second"' in message and "fine" not in message
    assert not Path("m.tflite").exists()


@pytest.mark.parametrize(
    "command",
    [
        ("convert", MODEL, "-o", MODEL),
        ("convert", MODEL, "-o", "link.tflite"),
        ("convert", MODEL, "-o", "0.png"),
        ("convert", MODEL, "-o", "nowhere/q.tflite"),
        ("quantize", MODEL, DATA, "-o", MODEL),
        ("quantize", MODEL, "data.tflite", "-o", "data.tflite"),
        ("quantize", MODEL, "broken", "-o", "earlier.tflite"),
        ("quantize", MODEL, "-o", "q.tflite"),
        ("calibrate", MODEL, DATA, "-o", MODEL),
        ("calibrate", MODEL, DATA, "-o", DATA),
        ("calibrate", MODEL, DATA, "-o", "train.py"),
        ("calibrate", MODEL, "broken", "-o", "new.bin"),
        ("calibrate", MODEL, "broken", "-o", "earlier.bin"),
        ("compare", MODEL, DATA, "--html", DATA),
        ("compare", MODEL, "earlier.tflite", "--html", "earlier.tflite"),
    ],
    ids=" ".join,
)
def test_a_command_that_fails_changes_no_file(cli, images, command):
    Path("link.tflite").symlink_to(MODEL)
    shutil.copy(MODEL, "earlier.tflite")
    shutil.copy(DATA, "data.tflite")
    MinMaxFile("earlier.bin").append([])
    Path("broken").mkdir()
    np.save("broken/a.npy", images[0])
    np.save("broken/b.npy", images[0, 1:])
    before = files()
    assert cli(*command, status=1).stderr.startswith("Error: ")
    assert files() == before


def test_python_does_not_save_over_its_data_either(cli, images):
    np.save("few.npy", images[:2])
    result = nq.quantize(MODEL, Path("few.npy").rename("data.tflite"))
    with pytest.raises(nnweave.Error, match="also an input"):
        result.save("data.tflite")


def test_a_minmax_file_kept_among_the_samples_is_no_sample(cli, images):
    Path("samples").mkdir()
    np.save("samples/a.npy", images[0])
    for runs in (1, 2):
        report = cli.json("calibrate", MODEL, "samples", "-o", "samples/minmax.bin", "--append")
        assert (report["runs_in_file"], report["skipped"]) == (runs, runs - 1)


def test_compare_takes_two_backends_or_two_models_with_or_without_data(cli):
    np.save("few.npy", np.load(DATA)["image"][:5])
    cli("quantize", MODEL, "few.npy", "-o", "q.tflite")
    assert "outputs are identical" in cli("compare", "q.tflite", "few.npy").stdout
    assert "dB, but is nan" in cli("compare", MODEL, "--threshold=nan", status=1).stderr
    bare = Path("7.png").rename("seven")
    assert cli.json("compare", MODEL, bare, "--range=0,1")["first_divergence"] is None
    assert "identical" in cli("compare", MODEL, MODEL).stdout  # it starts as a bitmap's header does
    assert "made up" in cli("compare", MODEL, "q.tflite").stderr
    report = cli.json("compare", MODEL, "q.tflite", "few.npy", "--threshold=200", "--sort=own")
    assert (report["samples"], report["first_divergence"]["name"]) == (5, "image")
    own = [layer["own_sqnr"] for layer in report["layers"] if layer["own_sqnr"] is not None]
    assert own == sorted(own) and len(own) >= 5


def test_a_page_can_be_made_from_integer_samples(cli, images):
    nq.quantize(MODEL, images[:2], integer_io=True).save("q.tflite")
    np.save("stored.npy", np.zeros((2, 16, 16, 1), np.int8))
    cli("compare", "q.tflite", "stored.npy", "--html", "p.html")
    assert "outputs are identical" in Path("p.html").read_text("utf-8")


def test_the_page_puts_the_faulty_layer_first(cli, browser):  # noqa: F811
    graph, name = RUNTIME.import_graph(MODEL).graph, "<img src=x onerror=alert(1)>"
    (logits,) = [value for value in graph.values() if value.name == "logits"]
    logits.labels = [nnweave.ir.Label(name)]
    Path("sound.tflite").write_bytes(tflite(graph))
    logits.operands[1].data = logits.operands[1].data[::-1]
    Path("faulty.tflite").write_bytes(tflite(graph))
    said = cli(
        "compare", "sound.tflite", "faulty.tflite", "7.png", "--range", "0,1", "--html", "p.html"
    )
    assert f'hurts them most is "{name}"' in said.stdout
    browser.goto(Path("p.html").resolve().as_uri())
    cells = browser.locator("#error-by-layer tbody tr").first.locator("td").all_text_contents()
    assert cells[1:3] == ["FULLY_CONNECTED diverges", name]
    assert "Without it they are exact" in browser.locator("#error-by-layer").inner_text()
    assert "10 channel(s)" in browser.locator("#ranges-by-channel summary").first.inner_text()
    last = browser.locator("#ranges-by-channel svg").last
    assert not last.is_visible()
    browser.locator("#error-by-layer a").last.click()
    assert last.is_visible()
    assert browser.locator("h2").first.text_content() == "Error by layer"
    assert browser.locator("#graph").count() == 1
