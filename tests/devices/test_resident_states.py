"""States in a device's memory, against the same model on the reference backend."""

import pickle
import threading

import numpy as np
import onnx.parser
import pytest

import nnweave
from examples import queued_backend
from nnweave import ops
from nnweave.errors import ExecutionError, InputError
from nnweave.passes import caches
from nnweave.testing import assert_same
from tests.support.corpus import REPOSITORY
from tests.support.mocks import Mock, Model, load, plugin
from tests.support.queued import Queued

CACHE = """<ir_version: 10, opset_import: ["": 21]>
g (float[B, 2, N, 8] x, float[B, 2, P, 8] past) => (float[B, 2, N, 8] y, float[B, 2, T, 8] present)
{{
    new = Tanh (x)
    present = Concat <axis = 2> ({order})
    keys = Transpose <perm = [0, 1, 3, 2]> (present)
    scores = MatMul (x, keys)
    y = MatMul (scores, present)
}}"""


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    monkeypatch.setattr(caches, "CAPACITY_STEP", 4)


def accumulate(b, x):
    total = b.add(ops.Add(), b.state("total", np.ones((64, 8), "f")), x)
    b.update_state("total", total)
    return b.add(ops.ReduceMax((0,)), total)


def swap(b, x):
    """One result is an output and two states; a third state takes another's old value."""
    first, second, third = (b.state(name, np.full((1, 8), ord(name), "f")) for name in "abc")
    y = b.add(ops.Sub(), b.add(ops.Add(), first, x), b.add(ops.Sub(), second, third))
    for name, value in zip("abc", (y, y, first), strict=True):
        b.update_state(name, value)
    return y


def pair(function, declines=(), **options):
    model, backend = Model(function, x=("n", 8)), Queued(declines)
    shapes = {"x": (1, 8)}
    session = load(model, backend, backends=["queued"], shapes=shapes, **options)
    return session, load(model, shapes=shapes), backend.device


def caching_pair(order="past, new", declines=(), backend=None):
    file = onnx.parser.parse_model(CACHE.format(order=order)).SerializeToString()
    backend, states = backend or Queued(declines), {"past": "present"}
    on = nnweave.Runtime(
        plugins=[backend if backend is queued_backend else plugin(backends=[backend])]
    )
    session = on.load(file, states=states, backends=["queued", "builtin"], strict=True)
    return (
        session,
        on.load(file, states=states, backends=["builtin"]),
        getattr(backend, "device", 0),
    )


def step(session, reference, *shape):
    x = np.random.default_rng(sum(shape)).standard_normal(shape or (1, 8), np.float32)
    assert_same(session.run(x).values(), reference.run(x).values(), 1e-5)  # sums in any order


def test_a_state_does_not_cross():
    session, reference, device = pair(accumulate)
    for _ in range(3):
        step(session, reference)
    device.take()
    step(session, reference)
    assert device.moved_bytes == 2 * 8 * 4
    assert device.take("wait", "copy", "attach", "allocate") == (1, 0, 0, 0)


@pytest.mark.parametrize("declines", [(), (ops.Add,), (ops.Sub, ops.ReduceMax)], ids=str)
@pytest.mark.parametrize("function", [accumulate, swap])
def test_clone_and_reset(function, declines):
    session, reference, _ = pair(function, declines)
    step(session, reference)
    clones = session.clone(), reference.clone()
    for _ in range(3):
        step(session, reference)
        step(*clones)
    session.reset(), reference.reset()
    step(session, reference)
    step(*clones)


def test_a_run_that_fails_or_times_out_changes_no_state():
    session, reference, device = pair(accumulate)
    step(session, reference), step(session, reference)
    device.before = lambda name: name == "download" and 1 / 0
    with pytest.raises(ExecutionError, match="division"):
        session.run(np.ones((1, 8), "f"))
    release = threading.Event()
    device.before = lambda name: release.wait(20)
    with pytest.raises(ExecutionError, match="timeout"):
        session.run(np.ones((1, 8), "f"), timeout=0.02)
    release.set()
    step(session, reference), step(session, reference)


def test_a_state_follows_its_model_between_the_device_and_a_direct_call():
    def scaled(b, x):
        total = b.add(
            ops.Add(), b.state("total", np.ones((1, 8), "f")), b.add(ops.ReduceMax((0,)), x)
        )
        b.update_state("total", total)
        return b.add(ops.Neg(), total)

    class Switchable(Queued):
        def check(self, node):

            return nnweave.backend.Refusal("is off") if self.is_off else super().check(node)

    model, backend, host = Model(scaled, x=("n", 8)), Switchable(), Mock("host", fuse=True)
    backend.capabilities = nnweave.backend.BackendCapabilities()
    backend.is_off = False
    session, reference = load(model, backend, host, backends=["queued", "host"]), load(model)
    for rows in (2, 2, *[3] * 8, 2, 3, 2, 2, 3):
        backend.is_off = rows == 3
        step(session, reference, rows, 8)
    assert "direct" in host.log
    assert backend.device.counts["Add"] == 5


@pytest.mark.parametrize("declines", [(), (ops.MatMul,), (ops.Concat,), (ops.Overwrite,)], ids=str)
@pytest.mark.parametrize("order", ["past, new", "new, past"])
def test_a_cache_grows_is_cut_and_is_cloned(order, declines):
    session, reference, _ = caching_pair(order, declines)
    for count in (3, 1, 1, 6):
        step(session, reference, 2, 2, count, 8)
    clones = session.clone(), reference.clone()
    session.truncate_state(2), reference.truncate_state(2)
    for count in (1, 4):
        step(session, reference, 2, 2, count, 8)
        step(*clones, 2, 2, count, 8)
    with pytest.raises(InputError, match="reset"):
        session.run(np.ones((1, 2, 1, 8), "f"))
    session.reset(), reference.reset()
    step(session, reference, 1, 2, 2, 8)


def test_a_cache_never_crosses():
    session, reference, device = caching_pair()
    step(session, reference, 1, 2, 2, 8)
    device.take()
    for _ in range(10):
        session, reference = session.clone(), reference.clone()
        step(session, reference, 1, 2, 1, 8)
    assert device.take("upload", "download") == (10, 10)


def test_a_cache_is_pickled_from_the_device():
    session, reference, _ = caching_pair(backend=queued_backend)
    step(session, reference, 1, 2, 5, 8)
    states = pickle.loads(pickle.dumps(session._states))
    step(session._with_states(states), reference, 1, 2, 1, 8)


def test_a_model_on_a_device_is_cached(tmp_path, monkeypatch):
    (metadata := tmp_path / "queued-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: queued\nVersion: 1\n", encoding="utf-8")
    entry = "[nnweave.plugins]\nqueued = examples.queued_backend\n"
    (metadata / "entry_points.txt").write_text(entry, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    digits = REPOSITORY / "examples/digits"
    images = np.load(digits / "held_out.npz")["image"][:1]

    def run():
        options = {"backends": ["queued"], "cache_dir": tmp_path / "cache"}
        session = nnweave.load(digits / "digits.tflite", **options)
        assert set(session.explain().counts) == {"queued"}
        return session.run(images).values()

    cold = run()
    monkeypatch.delattr(queued_backend, "detached")  # so that nothing can be compiled
    assert_same(run(), cold, 0)
