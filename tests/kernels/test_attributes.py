"""Whatever attributes get past an operator's type rule, its kernel gives the declared result."""

import math
import random
from dataclasses import replace

import pytest

from nnweave.errors import ExecutionError, ModelError
from nnweave.ir import Builder, Expr
from nnweave.limits import Limits
from nnweave.testing import RECIPES, operator_sample
from nnweave_builtin.kernels import evaluate
from tests.support.interpreter import interpret

INTEGERS = (-(2**63), -(2**31), -2, -1, 0, 1, 2, 3, 7, 2**31 - 1, 2**31, 2**40, 2**63 - 1)
FLOATS = (math.nan, math.inf, -math.inf, 0.0, -1.0, 0.5, 1e-45, 1e-300, 1e9, 1e300)
LIMITS = Limits(tensor_bytes=1 << 22)


def spoiled(rng, attribute):
    match attribute:
        case bool() | Expr() | None:
            return attribute
        case int():
            return rng.choice(INTEGERS)
        case float():
            return rng.choice(FLOATS)
        case str():
            return "unheard of"
        case tuple():
            return tuple(spoiled(rng, x) if rng.random() < 0.6 else x for x in attribute)
    return attribute


def spoiled_sample(kind, seed):
    """A conformance sample with other attributes, or `None` if the checks refuse those."""
    rng = random.Random(seed)
    sample = operator_sample(kind, rng.choice(RECIPES[kind].elements), evaluate, "varied", seed)
    node = next((node for node in sample.graph.nodes if type(node.op) is kind), None)
    if not node or any(value.producer for value in node.inputs):
        return None
    names = rng.sample(sorted(node.op.attributes), min(len(node.op.attributes), rng.randint(1, 2)))
    b = Builder(evaluate)
    inputs = {value: b.input(value.type) for value in sample.graph.inputs}
    try:
        op = replace(node.op, **{name: spoiled(rng, getattr(node.op, name)) for name in names})
        graph = b.finish(b.add_all(op, *(inputs.get(value, value) for value in node.inputs)))
        LIMITS.check_graph(graph)
    except ModelError:
        return None
    return replace(sample, graph=graph)


KINDS = [kind for kind in RECIPES if set(kind.__dataclass_fields__) - {"quant", "dtype", "count"}]


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 500), marks=pytest.mark.slow)])
def test_accepted_attributes_run(seeds):
    ran = 0
    for sample in filter(None, (spoiled_sample(kind, seed) for kind in KINDS for seed in seeds)):
        try:
            interpret(sample.graph, sample.feeds[0])  # it checks each result's type
            ran += 1
        except ExecutionError as error:
            assert "out of range" in str(error), sample
    assert ran > 5 * len(seeds)
