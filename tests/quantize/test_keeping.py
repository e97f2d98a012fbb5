"""Converting and quantizing keep a model's signatures and metadata, or say what they leave out."""

import io
import random
import warnings
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import nnweave
import nnweave_quantize as nq
from nnweave_tflite.format.packing import pack
from nnweave_tflite.format.schemas import METADATA
from nnweave_tflite.read.file import File, Namespace
from nnweave_tflite.read.metadata import read_metadata
from nnweave_tflite.write.metadata import with_files
from tests.quantize.models import RUNTIME, noise
from tests.support.corpus import corpus_file
from tests.tflite.harness import Net, const
from tests.tflite.test_signatures import litert_runners, random_file, trainable, vector


def signatures(model):
    return Interpreter(model_content=model).get_signature_list()


def entries(model):
    file = File(model, Namespace())
    return {each["name"]: file.buffer(each["buffer"]).tobytes() for each in file.model["metadata"]}


def associated(model):
    with zipfile.ZipFile(io.BytesIO(model)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def notes(path):
    return read_metadata(File(Path(path).read_bytes(), Namespace()))["subgraphs"][0]


@pytest.mark.parametrize("style", ["one", "none", "mixed"])
@pytest.mark.parametrize("seed", range(5))
def test_signatures_still_share_their_variables(tmp_path, seed, style):
    rng = random.Random(seed)
    source, path = random_file(rng, style), tmp_path / "out.tflite"
    if seed % 2:
        nq.convert(source, path)
    else:
        RUNTIME.save(RUNTIME.import_graph(source, signature=rng.choice("fgh")), path)
    copy = path.read_bytes()
    assert signatures(copy) == signatures(source)
    before, after, session = (
        litert_runners(source),
        litert_runners(copy),
        nnweave.load(copy, backends=["builtin"]),
    )
    assert [*session.inputs] == RUNTIME.open(source).inputs
    for name in ["fill"] * (style != "one") + rng.choices(list(before), k=12):
        x = np.float32([rng.randint(-4, 4) for _ in range(3)])
        want = before[name](x=x)["y"]
        np.testing.assert_array_equal(after[name](x=x)["y"], want)
        np.testing.assert_array_equal(session.signature(name).run(x)["y"], want)


def two_layers():
    """Two graphs with large weights. The first has two signatures, with their own names."""
    first = Net()
    for seed, net in enumerate([first, Net(first.file)]):
        weights = const(noise(32, 40, seed=seed) / 6)
        net.returns(net.apply("FULLY_CONNECTED", net.input(noise(1, 40)), weights, -1))
        net.graph.sign(["encode", "decode"][seed], ["x"], ["y"])
    first.graph.sign("embed", ["features"], ["embedding"])
    return first.model()


@pytest.mark.filterwarnings("ignore:.*other signatures are kept")
@pytest.mark.parametrize("scheme", ["int8", "weights"])
def test_quantizing_keeps_every_signature(tmp_path, scheme):
    source, data, path = two_layers(), noise(20, 40), tmp_path / "q.tflite"
    nq.quantize(nq.Model(source, backends=["builtin"]), data, scheme=scheme).save(path)
    if scheme == "int8":
        again = nq.Model(path.read_bytes(), signature="decode", backends=["builtin"])
        nq.quantize(again, data).save(path)
    copy = path.read_bytes()
    assert signatures(copy) == signatures(source) and len(copy) < 0.65 * len(source)
    for name in "encode", "decode":  # int8's steps, on results of about ±3
        got, want = (litert_runners(model)[name](x=data[:1])["y"] for model in (copy, source))
        np.testing.assert_allclose(got, want, atol=0.1)


def test_a_signature_written_alone_keeps_its_name_and_the_rest_is_said(cli):
    Path("m.tflite").write_bytes(two_layers())
    said = cli("convert", "m.tflite", "--signature", "decode", "-o", "one.tflite").stderr
    assert "leaves out the signature(s) 'encode', 'embed'" in said
    assert list(signatures(Path("one.tflite").read_bytes())) == ["decode"]


def test_a_variable_that_another_signature_sets_has_no_calibrated_range():
    data = [vector(n) for n in range(4)]
    with pytest.raises(nnweave.Error, match="another signature sets"):
        nq.quantize(nq.Model(trainable(), backends=["builtin"]), data)
    alone = nq.quantize(nq.Model(trainable(), signature="train", backends=["builtin"]), data)
    assert not alone.others


@pytest.mark.parametrize("name", ["mobilenetv2_uint8.tflite", "selfie_segmentation_f16.tflite"])
def test_published_metadata_is_kept_to_the_byte(tmp_path, name):
    source = corpus_file(name)
    nq.convert(source, path := tmp_path / "out.tflite")
    before, after = source.read_bytes(), path.read_bytes()
    assert entries(after) == {"TFLITE_METADATA": entries(before)["TFLITE_METADATA"]}
    assert associated(after) == associated(before)
    old, new = RUNTIME.open(before), RUNTIME.open(after)
    assert (new.inputs, new.outputs[0].labels) == (old.inputs, old.outputs[0].labels)
    Interpreter(model_content=after).allocate_tensors()


def described(mean=100.0, std=50.0, **more):
    """Two outputs with labels, of a picture with a normalisation."""
    net = Net()
    x = net.input(noise(1, 4, 4, 3))
    net.returns(net.apply("ADD", x, x), net.apply("MUL", x, x))
    scaling = {"kind": "NormalizationOptions", "mean": [mean], "std": [std]}
    image = {"kind": "ImageProperties", "default_size": {"width": 4, "height": 4}}
    picture = {"process_units": [{"options": scaling}], "content": {"properties": image}}
    picture["stats"] = {"min": [-mean / std], "max": [(255 - mean) / std]}
    outputs = [{"name": n, "files": [{"name": f"{n}.txt", "type": 2}]} for n in ("sum", "square")]
    groups = [{"name": "both", "tensor_names": ["sum", "square"]}]
    custom = [{"name": "ANCHORS", "data": np.uint8([1, 2])}]
    main = {"inputs": [picture], "outputs": outputs, "outputs_groups": groups, "custom": custom}
    named = {"TFLITE_METADATA": pack(METADATA, {"author": "me", "subgraphs": [main]}), **more}
    net.file.record["metadata"] = [
        {"name": name, "buffer": net.file.buffer(np.frombuffer(data, np.uint8))}
        for name, data in named.items()
    ]
    return with_files(net.model(), {"sum.txt": b"a\nb\nc", "square.txt": b"d\ne\nf"})


def test_metadata_follows_the_outputs_and_sizes_that_are_written(tmp_path):
    source, path = described(own=b"v2", OfflineMemoryAllocation=b"\0" * 12), tmp_path / "m.tflite"
    parsed = RUNTIME.open(source)
    shapes = {parsed.inputs[0].name: (1, 6, 6, 3)}
    imported = RUNTIME.import_graph(source, outputs=[parsed.outputs[1].name], shapes=shapes)
    with warnings.catch_warnings(record=True, action="always") as said:
        RUNTIME.save(imported, path)
    for left_out in "OfflineMemoryAllocation", "ANCHORS", "['sum']":
        assert any(left_out in str(warning.message) for warning in said)
    assert [spec.labels for spec in RUNTIME.open(path).outputs] == [("d", "e", "f")]
    assert entries(path.read_bytes()).keys() == {"TFLITE_METADATA", "own"}
    main = notes(path)
    assert not (main["outputs_groups"] or main["custom"])
    assert not main["inputs"][0]["content"]["properties"]["default_size"]


@pytest.mark.parametrize("seed", range(3))
def test_a_picture_means_the_same_to_the_integer_model(cli, seed):
    rng = np.random.default_rng(seed)
    Path("m.tflite").write_bytes(described(*rng.uniform(40, 120, 2)))
    Path("pictures").mkdir()
    Image.fromarray(rng.integers(30, 190, (4, 4, 3), np.uint8)).save("pictures/a.png")
    builtin = "--backends=builtin"
    cli("quantize", "m.tflite", "pictures", "--integer-io", "-o", "q.tflite", builtin)
    want, got = (cli.json("run", m, "pictures/a.png", builtin) for m in ("m.tflite", "q.tflite"))
    for key in "min", "mean", "max":  # a few steps of int8
        assert got["outputs"][0][key] == pytest.approx(want["outputs"][0][key], abs=0.1)
    assert notes("q.tflite")["inputs"][0]["stats"] == {"min": [-128], "max": [127]}
    assert RUNTIME.open("q.tflite").outputs[0].labels == ("a", "b", "c")


def test_another_formats_metadata_is_carried_over(tmp_path):
    text = "g (float[2] x) => (float[2] y) {y = Neg(x)}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> {text}')
    onnx.helper.set_model_props(model, {"names": "cat,dog"})
    nq.convert(model.SerializeToString().replace(b"dog", b"b\xe4r"), path := tmp_path / "m.tflite")
    assert entries(path.read_bytes()) == {"names": b"cat,b\xe4r"}

    (tmp_path / "package/metadata").mkdir(parents=True)
    (tmp_path / "package/m.tflite").write_bytes(described())
    manifest = '{"models": ["m.tflite"], "pkg-inputs": ["0:0:0"], "pkg-outputs": ["0:0:1"]}'
    (tmp_path / "package/metadata/MANIFEST").write_text(manifest, "utf-8")
    nq.convert(tmp_path / "package", path)
    parsed = RUNTIME.open(path)
    assert parsed.inputs[0].normalization == ((100,), (50,))
    assert parsed.outputs[0].labels == ("d", "e", "f")
