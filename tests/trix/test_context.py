"""DevContext: registration, batches, errors, deadlines and closing."""

import itertools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nnweave.errors import BackendUnavailable, ExecutionError, InputError
from nnweave_trix.context import MAX_REQUEST_SAMPLES, DevContext
from nnweave_trix.program import read_header
from tests.trix import stress
from tests.trix.support import Pair, Steered, buffers, host

PAIR = Pair()


def run(context, model, samples, pair=PAIR):
    inputs, outputs = buffers(samples)
    requests = context.request_run(model, inputs, outputs)
    np.testing.assert_array_equal(outputs, pair.expected(inputs))
    return requests


def test_no_device():
    with pytest.raises(BackendUnavailable, match="no device"):
        DevContext(Steered(devices=0))


def test_a_device_that_will_not_open_closes_the_earlier_ones():
    class Failing(Steered):
        def open(self, index):
            if index == 2:
                raise OSError("it is busy")
            return super().open(index)

    with pytest.raises(BackendUnavailable, match="device 2: it is busy"):
        DevContext(driver := Failing())
    assert [device.is_closed for device in driver.opened] == [True, True]


def test_registration_is_all_or_nothing():
    driver = Steered(registration_failure_rate=1, faulty_devices=[2])
    with DevContext(driver) as context:
        with pytest.raises(ExecutionError, match="device 2 cannot load"):
            context.register_model(PAIR.program, host())
        assert not any(device.models for device in driver.opened)


def test_each_device_has_its_own_memory():
    with DevContext(Steered(dram_bytes=2 * read_header(PAIR.program).dram_bytes)) as context:
        first, _ = (context.register_model(PAIR.program, host()) for _ in range(2))
        with pytest.raises(ExecutionError, match="DRAM, but 0 are free"):
            context.register_model(PAIR.program, host())
        context.unregister_model(first)
        run(context, context.register_model(PAIR.program, host()), 4)


def test_models_whose_ids_differ_between_devices_stay_apart():
    pairs, driver = [Pair(seed) for seed in range(3)], Steered()
    with DevContext(driver) as context:
        models = []
        for pair in pairs:
            models.append(context.register_model(pair.program, host()))
            run(context, models[-1], 1, pair)
        assert driver.opened[0].models.keys() != driver.opened[1].models.keys()
        context.unregister_model(models[1])
        for position in 0, 2:
            run(context, models[position], 4, pairs[position])
        with pytest.raises(ExecutionError, match="no model is registered"):
            run(context, models[1], 1)


@pytest.mark.parametrize(
    ("samples", "shares"),
    [(1, [1]), (3, [1, 1, 1]), (32, [8] * 4), (6, [1, 2, 1, 2]), (320, [MAX_REQUEST_SAMPLES] * 5)],
)
def test_a_batch_is_cut_among_the_devices(samples, shares):
    with DevContext(Steered()) as context:
        requests = run(context, context.register_model(PAIR.program, host()), samples)
    assert [request.samples for request in requests] == shares
    assert len({request.device for request in requests}) == min(samples, 4)


def test_buffers_that_do_not_fit():
    (x, y), outputs = buffers(4)
    with DevContext(Steered()) as context:
        model = context.register_model(PAIR.program, host())
        for inputs, message in [
            ([x], "has 2 inputs, but 1 were given"),
            ([x, y.ravel()[1:]], r"input 1 must hold a whole number of int8\[1, 8\]"),
            ([x, y.view("uint8")], "but is uint8"),
            ([x, y[:2]], r"one number of samples, but hold \[2, 4\]"),
        ]:
            with pytest.raises(InputError, match=message):
                context.request_run(model, inputs, outputs)
        assert context.request_run(model, *buffers(0)) == []


def test_single_requests_go_to_whichever_device_is_free():
    together = threading.Barrier(4, timeout=30)

    def submit(device, request, proceed):
        together.wait()
        return proceed(request)

    with DevContext(Steered(submit)) as context, ThreadPoolExecutor(4) as pool:
        model = context.register_model(PAIR.program, host())
        results = pool.map(lambda _: run(context, model, 1), range(4))
        assert {request.device for (request,) in results} == {0, 1, 2, 3}


