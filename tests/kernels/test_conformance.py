"""The conformance kit passes the builtin backend and a sound toy, and fails faulty ones."""

import contextlib
import copy
import ctypes
import itertools
import queue
import threading
import time
from types import SimpleNamespace
from typing import ClassVar
from unittest import mock

import numpy as np
import pytest

from nnweave import hookimpl, integer, ops
from nnweave.backend import (
    BackendCapabilities,
    IBackend,
    IExecutable,
    ILayerSupport,
    IWorkload,
    IWorkloadFactory,
    OptimizationViews,
    Refusal,
    StepProfile,
)
from nnweave.errors import Error
from nnweave.testing import RECIPES, BackendConformance, Rig
from nnweave_builtin.kernels import evaluate

ROUNDING = (
    *(ops.Add, ops.Sub, ops.Mul, ops.Quantize, ops.Conv2D, ops.ConvTranspose2D, ops.FullyConnected),
    *(ops.MatMul, ops.AveragePool2D, ops.ReduceMean, ops.ReduceSum),
)


class TestBuiltin(BackendConformance):
    backend = "builtin"
    must_accept: ClassVar = {ops.Conv2D: ["float32", "int8"], ops.Gather: ["int64"]}
    dtypes = ("float32", "int8", "int32", "bool")


class Toy(IBackend, ILayerSupport, IWorkloadFactory):
    """Runs a few operators on the reference kernels, then lets `fault` have its way."""

    id = "toy"
    capabilities = BackendCapabilities(dynamic_shapes=True, concurrent_runs=True)

    def __init__(self, fault=None, accepts=lambda node: True):
        self.fault, self.accepts = fault, accepts

    @hookimpl
    def nnweave_backends(self):
        return [self]

    def layer_support(self, context):
        return self

    def workload_factory(self, context):
        return self

    def check(self, node):
        is_known = isinstance(node.op, (*ROUNDING, ops.Maximum, ops.Gather))
        return None if is_known and self.accepts(node) else Refusal("not for a toy")

    def create_workload(self, node):
        return ToyWork(node, self.fault)


class ToyWork(IWorkload, IExecutable):
    scratch_bytes = 64

    def __init__(self, node, fault):
        self.node, self.fault = node, fault

    def bind(self, sizes):
        (node := copy.copy(self.node)).op = self.node.op.resolved(sizes)
        return type(self)(node, self.fault)

    def execute(self, inputs, outputs, scratch):
        work = SimpleNamespace(node=self.node, inputs=inputs, output=outputs[0], scratch=scratch)
        if not (self.fault and self.fault(work)):
            outputs[0][...] = evaluate(self.node, inputs)[0]


class TestToy(BackendConformance):
    backend = "toy"
    plugins = (Toy(),)
    must_accept: ClassVar = {ops.Add: ["float32", "int8"]}
    operators = (ops.Add, ops.Maximum, ops.Gather)
    dtypes = ("float32", "int8")
    rounds = 3
    networks = 2


def spoiled(change):
    def fault(work):
        work.output[...] = change(evaluate(work.node, work.inputs)[0], work)
        return True

    return fault


def one_step_off(result, work):
    return result ^ (result == 7) if result.dtype == np.int8 else result


def drops_the_tail(result, work):
    kept = np.arange(result.size).reshape(result.shape) < result.size // 8 * 8
    return np.where(kept, result, np.zeros_like(result))


def reads_stale_scratch(result, work):
    return result + 0 * work.scratch.view(np.float32)[0] if result.dtype.kind == "f" else result


def overwrites_its_input(result, work):
    ctypes.memset(work.inputs[0].ctypes.data, 1, min(work.inputs[0].nbytes, 1))
    return result


def overruns_scratch(work):
    ctypes.memset(work.scratch.ctypes.data, 0, work.scratch.size + 256)


def clamps_indices(work):
    if isinstance(work.node.op, ops.Gather):
        work.output[...] = work.inputs[0].take(work.inputs[1], work.node.op.axis, mode="clip")
        return True
    return False


def shares_a_buffer():
    """The first run is slow, and ends up with the result of a run on other inputs."""
    arrivals, later_results = itertools.count(), queue.SimpleQueue()

    def change(result, work):
        if next(arrivals):
            later_results.put(result)
            return result
        while np.array_equal(other := later_results.get(timeout=10), result):
            pass
        return other

    return spoiled(change)


def add(kit, rig):
    kit.test_operator(rig, ops.Add)


def ties(kind):
    return lambda kit, rig: kit.test_ties(rig, kind)


def fuses_the_multiply_add(result, work):
    node = work.node
    if not (isinstance(node.op, ops.Add) and node.output.quant):
        return result
    y, (a, b) = node.output.type, (value.type for value in node.inputs)
    exact = integer.centred(work.inputs[0], a).astype(np.float64) * integer.ratio(a, y)
    rounded = integer.centred(work.inputs[1], b) * integer.ratio(b, y)
    return integer.store(np.float32(exact + rounded), y)


def multiplies_by_a_reciprocal(result, work):
    (x,), y = work.inputs, work.node.output.type
    if x.dtype.kind != "f":
        return result
    return integer.store(x * (np.float32(1) / y.quant.arrays(x.ndim)[0]), y)


