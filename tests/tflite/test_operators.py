"""Each operator against LiteRT's stock kernels: as we read it, and as we write it again."""

import numpy as np
import pytest

from nnweave.errors import UnsupportedError
from nnweave_tflite import supported_operators
from tests.tflite.cases import CASES
from tests.tflite.harness import (
    Case,
    assert_close,
    assert_same_runs,
    litert,
    ours,
    out,
    quantized,
    rewritten,
)

TESTED_ELSEWHERE = {
    *("IF", "WHILE", "CALL_ONCE", "STABLEHLO_COMPOSITE", "DENSIFY", "SKIP_GRAM"),
    *("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"),
    *("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"),
}
STATEFUL = [case for case in CASES if any(x and x.role == "state" for x in case.inputs)]
UNWRITABLE = [
    "it runs as a Python function",
    "a shape depends on data",
    "LESS cannot take float64",
    "DIV cannot take int64",
    "QUANTIZE cannot give int16",
    "nothing like ShiftLeft",
    "nothing like Fft",
    "BATCH_MATMUL cannot give int32",
]


@pytest.fixture(params=CASES, ids=repr)
def case(request):
    if request.param.kind == "LSH_PROJECTION":
        pytest.importorskip("farmhash")
    return request.param


def test_is_read_as_litert_runs_it(case):
    model = case.model()
    assert_same_runs(case, ours(model), litert(model))


def test_an_int32_product_ignores_zero_points():
    """LiteRT did so too, before it came to refuse them."""
    x, y = quantized(np.int8, 2, 3, 4, zero_point=-7), quantized(np.int8, 2, 4, 5, zero_point=9)
    case = Case("BATCH_MATMUL", [x, y], out(np.int32))
    (product,) = ours(case.model())(*case.arrays)
    np.testing.assert_array_equal(product, x.data.astype(np.int32) @ y.data, strict=True)


def test_is_written_so_that_litert_runs_it(case):
    model = case.model()
    try:
        written = rewritten(model)
    except UnsupportedError as error:
        assert any(reason in str(error) for reason in UNWRITABLE), error
    else:
        assert_same_runs(case, litert(written), ours(model))


@pytest.mark.parametrize("case", STATEFUL[::5], ids=repr)
def test_a_recurrent_layer_takes_another_batch(case):
    """LiteRT cannot, but sequences are independent: each copy of one must give its results."""
    axis = 1 if case.options.get("time_major") else 0
    model = case.model()
    run, oracle = ours(model), ours(model)
    for _ in range(2):
        want = oracle(*case.arrays)
        doubled = run(*(np.concatenate([x, x], axis) for x in case.arrays))
        assert_close(doubled, [np.concatenate([y, y], axis) for y in want], 0, case.tolerance)
        assert_close(run(*case.arrays), want)


@pytest.mark.parametrize("kind", ["ABS", "EXP", "SQUARE"])
def test_complex_numbers_are_not_taken_for_pairs_of_floats(kind):
    with pytest.raises(UnsupportedError, match="complex"):
        ours(Case(kind, [np.complex64([1j, 2])]).model())


def test_every_operator_has_a_case():
    untested = set(supported_operators()["tflite"]) - {case.kind for case in CASES}
    assert untested == TESTED_ELSEWHERE