def test_an_error_fails_only_its_request():
    driver = Steered(error_rate=1, faulty_devices=[1, 3])
    with DevContext(driver) as context:
        model, (inputs, outputs) = context.register_model(PAIR.program, host()), buffers(4)
        run(context, model, 1)
        with pytest.raises(ExecutionError, match=r"^device 1: an injected.*; device 3: an inj"):
            context.request_run(model, inputs, outputs)
        assert not np.any(outputs)
        assert context.in_service == [0, 1, 2, 3]
        assert not any(device.requests for device in driver.opened)


def test_a_late_request_cannot_write_and_its_device_is_out():
    wake, written = threading.Event(), threading.Event()

    def submit(device, request, proceed):
        if device.index == 1:
            wake.wait()
        layers = proceed(request)
        if device.index == 1:
            written.set()
        return layers

    with DevContext(Steered(submit), deadline=0.5) as context:
        model, (inputs, outputs) = context.register_model(PAIR.program, host()), buffers(4)
        with pytest.raises(ExecutionError, match="device 1 passed the deadline"):
            context.request_run(model, inputs, outputs)
        wake.set()
        assert written.wait(30)
        assert not np.any(outputs)
        assert context.in_service == [0, 2, 3]
        for usable in model, context.register_model(PAIR.program, host()):
            assert {request.device for request in run(context, usable, 6)} == {0, 2, 3}


def test_with_every_device_out_nothing_waits():
    before = set(threading.enumerate())
    with DevContext(Steered(devices=1, hang_rate=1), deadline=0.05) as context:
        model = context.register_model(PAIR.program, host())
        with pytest.raises(ExecutionError, match=r"deadline.*; no device is left in service"):
            run(context, model, 2 * MAX_REQUEST_SAMPLES)
        with pytest.raises(ExecutionError, match="no device"):
            context.register_model(PAIR.program, host())
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("ending", ["close", "unregister"])
def test_a_running_request_ends_before_its_model_goes(ending):
    started, wake = threading.Event(), threading.Event()

    def submit(device, request, proceed):
        started.set()
        wake.wait()
        assert device.models
        return proceed(request)

    with DevContext(driver := Steered(submit)) as context, ThreadPoolExecutor(1) as pool:
        model = context.register_model(PAIR.program, host())
        running = pool.submit(run, context, model, 1)
        assert started.wait(30)
        threading.Timer(0.05, wake.set).start()
        context.close() if ending == "close" else context.unregister_model(model)
        running.result()
        with pytest.raises(ExecutionError):
            run(context, model, 1)
    assert [device.left_at_close for device in driver.opened] == [0] * 4


def test_a_failure_to_unregister_is_reported_after_the_other_devices():
    with DevContext(driver := Steered()) as context:
        model = context.register_model(PAIR.program, host())
        driver.opened[0].models.clear()
        with pytest.raises(ExecutionError):
            context.unregister_model(model)
        assert not any(device.models for device in driver.opened)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_workers_of_its_own():
    with DevContext(Steered(), deadline=20) as context:
        run(context, model := context.register_model(PAIR.program, host()), 4)
        if not (child := os.fork()):
            try:
                run(context, model, 4)
                context.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0


def test_threads_under_faults():
    outcomes = stress.one_round(seed=0, requests=400, hang_rate=0.01)
    assert {"right", "failed by its own injected error", "passed the deadline"} <= set(outcomes)


def test_ctrl_c_at_any_moment_loses_no_device():
    def interrupt_after(calls):
        """Python raises KeyboardInterrupt as a function starts, or once a C function returns."""

        def count(frame, event, _):
            if event in ("call", "c_return") and next(events) == calls:
                raise KeyboardInterrupt

        events = itertools.count()
        sys.setprofile(count)

    with DevContext(Steered(devices=2), deadline=5) as context:
        model, (inputs, outputs) = context.register_model(PAIR.program, host()), buffers(2)
        run(context, model, 2)
        for calls in itertools.count():
            try:
                interrupt_after(calls)
                context.request_run(model, inputs, outputs)
                sys.setprofile(None)
                break
            except KeyboardInterrupt:
                run(context, model, 2)
        context.unregister_model(model)
        assert calls > 50
        assert context.in_service == [0, 1]
