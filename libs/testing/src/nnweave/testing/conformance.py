"""The tests that a backend inherits."""

import gc
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from nnweave import ops
from nnweave.backend.memory import MemorySource
from nnweave.errors import ExecutionError
from nnweave.ir import Array, Operator
from nnweave.testing.allocator import CheckingAllocator
from nnweave.testing.device_checks import DeviceChecks
from nnweave.testing.draft import Element, Flavour, Sample
from nnweave.testing.rig import Rig
from nnweave.testing.run_checks import RunChecks
from nnweave.testing.samples import operator_sample, operator_samples, random_graph

_INDEXING = (ops.Gather, ops.GatherElements, ops.GatherND, ops.ScatterElements, ops.ScatterND)
_ROUNDING = (
    *(ops.Quantize, ops.Round, ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Maximum, ops.LeakyRelu),
    *(ops.Conv2D, ops.ConvTranspose2D, ops.FullyConnected, ops.MatMul, ops.AveragePool2D),
    *(ops.Resize2D, ops.ReduceMean, ops.ReduceSum),
)
_TIE_TURNS: dict[Flavour, int] = {"ties": 2, "near ties": 3}
_LONG_PARTITION = 300


class BackendConformance(RunChecks, DeviceChecks):
    """Inherit from this in a test module, and set `backend` and `must_accept`.

    Whatever the backend accepts is compared with the reference kernels, and each capability that
    it claims is tried. The run ends with the backend's coverage by operator.
    """

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        rounding = [kind for kind in self.operators if kind in _ROUNDING]
        for name, kinds in (("kind", self.operators), ("rounding", rounding)):
            if name in metafunc.fixturenames:
                metafunc.parametrize(name, kinds, ids=lambda kind: kind.__name__)

    def test_accepts_what_it_promises(self, rig: Rig) -> None:
        assert any(self.must_accept.values()), "must_accept names no operator and type"
        for sample in self._promised(rig):
            refusal = rig.check(sample)
            assert refusal is None, f"{sample.name} is promised, but declined: {refusal}"

    def test_operator(self, rig: Rig, kind: type[Operator]) -> None:
        refusals = [
            rig.score(kind, element, sample)
            for element in self._elements(kind)
            for sample in operator_samples(kind, element, rig.runtime.evaluate, self.rounds)
        ]
        if None not in refusals:
            pytest.skip(f"declined: {refusals[0]}" if refusals else "it takes none of the types")

    def test_ties(self, rig: Rig, rounding: type[Operator]) -> None:
        """Results halfway between two integers, or a rounding error away from that. They show a
        fused multiply-add, a reciprocal in place of a division, and a wrong rule for ties."""
        rounds_floats = rounding in (ops.Quantize, ops.Round)
        refusals = [
            rig.check(operator_sample(rounding, element, rig.runtime.evaluate, flavour, turn))
            for element in self._elements(rounding)
            if element.quantized or rounds_floats
            for flavour, turns in _TIE_TURNS.items()
            for turn in range(turns * max(self.rounds, 1))
        ]
        if None not in refusals:
            pytest.skip(f"declined: {refusals[0]}" if refusals else "it takes none of the types")

    def test_large_grids(self, rig: Rig) -> None:
        """One axis is longer than 16 bits can count, which devices limit some grids to."""
        for kind, element in dict(reversed([*self._promises()])).items():
            is_too_slow = issubclass(kind, ops.Scan | ops.NonMaxSuppression)  # for the reference
            if kind in self.operators and not is_too_slow:
                for turn in range(2):
                    rig.check(operator_sample(kind, element, rig.runtime.evaluate, "large", turn))

    def test_a_long_partition(self, rig: Rig) -> None:
        """It has hundreds of nodes, and more inputs and outputs than a kernel has arguments."""
        rig.check(self._long(rig, _LONG_PARTITION), **rig.keeping_islands)

    def test_networks(self, rig: Rig) -> None:
        """Fusion, and edges with the reference backend."""
        if not (dtypes := self._network_dtypes()):
            pytest.skip("it promises no type that networks use")
        for dtype in dtypes:
            for seed in range(self.networks):
                sample = random_graph(seed, dtype, rig.runtime.evaluate, symbolic=seed % 3 == 2)
                rig.check(sample, **rig.keeping_islands)

    def test_inputs_of_any_layout(self, rig: Rig) -> None:
        sample = self._ordinary(rig)
        with rig.load(sample) as session:
            for disguise in (_read_only, _strided, _misaligned):
                feed = sample.feeds[0]
                rig.compare(sample, feed, session.run(*map(disguise, feed)))

    def test_runs_into_the_callers_arrays(self, rig: Rig) -> None:
        sample = self._ordinary(rig)
        with rig.load(sample) as session:
            into = session.run(*sample.feeds[0])
            session.run(*sample.feeds[1], into=into)
        rig.compare(sample, sample.feeds[1], into)

    def test_sessions_outlive_each_other(self, rig: Rig) -> None:
        sample = self._ordinary(rig)
        first, second = rig.load(sample), rig.load(sample)
        feed = sample.feeds[0]
        early = first.run(*feed)
        first.close()
        del first
        gc.collect()
        rig.compare(sample, sample.feeds[1], second.run(*sample.feeds[1]))
        rig.compare(sample, feed, early)

    def test_a_bad_index_fails_only_its_run(self, rig: Rig) -> None:
        element = Element(np.dtype(np.float32))
        for kind in _INDEXING:
            sample = operator_sample(kind, element, rig.runtime.evaluate, "plain")
            x, indices, *rest = feed = sample.feeds[0]
            with rig.load(sample) as session:
                for index in (x.size, -x.size - 1, np.iinfo(indices.dtype).max):
                    with pytest.raises(ExecutionError):
                        session.run(x, np.full_like(indices, index), *rest)
                rig.compare(sample, feed, session.run(*feed))

    def test_dynamic_shapes(self, rig: Rig) -> None:
        self._require(rig, "dynamic_shapes")
        samples = self._promised(rig, "symbolic", turns=4)
        refusals = [rig.check(sample) for sample in samples if sample.graph.symbols]
        assert None in refusals, f"it claims dynamic shapes, but declines them: {refusals[0]}"

    def test_non_constant_weights(self, rig: Rig) -> None:
        self._require(rig, "non_constant_weights")
        samples = [s for s in self._promised(rig, "unusual", turns=4) if _has_computed_weights(s)]
        if not samples:
            pytest.skip("it promises no operator with weights")
        refusals = [rig.check(sample) for sample in samples]
        assert None in refusals, f"it claims computed weights, but declines them: {refusals[0]}"

    def test_externally_managed_memory(self, rig: Rig) -> None:
        self._require(rig, "externally_managed_memory")
        self._check_allocator(rig, CheckingAllocator())

    def test_protected_memory(self, rig: Rig) -> None:
        self._require(rig, "protected_memory")
        allocator = CheckingAllocator()
        allocator.source = MemorySource.PROTECTED
        self._check_allocator(rig, allocator, protected=True)

    def test_caching(self, rig: Rig, tmp_path: Path) -> None:
        """An empty cache, a warm one and a damaged one all give the right answer."""
        self._require(rig, "caching")
        sample = self._ordinary(rig)
        for state in ("empty", "warm", "damaged"):
            if state == "damaged":
                for path in filter(Path.is_file, tmp_path.rglob("*")):
                    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
            # A runtime of its own remembers nothing of the load before.
            Rig(self.backend, self.plugins, self.options).check(sample, cache_dir=tmp_path)

    def _check_allocator(self, rig: Rig, allocator: CheckingAllocator, **options: Any) -> None:
        assert rig.check(self._ordinary(rig), allocators={rig.id: allocator}, **options) is None
        gc.collect()
        assert not allocator.overran, "it wrote outside the memory that it was given"
        assert not allocator.live, f"{len(allocator.live)} blocks were never freed"


def _has_computed_weights(sample: Sample) -> bool:
    weighted = (node for node in sample.graph.nodes if isinstance(node.op, ops.Weighted))
    return any(node.inputs[1].data is None for node in weighted)


def _read_only(array: Array) -> Array:
    return np.broadcast_to(array, array.shape)


def _strided(array: Array) -> Array:
    return np.stack([array, array], -1)[..., 0]


def _misaligned(array: Array) -> Array:
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)
