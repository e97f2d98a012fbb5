"""Headers and entry functions, for graphs made to strain them."""

import numpy as np
import pytest

from nnweave import GraphModel, ops
from nnweave.errors import LimitError, UnsupportedError
from nnweave.ir import Builder, Origin, Quantization, TensorType, symbol
from nnweave.ir.types import bool_, float32, int8, int64
from nnweave_builtin.kernels import evaluate
from nnweave_cpu.export import export
from nnweave_cpu.export.c_text import library_name
from tests.export.test_command import DIGITS
from tests.onnx.models import MICROSOFT, Const, assert_same, noise, peer, single
from tests.support.toolchains import HOST, STRICT, Job, call

HOSTILE = [
    "*/ #error code /*",
    "a\n#error code",
    "trigraph *??/\n/ #error code",
    "*\\\n/ #error code",
    "int",
    "arena",
    "%s%n {name}",
    "入力\u202e\0",
    "a/b",
    "a:b",
]


def model(build, **inputs):
    b = Builder(evaluate)
    outputs = build(b, *(b.input(type_, name) for name, type_ in inputs.items()))
    for n, value in enumerate(outputs):
        if not value.labels:
            b.label(value, f"y{n}")
    return GraphModel(b.finish(outputs))


def run_c(exported, folder, body):
    """Compile the example too, which must give no warning."""
    exported.save(folder)
    call("gcc", *STRICT, "main.c", "model.o", cwd=folder)
    source = f'#include <stdio.h>\n#include "model.h"\nint main(void) {{ {body} }}\n'
    call("gcc", *STRICT, "model.o", "-xc", "-", cwd=folder, input=source.encode())
    return call(folder / "a.out").decode()


def test_tensor_names_stay_text(tmp_path):
    inputs = dict.fromkeys(HOSTILE, TensorType(float32, (1,)))
    exported = export(model(lambda b, *xs: [b.add(ops.Concat(0), *xs)], **inputs))
    assert run_c(exported, tmp_path, 'printf("%d", MODEL_INPUTS);') == str(len(HOSTILE))
    assert (tmp_path / "model.h").read_bytes().isascii()


@pytest.mark.parametrize(
    ("stem", "name"),
    [("a-b.v2", "a_b_v2"), ("3d", "model_3d"), ("模型", "model"), ("Main", "model_Main")],
)
def test_the_name_comes_from_the_file(stem, name):
    assert library_name(None, stem) == name


@pytest.mark.parametrize("stem", ['x *\\ #error "code', "a\n#error code", "{name} %s", "int"])
def test_the_name_of_the_file_stays_text(stem, tmp_path):
    (path := tmp_path / f"{stem}.tflite").write_bytes(DIGITS.read_bytes())
    code, *_ = export(path, outputs=["conv1"]).save(tmp_path)
    call("gcc", *STRICT, "main.c", code, cwd=tmp_path)


def test_the_header_has_exact_quantization(tmp_path):
    quant = Quantization.of(1e-7 / 3, -5)
    exported = export(
        model(lambda b, x: [b.add(ops.Dequantize(), x)], x=TensorType(int8, (2, 3), quant))
    )
    body = """int shape[MODEL_INPUT0_RANK] = MODEL_INPUT0_SHAPE;
        printf("%a %d %d %d", MODEL_INPUT0_SCALE, -MODEL_INPUT0_ZERO_POINT, shape[1],
               MODEL_OUTPUT0_BYTES);"""
    scale, *others = run_c(exported, tmp_path, body).split()
    assert (float.fromhex(scale), others) == (quant.scale, ["5", "3", "24"])


