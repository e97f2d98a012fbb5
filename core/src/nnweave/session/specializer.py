"""Finds or compiles the specialization for a call's shapes.

The declared shape signature comes first. Next are those in which every axis that had differed until
then is a dynamic dimension, so that a stream of shapes is compiled once; then the last with the
call's ones fixed. Last are the call's exact shapes, which either work or name the operator that
refuses them. A model that branches on a size starts from its first call's shapes instead.

Each specialization is compiled once, then cached in memory and on disk.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nnweave.arguments import holds_object
from nnweave.backend import NEEDS_FIXED_SHAPES
from nnweave.concurrency import BoundedCache
from nnweave.errors import InputError, LimitError, ModelError, UnsupportedError
from nnweave.execution.plan import Plan
from nnweave.importing import naming, symbolic, with_declared_names
from nnweave.ir import Array, Bindings, Dim, DType
from nnweave.ir.builder import MAX_PINNED_ELEMENTS
from nnweave.ir.dims import nominal_size
from nnweave.model import ANY_RANK, TensorSpec
from nnweave.observer import IExecutionObserver
from nnweave.session.cache_key import read_cached, write_cached
from nnweave.session.compiler import (
    BrokenGuards,
    CompileRequest,
    CompileResult,
    NeedsOutcome,
    NeedsPinning,
    Specialization,
)
from nnweave.session.loaded import LoadedModel
from nnweave.shape_signatures import (
    GuardFailure,
    Shapes,
    ShapeSignature,
    candidates,
    check_guards,
    is_fixed,
    match,
    samples,
)

MAX_SPECIALIZATIONS = 24
MAX_OUTCOMES = 8
"""A model with more distinct conditions on its sizes is compiled for exact shapes."""
MAX_BOUND_SHAPES = 256


class BoundShapes(NamedTuple):
    """A specialization, bound to the shapes of a call: all that a run needs."""

    specialization: Specialization
    values: dict[str, int]
    """The sizes of the dynamic dimensions."""
    plan: Plan
    """The plan of the first stage."""
    output_names: tuple[str, ...]
    boxed: tuple[str, ...]
    """The outputs that are Python objects."""
    layouts: list[tuple[tuple[int, ...], DType, bool]] | None
    """The shape, type and density of arrays that fit as they are; `None` if values matter too."""


class Specializer:
    """A model's specializations, with the probes of these observers. Clones share it.

    It starts by compiling for the declared shapes, if that can be done before a call.
    """

    def __init__(self, model: LoadedModel, probers: Sequence[IExecutionObserver]) -> None:
        self.model, self.probers = model, probers
        self._store = None if probers else model.store
        self._declared = tuple(symbolic(spec.shape) for spec in model.inputs)
        self._widened = [self._declared]
        self._from_first_call: BoundedCache[Hashable, list[ShapeSignature]]
        self._from_first_call = BoundedCache(MAX_SPECIALIZATIONS)
        """Replaces `_widened` for a model that branches on a size, by the pinned values."""
        self._failed: list[Hashable] = []
        """Traces with symbols, whose failure is stored once the model has proved to be sound."""
        self._pins: tuple[int, ...] = ()
        """The inputs whose values decide the form of the graph."""
        self._bound: BoundedCache[tuple[Any, ...], BoundShapes] = BoundedCache(MAX_BOUND_SHAPES)
        self._compiled: BoundedCache[Hashable, CompileResult] = BoundedCache(
            MAX_SPECIALIZATIONS, on_evict=self._bound.clear
        )
        self.latest: Specialization | None = None
        self.as_declared: Specialization | None = None
        self.bound_as_declared: BoundShapes | None = None
        """Only if the declared shapes are fixed."""
        self.dynamic_at_load: list[Specialization] = []
        with model.lock, naming(model.name):
            for spec in model.inputs:
                model.config.limits.check("rank", len(spec.shape), f'the input "{spec.name}"')
            try:
                if all(spec.shape != ANY_RANK for spec in model.inputs):
                    self.as_declared = self._specialize(self._declared, None, {})
            except (InputError, ModelError) as error:
                # The fault may lie in tracing with symbols, rather than in the model.
                if isinstance(error, LimitError) or is_fixed(self._declared) or not self._sample():
                    raise
            if self.as_declared and is_fixed(self._declared):
                bound = self.bind(self.as_declared, {})
                self.bound_as_declared = self._bound.put(self._declared, bound)
            elif ready := [self.as_declared] if self.as_declared else self._for_both_flags():
                self.dynamic_at_load = [*filter(self._serves_all_sizes, ready)]

    def __del__(self) -> None:
        """Backends hear `before_unload` while they still have the specializations' memory.

        The order in which Python itself frees attributes differs between its versions.
        """
        del self.model

    def select(self, arrays: Sequence[Array], stretch: bool = False) -> BoundShapes:
        """Only shapes or pinned values that are new take a lock.

        `stretch` is for a call that broke a guard part way, and gives a specialization for its
        exact shapes that assumes as little as can be.
        """
        shapes = tuple([array.shape for array in arrays])
        bound = self._bound.get(shapes + self._pinned_bytes(arrays) if self._pins else shapes)
        if bound and not stretch:
            return bound
        with self.model.lock, naming(self.model.name):
            bound = self._exact(shapes, arrays, stretch) if stretch else self._find(shapes, arrays)
            return self._bound.put(shapes + self._pinned_bytes(arrays), bound)

    def representative(self) -> Specialization | None:
        """The latest specialization, or else one for made-up inputs."""
        if self.latest is None:
            with self.model.lock, naming(self.model.name):
                self._sample()
        return self.latest

    def outputs(self) -> tuple[TensorSpec, ...]:
        """As inferred where the model could be compiled before a call, else as declared."""
        declared, wanted = self.model.declared_outputs, self.model.recipe.outputs
        if self.as_declared:
            return tuple(with_declared_names(spec, declared) for spec in self.as_declared.outputs)
        if wanted and (sample := self.representative()):
            specs = (with_declared_names(spec, declared) for spec in sample.outputs)
            return tuple(replace(spec, shape=("?",) * len(spec.shape)) for spec in specs)
        return tuple(spec for spec in declared if not wanted or spec.name in wanted)

    def _find(self, shapes: Shapes, arrays: Sequence[Array]) -> BoundShapes:
        for spec, shape in zip(self.model.inputs, shapes, strict=True):
            if len(shape) != len(spec.shape) and spec.shape != ANY_RANK:
                lacks_batch = len(shape) == len(spec.shape) - 1
                hint = "; add a batch axis with x[None]" if lacks_batch else ""
                raise InputError(f"expected the input {spec}, but got {list(shape)}{hint}")
        bound = self._dynamic(self._widened, shapes, arrays)
        bound = bound or self._exact(shapes, arrays, stretch=False)
        while self._failed and self._store:
            write_cached(self._store, self.model.compiler, self._failed.pop(), NeedsPinning())
        return bound

    def _dynamic(
        self, known: list[ShapeSignature], shapes: Shapes, arrays: Sequence[Array]
    ) -> BoundShapes | None:
        """`None` where only a specialization for the exact shapes works, or is placed better."""
        is_empty = any(0 in shape for shape in shapes)
        for signature, wide in candidates(known, shapes):
            if signature == shapes:
                return None
            # A specialization that ignores some inputs takes more than its signature says.
            ready = self._pins and self._compiled.get(self._request(signature, arrays).key)
            taken = ready.signature if isinstance(ready, Specialization) else signature
            if (values := match(taken, shapes)) is None:
                continue
            try:
                result = self._compile(signature, arrays, values)
                if isinstance(result, NeedsOutcome):
                    if known is self._widened and signature is self._declared:
                        # Sizes that never change stay numbers, which makes for faster kernels.
                        key = self._pinned_bytes(arrays)
                        first = self._from_first_call.get(key) or [shapes]
                        if signature not in first and self._is_shipped(signature, arrays, values):
                            first = [
                                x for x in first if is_fixed(x) and self._is_shipped(x, arrays, {})
                            ]
                            first.append(signature)
                        kept = first if is_empty else self._from_first_call.put(key, first)
                        return self._dynamic(kept, shapes, arrays)
                    if known is not self._widened and self._declared not in known:
                        known.append(self._declared)  # one for each outcome now serves all shapes
                        return self._dynamic(known, shapes, arrays)
                if (specialization := self._decide(result, signature, arrays, values)) is None:
                    continue
                if not self._serves_all_sizes(specialization):
                    return None
                if specialization.signature != taken:
                    values = match(specialization.signature, shapes) or values
                bound = self.bind(specialization, values)
            except LimitError:
                raise
            except (GuardFailure, InputError, ModelError):
                continue
            if wide not in known and not is_empty:
                known.append(wide)
            return bound
        return None

    def _is_shipped(
        self, signature: ShapeSignature, arrays: Sequence[Array], values: dict[str, int]
    ) -> bool:
        """Whether the cache is a shipped one, and these sizes' branches need no compiling."""
        sizes, outcomes = Bindings(values), dict[Dim, bool]()
        while self._store and self._store.is_shipped:
            result = self._cached(self._request(signature, arrays, outcomes=outcomes), sizes)
            if not isinstance(result, NeedsOutcome):
                return isinstance(result, Specialization)
            outcomes[result.condition] = bool(sizes(result.condition))
        return False

    def _serves_all_sizes(self, specialization: Specialization) -> bool:
        by_cost = self.model.config.scheduler == "cost"
        return not (by_cost or NEEDS_FIXED_SHAPES in specialization.record.reasons)

    def _for_both_flags(self) -> list[Specialization]:
        """If one boolean input picks the graph, as in a merged decoder, both will be needed."""
        flags = [self.model.inputs[at] for at in self._pins]
        if [(flag.dtype, set(flag.shape) - {1}) for flag in flags] != [(np.dtype(bool), set())]:
            return []
        ready = []
        for value in (False, True):
            arrays = [np.full((1,) * len(flags[0].shape), value)] * len(self._declared)
            # A branch that cannot be compiled may be one that no call takes.
            with suppress(InputError, ModelError, LimitError):
                if len(self._pins) == 1 and (found := self._specialize(self._declared, arrays, {})):
                    ready.append(found)
        return ready

    def _exact(self, shapes: Shapes, arrays: Sequence[Array], stretch: bool) -> BoundShapes:
        try:
            specialization = self._specialize(shapes, arrays, {}, stretch)
        except (UnsupportedError, LimitError):
            raise
        except (InputError, ModelError) as error:
            found = ", ".join(str(list(shape)) for shape in shapes)
            expected = ", ".join(map(str, self.model.inputs))
            raise InputError(
                f"its inputs are {expected}, and {found} do not fit: {error}"
            ) from error
        assert specialization
        return self.bind(specialization, {})

    def _sample(self) -> bool:
        """Compile for made-up inputs, and say whether any fitted."""
        for shapes in samples(self._declared):
            if any(nominal_size(shape) > self.model.config.limits.tensor_bytes for shape in shapes):
                continue
            for fill in (1, 0):
                arrays = [
                    np.broadcast_to(np.array(fill, spec.dtype), shape)
                    for spec, shape in zip(self.model.inputs, shapes, strict=True)
                ]
                try:
                    self._find(shapes, arrays)
                    return True
                except (InputError, LimitError, GuardFailure):
                    if not self._pins:  # only pinned values could fare otherwise
                        break
                finally:
                    self._from_first_call.clear()
        return False

    def _specialize(
        self,
        signature: ShapeSignature,
        arrays: Sequence[Array] | None,
        values: dict[str, int],
        stretch: bool = False,
    ) -> Specialization | None:
        """`None` if the model cannot be compiled without sizes or values that are not given."""
        result = self._compile(signature, arrays, values, stretch)
        return self._decide(result, signature, arrays, values)

    def _decide(
        self,
        result: CompileResult | None,
        signature: ShapeSignature,
        arrays: Sequence[Array] | None,
        values: dict[str, int],
    ) -> Specialization | None:
        """Take each branch on a size the way that these values do."""
        outcomes: dict[Dim, bool] = {}
        while isinstance(result, NeedsOutcome) and values and len(outcomes) < MAX_OUTCOMES:
            outcomes[result.condition] = bool(Bindings(values)(result.condition))
            result = self._compile(signature, arrays, values, outcomes=outcomes)
        if isinstance(result, Specialization):
            self.latest = result
            return result
        return None

    def _compile(
        self,
        signature: ShapeSignature,
        arrays: Sequence[Array] | None,
        values: dict[str, int],
        stretch: bool = False,
        outcomes: dict[Dim, bool] | None = None,
    ) -> CompileResult | None:
        """The result, once all inputs are pinned that must be."""
        sizes = Bindings(values)
        while arrays is not None or not self._pins:
            request = self._request(signature, arrays, stretch, outcomes)
            if (result := self._cached(request, sizes)) is None:
                # Processes that start together compile a model once between them.
                with self._store.compile_lock(request.key) if self._store else nullcontext():
                    result = self._cached(request, sizes) or self._trace_and_place(request, sizes)
            match result:
                case NeedsPinning(inputs) if not inputs.issubset(self._pins):
                    self._pins = tuple(sorted({*self._pins, *inputs}))
                    self._bound.clear()
                    if outcomes:  # with more values known, other conditions may come
                        outcomes.clear()
                case NeedsPinning(_, origin) if is_fixed(signature):
                    place = f"{origin}: " if origin else ""
                    raise UnsupportedError(f"{place}the form of the graph depends on data")
                case _:
                    return result
        return None

    def _trace_and_place(self, request: CompileRequest, sizes: Bindings) -> CompileResult:
        model = self.model
        try:
            with model.compiling():
                result = model.compiler.compile(
                    model.parsed(), model.recipe.outputs, self.probers, request, sizes
                )
        except (InputError, ModelError):
            if not is_fixed(request.signature):  # later calls go straight to their exact shapes
                self._compiled.put(request.key, NeedsPinning())
                self._failed.append(request.key)
            raise
        self._compiled.put(request.key, result)
        if self._store:
            write_cached(self._store, model.compiler, request.key, result)
        return result

    def _request(
        self,
        signature: ShapeSignature,
        arrays: Sequence[Array] | None,
        stretch: bool = False,
        outcomes: Mapping[Dim, bool] | None = None,
    ) -> CompileRequest:
        pinned = {at: np.array(arrays[at]) for at in self._pins if arrays and _small(arrays[at])}
        return CompileRequest(signature, pinned, stretch, outcomes or {})

    def _cached(self, request: CompileRequest, sizes: Bindings) -> CompileResult | None:
        """Raises `GuardFailure` if an earlier trace has shown that these sizes do not fit."""
        key = request.key
        if (result := self._compiled.get(key)) is None and self._store:
            result = read_cached(self._store, self.model.compiler, key)
        if isinstance(result, BrokenGuards):
            check_guards(result.guards, sizes)
            return None
        return result and self._compiled.put(key, result)

    def bind(self, specialization: Specialization, values: dict[str, int]) -> BoundShapes:
        program, outputs = specialization.program, specialization.outputs
        plan = program.new_plan(program.stages[0], values)
        names = tuple(spec.name for spec in outputs)
        boxed = tuple(spec.name for spec in outputs if holds_object(spec))
        sizes, types = Bindings(values), [x.type for x in program.inputs[: len(self._declared)]]
        layouts = None if self._pins else [(sizes.shape(x.shape), x.dtype, True) for x in types]
        return BoundShapes(specialization, values, plan, names, boxed, layouts)

    def _pinned_bytes(self, arrays: Sequence[Array]) -> tuple[Any, ...]:
        return tuple(arrays[at].tobytes() if _small(arrays[at]) else None for at in self._pins)


def _small(array: Array) -> bool:
    return array.size <= MAX_PINNED_ELEMENTS
