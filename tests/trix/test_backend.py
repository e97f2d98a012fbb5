"""trix in a session: regions, batches, lifetimes, drivers and profiles."""

import gc
import threading

import numpy as np
import pytest

import nnweave
from nnweave import ops
from nnweave.errors import BackendUnavailable, ConfigError, ExecutionError
from nnweave.testing import BackendConformance, interpret
from nnweave_builtin.observers import Profiler, Tracer
from nnweave_trix import workloads
from nnweave_trix.support import INSTRUCTIONS
from tests.support.corpus import corpus_file, manifest, model_names, sample_inputs
from tests.trix import support
from tests.trix.support import STEP, WIDTH, Pair, buffers, build, dense, random_bytes, runtime

INTEGER = [name for name in model_names() if manifest()[name]["precision"] in ("int8", "uint8")]
LARGE = ("mobilenetv2", "ssd", "person_detect", "ic_resnet8")


class TestConformance(BackendConformance):
    backend = "trix"
    must_accept = {ops.Conv2D: ["int8", "uint8", "int16"], ops.Add: ["int8"]}  # noqa: RUF012
    operators = (*INSTRUCTIONS.values(), ops.MatMul)
    dtypes = ("int8",)
    rounds, networks = 0, 1
    test_dynamic_shapes = None  # compiles for each of many sizes, so it is among the slow tests
    test_large_grids = test_a_long_partition = None  # likewise, as the simulator is slow


@pytest.mark.slow
class TestConformanceInDepth(TestConformance):
    dtypes = ("int8", "uint8", "int16")
    rounds, networks = 2, 30
    test_dynamic_shapes = BackendConformance.test_dynamic_shapes
    test_large_grids = BackendConformance.test_large_grids
    test_a_long_partition = BackendConformance.test_a_long_partition


def load(graph, on=None, observers=(), **options):
    model, options = nnweave.GraphModel(graph), {"trix": options}
    return (on or runtime()).load(
        model, backends=["trix"], backend_options=options, observers=observers
    )


def lanes(tracer):
    return {span.lane for span in tracer.spans() if span.lane.startswith("trix:")}


def check(session, graph, *inputs):
    for pair in zip(
        session.run(*inputs).values(), interpret(graph, inputs, runtime().evaluate), strict=True
    ):
        np.testing.assert_array_equal(*pair, strict=True)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.slow if n.startswith(LARGE) else ()) for n in INTEGER],
)
def test_integer_models_are_one_bulk_with_the_bits_of_cpu(name):
    path, tracer = corpus_file(name), Tracer()
    session = nnweave.load(path, backends=["trix", "cpu"], observers=[tracer], threads=1)
    on_cpu = nnweave.load(path, backends=["cpu"], threads=1)
    for turn in range(2):
        tracer.clear()
        inputs = sample_inputs(name, turn)
        np.testing.assert_equal(session.run(*inputs), on_cpu.run(*inputs))
    jobs = [span.details["backend"] for span in tracer.spans() if span.category == "job"]
    assert jobs.count("trix") == 1
    for operator in session.explain().operators:
        assert operator.backends in (("trix",), ()) or "Detection" in operator.origin.kind


def constant(b, *shape):
    return b.constant(random_bytes(*shape), quant=STEP)


ALONG_OR_ACROSS = {
    "mean": lambda b, x, axis: b.add(ops.ReduceMean((axis,), STEP), x),
    "softmax": lambda b, x, axis: b.add(ops.Softmax(axis, quant=STEP), x),
    "concat": lambda b, x, axis: b.add(ops.Concat(axis), x, dense(b, x)),
    "transpose": lambda b, x, axis: b.add(ops.Transpose((0, 2, 1) if axis else (1, 0, 2)), x),
    "pad": lambda b, x, axis: b.add(ops.Pad(tuple((int(a == axis), 0) for a in range(3))), x),
    "flip": lambda b, x, axis: b.add(
        ops.Slice((0, 3, 0), x.shape, (1, -1, 1))
        if axis
        else ops.Slice((x.shape[0] - 1, 0, 0), x.shape, (-1, 1, 1)),
        x,
    ),
    "add a constant": lambda b, x, axis: b.add(
        ops.Add(quant=STEP), x, constant(b, 4, 1) if axis else constant(b, 4, 1, 1)
    ),
    "reshape": lambda b, x, axis: dense(
        b, b.add(ops.Reshape((x.shape[0], 32) if axis else (2, x.shape[0] * 2, 8)), x)
    ),
}


