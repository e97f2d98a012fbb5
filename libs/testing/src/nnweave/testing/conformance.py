"""The tests that a backend inherits."""

import gc
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytest
from numpy.typing import DTypeLike

from nnweave import ops
from nnweave.backend.memory import MemorySource
from nnweave.errors import ExecutionError
from nnweave.ir import Array, Operator
from nnweave.testing.allocator import CheckingAllocator
from nnweave.testing.draft import Element, Flavour, Sample
from nnweave.testing.recipes import RECIPES
from nnweave.testing.rig import Rig
from nnweave.testing.samples import operator_sample, operator_samples, random_graph

_INDEXING = (ops.Gather, ops.GatherElements, ops.GatherND, ops.ScatterElements, ops.ScatterND)
_THREADS, _RUNS_PER_THREAD = 4, 25


class BackendConformance:
    """Inherit from this in a test module, and set `backend` and `must_accept`.

    Whatever the backend accepts is compared with the reference kernels, and each capability that
    it claims is tried. The run ends with the backend's coverage by operator.
    """

    backend: ClassVar[str]
    """The backend's id."""
    must_accept: ClassVar[Mapping[type[Operator], Collection[DTypeLike]]]
    """Operators and types that it promises to run in their ordinary form. Types of 8 and 16 bits
    mean quantized tensors, for the operators that take those."""
    plugins: ClassVar[Sequence[object]] = ()
    """Plugins to register, for a backend that is not installed."""
    options: ClassVar[Mapping[str, Any]] = {}
    """More options for `Runtime.load`, such as `backend_options`."""
    operators: ClassVar[Collection[type[Operator]]] = tuple(RECIPES)
    dtypes: ClassVar[Collection[DTypeLike] | None] = None
    """With `operators`, narrows a run that would take too long."""
    rounds: ClassVar[int] = 1
    """How many samples of each flavour to draw for each operator and type."""
    networks: ClassVar[int] = 6
    """How many random networks to run for each type that `must_accept` names."""

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "kind" in metafunc.fixturenames:
            metafunc.parametrize("kind", self.operators, ids=lambda kind: kind.__name__)

    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls, request: pytest.FixtureRequest) -> Iterator[Rig]:
        rig = Rig(cls.backend, cls.plugins, cls.options)
        yield rig
        request.config.pluginmanager.register(_Summary(rig.coverage()))

    def test_accepts_what_it_promises(self, rig: Rig) -> None:
        assert any(self.must_accept.values()), "must_accept names no operator and type"
        for sample in self._promised(rig):
            refusal = rig.check(sample)
            assert refusal is None, f"{sample.name} is promised, but declined: {refusal}"

    def test_operator(self, rig: Rig, kind: type[Operator]) -> None:
        refusals = []
        for element in RECIPES[kind].elements:
            if self.dtypes is None or any(element.dtype == dtype for dtype in self.dtypes):
                for sample in operator_samples(kind, element, rig.runtime.evaluate, self.rounds):
                    refusals.append(rig.check(sample))
                    is_taken = refusals[-1] is None and bool(sample.graph.nodes)
                    rig.score(kind.__name__, str(element), is_taken)
        if None not in refusals:
            pytest.skip(f"declined: {refusals[0]}" if refusals else "it takes none of the types")

    def test_networks(self, rig: Rig) -> None:
        """Fusion, and edges with the reference backend."""
        promised = {
            np.dtype(dtype).name for dtypes in self.must_accept.values() for dtype in dtypes
        }
        if not (dtypes := sorted(promised & {"float32", "int8", "uint8", "int16"})):
            pytest.skip("it promises no type that networks use")
        for dtype in dtypes:
            for seed in range(self.networks):
                rig.check(random_graph(seed, dtype, rig.runtime.evaluate, symbolic=seed % 3 == 2))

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

    def test_runs_from_several_threads(self, rig: Rig) -> None:
        """The core takes turns for a backend that does not claim `concurrent_runs`."""
        sample = self._ordinary(rig)
        feeds = sample.feeds * (_THREADS * _RUNS_PER_THREAD // len(sample.feeds))
        with rig.load(sample) as session, ThreadPoolExecutor(_THREADS) as pool:
            results = list(pool.map(lambda feed: session.run(*feed), feeds))
        for feed, found in zip(feeds, results, strict=True):
            rig.compare(sample, feed, found)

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

    def _require(self, rig: Rig, capability: str) -> None:
        if not getattr(rig.runtime.backends[rig.id].capabilities, capability):
            pytest.skip(f"it does not claim {capability}")

    def _promised(self, rig: Rig, flavour: Flavour = "plain", turns: int = 1) -> Iterator[Sample]:
        for kind, dtypes in self.must_accept.items():
            for dtype in dtypes:
                elements = [element for element in RECIPES[kind].elements if element.dtype == dtype]
                assert elements, f"the kit has no sample of {kind.__name__} in {np.dtype(dtype)}"
                for turn in range(turns):
                    yield operator_sample(kind, elements[0], rig.runtime.evaluate, flavour, turn)

    def _ordinary(self, rig: Rig) -> Sample:
        return next(self._promised(rig))


class _Summary:
    def __init__(self, text: str) -> None:
        self._text = text

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.write_line(self._text)


def _has_computed_weights(sample: Sample) -> bool:
    weighted = (node for node in sample.graph.nodes if isinstance(node.op, ops.Weighted))
    return any(node.inputs[1].data is None for node in weighted)


def _read_only(array: Array) -> Array:
    return np.broadcast_to(array, array.shape)


def _strided(array: Array) -> Array:
    return np.stack([array, array], -1)[..., 0]


def _misaligned(array: Array) -> Array:
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)
