"""Program files: their frame, their verification, and loading them as models."""

import json
import pickle

import numpy as np
import pytest
from click.testing import CliRunner

import nnweave
from nnweave.errors import InputError, ModelError, UnsupportedError
from nnweave.limits import Limits
from nnweave_cli.main import main
from nnweave_trix.program import decode, read_header
from nnweave_trix.program.container import PREAMBLE
from tests.support.corpus import corpus_file, sample_inputs
from tests.trix import fuzz
from tests.trix.support import STEP, WIDTH, Pair, buffers, build, dense, program_of, runtime

PAIR = Pair()
KEYWORDS = "kws_dscnn_int8.tflite"


def cli(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_the_header_can_be_read_alone():
    end = PREAMBLE.size + PREAMBLE.unpack_from(PAIR.program)[2]
    header = read_header(PAIR.program[:end])
    assert [(x.name, x.shape, x.type.quant) for x in header.inputs] == [
        (name, (1, WIDTH), STEP) for name in ("x0", "x1")
    ]
    assert header.weight_bytes == 2 * (WIDTH * WIDTH + 4 * WIDTH)
    assert end + header.code_bytes + header.weight_bytes == len(PAIR.program)


def test_any_changed_missing_or_extra_byte_is_noticed():
    program = PAIR.program
    for at in range(len(program)):
        for damaged in program[:at], program[:at] + bytes([program[at] ^ 1]) + program[at + 1 :]:
            with pytest.raises(ModelError):
                decode(damaged, Limits())
    with pytest.raises(ModelError, match="bytes after its header"):
        decode(program + b"\0", Limits())


def test_a_later_version():
    with pytest.raises(UnsupportedError, match=r"version 2.*compile the model again"):
        nnweave.load(PAIR.program[:8] + b"\2" + PAIR.program[9:])


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("code.instructions.0.kind", "Custom", 'no instruction "Custom"'),
        ("code.instructions.0.inputs.0", 7, "read before anything writes it"),
        ("code.instructions.0.inputs.1", 1, "instruction 0"),
        ("code.instructions.0.quant", None, "the device needs quantized"),
        ("code.instructions.0.attributes.function", "print", "no attribute 'function'"),
        ("code.constants.0.shape.0", 1 << 30, "past the end of its weights"),
        ("code.constants.0.quant.scales.0", 0.0, "scale must be positive"),
        ("header.outputs.0.shape.1", 9, "header promises"),
        ("header.inputs.0.zero_point", 500, "zero point 500"),
        ("header.inputs.0.name", "x1", "repeats a name"),
        ("header.dram_bytes", 1, "asks for 1 bytes"),
    ],
)
def test_a_program_with_right_checksums_is_still_verified(path, value, message):
    parts, weights = fuzz.opened(PAIR.program)
    *steps, last = (int(key) if key.isdigit() else key for key in path.split("."))
    parent = parts
    for step in steps:
        parent = parent[step]
    parent[last] = value
    with pytest.raises(ModelError, match=message):
        runtime().load(fuzz.resealed(parts, weights))


def test_fuzzed_programs():
    assert {fuzz.attempt(seed, "cpu") for seed in range(100)} == {True, False}


@pytest.mark.parametrize(("backends", "home"), [(["trix"], "trix"), (None, "builtin")])
def test_a_program_is_a_model(tmp_path, backends, home):
    (path := tmp_path / "pair").write_bytes(PAIR.program)
    for _ in "cold", "warm":
        session = nnweave.load(path, backends=backends)
        (operator,) = session.explain().operators
        assert (operator.kinds, operator.backends) == (("Bulk",), (home,))
        for samples, twin in (1, session), (0, session), (5, pickle.loads(pickle.dumps(session))):
            inputs = buffers(samples)[0]
            np.testing.assert_array_equal([*twin.run(*inputs).values()], PAIR.expected(inputs))
    with pytest.raises(InputError, match='axis 1 of the input "x0" must be 8'):
        session.run(*np.zeros((2, 1, 16), "int8"))


def package(folder, members, **manifest):
    (folder / "metadata").mkdir()
    (folder / "metadata/MANIFEST").write_text(json.dumps({"models": [*members], **manifest}))
    for name, contents in members.items():
        (folder / name).write_bytes(contents)
    return folder


def test_a_program_between_other_models_of_a_package(tmp_path):
    graphs = [build(lambda b, x, seed=seed: dense(b, x, seed), (1, WIDTH)) for seed in range(3)]
    writer = runtime().writer_for("model.tflite")
    members = {
        "first.tflite": writer.write(graphs[0], ["x"], ["y"]),
        "second.trix": program_of(graphs[1]),
        "third.tflite": writer.write(graphs[2], ["x"], ["y"]),
    }
    edges = [{"from": f"{model}:0:0", "to": [f"{model + 1}:0:0"]} for model in (0, 1)]
    wiring = {"pkg-inputs": ["0:0:0"], "pkg-outputs": ["2:0:0"], "model-connect": edges}
    session = nnweave.load(package(tmp_path, members, **wiring), backends=["trix"], strict=True)
    x = expected = buffers(3)[0][0]
    for graph in graphs:
        (expected,) = nnweave.load(nnweave.GraphModel(graph)).run(expected).values()
    np.testing.assert_array_equal(*session.run(x).values(), expected)


def test_a_real_tvn_is_explained(tmp_path):
    (path := tmp_path / "NET.TVN").write_bytes(b"\3" + bytes(4095))
    for model in path, package(tmp_path, {"net.tvn": path.read_bytes()}):
        with pytest.raises(UnsupportedError, match="instruction set is not public"):
            nnweave.load(model)


def test_compile_inspect_and_run(tmp_path):
    cli("trix", "compile", corpus_file(KEYWORDS), "-o", path := tmp_path / "kws.trix")
    assert "int8[1, 49, 10, 1]" in cli("trix", "inspect", path).stdout
    assert json.loads(cli("trix", "inspect", path, "--json").stdout)["outputs"][0]["shape"] == [
        1,
        12,
    ]
    inputs = sample_inputs(KEYWORDS, shapes=[(3, 49, 10, 1)])
    np.testing.assert_equal(
        nnweave.load(path, backends=["trix"], threads=1).run(*inputs),
        nnweave.load(corpus_file(KEYWORDS), backends=["builtin"]).run(*inputs),
    )
    assert "also an input" in cli("trix", "compile", path, "-o", path, status=1).output


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ad_autoencoder_f32.tflite", [], "trix needs quantized int8, uint8 or int16, got float32"),
        ("dtln_lstm_int8.tflite", [], "a program keeps no state"),
        (KEYWORDS, ["--option", "trix.dram_bytes=1000"], "has 1,000 bytes of DRAM"),
        (KEYWORDS, ["--option", "trix.dram_byte=1000"], "did you mean"),
    ],
)
def test_what_cannot_be_compiled_is_named(tmp_path, name, options, message):
    path = tmp_path / "model.trix"
    result = cli("trix", "compile", corpus_file(name), "-o", path, *options, status=1)
    assert message in result.output
    assert not path.exists()
