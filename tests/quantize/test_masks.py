"""A mask's stand-in for infinity must neither flatten what it hides nor be clipped away."""

import numpy as np
import onnx
import pytest

import nnweave
import nnweave_quantize as nq
from nnweave import ops
from tests.quantize.models import built, dense, noise
from tests.tflite.harness import litert

pytestmark = pytest.mark.filterwarnings("ignore:.*starts anew")

LENGTH = 8
STAND_INS = -100, -1e4, -1e9, np.finfo(np.float32).min, -np.inf
HIDE = "h = Equal(keep, zero) "
FORMS = {
    "scaled": "off = Sub(one, keep) m = Mul(off, big) t = Add(s, m)",
    "subtracted": "off = Sub(keep, one) m = Mul(off, big) t = Sub(s, m)",
    "blended": "off = Sub(one, keep) m = Mul(off, big) z = Mul(s, keep) t = Add(z, m)",
    "biased": "off = Sub(one, keep) m = Mul(off, big) b = Add(m, bias) t = Add(b, s)",
    "filled": HIDE + "t = Where(h, big, s)",
    "selected": HIDE + "m = Where(h, big, zero) t = Add(m, s)",
    "bounded": HIDE + "m = Where(h, big, zero) u = Add(s, m) t = Max(u, big)",
    "least": HIDE + "top = Neg(big) m = Where(h, big, top) t = Min(s, m)",
    "causal": "t = Add(s, causal)",
    "given": "t = Add(s, additive)",
}
MULTIPLYING = {"scaled", "subtracted", "blended", "biased"}  # which give NaN for an infinity
READERS = {
    "softmax": "y = Softmax(t)",
    "folded": "r = Reshape(t, rows) p = Softmax(r) y = Reshape(p, cube)",
    "log": "p = LogSoftmax(t) y = Exp(p)",
    "maximum": "p = ReduceMax<axes=[2]>(t) y = Mul(p, tenth)",
}
# Steps of int8 on scores of about ±3 move a probability by a few hundredths. A flattened or a
# lost mask moves some by over 0.2.
TOLERANCE = 0.06


def attention(form, reader, stand_in):
    head = '<ir_version: 9, opset_import: ["": 17]>'
    edges = "(float[1,8,16] x, float[1,1,8] keep, float[1,1,8] additive) => (float[1,8,n] y)"
    scores = "q = MatMul(x, w) k = Transpose<perm=[0,2,1]>(x) s = MatMul(q, k)"
    model = onnx.parser.parse_model(
        f"{head} g {edges} {{{scores} {FORMS[form]} {READERS[reader]}}}"
    )
    numbers = {"zero": 0, "one": 1, "tenth": 0.1, "big": stand_in, "w": noise(16, 16, seed=99) / 16}
    numbers |= {"bias": noise(8, 8) / 2, "causal": np.triu(np.full((8, 8), stand_in), 1)}
    constants = {name: np.float32(value) for name, value in numbers.items()}
    constants |= {"rows": np.int64([8, 8]), "cube": np.int64([1, 8, 8])}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    return model.SerializeToString()


def sample(seed, length, stand_in):
    keep = (np.arange(LENGTH) < length)[None, None]
    return noise(1, 8, 16, seed=seed), np.float32(keep), np.float32(np.where(keep, 0, stand_in))


def check(tmp_path, form, reader, stand_in, sees_masked, scheme="int8", recorded=False):
    model = nq.Model(attention(form, reader, stand_in), backends=["builtin"])
    data = [sample(n, 2 + n % 7 if sees_masked else LENGTH, stand_in) for n in range(12)]
    if recorded:
        nq.record_minmax(model, data, data := tmp_path / "minmax.bin")
    result = nq.quantize(model, data, scheme=scheme, method="minmax" if recorded else None)
    assert result.integer_layers >= 2, result.float_layers  # the two products
    result.save(path := tmp_path / "q.tflite")
    arrays = sample(3, 3, stand_in)
    want = model.load().run(*arrays)["y"]
    ours = nnweave.load(path, backends=["builtin"]).run(*arrays)["y"]
    for got in ours, litert(path.read_bytes())(*arrays)[0]:
        np.testing.assert_allclose(got, want, atol=TOLERANCE)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sees_masked", [True, False])
def test_a_mask_works_whether_or_not_calibration_saw_it(tmp_path, form, sees_masked):
    rng = np.random.default_rng([list(FORMS).index(form), sees_masked])
    for stand_in in rng.choice(STAND_INS[: 4 if form in MULTIPLYING else 5], 2, replace=False):
        reader = rng.choice(list(READERS)[: 4 if sees_masked or form != "given" else 2])
        scheme = str(rng.choice(["int8", "uint8", "int16"]))
        check(tmp_path, form, reader, stand_in, sees_masked, scheme, recorded=rng.random() < 0.3)


def test_a_picture_beside_a_correction_of_it_is_no_mask():
    model = built(lambda b, x: b.add(ops.Add(), x, dense(b, x, "y", noise(8, 8) / 40)), (1, 8))
    pixels = np.random.default_rng(0).uniform(0, 255, (9, 8)).astype(np.float32)
    assert not nq.quantize(nq.Model(model, backends=["builtin"]), pixels).float_layers


def test_a_clamp_at_the_stand_in_does_not_end_a_mask(tmp_path):
    check(tmp_path, "bounded", "maximum", -1e4, sees_masked=False)
