"""Each converter's attributes and optional inputs agree with ONNX Runtime, or are refused."""

from functools import cache

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import nnweave
from nnweave_onnx.fallback.trust import is_trusted
from nnweave_onnx.operators import OPERATORS, classical
from tests.onnx.models import TOLERANCE, assert_same, load, ours
from tests.onnx.sweep import Trial, trials, versions
from tests.onnx.sweep_cases import CASES, MS

NAMES = sorted({case.name for case in CASES})

NOT_SWEPT = {
    **dict.fromkeys(("If", "Loop", "Scan"), "test_control_flow.py"),
    **dict.fromkeys(("ConcatFromSequence", "SequenceEmpty", "SequenceInsert"), "the node suite"),
    "Constant": "the node suite",
    **dict.fromkeys(classical.OPERATORS, "test_classical_models.py"),
    **dict.fromkeys(("Bernoulli", "Multinomial"), "test_random.py"),
    **dict.fromkeys(("RandomNormal", "RandomNormalLike"), "test_random.py"),
    **dict.fromkeys(("RandomUniform", "RandomUniformLike"), "test_random.py"),
}
"""Operators with bodies, sequences, chance or tables, and what tests them."""

WITHOUT_PEER = {
    **{name: {"layout"} for name in ("GRU", "LSTM", "RNN")},
    MS + "MatMulBnb4": {"transB"},
}
"""Attributes that nnweave obeys, and that ONNX Runtime refuses or overlooks on a CPU."""


@cache
def answered(name):
    """Each trial that ONNX Runtime runs, with its case and the answer."""
    tried = ((case, trial) for case in CASES if case.name == name for trial in trials(case))
    return [(case, trial, want) for case, trial in tried if (want := trial.peers_answer())]


def flattened(results):
    return [np.asarray(item) for y in results for item in (y if isinstance(y, list) else [y])]


def check(got, want, case, trial):
    try:
        assert_same(flattened(got), flattened(want), case.tolerance or TOLERANCE, case.steps)
    except AssertionError as error:
        raise AssertionError(f"{trial}: {error}") from None


@pytest.mark.parametrize("name", NAMES)
def test_it_agrees_with_onnx_runtime(name):
    assert answered(name), "ONNX Runtime refuses every trial"
    for case, trial, want in answered(name):
        check(ours(*trial.model()), want, case, trial)


def is_optional(parameter):
    return parameter.option.name == "Optional"


def is_refused(trial):
    try:
        load(trial.model()[0])
    except nnweave.Error:
        return True
    return False


UNUSUAL = {"INT": 1, "FLOAT": 0.5, "STRING": "PER_TENSOR", "INTS": [1], "FLOATS": [0.5]}


@pytest.mark.parametrize("name", sorted(OPERATORS.keys() - NOT_SWEPT.keys()))
def test_what_the_sweep_leaves_out_is_refused(name):
    tried = [trial for _, trial, _ in answered(name)]
    attributes = {key for trial in tried for key in trial.attributes} | WITHOUT_PEER.get(
        name, set()
    )
    inputs = {i for trial in tried for i, x in enumerate(trial.operands) if x is not None}
    for opset, schema in versions(name).items():
        other_attributes = schema.attributes.keys() - attributes
        other_inputs = {i for i, x in enumerate(schema.inputs) if is_optional(x)} - inputs
        if not (other_attributes or other_inputs):
            continue
        assert tried, f"add a case for {other_attributes} and the inputs {other_inputs}"
        plain = min(tried, key=lambda trial: abs(trial.opset - opset))
        for key in other_attributes:
            value = 0 if key == "causal" else UNUSUAL[schema.attributes[key].type.name]
            changed = plain.attributes | {key: value}
            assert is_refused(Trial(name, opset, plain.operands, changed, plain.outputs)), key
        for position in other_inputs:
            operands = [*[*plain.operands, *[None] * position][:position], np.int32([1])]
            assert is_refused(Trial(name, opset, operands, plain.attributes, plain.outputs)), (
                position
            )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in NAMES if onnx.defs.has(name)])
def test_where_the_reference_is_trusted_it_is_right_or_fails(name):
    """Any of these may reach it, with an input whose rank or value only a run can know."""
    for case, trial, want in answered(name):
        model, feeds = trial.model()
        if is_trusted(name, trial.opset):
            try:
                got = ReferenceEvaluator(model).run(None, feeds)
            except Exception:  # the worker turns any of them into an `nnweave.Error`
                continue
            check(got, want, case, trial)
