"""Small quantized models and programs, and a simulator whose devices a test can steer."""

from functools import cache

import numpy as np

import nnweave
from nnweave import ops
from nnweave.ir import Builder, Origin, Quantization, TensorType, symbol
from nnweave.testing import interpret
from nnweave_trix.compiler import compile_model
from nnweave_trix.driver import HostAllowance
from nnweave_trix.options import TrixOptions
from nnweave_trix.simulator.driver import SimulatedDevice, Simulator

WIDTH = 8
STEP = Quantization.of(0.05, 3)


@cache
def runtime():
    return nnweave.Runtime()


def host():
    return HostAllowance(cache_dir=runtime().config.cache_dir)


def build(function, *shapes, dtype="int8"):
    """The graph of `function(b, *inputs)`, on quantized inputs. A string is a dynamic dimension."""
    b = Builder(runtime().evaluate)
    dims = [tuple(symbol(d) if isinstance(d, str) else d for d in shape) for shape in shapes]
    results = function(b, *(b.input(TensorType(np.dtype(dtype), shape, STEP)) for shape in dims))
    return b.finish(results if isinstance(results, list) else [results])


def dense(b, x, seed=0, channels=WIDTH):
    weights = np.random.default_rng(seed).integers(-127, 128, (channels, x.shape[-1]))
    with b.source(Origin(len(b.graph.nodes), "DENSE")):
        weights = b.constant(weights, "int8", Quantization.of(0.002))
        return b.add(
            ops.FullyConnected(quant=STEP), x, weights, b.constant([seed] * channels, "i4")
        )


def program_of(graph):
    inputs = tuple(f"x{position}" for position in range(len(graph.inputs)))
    outputs = tuple(f"y{position}" for position in range(len(graph.outputs)))
    return compile_model(nnweave.ImportedGraph(graph, inputs, outputs), TrixOptions())


class Pair:
    """A program of two inputs and two outputs, and its right answers."""

    def __init__(self, seed=0):
        def function(b, x, y):
            return [dense(b, x, seed), b.add(ops.Add(quant=STEP), dense(b, x, seed + 100), y)]

        self.graph = build(function, ("n", WIDTH), ("n", WIDTH))
        self.program = program_of(self.graph)

    def expected(self, inputs):
        return interpret(self.graph, inputs, runtime().evaluate)


def random_bytes(*shape, seed=0):
    return np.random.default_rng(seed).integers(-128, 128, shape, dtype=np.int8)


def buffers(samples, seed=0):
    """Inputs for a `Pair`, and outputs of zeros."""
    return list(random_bytes(2, samples, WIDTH, seed=seed)), [*np.zeros((2, samples, WIDTH), "i1")]


class SteeredDevice(SimulatedDevice):
    def __init__(self, driver, index):
        super().__init__(driver, index)
        self.driver, self.index, self.is_closed = driver, index, False

    def submit_request(self, request):
        return self.driver.submit(self, request, super().submit_request)

    def close(self):
        self.left_at_close = len(self.models) + len(self.requests)
        self.is_closed = True
        super().close()


class Steered(Simulator):
    """`submit(device, request, proceed)` takes the place of each device's `submit_request`."""

    def __init__(self, submit=lambda device, request, proceed: proceed(request), **options):
        super().__init__(TrixOptions(**options))
        self.submit, self.opened = submit, []

    def open(self, index):
        self.opened.append(SteeredDevice(self, index))
        return self.opened[-1]


def from_options(options):
    """An entry point for a driver of two devices that report no counters."""

    def submit(device, request, proceed):
        proceed(request)
        return ()

    from_options.latest = Steered(submit, devices=2)
    return from_options.latest