def averages_by_a_reciprocal(result, work):
    (x,), node = work.inputs, work.node
    sums = integer.centred(x, node.inputs[0].type).sum(node.op.axes, keepdims=True)
    factor = integer.ratio(node.inputs[0].type, node.output.type) / np.float32(x.size // sums.size)
    return integer.store(sums * factor, node.output.type)


def rounds_ties_away_from_zero(work):
    def away(steps):
        return np.where(abs(steps) % 1 == 0.5, np.trunc(steps) + np.sign(steps), np.round(steps))

    with mock.patch.object(np, "rint", away):
        work.output[...] = evaluate(work.node, work.inputs)[0]
    return True


def counts_rows_in_16_bits(result, work):
    return result[np.arange(len(result)) % (1 << 16)] if result.ndim else result


class Crowded(Toy):
    """It has room for the tensors of only so many nodes."""

    def optimize_subgraph(self, part, context):
        if len(part.nodes) > 256:
            raise OverflowError
        return OptimizationViews(untouched=part.nodes)


class Profiled(Toy):
    def __init__(self, profile):
        super().__init__()
        self.work = type("Work", (ToyWork,), {"profile": profile})

    def create_workload(self, node):
        return self.work(node, None)


def reporting(**fields):
    def profile(work, *tensors):
        work.execute(*tensors)
        return [StepProfile("step", (), time.perf_counter_ns(), 1)._replace(**fields)]

    return Profiled(profile)


def needs_the_loading_thread(result, work):
    return result if threading.current_thread() is threading.main_thread() else result + 1


FAULTS = {
    "fuses a multiply-add": (Toy(spoiled(fuses_the_multiply_add)), ties(ops.Add), "not equal"),
    "multiplies by a reciprocal": (
        Toy(spoiled(multiplies_by_a_reciprocal)),
        ties(ops.Quantize),
        "not equal",
    ),
    "averages by a reciprocal": (
        Toy(spoiled(averages_by_a_reciprocal)),
        ties(ops.ReduceMean),
        "not equal",
    ),
    **{
        f"rounds ties away from zero in {kind.__name__}": (
            Toy(rounds_ties_away_from_zero),
            ties(kind),
            "not equal",
        )
        for kind in ROUNDING
    },
    "counts rows in 16 bits": (
        Toy(spoiled(counts_rows_in_16_bits)),
        TestToy.test_large_grids,
        "Not equal",
    ),
    "fails on a long partition": (Crowded(), TestToy.test_a_long_partition, "failed to prepare"),
    "skips the work in a profile": (Profiled(lambda *_: ()), TestToy.test_profile, "Not equal"),
    "profiles on another clock": (
        reporting(start_ns=time.time_ns()),
        TestToy.test_profile,
        "perf_counter",
    ),
    "has an undeclared counter": (reporting(counters={"x": 1}), TestToy.test_profile, "undeclared"),
    "needs the loading thread": (
        Toy(spoiled(needs_the_loading_thread)),
        TestToy.test_parallel_workers,
        "ot equal",
    ),
    "one step off": (Toy(spoiled(one_step_off)), add, "not equal"),
    "drops the tail": (Toy(spoiled(drops_the_tail)), add, "Not equal to tolerance"),
    "loses NaN": (
        Toy(spoiled(lambda result, work: np.nan_to_num(result, posinf=np.inf, neginf=-np.inf))),
        lambda kit, rig: kit.test_operator(rig, ops.Maximum),
        "nan location",
    ),
    "reads stale scratch": (Toy(spoiled(reads_stale_scratch)), add, "nan location"),
    "overwrites its input": (Toy(spoiled(overwrites_its_input)), add, "changed an input"),
    "overruns its scratch": (Toy(overruns_scratch), add, "outside its working memory"),
    "clamps indices": (Toy(clamps_indices), TestToy.test_a_bad_index_fails_only_its_run, "RAISE"),
    "shares a buffer": (
        Toy(shares_a_buffer()),
        TestToy.test_runs_from_several_threads,
        "Not equal",
    ),
    "declines everything": (
        Toy(accepts=lambda node: False),
        TestToy.test_accepts_what_it_promises,
        "promised, but declined: not for a toy",
    ),
    "declines symbols": (
        Toy(accepts=lambda node: not node.symbols),
        TestToy.test_dynamic_shapes,
        "claims dynamic shapes",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_backend_fails(fault):
    backend, test, complaint = FAULTS[fault]
    with pytest.raises((AssertionError, Error, pytest.fail.Exception), match=complaint):
        test(TestToy(), Rig("toy", [backend]))


def test_only_operators_that_it_ran_are_counted():
    """The core folds some samples away, and turns others into operators that the backend has."""
    accepted = ops.Add, ops.Mul, ops.Maximum, ops.Gather
    kit, rig = TestToy(), Rig("toy", [Toy(accepts=lambda node: isinstance(node.op, accepted))])
    for kind, recipe in RECIPES.items():
        kit.dtypes, kit.rounds = [recipe.elements[0].dtype], 0
        with contextlib.suppress(pytest.skip.Exception):
            kit.test_operator(rig, kind)
    assert rig.coverage().startswith(f"toy runs {len(accepted)} of")
