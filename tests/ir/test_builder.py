"""The builder checks, folds and guards what is added; the driver blames a faulty rule."""

import numpy as np
import pytest

from nnweave import compose, ops
from nnweave.errors import ModelError, UnsupportedError
from nnweave.ir import (
    Bindings,
    NeedsSpecialization,
    Origin,
    Quantization,
    apply_rules,
    folding,
    rewrite,
    symbol,
    verify,
)
from nnweave.ir.dims import depends_on_data, fresh_symbol
from nnweave_builtin.kernels import evaluate
from tests.support.rewriting import Sketch, kinds


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda s: s(ops.Add(), s.floats(2, 3), s.floats(2)), r"broadcast \[2, 3\] with \[2\]"),
        (lambda s: s(ops.Add(), s.floats(2), s.given([1, 2])), "must share a type"),
        (lambda s: s(ops.Add(), s.floats(2)), "cannot take 1 inputs"),
        (lambda s: s(ops.Slice((2,), (3,), (1,)), s.floats(4)), "at least 5, but is 4"),
        (lambda s: s(ops.MaxPool2D((5, 5)), s.floats(1, 4, 4, 1)), "padded height"),
        (lambda s: s(ops.Pad(((1, 1),), value=0.5), s.given([1])), "not a value of int64"),
        (lambda s: s(ops.Gather(0), s.constant([1]), s.constant(3)), "index 3 is out of range"),
        (lambda s: compose.reshape(s, s.floats(6), (-1, -1)), "other than -1"),
        (lambda s: compose.reshape(s, s.floats(6), (-1, 4)), "number of elements"),
        (lambda s: compose.reshape(s, s.floats(6), (0, -1)), "number of elements"),
        (lambda s: s.dims(s.given(np.ones(300, int))), "at most 256 sizes"),
        (lambda s: s(ops.Gather(0), s.from_dims(s.floats("n2").shape), s.constant(3)), "index 3"),
        (lambda s: s.given([1], Quantization.of(1, 2**40)), "outside the range of int32"),
        (lambda s: compose.squeeze(s, s.floats(6), [0]), "to be squeezed"),
        (lambda s: compose.split(s, s.floats(7), 0, 2), "to be split"),
    ],
)
def test_a_bad_operator_is_named(build, complaint):
    s = Sketch()
    with pytest.raises(ModelError, match=f"node 4 .*{complaint}"), s.source(Origin(4, "Op")):
        build(s)


def test_what_depends_on_symbols_becomes_a_guard():
    s = Sketch()
    assert s(ops.Add(), s.floats("n3"), s.floats(3)).shape == (3,)
    (guard,) = s.graph.guards
    assert guard.holds(Bindings({"n": 3}))
    assert not guard.holds(Bindings({"n": 1}))


def test_constants_fold_unless_they_would_claim_much_memory():
    s = Sketch()
    assert compose.full(s, (3,), 2, "int32").data.tolist() == [2, 2, 2]
    assert compose.full(s, (10**6, 10**6), 2, "int32").data is None
    grown = compose.full(s, (1 << 20,), 2, "int8")
    for _ in range(9):
        grown = s(ops.Broadcast((8, *grown.shape)), grown)
    assert grown.data is None


def test_folding_is_bounded_in_sum_and_in_work(monkeypatch):
    monkeypatch.setattr(folding, "MAX_GROWN_BYTES", 4 << 20)
    s = Sketch()
    chain = [compose.full(s, (1 << 20,), 2, "int8")]
    for _ in range(9):
        chain.append(s(ops.Neg(), chain[-1]))
    assert sum(value.data is not None for value in chain) == 4
    image = s.constant(np.zeros((1, 1, 1 << 20, 1), "f"))
    assert s(ops.Neg(), image).data is not None
    assert s(ops.MaxPool2D((1, 1 << 19)), image).data is None


def test_sizes_pass_through_small_tensors():
    s, n = Sketch(), symbol("n")
    doubled = s(ops.Mul(), s.from_dims((n, 3)), 2)
    assert s.dims(compose.flip(s, doubled, [0])) == (6, 2 * n)
    assert s.dims(s(ops.ReduceSum((0,)), doubled)) == (2 * n + 6,)
    assert s.dims(s(ops.ReduceMin((0,)), s.from_dims((n, n + 1)))) == (n,)


def test_only_sizes_that_come_from_data_are_unknown():
    s = Sketch()
    known, unknown = s.dims(s(ops.Concat(0), s.constant([-1]), s.given([4])))
    assert known == -1
    assert depends_on_data(unknown)


def test_small_integer_inputs_can_be_pinned_and_floats_cannot():
    s = Sketch()
    x, count = s.floats(1), s.given([3])
    with pytest.raises(NeedsSpecialization) as need:
        s.subgraph().try_known(s(ops.Neg(), count))
    assert need.value.inputs == {1}
    with pytest.raises(UnsupportedError, match="the axis must not depend on data"):
        s.known(x, "the axis")


def test_fixed_sizes_are_asked_for_only_where_they_would_help():
    s = Sketch()
    x = s.floats("n5")
    found = s(ops.NonZero(fresh_symbol()), s(ops.Less(), x, 0))
    assert s.try_known(s.from_dims(found.shape[0])) is None
    half = s(ops.Mul(), compose.cast(s, s.from_dims(x.shape), "float32"), 0.5)
    with pytest.raises(NeedsSpecialization):
        s.try_known(s.from_dims(s.dims(compose.cast(s, half, "int64"))))


def test_a_subgraph_captures_through_its_parents():
    s = Sketch()
    x, middle = s.floats(2), s.subgraph()
    inner = middle.subgraph()
    verify(inner.finish([inner.add(ops.Add(), x, x)]))
    assert middle.captured == [x]
    assert len(inner.graph.inputs) == 1


def test_the_driver_rewires_and_drops_dead_nodes():
    @rewrite(ops.Neg)
    def cancel(b, node):
        return node.inputs[0].operands[0] if isinstance(node.inputs[0].op, ops.Neg) else None

    s = Sketch()
    y = s(ops.Exp(), s.floats(2))
    for _ in range(5):
        y = s(ops.Neg(), y)
    apply_rules(s.finish([y]), [cancel], evaluate, checked=True)
    assert kinds(s.graph) == "Exp Neg"


def test_the_driver_names_a_rule_that_breaks_the_graph():
    @rewrite(ops.Exp)
    def read_ahead(b, node):
        return node.output.only_user.output

    s = Sketch()
    graph = s.finish([s(ops.Neg(), s(ops.Exp(), s.given(np.ones(2))))])
    with pytest.raises(AssertionError, match="read_ahead broke the graph"):
        apply_rules(graph, [read_ahead], evaluate, checked=True)


def test_a_copy_and_an_extract_share_no_node_with_the_graph():
    s = Sketch()
    x = s.floats(2)
    shifted = s(ops.Add(), x, 1)
    graph = s.finish([s(ops.Mul(), shifted, x), x, s.constant(3)])
    copy, (part, inputs, outputs) = graph.copy(), graph.extract(graph.nodes[:1])
    verify(copy)
    assert str(copy) == str(graph)
    assert (kinds(part), inputs, outputs) == ("Add", [x], [shifted])
    assert not set(graph.values()) & {*copy.values(), *part.values()}
