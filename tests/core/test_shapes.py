"""Symbolic sizes, specialization, sizes that depend on data, and control flow."""

import itertools

import numpy as np
import pytest

import nnweave
from nnweave import compose, ops
from nnweave.backend import BackendCapabilities
from nnweave.errors import ExecutionError, InputError, LimitError, ModelError
from nnweave.ir import NeedsSpecialization, fresh_symbol
from nnweave.model import ANY_RANK
from tests.support.mocks import Device, Mock, Model, load, named

EXECUTORS = ["linear", "dataflow", "parallel"]


def ones(*shape):
    return np.ones(shape, np.float32)


def negate(b, x):
    return b.add(ops.Neg(), x)


def add(b, x, z):
    return b.add(ops.Add(), x, z)


def total(b, x):
    return compose.reduce(b, ops.ReduceSum, x, None, keepdims=False)


def integer(name):
    return nnweave.TensorSpec(name, np.dtype(np.int64), ())


@pytest.mark.parametrize(("declared", "builds"), [(("n", 2), 1), ((1, 2), 2)])
def test_a_stream_of_shapes_is_compiled_once(declared, builds):
    model = Model(add, x=declared, z=declared)
    session = load(model)
    for size in (*range(1, 400), 1):
        assert session.run(ones(size, 2), ones(size, 2))["y0"].sum() == 4 * size
    assert model.builds == builds


def test_a_known_shape_is_not_bound_again():
    backend = Mock("mock")
    session = load(Model(negate, x=("n",)), backend)
    for size in (1, 2, 3) * 5:
        session.run(ones(size))
    assert backend.log.count("bind") == 3


@pytest.mark.parametrize("names", ["nn", "nm"])
def test_sizes_that_break_an_assumption_get_their_own_specialization(names):
    session = load(Model(add, x=(names[0],), z=(names[1],)))
    for left, right in [(4, 4), (1, 4), (4, 1), (0, 0), (0, 1), (5, 5)]:
        assert np.array_equal(session.run(ones(left), ones(right))["y0"], ones(left) + ones(right))
    with pytest.raises(InputError, match="do not fit"):
        session.run(ones(2), ones(3))


def test_a_stream_in_which_a_dynamic_dimension_broadcasts_is_compiled_once_more():
    model = Model(add, x=("n",), z=("m",))
    session = load(model)
    assert all(session.run(ones(size), ones(1))["y0"].sum() == 2 * size for size in range(2, 40))
    assert model.builds == 2


def test_the_operator_that_fixes_a_size_is_named():
    model = Model(lambda b, x: named(b, 7, "flatten", ops.Reshape((1, 6)), x), x=(1, 2, 3))
    session = load(model)
    for shape in [(1, 4, 3), (1, 3, 2)]:
        with pytest.raises(InputError, match=r'node 7 \(RESHAPE "flatten"\)'):
            session.run(ones(*shape))


def test_a_guard_inside_a_branch_specializes_the_model():
    def model(b, x, z):
        positive = compose.apply(b, ops.Less(), 0, total(b, x))
        return compose.if_(b, positive, lambda s: [total(s, add(s, x, z))], lambda s: [total(s, x)])

    session = load(Model(model, x=("n",), z=("m",)))
    assert session.run(ones(3), ones(1))["y0"] == 6
    assert session.run(-ones(3), ones(3))["y0"] == -3


def test_an_input_that_decides_the_graph_is_pinned():
    def model(b, x, mode):
        return b.add(ops.Neg() if b.known(mode, "the mode") else ops.Abs(), x)

    backend = Mock("fused", fuse=True)
    session = load(Model(model, x=("n",), mode=integer("mode")), backend)
    assert session.explain().counts == {"fused": 1}
    for mode in (1, 1, 1, 0, 0, 0, 0, 1):
        assert session.run(ones(2), np.array(mode))["y0"][0] == (-1 if mode else 1)
    assert [pinned[0][1] for _, pinned in backend.direct_calls] == [1, 0]


@pytest.mark.parametrize("objection", [NeedsSpecialization(sizes=True), ModelError("not fixed")])
def test_a_model_that_needs_fixed_sizes_still_loads(objection):
    def model(b, x):
        if not x.type.is_static:
            raise objection
        return compose.apply(b, ops.Mul(), x, x.shape[0])

    session = load(Model(model, x=("n",)))
    assert session.explain().counts["builtin"] == 1
    assert [session.run(ones(size))["y0"][0] for size in range(1, 40)] == list(range(1, 40))


def test_a_broken_model_is_refused_at_load():
    with pytest.raises(ModelError, match=r"^Model: .*3"):
        load(Model(add, x=("n", 2), z=("n", 3)))


def test_an_open_rank_and_given_shapes():
    session = load(Model(negate, x=ANY_RANK))
    for shape in [(), (2,), (2, 3), (4, 1), (5,)]:
        assert session.run(ones(*shape))["y0"].shape == shape
    assert load(Model(negate, x=("n",)), shapes={"x": (7,)}).outputs[0].shape == (7,)


def test_a_backend_without_dynamic_shapes_gets_each_shape_fixed():
    backend = Mock("fixed", capabilities=BackendCapabilities())
    session = load(Model(negate, x=("n",)), backend, backends=["fixed"], strict=True)
    for size in (2, 3):
        assert session.run(ones(size))["y0"].sum() == -size
        assert session.explain().counts == {"fixed": 1}


