"""Small models and backends with which the core is tested."""

import math
import time
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

import nnweave
from nnweave.backend import (
    BackendCapabilities,
    IBackend,
    IExecutable,
    ILayerSupport,
    IMemoryManager,
    IRuntimeContext,
    ITensorHandle,
    ITensorHandleFactory,
    ITensorManager,
    IWorkload,
    IWorkloadFactory,
    OptimizationViews,
    Refusal,
)
from nnweave.ir import Bindings, Origin
from nnweave.memory import Block, plan_memory
from nnweave.model import IModel, TensorSpec
from nnweave_builtin.kernels import evaluate, has_kernel

ABLE = BackendCapabilities(dynamic_shapes=True, concurrent_runs=True, non_constant_weights=True)
TAKES_COMPOSITES = replace(ABLE, composites=("Attention", "DequantizeBlocks", "Widen"))


class Model(IModel):
    """`function(b, *inputs)` gives an output or several. Inputs are shapes or `TensorSpec`s."""

    def __init__(self, function, **inputs):
        self.function, self.builds, self.outputs = function, 0, []
        self.inputs = [
            spec if isinstance(spec, TensorSpec) else TensorSpec(name, np.dtype("f4"), spec)
            for name, spec in inputs.items()
        ]

    def build(self, b, inputs):
        self.builds += 1
        results = self.function(b, *inputs)
        results = results if isinstance(results, list | tuple) else [results]
        return {f"y{position}": value for position, value in enumerate(results)}


def named(b, index, name, op, *inputs):
    """Add an operator as a file's would be added."""
    with b.source(Origin(index, op.kind.upper(), name)):
        return b.label(b.add(op, *inputs), name)


def plugin(**offers):
    """A plugin whose hooks give these answers: `plugin(backends=[...])`."""
    hooks = {f"nnweave_{kind}": _hook(answer) for kind, answer in offers.items()}
    return type("MockPlugin", (), hooks)()


def _hook(answer):
    return nnweave.hookimpl(lambda self: answer)


def runtime(*backends, **offers):
    """A runtime with builtin and these, whatever else is installed."""
    config = nnweave.RuntimeConfig(plugins=["builtin"])
    return nnweave.Runtime(
        config, [plugin(backends=backends, **offers)] if backends or offers else []
    )


def load(model, *backends, **options):
    return runtime(*backends).load(model, **options)


class Mock(IBackend, ILayerSupport, IWorkloadFactory):
    """Computes in host memory with the reference kernels, and logs what happens to it.

    With `fuse` it takes whole parts. `before(node)` runs ahead of each node.
    """

    def __init__(self, name, accepts=object, *, fuse=False, before=None, capabilities=ABLE):
        self.id, self.capabilities, self.priority = name, capabilities, 1
        self.accepts, self.fuse, self.before = accepts, fuse, before or (lambda node: None)
        self.log, self.parts, self.direct_calls = [], [], []

    def layer_support(self, context):
        return self

    def workload_factory(self, context):
        return self

    def create_runtime_context(self, options):
        return _LoggingContext(self.log)

    def check(self, node):
        wanted = isinstance(node.op, self.accepts) and has_kernel(node.op) and not node.op.binds
        return None if wanted else Refusal(f"does not like {node.op.kind}")

    def optimize_subgraph(self, part, context):
        self.parts.append([node.op.kind for node in part.nodes])
        if self.fuse:
            return OptimizationViews.whole(Work(self, part.nodes, part.inputs, part.outputs))
        return OptimizationViews(untouched=part.nodes)

    def create_workload(self, node):
        return Work(self, [node], node.inputs, node.outputs)


def sleeping(seconds):
    return lambda node: time.sleep(seconds)


class _LoggingContext(IRuntimeContext):
    devices = ("mock 0",)

    def __init__(self, log):
        for event in ("before_load", "after_load", "before_unload", "after_unload", "close"):
            setattr(self, event, lambda *_, event=event: log.append(event))


