"""What the core and the device make of each other: edges, views, constants and allocators."""

import gc

import numpy as np
import pytest

import nnweave
from nnweave import ops
from nnweave.backend import HostAllocator, MemorySource
from nnweave.errors import BackendUnavailable, ConfigError, UnsupportedError
from nnweave.session.specializer import MAX_SPECIALIZATIONS
from nnweave.testing.allocator import CheckingAllocator
from nnweave_acl_sim import products
from nnweave_builtin.observers import Profiler
from tests.support.mocks import Model, named

RUNTIME = nnweave.Runtime()
RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 5, 6, 3)).astype("f4")
FILTER = RNG.normal(size=(3, 3, 3, 3)).astype("f4")
SHARED = {"shared_memory": True, "padding": 0}


def load(function, device=None, shape=X.shape, **options):
    device = {"acl_sim": {"checking": True, **(device or {})}}
    model = Model(function, x=shape)
    return RUNTIME.load(model, backends=["acl_sim"], backend_options=device, **options)


def profiled(function, device=None, **options):
    """The rows of a run, whose answer is checked."""
    session = load(function, device, observers=[profiler := Profiler()], **options)
    expected = RUNTIME.load(Model(function, x=X.shape), backends=["builtin"]).run(X)
    for name, found in session.run(X).items():
        # Sums of 27 products near 1, in another order.
        np.testing.assert_allclose(found, expected[name], rtol=1e-4, atol=1e-4)
    return profiler.rows()


def conv(b, x, weights=None):
    op = ops.Conv2D(pads=((1, 1), (1, 1)))
    return b.add(op, x, weights or b.constant(FILTER), b.constant([1, 2, 3], "f4"))


def there_and_back(b, x):
    return b.add(ops.Tanh(), named(b, 1, "sine", ops.Sin(), b.add(ops.Sigmoid(), conv(b, x))))


@pytest.mark.parametrize(
    ("device", "edges"),
    [
        ({}, ["Copy"] * 4),
        (SHARED, ["Export", "Export", "Export", "Copy"]),  # the caller must own the last
        (SHARED | {"padding": 1}, ["Copy"] * 4),
        (SHARED | {"layout": "NCHW"}, ["Copy"] * 4),
    ],
)
def test_edges_are_direct_exported_or_copied(device, edges):
    rows = profiled(there_and_back, device)
    assert [row.name.split()[0] for row in rows if row.is_transfer] == edges


def test_it_declines_with_a_reason():
    (sine,) = (o for o in load(there_and_back).explain().operators if o.origin.name == "sine")
    assert sine.declined == {"acl_sim": "has no kernel for Sin"}


@pytest.mark.parametrize("executor", ["linear", "parallel"])
@pytest.mark.parametrize("device", [{}, {"layout": "NCHW"}])
def test_nested_concatenations_are_views(device, executor):
    def function(b, x):
        inner = b.add(ops.Concat(3), conv(b, x), b.add(ops.Tanh(), x))
        pooled = b.add(ops.MaxPool2D((2, 1)), inner)
        return b.add(ops.Concat(1), inner, pooled)

    rows = [row for row in profiled(function, device, executor=executor) if not row.is_transfer]
    assert [row.counters["footprint"] > 0 for row in rows] == [False] * 4 + [True]


@pytest.mark.parametrize("nesting", ["in place", "concatenated"])
def test_views_nest_deeper_than_python_recurses(nesting):
    def function(b, x):
        y = b.add(ops.Tanh(), x)
        for _ in range(1100):
            y = b.add(ops.Tanh(), y) if nesting == "in place" else b.add(ops.Concat(0), y, x)
        return y

    x = X[0, 0, 0]
    found = load(function, {"checking": False}, shape=x.shape).run(x)
    expected = RUNTIME.load(Model(function, x=x.shape), backends=["builtin"]).run(x)
    np.testing.assert_equal(found, expected)


def test_a_tensor_joined_to_itself_is_copied():
    rows = profiled(lambda b, x: b.add(ops.Concat(3), *[conv(b, x)] * 2))
    assert all(row.counters["footprint"] for row in rows if not row.is_transfer)


def test_an_exported_tensor_is_a_view_only_if_it_stays_dense():
    for axis, is_view in (0, True), (3, False):

        def function(b, x, axis=axis):
            y = conv(b, x)
            return b.add(ops.Concat(axis), y, b.add(ops.MaxPool2D((1, 1)), conv(b, y))), b.add(
                ops.Sin(), y
            )

        first = next(row for row in profiled(function, SHARED) if row.name == "Conv2D")
        assert (first.counters["footprint"] == 0) == is_view


def test_activations_are_fused_and_scratch_is_bounded(monkeypatch):
    row_bytes = 6 * 27 * 4
    monkeypatch.setattr(products, "BAND_BYTES", 2 * row_bytes)
    _, fused, _ = profiled(lambda b, x: b.add(ops.Clip(0, 6), conv(b, x)))
    assert (fused.name, fused.counters["scratch"]) == ("Conv2D + Clip", 2 * row_bytes)


@pytest.mark.parametrize(("also_read", "constants"), [(False, 2), (True, 3)])
def test_repacked_weights_are_freed_unless_something_else_reads_them(also_read, constants):
    def function(b, x):
        y = conv(b, x, weights := b.constant(FILTER))
        return b.add(ops.Maximum(), y, weights) if also_read else y

    session = load(
        function, shape=(3, 3, 3, 3), allocators={"acl_sim": (own := CheckingAllocator())}
    )
    assert len(own.live) == constants  # the packed filter, the bias, and perhaps the original
    session.run(FILTER)
    assert len(own.live) == constants + 2  # the pool and the scratch
    session.close()
    assert not own.live


def test_constants_do_not_pile_up_over_rebuilds():
    def function(b, x):
        b.known(b.from_dims(x.shape), "the shape")  # so each shape is built anew
        return conv(b, x)

    own = CheckingAllocator()
    session = load(function, shape=("batch", *X.shape[1:]), allocators={"acl_sim": own})
    counts = []
    for first in 1, 1 + 2 * MAX_SPECIALIZATIONS:
        for batch in range(first, first + 2 * MAX_SPECIALIZATIONS):
            session.run(np.zeros((batch, *X.shape[1:]), "f4"))
        gc.collect()
        session.run(X)
        counts.append(len(own.live))
    assert counts[1] <= counts[0]


def test_protected_mode_exports_nothing_and_never_falls_back():
    own = CheckingAllocator()
    with pytest.raises(BackendUnavailable, match="needs an allocator of protected memory"):
        load(conv, protected=True, allocators={"acl_sim": own})
    own.source = MemorySource.PROTECTED
    rows = profiled(conv, SHARED, protected=True, allocators={"acl_sim": own})
    assert [row.name.split()[0] for row in rows] == ["Copy", "Conv2D", "Copy"]
    with pytest.raises(UnsupportedError, match="builtin has no protected memory"):
        load(there_and_back, protected=True, allocators={"acl_sim": own})


def test_an_allocator_that_does_not_align_is_refused():
    class Careless(HostAllocator):
        def allocate(self, size, alignment):
            return super().allocate(size + 1, alignment)[1:]

    with pytest.raises(ConfigError, match="does not align to 64 bytes"):
        load(conv, allocators={"acl_sim": Careless()})


@pytest.mark.parametrize("device", [{"layout": "NWHC"}, {"padding": -1}, {"pading": 1}])
def test_bad_options(device):
    with pytest.raises(ConfigError, match=r"backend_options\.acl_sim"):
        load(conv, device)
