"""The core against a device whose work happens in another thread, and only once the host waits."""

import gc
import multiprocessing
import pickle
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import nnweave
from examples.queued_backend import Backend
from nnweave import compose, ops
from nnweave.errors import Error, ExecutionError, InputError
from nnweave.ir.types import float32, int32
from nnweave.model import TensorSpec
from nnweave.testing import assert_same, random_graph
from nnweave.timings import Timings
from nnweave_builtin.observers import Profiler, Tracer
from tests.support.mocks import Device, Mock, Model, load, named, runtime
from tests.support.queued import Queued

X = np.linspace(-1, 1, 12, dtype=float32).reshape(3, 4)
TRANSFERS = "upload", "download", "wait"


def chain(b, x):
    return named(b, 1, "negated", ops.Neg(), named(b, 0, "tanh", ops.Tanh(), x))


def on_device(function=chain, declines=(), others=(), shape=("n", 4), **options):
    backend = Queued(declines)
    names = ["queued", *(other.id for other in others)]
    model = function if isinstance(function, Model) else Model(function, x=shape)
    session = load(model, backend, *others, **{"backends": names, **options})
    return session, backend.device


def check(session, x=X):
    np.testing.assert_allclose(session.run(x)["y0"], -np.tanh(x), 1e-6)


def hold(device, name):
    """Make a command last until the event that this returns is set."""
    release = threading.Event()
    device.before = lambda found: found == name and release.wait(20)
    return release


def test_one_partition_has_one_upload_one_download_and_one_wait():
    session, device = on_device()
    check(session)
    device.take()
    check(session)
    assert device.take(*TRANSFERS, "attach", "allocate") == (1, 1, 1, 0, 0)


def test_shapes_in_turn_allocate_and_attach_nothing():
    session, device = on_device()
    inputs = [X, np.tile(X, (50, 1)), X[:2]]
    for x in inputs * 2:
        check(session, x)
    device.take()
    for x in inputs * 2:
        check(session, x)
    assert device.take("attach", "allocate") == (0, 0)


def test_two_shapes_in_turn_keep_a_backends_own_memory():
    backend = Device("own")
    session = load(Model(chain, x=("n", 4)), backend)
    for x in [X, X[:2]] * 2:
        check(session, x)
    backend.log.clear()
    for x in [X, X[:2]] * 2:
        check(session, x)
    assert "acquire" not in backend.log
    check(session, X[:1])
    assert backend.log[-3:] == ["release", "release", "acquire"]


def test_an_arena_that_was_too_small_is_let_go():
    class Buffer(bytearray):
        pass

    session, device = on_device()
    buffers = weakref.WeakValueDictionary()
    device.allocate = lambda size: buffers.setdefault(size, Buffer(size))
    for rows in (100, 1000, 10_000):
        check(session, np.ones((rows, 4), float32))
    gc.collect()
    assert len(buffers) == 1


def test_a_growing_shape_seldom_allocates():
    session, device = on_device()
    for rows in range(1000, 1100):
        check(session, np.ones((rows, 4), float32))
    assert device.take("allocate") <= (2,)


@pytest.mark.parametrize("executor", ["linear", "dataflow", "parallel"])
@pytest.mark.parametrize("seed", range(6))
def test_networks_that_cross_often(executor, seed):
    declines = (ops.Clip, ops.Mul, ops.Pad), (ops.Conv2D, ops.Add, ops.Slice)
    on = runtime(Queued(declines[seed % 2]))
    sample = random_graph(seed, "int8", on.evaluate, layers=16, symbolic=seed % 3 == 0)
    model = nnweave.GraphModel(sample.graph)
    session = on.load(model, backends=["queued", "builtin"], strict=True, executor=executor)
    reference = on.load(model)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda feed: session.run(*feed), sample.feeds * 2))
    for feed, found in zip(sample.feeds * 2, results, strict=True):
        assert_same(found.values(), reference.run(*feed).values(), 0)


def test_the_host_works_while_the_device_does():
    def branches(b, x):
        stem = b.add(ops.Abs(), x)
        return b.add(ops.Add(), b.add(ops.Sigmoid(), stem), b.add(ops.Tanh(), stem))

    submitted = {}

    def note(node):
        submitted[node.op.kind] = device.counts["Tanh"], device.counts["wait"]

    host = Mock("host", fuse=True, before=note)
    session, device = on_device(branches, (ops.Abs, ops.Sigmoid, ops.Add), [host])
    expected = 1 / (1 + np.exp(-abs(X))) + np.tanh(abs(X))
    np.testing.assert_allclose(session.run(X)["y0"], expected, 1e-6)
    assert submitted == {"Abs": (0, 0), "Sigmoid": (1, 0), "Add": (1, 1)}


