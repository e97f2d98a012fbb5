"""The conformance kit passes the builtin backend and a sound toy, and fails faulty ones."""

import ctypes
import itertools
import queue
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest

from nnweave import hookimpl, ops
from nnweave.backend import (
    BackendCapabilities,
    IBackend,
    IExecutable,
    ILayerSupport,
    IWorkload,
    IWorkloadFactory,
    Refusal,
)
from nnweave.testing import BackendConformance, Rig
from nnweave_builtin.kernels import evaluate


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
        is_known = isinstance(node.op, ops.Add | ops.Maximum | ops.Gather)
        return None if is_known and self.accepts(node) else Refusal("not for a toy")

    def create_workload(self, node):
        return ToyWork(node, self.fault)


class ToyWork(IWorkload, IExecutable):
    scratch_bytes = 64

    def __init__(self, node, fault):
        self.node, self.fault = node, fault

    def bind(self, sizes):
        return self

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


FAULTS = {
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
    with pytest.raises((AssertionError, pytest.fail.Exception), match=complaint):
        test(TestToy(), Rig("toy", [backend]))