@pytest.mark.parametrize("executor", EXECUTORS)
def test_sizes_that_depend_on_data(executor):
    def model(b, x, count):
        doubled = add(b, x, x)
        found = b.add(ops.NonZero(fresh_symbol()), compose.apply(b, ops.Less(), 0, doubled))
        (size,) = b.dims(b.add(ops.Neg(), count))
        return negate(b, found), b.add(ops.Iota(size)), negate(b, doubled)

    model = Model(model, x=("n",), count=integer("count"))
    session = load(model, Device("device", ops.Add | ops.Neg), executor=executor)
    for x, count in [([1.0, -1, 2], 2), ([-1.0, -1, -1], 0), ([3.0] * 9, 5)]:
        found, counted, kept = session.run(x, -count).values()
        assert np.array_equal(found, -np.argwhere(np.array(x) > 0))
        assert (counted.tolist(), (kept / -2).tolist()) == (list(range(count)), x)
    assert model.builds == 1
    with pytest.raises(ExecutionError, match="at least 0"):
        session.run([1.0], 1)
    with pytest.raises(LimitError, match="tensor_bytes"):
        session.run([1.0], -(10**12))


def doubling(b, x):
    def body(s, carried):
        longer = compose.concat(s, [carried[0], carried[0]], 0)
        return compose.apply(s, ops.Less(), total(s, longer), 10), [longer], [total(s, longer)]

    carried, stacked = compose.while_(b, compose.apply(b, ops.Less(), total(b, x), 10), body, [x])
    return negate(b, carried[0]), stacked[0]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_loop_whose_variable_grows_runs_its_body_on_the_backends(executor):
    session = load(Model(doubling, x=("n",)), Device("device", ops.Concat), executor=executor)
    assert [y.tolist() for y in session.run(ones(3)).values()] == [[-1] * 12, [6, 12]]
    assert [y.tolist() for y in session.run(ones(10)).values()] == [[-1] * 10, []]
    assert session.explain().counts["device"] == 1


@pytest.mark.parametrize("reverse", [False, True])
def test_scan(reverse):
    def model(b, x):
        def body(s, carried, rows):
            running = add(s, carried[0], rows[0])
            return [running], [running]

        return compose.scan(b, body, [b.constant(0, np.float32)], [x], reverse=reverse)[1]

    session = load(Model(model, x=("n",)), Mock("mock"), strict=True)
    assert session.run([1.0, 2, 4])["y0"].tolist() == ([7, 6, 4] if reverse else [1, 3, 7])
    assert session.run(ones(0))["y0"].shape == (0,)


def applying(operator):
    def model(b, x):
        return negate(b, operator.apply(b, [add(b, x, x)], {"least": 2}, [None])[0])

    return load(Model(model, x=("n",)))


def test_a_custom_operator_may_give_any_size():
    @nnweave.custom_operator("Above")
    def above(x, least):
        return x[x > least].astype(np.float64)

    session = applying(above)
    assert session.run([1.0, 2, 3])["y0"].tolist() == [-4, -6]
    assert session.run([1.0])["y0"].tolist() == []
    assert "custom operator" in str(session.explain())


@pytest.mark.parametrize("infer", [None, lambda x, least: x])
@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda x, least: x[None], r"output 0 must be float32.*but is float32\[1, 3\]"),
        (lambda x, least: x > 0, "but is bool"),
        (lambda x, least: (x, x), "expected 1 outputs, but got 2"),
        (lambda x, least: x.fill(0), "read-only"),
        (lambda x, least: 1 // 0, "ZeroDivisionError"),
    ],
)
def test_a_faulty_custom_operator_is_named(function, complaint, infer):
    with pytest.raises(ExecutionError, match=f"Custom:Faulty.* on builtin: .*{complaint}"):
        applying(nnweave.custom_operator("Faulty", infer)(function)).run(ones(3))


def _positives(b, x):
    """Their indices, as floats: a vector whose length depends on data."""
    found = b.add(ops.NonZero(fresh_symbol()), compose.apply(b, ops.Less(), 0, x))
    return compose.cast(b, compose.reshape(b, found, (-1,)), np.float32)


@pytest.mark.parametrize("backends", [None, ["builtin"]])
@pytest.mark.parametrize("rival", [_positives, negate], ids=["from data", "fixed"])
def test_a_size_that_depends_on_data_broadcasts_when_it_is_one(rival, backends):
    model = Model(lambda b, x, z: add(b, _positives(b, x), rival(b, z)), x=(3,), z=(3,))
    session = nnweave.load(model, backends=backends)
    for x, z in itertools.product(
        np.float32([[1, 1, 1], [0, 0, 1], [1, 0, 1], [0, 0, 0]]), repeat=2
    ):
        left, right = np.flatnonzero(x), np.flatnonzero(z) if rival is _positives else -z
        if len({len(left), len(right)} - {1}) < 2:
            assert np.array_equal(session.run(x, z)["y0"], left + right)
        else:
            with pytest.raises(ExecutionError, match="to broadcast"):
                session.run(x, z)