def test_a_timeout_ends_the_wait_and_nothing_lands_later():
    session, device = on_device()
    release, buffer = hold(device, "Tanh"), np.zeros_like(X)
    with pytest.raises(ExecutionError, match="timeout"):
        session.run(X, timeout=0.05, into={"y0": buffer})
    release.set()
    check(session, 2 * X)
    assert not buffer.any()
    session.run(X, into={"y0": buffer})
    np.testing.assert_allclose(buffer, -np.tanh(X), 1e-6)


def test_a_timeout_names_the_job_that_was_running():
    session, device = on_device()
    release, has_begun = threading.Event(), threading.Event()
    device.before = lambda name: name == "Tanh" and (has_begun.set(), release.wait(20))
    download = device.download
    device.download = lambda *both: (device.start(), has_begun.wait(20), download(*both))[2]
    check(on_device()[0])  # so that the timeout does not go on imports
    with pytest.raises(ExecutionError, match=r"tanh.*timeout"):
        session.run(X, timeout=0.5)
    release.set()


def test_an_abandoned_download_does_not_reach_the_next_run():
    def tail_on_host(b, x):
        return b.add(ops.Abs(), b.add(ops.Neg(), x))

    seen = []
    session, device = on_device(tail_on_host, (ops.Abs,))
    download = device.download
    device.download = lambda source, target: (seen.append(target), download(source, target))[1]
    release = hold(device, "Neg")
    while len(seen) < 2:  # on a busy machine, a run may time out before its download
        with pytest.raises(ExecutionError, match="timeout"):
            session.run(X, timeout=0.05)
    release.set()
    assert not np.shares_memory(*seen)


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_ends_the_wait():
    session, device = on_device()
    release = threading.Event()

    def interrupt(name):
        if name == "Tanh":
            signal.raise_signal(signal.SIGINT)
            release.wait(20)

    device.before = interrupt
    with pytest.raises(KeyboardInterrupt):
        session.run(X)
    device.before = lambda name: None
    release.set()
    check(session)


def test_a_profile_has_the_devices_own_times():
    profiler, tracer = Profiler(), Tracer()
    session, device = on_device(observers=[profiler, tracer])
    device.before = lambda name: threading.Event().wait(0.002)
    check(session)
    assert [row.name.split()[0] for row in profiler.rows()] == ["Copy", "Tanh", "Neg", "Copy"]
    whole, *spans = tracer.spans()
    assert {span.lane for span in spans} == {"simulated device"}
    ends = [(s.start_ns, s.start_ns + s.duration_ns) for s in spans if s.category != "job"]
    moments = [whole.start_ns, *sum(ends, ()), whole.start_ns + whole.duration_ns]
    assert moments == sorted(moments), "the download must not take in the kernels' time"


def fail(*_):
    raise OSError("lost")


@pytest.mark.parametrize("command", ["upload", "Tanh", "download"])
def test_a_failure_in_the_queue_names_its_job(command):
    session, device = on_device()
    device.before = lambda name: name == command and fail()
    job = {"upload": "host to queued", "Tanh": "tanh", "download": "queued to host"}[command]
    with pytest.raises(ExecutionError, match=f"{job}.*OSError: lost"):
        session.run(X)
    device.before = lambda name: None
    check(session)


@pytest.mark.parametrize("method", ["allocate", "upload", "download", "submit"])
def test_a_failure_of_the_driver_is_an_error_of_ours(method):
    session, device = on_device()
    setattr(device, method, fail)
    with pytest.raises(ExecutionError, match="OSError: lost"):
        session.run(X)
    delattr(device, method)
    check(session)


@pytest.mark.parametrize(
    "method", ["create_runtime_context", "create_model_context", "handle_factories"]
)
def test_a_failure_to_open_is_an_error_of_ours(method):
    backend = Queued()
    setattr(backend, method, lambda *_: 1 / 0)
    with pytest.raises(Error, match=r"queued.*division by zero"):
        load(Model(chain, x=(3, 4)), backend, backends=["queued"])


@pytest.mark.parametrize("shape", [("n", 4), (300, 4)])
def test_a_tensor_past_the_limit_falls_back_with_a_reason(shape):
    backend = Queued()
    backend.device.max_buffer_bytes = 300
    session = load(Model(chain, x=shape), backend, backends=["queued"])
    check(session, np.tile(X, (100, 1)))
    assert "at most 300 bytes" in session.explain().operators[0].declined["queued"]
    if shape[0] == "n":
        check(session, np.tile(X, (6, 1)))  # each tensor fits, but not both in one buffer
        assert backend.device.take("Tanh") == (1,)


