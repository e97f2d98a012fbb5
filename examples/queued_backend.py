"""A backend for an asynchronous device. A thread stands in for the device and its queue."""

import time
from concurrent import futures
from functools import cache, partial
from os import getpid

import numpy as np

from nnweave import backend, hookimpl
from nnweave.ir import Node, Value
from nnweave_builtin.kernels import evaluate, has_kernel


class Event(backend.IEvent):
    def __init__(self, future):
        self.future = future

    def is_done(self):
        if is_done := self.future.done():
            self.future.result()  # raises if the work failed
        return is_done

    def wait(self, seconds):
        futures.wait([self.future], seconds)

    def steps(self):
        return self.future.result()


class Device(backend.IDevice):
    id = "queued"

    def __init__(self):
        self.queue = futures.ThreadPoolExecutor(1)

    def allocate(self, size):
        return bytearray(size)

    def upload(self, source, target):
        return self.submit([("upload", (), partial(np.copyto, view(target), source))])

    def download(self, source, target):
        return self.submit([("download", (), partial(np.copyto, target, view(source)))])

    def copy(self, source, target):
        return self.submit([("copy", (), partial(np.copyto, view(target), view(source)))])

    def submit(self, commands):
        """Each command is a name, the operators that it computes, and a function."""
        return Event(self.queue.submit(lambda: [self.run(*command) for command in commands]))

    def run(self, name, origins, function):
        start = time.perf_counter_ns()
        function()
        duration = time.perf_counter_ns() - start
        return backend.StepProfile(name, origins, start, duration, lane="simulated device")


def view(tensor):
    """The tensor's memory, which only the device's thread may touch."""
    return np.ndarray(tensor.shape, tensor.dtype, tensor.buffer, tensor.offset)


class Workload(backend.IWorkload):
    """A whole partition. It keeps no graph and no host weights, so it can be cached."""

    def __init__(self, part, device):
        self.device = device
        number = {value: position for position, value in enumerate(part.values())}
        self.inputs = [number[value] for value in part.inputs]
        self.outputs = [number[value] for value in part.outputs]
        self.weights = {number[v]: device.tensor(v.data) for v in number if v.data is not None}
        self.kernels = [
            (detached(node), [number[x] for x in node.inputs], [number[y] for y in node.outputs])
            for node in part.nodes
        ]

    def bind(self, sizes):
        return Executable(self, sizes)


def detached(node):
    copy = Node(node.op, [Value(x.type) for x in node.inputs], [y.type for y in node.outputs])
    copy.origins = node.origins
    return copy


class Executable(backend.IDeviceExecutable):
    def __init__(self, workload, sizes):
        self.workload, self.sizes = workload, sizes

    def attach(self, inputs, outputs, scratch):
        work = self.workload
        tensors = work.weights | dict(zip(work.inputs, inputs, strict=True))
        arrays = {number: view(tensor) for number, tensor in tensors.items()}
        results = dict(zip(work.outputs, map(view, outputs), strict=True))
        commands = [
            (node.op.kind, node.origins, partial(self.compute, node, xs, ys, arrays, results))
            for node, xs, ys in work.kernels
        ]
        return lambda profile: work.device.submit(commands)

    def compute(self, node, xs, ys, arrays, results):
        computed = evaluate(node, [arrays[x] for x in xs], node.op.resolved(self.sizes))
        for y, array in zip(ys, computed, strict=True):
            arrays[y] = array
            if y in results:
                results[y][...] = array


@cache
def device_of(process):
    """One for each process, so that all its sessions can pass tensors to each other."""
    return Device()


class Backend(backend.IBackend, backend.ILayerSupport):
    id = "queued"
    capabilities = backend.BackendCapabilities(
        dynamic_shapes=True, concurrent_runs=True, non_constant_weights=True, simulated=True
    )

    def layer_support(self, context):
        return self

    def check(self, node):
        has_objects = any(value.dtype.hasobject for value in (*node.inputs, *node.outputs))
        if has_objects or node.op.binds or not node.op.pure or not has_kernel(node.op):
            return backend.Refusal(f"has no kernel for {node.op.kind}")
        return None

    def create_model_context(self, context):
        return device_of(getpid())

    def handle_factories(self, context):
        return [context.state]

    def optimize_subgraph(self, part, context):
        return backend.OptimizationViews.whole(Workload(part, context.state))

    def cache_key(self, context):
        return ""


@hookimpl
def nnweave_backends():
    return [Backend()]
