"""The example of an asynchronous backend, with a device that tests can watch, slow and break."""

import threading
from collections import Counter

from examples import queued_backend
from nnweave.backend import Refusal


class Event(queued_backend.Event):
    def __init__(self, future, device):
        super().__init__(future)
        self.device, self.was_awaited = device, False

    def wait(self, seconds):
        if not self.was_awaited:
            self.was_awaited = True
            self.device.counts["wait"] += 1
        self.device.start()
        super().wait(seconds)


class Device(queued_backend.Device):
    """It starts no work until the host waits, which shows all that the host does too early.

    `before(name)` runs on the device ahead of each command.
    """

    def __init__(self):
        super().__init__()
        self.counts, self.moved_bytes, self.before = Counter(), 0, lambda name: None
        self.gates = []

    def start(self):
        while self.gates:
            self.gates.pop().set()

    def allocate(self, size):
        assert 0 < size <= self.max_buffer_bytes
        self.counts["allocate"] += 1
        return bytearray(b"\xab" * size)

    def upload(self, source, target):
        self.moved_bytes += source.nbytes
        return super().upload(source, target)

    def download(self, source, target):
        self.moved_bytes += target.nbytes
        return super().download(source, target)

    def submit(self, commands):
        self.counts.update(name for name, *_ in commands)
        gate = threading.Event()
        # The timeout only lets abandoned work end.
        self.queue.submit(gate.wait, 2)
        self.gates.append(gate)
        return Event(super().submit(commands).future, self)

    def run(self, name, origins, function):
        self.before(name)
        return super().run(name, origins, function)

    def take(self, *names):
        """These counts since the last call."""
        counts, self.counts, self.moved_bytes = self.counts, Counter(), 0
        return tuple(counts[name] for name in names)


class Executable(queued_backend.Executable):
    def attach(self, inputs, outputs, scratch):
        self.workload.device.counts["attach"] += 1
        return super().attach(inputs, outputs, scratch)


class Workload(queued_backend.Workload):
    def bind(self, sizes):
        return Executable(self, sizes)

    def close(self):
        self.device.counts["close"] += 1


class Queued(queued_backend.Backend):
    def __init__(self, declines=(), device=None):
        self.declines, self.device = declines, device or Device()

    def check(self, node):
        return Refusal("declines it") if isinstance(node.op, self.declines) else super().check(node)

    def create_model_context(self, context):
        return self.device

    def optimize_subgraph(self, part, context):
        self.device.counts["partition"] += 1
        return queued_backend.backend.OptimizationViews.whole(Workload(part, self.device))