def test_workloads_are_closed_once():
    session, device = on_device()
    check(session)
    assert not device.counts["close"]
    session.close()
    gc.collect()
    assert device.take("partition", "close") == (1, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_an_error_or_a_fresh_device():
    on, model = runtime(Backend()), Model(chain, x=("n", 4))
    session = on.load(model, backends=["queued"])
    check(session)

    def in_child():
        for x in (X, X[:2], X[:, :2]):
            with pytest.raises(ExecutionError, match="forked"):
                session.run(x)
        session.close()
        check(on.load(model, backends=["queued"]))

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0
    check(session)


def recurrence(b, x):
    def step(b, carried, rows):
        total = b.add(ops.Tanh(), b.add(ops.Add(), carried[0], b.add(ops.Mul(), rows[0], first)))
        return [total], [b.add(ops.Neg(), total)]

    first = b.add(ops.ReduceMax((0,)), x)
    last, stacked = compose.scan(
        b, step, [b.constant(np.zeros((1, 4), float32))], [x], reverse=True
    )
    return last + stacked


def counting(b, x, limit):
    def turn(b, carried):
        count = compose.apply(b, ops.Add(), carried[0], 1)
        return b.add(ops.Less(), count, limit), [count, b.add(ops.Add(), carried[1], x)], []

    return compose.while_(b, b.constant(True), turn, [b.constant(0, int32), x])[0]


def test_a_scan_keeps_its_tensors_on_the_device():
    session, device = on_device(recurrence)
    reference, counts = load(Model(recurrence, x=("n", 4))), []
    for x in (X, np.tile(X, (10, 1))):
        device.take()
        assert_same(session.run(x).values(), reference.run(x).values(), 0)
        counts.append(device.take("upload", "download"))
    assert counts[0] == counts[1]


def test_a_loop_downloads_only_its_condition():
    model = Model(counting, x=(3, 4), limit=TensorSpec("limit", int32, ()))
    (session, device), counts = on_device(model), []
    for turns in (2, 12):
        device.take()
        np.testing.assert_allclose(session.run(X, turns)["y1"], X * (turns + 1), 1e-6)
        counts.append(device.take("upload", "download"))
    assert np.subtract(counts[1], counts[0]).tolist() == [0, 10]


def layers(b, x):
    """Seven runs of what the device takes, of which two are heavy."""
    weights = b.constant(np.eye(512, dtype=float32))
    for index in range(7):
        if index in (2, 5):
            x = named(b, 2 * index, "heavy", ops.MatMul(), x, weights)
        else:
            x = named(b, 2 * index, "light", ops.Tanh(), x)
        x = named(b, 2 * index + 1, "host", ops.Sigmoid(), x)
    return x


@pytest.mark.parametrize(
    ("options", "kept"),
    [({}, 2), ({"placement": {0: "queued"}}, 3), ({"strict": True}, 7)],
)
def test_islands_that_cost_more_than_they_save_are_dropped(options, kept):
    host = Mock("host", fuse=True)
    session, device = on_device(layers, (ops.Sigmoid,), [host], (64, 512), **options)
    assert device.take("partition") == (kept,)
    if kept < 7:
        assert "more on transfers" in session.explain().operators[2].declined["queued"]


def test_a_named_device_keeps_its_largest_partition():
    session, _ = on_device(declines=(ops.Neg,))
    assert session.explain().counts == {"queued": 1, "builtin": 1}


@pytest.mark.parametrize(
    ("scheduler", "device_ns", "chosen"),
    [
        ("preference", 1, "host"),
        ("cost", None, "host"),
        ("cost", 1e9, "host"),
        ("cost", 1, "queued"),
    ],
)
def test_an_opt_in_backend_needs_timings_that_favour_it(tmp_path, scheduler, device_ns, chosen):
    backend, timings = Queued(), Timings()
    backend.capabilities = replace(backend.capabilities, simulated=False, opt_in=True)
    backend.priority = 9
    for key in ("Tanh/float32", "Neg/float32"):
        timings.record("host", key, 1000, 1e6)
        if device_ns:
            timings.record("queued", key, 1000, device_ns)
    (path := tmp_path / "timings.json").write_bytes(timings.to_bytes())
    model = Model(chain, x=(3, 4))
    session = load(model, backend, Mock("host"), scheduler=scheduler, timings=path)
    check(session)
    assert session.explain().counts == {chosen: 2}
    assert ("queued" in session.backends) == (scheduler == "cost" and bool(device_ns))


def test_one_sessions_output_feeds_another_on_the_device():
    first, device = on_device()
    second = load(Model(chain, x=("n", 4)), Queued(device=device), backends=["queued"])
    device.take()
    (between,) = first.run(X, on_device=True).values()
    first.run(2 * X, on_device=["y0"])
    (result,) = second.run({"x": between}).values()
    assert device.take("upload", "download") == (2, 1)
    np.testing.assert_allclose(result, np.tanh(np.tanh(X)), 1e-6)
    for elsewhere in (on_device()[0], load(Model(chain, x=("n", 4)))):
        np.testing.assert_array_equal(elsewhere.run(between)["y0"], result)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(between)), first.run(X)["y0"])


@pytest.mark.parametrize("names", [["y"], "y0", 1])
def test_on_device_must_name_outputs(names):
    with pytest.raises(InputError, match="output"):
        on_device()[0].run(X, on_device=names)