class Work(IWorkload):
    def __init__(self, backend, nodes, inputs, outputs):
        self.graph = SimpleNamespace(nodes=list(nodes), inputs=inputs, outputs=outputs)
        self.backend = backend

    def bind(self, sizes):
        self.backend.log.append("bind")
        return _Bound(self.backend, self.graph, sizes)


class _Bound(IExecutable):
    scratch_bytes = 100

    def __init__(self, backend, graph, sizes: Bindings):
        self.backend, self.graph, self.sizes = backend, graph, sizes

    def compute(self, arrays):
        known = dict(zip(self.graph.inputs, arrays, strict=True))
        for node in self.graph.nodes:
            self.backend.before(node)
            operands = [known.get(value, value.data) for value in node.inputs]
            results = evaluate(node, operands, node.op.resolved(self.sizes))
            known.update(zip(node.outputs, results, strict=True))
        return [known[value] for value in self.graph.outputs]

    def execute(self, inputs, outputs, scratch):
        for tensor in (scratch, *outputs):  # whatever shares their memory is lost
            _storage(tensor).fill(1)
        results = self.compute([_storage(tensor) for tensor in inputs])
        for output, result in zip(outputs, results, strict=True):
            _storage(output)[...] = result

    def direct_call(self, call):
        self.backend.direct_calls.append((call.output_names, call.pinned))
        planned = [(v.dtype, self.sizes.shape(v.shape)) for v in self.graph.inputs]

        def run(*arrays, **options):
            given = [(getattr(a, "dtype", 0), getattr(a, "shape", 0)) for a in arrays + call.states]
            fits = given == planned and all((arrays[i] == v).all() for i, v in call.pinned)
            if options or not fits:
                return call.fallback(*arrays, **options)
            self.backend.log.append("direct")
            results = [np.array(result) for result in self.compute(arrays + call.states)]
            for state, result in zip(call.states, results[len(call.output_names) :], strict=True):
                state[...] = result
            return dict(zip(call.output_names, results, strict=False))

        return run


def _storage(tensor):
    return tensor.array if isinstance(tensor, Handle) else tensor


class Device(Mock):
    """A `Mock` with memory of its own, whose axes are reversed unless it `shares` with the host."""

    def __init__(self, name, accepts=object, *, shares=False, **options):
        super().__init__(name, accepts, **options)
        self.memory = DeviceMemory(name, shares, self.log)

    def handle_factories(self, context):
        return [self.memory]


class Handle(ITensorHandle):
    def __init__(self, array):
        self.array = array

    @contextmanager
    def map(self, write):
        yield self.array


class DeviceMemory(ITensorHandleFactory, ITensorManager):
    def __init__(self, name, shares, log):
        self.id, self.shares, self.log, self.requests = name, shares, log, []

    def create_tensor_manager(self):
        return self

    def exports(self, type_):
        return self.shares

    imports = exports

    def export(self, tensor):
        return tensor.array

    def import_array(self, array, type_):
        return Handle(array)

    def constant(self, value):
        return Handle(value.data)

    def plan(self, requests):
        self.requests = requests
        return _Pool(requests, "C" if self.shares else "F", self.log)

    def close(self):
        self.log.append("manager closed")


class _Pool(IMemoryManager):
    def __init__(self, requests, order, log):
        self.types, self.order, self.log = [request.type for request in requests], order, log
        sizes = [math.prod(type_.shape) * type_.dtype.itemsize for type_ in self.types]
        plan = plan_memory(
            [Block(n, r.first, r.last) for n, r in zip(sizes, requests, strict=True)]
        )
        self.offsets, self.size, self.lower_bound = plan.offsets, plan.size, plan.lower_bound

    def acquire(self):
        self.log.append("acquire")
        pool = bytearray(self.size)
        return [
            Handle(np.ndarray(type_.shape, type_.dtype, pool, offset, order=self.order))
            for type_, offset in zip(self.types, self.offsets, strict=True)
        ]

    def release(self, tensors):
        self.log.append("release")
