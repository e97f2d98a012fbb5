"""The kit passes the example of an asynchronous backend, and rejects faults in its device."""

import functools
import os
import sys
import threading
import time
from concurrent import futures
from dataclasses import replace
from typing import ClassVar

import pytest

from examples import queued_backend
from examples.queued_backend import Backend, Device, Event, Executable, Workload
from nnweave import ops
from nnweave.backend import OptimizationViews
from nnweave.testing import BackendConformance, Rig
from tests.support.mocks import plugin


class TestQueued(BackendConformance):
    backend = "queued"
    plugins = (queued_backend,)
    must_accept: ClassVar = {ops.Add: ["float32", "int8"], ops.FullyConnected: ["float32"]}
    operators = (ops.Add, ops.Concat, ops.Reshape, ops.If, ops.While, ops.Scan, ops.NonZero)
    dtypes = ("float32", "int8", "bool")
    networks = 3


class Faulty(Backend):
    def __init__(self, device=Device, executable=Executable, key=os.getpid):
        self.workload = type("Work", (Workload,), {"bind": lambda *args: executable(*args)})
        self.device_of, self.key = functools.cache(lambda key: device()), key

    def create_model_context(self, context):
        return self.device_of(self.key())

    def optimize_subgraph(self, part, context):
        return OptimizationViews.whole(self.workload(part, context.state))


class IgnoresOffsets(Device):
    def copy(self, source, target):
        return super().copy(source, replace(target, offset=target.offset // 4 * 4))


class CopiesInAnotherQueue(Device):
    """Its copies between tensors come after the next transfer."""

    def copy(self, source, target):
        self.late = functools.partial(super().copy, source, target)
        return self.submit([])

    def download(self, source, target):
        event = super().download(source, target)
        vars(self).pop("late", int)()
        return event


class SignalsEarly(Device):
    def download(self, source, target):
        if target.nbytes < 1 << 20:
            return super().download(source, target)
        event = self.submit([("delay", (), lambda: None)])
        self.queue.submit(time.sleep, 0.05)
        super().download(source, target)
        return event


class BlockingEvent(Event):
    def wait(self, seconds):
        self.gate.set()
        futures.wait([self.future])


class Blocks(Device):
    gate = threading.Event()

    def copy(self, source, target):
        if self.gate.is_set():
            self.gate = threading.Event()
        event = BlockingEvent(self.queue.submit(self.gate.wait, 10))
        event.gate = self.gate
        return event


class HasItsOwnClock(Device):
    def run(self, *command):
        step = super().run(*command)
        return step._replace(start_ns=step.start_ns - (1 << 32))


class SharesItsKernels(Executable):
    """As one kernel object does whose arguments each `attach` sets."""

    def attach(self, inputs, outputs, scratch):
        self.submit = super().attach(inputs, outputs, scratch)
        return lambda profile: self.submit(profile)


class UsesItsParentsThreads(Device):
    def __init__(self, queue=futures.ThreadPoolExecutor(1)):  # noqa: B008
        self.queue = queue


FAULTS = {
    "rounds offsets": (Faulty(IgnoresOffsets), "transfers_keep_to_their_tensors", "missed"),
    "has two queues": (Faulty(CopiesInAnotherQueue), "the_queue_keeps_its_order", "in order"),
    "signals early": (Faulty(SignalsEarly), "the_queue_keeps_its_order", "came before"),
    "waits without end": (Faulty(Blocks), "a_wait_can_end_before_the_work", "always lasted"),
    "has its own clock": (Faulty(HasItsOwnClock), "profile", "perf_counter"),
    "shares its kernels": (Faulty(executable=SharesItsKernels), "interleaved_runs", "Not equal"),
    "opens a device for each load": (
        Faulty(key=object),
        "tensors_stay_on_the_device",
        "two objects",
    ),
    "hangs after a fork": (Faulty(UsesItsParentsThreads), "a_forked_child_never_hangs", "hung"),
}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_device_fails(fault):
    backend, test, complaint = FAULTS[fault]
    if "fork" in fault and sys.platform != "linux":
        pytest.skip("it forks")
    kit = TestQueued()
    kit.plugins, kit.patience = [plugin(backends=[backend])], 1
    with pytest.raises(AssertionError, match=complaint):
        getattr(kit, f"test_{test}")(Rig("queued", kit.plugins))