@pytest.mark.parametrize("batch", [4, "n"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", ALONG_OR_ACROSS)
def test_a_batch_is_cut_only_where_samples_are_independent(name, axis, batch):
    graph = build(lambda b, x: ALONG_OR_ACROSS[name](b, x, axis), (batch, 4, WIDTH))
    session = load(graph, observers=[tracer := Tracer()])
    check(session, graph, random_bytes(4, 4, WIDTH))
    assert len(lanes(tracer)) == (4 if axis else 1)


def test_inputs_with_different_batches():
    graph = build(lambda b, *xs: [dense(b, x) for x in xs], ("n", WIDTH), ("m", WIDTH), (3, WIDTH))
    check(session := load(graph), graph, *(random_bytes(rows, WIDTH) for rows in (2, 5, 3)))
    assert all(operator.backends == ("trix",) for operator in session.explain().operators)


@pytest.mark.parametrize(
    ("device", "reason"),
    [({"dram_bytes": 400}, "400 bytes of DRAM"), ({"sram_bytes": 200}, "200 bytes of SRAM")],
)
def test_what_does_not_fit_goes_elsewhere(device, reason):
    graph = build(lambda b, x: dense(b, dense(b, dense(b, x), 1), 2, channels=64), ("n", WIDTH))
    check(session := load(graph, **device), graph, random_bytes(3, WIDTH))
    *fitting, last = session.explain().operators
    assert [operator.backends for operator in fitting] == [("trix",)] * 2
    assert reason in last.declined["trix"]


@pytest.fixture
def vendor(tmp_path, monkeypatch):
    """Installs a driver as a vendor's package would."""
    (folder := tmp_path / "vendor-1.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: vendor\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(
        "[nnweave.trix.drivers]\nvendor = tests.trix.support:from_options\nbroken = absent:Driver\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


def test_sessions_share_a_vendors_devices_and_leave_nothing(vendor):
    own, pairs, tracer = nnweave.Runtime(), [Pair(0), Pair(1)], Tracer()
    sessions = [load(pair.graph, own, [tracer], driver="vendor") for pair in pairs]
    devices = support.from_options.latest.opened
    assert [len(device.models) for device in devices] == [2, 2]
    sessions.pop().close()
    assert [len(device.models) for device in devices] == [1, 1]
    check(sessions[0], pairs[0].graph, *buffers(2)[0])
    assert lanes(tracer) == {"trix:0", "trix:1"}
    del own, sessions
    gc.collect()
    assert [(device.is_closed, device.left_at_close) for device in devices] == [(True, 0)] * 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"driver": "vendr"}, ConfigError, 'did you mean "vendor"'),
        ({"driver": "broken"}, BackendUnavailable, "No module named 'absent'"),
        ({"devices": 0}, BackendUnavailable, "no device"),
        ({"mac_rows": 0}, ConfigError, "mac_rows"),
        ({"registration_failure_rate": 1}, ExecutionError, "device 0 cannot load"),
    ],
)
def test_failures_to_start(vendor, options, error, message):
    with pytest.raises(error, match=message):
        load(Pair().graph, **options)


def test_the_users_settings_do_not_reach_the_simulators_own_session(monkeypatch):
    monkeypatch.setenv("NNWEAVE_BACKENDS", "trix")
    monkeypatch.setenv("NNWEAVE_FLOAT_IO", "1")
    graph = Pair(7).graph
    check(nnweave.load(nnweave.GraphModel(graph), float_io=False), graph, *buffers(2)[0])


def test_a_warm_load_compiles_nothing(monkeypatch):
    path, inputs = corpus_file(name := "hello_world_int8.tflite"), sample_inputs(name)
    cold = nnweave.load(path, backends=["trix"]).run(*inputs)
    monkeypatch.delattr(workloads, "compile_regions")
    np.testing.assert_equal(nnweave.load(path, backends=["trix"]).run(*inputs), cold)


def test_counters_add_up_over_devices():
    graph = build(lambda b, x: dense(b, x, channels=32), ("n", 64))
    load(graph, observers=[profiler := Profiler()]).run(random_bytes(8, 64))
    (row,) = profiler.rows()
    traffic = 64 + 32 * (64 + 4) + 32  # input, weights and biases, output
    cycles = traffic // 4 + 100  # 0.4 GB/s at 100 MHz, and one tile
    assert row.counters == {
        "est. cycles": 8 * cycles,
        "est. DRAM": 8 * traffic,
        "est. MAC use": pytest.approx(100 * 64 * 32 / (256 * cycles)),
        "est. memory-bound": 1,
    }


def test_a_timeout_ends_the_wait_and_drops_the_rest_of_the_batch(vendor):
    session, wake, served = (
        load(Pair().graph, nnweave.Runtime(), driver="vendor"),
        threading.Event(),
        [],
    )
    driver = support.from_options.latest

    def submit(device, request, proceed):
        served.append(device.requests[request].inputs[0])
        wake.wait(60)
        return proceed(request)

    driver.submit, inputs = submit, buffers(1000)[0]
    with pytest.raises(ExecutionError, match="timeout"):
        session.run(*inputs, timeout=0.3)
    session.close()
    del session
    gc.collect()  # which must not wait for the devices
    assert not any(device.is_closed for device in driver.opened)
    wake.set()
    for thread in threading.enumerate():
        if thread.name == "trix release":
            thread.join()
    assert [(device.is_closed, device.left_at_close) for device in driver.opened] == [(True, 0)] * 2
    assert len(served) == 2
    assert not np.shares_memory(served[0], inputs[0])