def test_outputs_that_are_inputs_constants_scalars_or_empty(tmp_path):
    def build(b, x, empty):
        positive = b.add(ops.Less(), b.constant(0, float32), x)
        return [x, b.constant([1, 2], int64), positive, b.add(ops.Neg(), empty)]

    exported = export(model(build, x=TensorType(float32, ()), empty=TensorType(float32, (0, 2))))
    run_c(exported, tmp_path, "")
    feed = [np.float32(2.5), np.zeros((0, 2), float32)]
    ((found,),) = HOST.run([Job.of(exported, [feed])], tmp_path)
    assert [y.tolist() for y in found] == [2.5, [1, 2], True, []]


def test_packed_weights_stay_packed(tmp_path):
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(0, 256, (256, 16, 16), np.uint8), noise(rng, 256, 16) / 128
    sizes = {"K": 512, "N": 256, "block_size": 32, "domain": MICROSOFT}
    case = single("MatMulNBits", noise(rng, 3, 512), Const(codes), Const(scales), **sizes)
    assert len(agreeing_export(*case, tmp_path).code) < 2 * codes.nbytes


def test_attention_takes_no_memory_for_its_scores(tmp_path):
    operands = noise(np.random.default_rng(0), 3, 1, 2, 500, 8)
    case = single("Attention", *operands, opset=23, is_causal=1)
    assert agreeing_export(*case, tmp_path).interface.arena_bytes < 500 * 500 * 4


def agreeing_export(onnx_model, feeds, folder):
    exported = export(onnx_model.SerializeToString())
    ((found,),) = HOST.run([Job.of(exported, [list(feeds.values())])], folder)
    assert_same(found, peer(onnx_model, feeds))
    return exported


def test_a_failed_run_leaves_the_state_and_a_reset_restores_it(tmp_path):
    def build(b, index):
        total = b.state("total", np.float32([100]))
        picked = b.add(ops.Gather(0), b.constant([1, 2, 4], float32), index)
        b.update_state("total", following := b.add(ops.Add(), total, picked))
        return [following]

    body = """static _Alignas(MODEL_ARENA_ALIGNMENT) char one[MODEL_ARENA_BYTES], two[sizeof one];
        int64_t indices[] = {1, 3, 2, 0};
        float y;
        model_reset(one);
        for (int i = 0; i < 4; i++) {
            model_reset(i == 3 ? one : two);
            int status = model_run(one, indices + i, &y);
            printf("%g ", status ? -status : y);
        }"""
    exported = export(model(build, index=TensorType(int64, (1,))))
    assert run_c(exported, tmp_path, body).split() == ["102", "-1", "106", "101"]


def test_every_dynamic_shape_is_named():
    dynamic = {
        "a": TensorType(float32, (symbol("n"), 2)),
        "b": TensorType(float32, (3, symbol("m"))),
    }
    negated = model(lambda b, *xs: [b.add(ops.Neg(), x) for x in xs], **dynamic)
    with pytest.raises(UnsupportedError, match=r"(?s)--shape 'a=N,2'.*--shape 'b=3,N'"):
        export(negated)
    assert export(negated, shapes={"a": (4, 2), "b": (3, 5)}).interface.outputs[1].shape == (3, 5)


def test_every_obstacle_is_named():
    def build(b, mask, words):
        with b.source(Origin(0, "WHERE", "found")):
            found = b.add(ops.NonZero(symbol("?count")), mask)
        with b.source(Origin(1, "TRANSPOSE", "turned")):
            return [b.add(ops.ReduceSum((0,)), found), b.add(ops.Transpose((1, 0)), words)]

    types = {"mask": TensorType(bool_, (4,)), "words": TensorType(np.dtype(object), (2, 3))}
    with pytest.raises(UnsupportedError, match=r'(?s)"found".*data.*"turned".*"words".*--until'):
        export(model(build, **types))


def test_an_arena_past_the_limit_is_refused():
    def build(b, x):
        return [b.add(ops.Softmax(1), b.add(ops.Softmax(0), b.add(ops.Softmax(1), x)))]

    with pytest.raises(LimitError, match="smaller shapes"):
        export(model(build, x=TensorType(float32, (2**14, 2**14))))
