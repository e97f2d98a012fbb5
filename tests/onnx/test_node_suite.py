"""With the listed onnx the shortfalls must be exact. With another, no other case may be wrong."""

import onnx
import pytest

from tests.onnx.node_suite import (
    DIFFERS,
    LISTED_VERSION,
    NATIVE,
    REFUSED,
    cases,
    listed,
    outcome,
)

IS_LISTED = onnx.__version__.startswith(f"{LISTED_VERSION}.")
MOST_NOT_NATIVE, MOST_DIFFERING = 200, 25
MOST_REFUSED = 0.25
"""The share that another onnx may have added, or moved to an opset that is too new."""
SHARDS = 2


def is_certain(case):
    """A case that expects particular random numbers can pass by luck."""
    kinds = (node.op_type for node in case.model.graph.node)
    return not any(kind.startswith(("Bernoulli", "Multinomial", "Random")) for kind in kinds)


def test_the_list_has_not_grown():
    assert len(listed()) <= MOST_NOT_NATIVE
    assert list(listed().values()).count(DIFFERS) <= MOST_DIFFERING
    assert not IS_LISTED or listed().keys() <= cases().keys()


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("backend", ["builtin", "cpu"])
def test_every_case_fares_as_listed(backend, shard):
    names = [name for name in sorted(cases())[shard::SHARDS] if is_certain(cases()[name])]
    found, expected = {name: outcome(cases()[name], [backend]) for name in names}, listed()
    surprises = {name: how for name, how in found.items() if how[0] != expected.get(name, NATIVE)}
    assert {name: how for name, how in surprises.items() if IS_LISTED or how[0] == DIFFERS} == {}
    assert sum(how == REFUSED for how, _ in found.values()) <= MOST_REFUSED * len(found)
