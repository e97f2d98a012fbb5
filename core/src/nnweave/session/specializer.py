"""Finds or compiles the specialization for a call's shapes.

The declared shape signature comes first. Next is one in which every axis that has ever differed is
a dynamic dimension, so that a stream of shapes is compiled once; then the same with the call's ones
fixed. Last are the call's exact shapes, which either work or name the operator that refuses them.

Each specialization is compiled once, then cached in memory and on disk.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nnweave.arguments import holds_object
from nnweave.backend import NEEDS_FIXED_SHAPES
from nnweave.concurrency import BoundedCache
from nnweave.errors import InputError, LimitError, ModelError, UnsupportedError
from nnweave.execution.plan import Plan
from nnweave.importing import naming, symbolic, with_declared_names
from nnweave.ir import Array, Bindings, DType
from nnweave.ir.builder import MAX_PINNED_ELEMENTS
from nnweave.ir.dims import nominal_size
from nnweave.model import ANY_RANK, TensorSpec
from nnweave.observer import IExecutionObserver
from nnweave.session.cache_key import read_cached, write_cached
from nnweave.session.compiler import (
    BrokenGuards,
    CompileRequest,
    CompileResult,
    NeedsPinning,
    Specialization,
)
from nnweave.session.loaded import LoadedModel
from nnweave.shape_signatures import (
    GuardFailure,
    Shapes,
    ShapeSignature,
    check_guards,
    is_fixed,
    match,
    samples,
    widen,
    with_ones,
)

MAX_SPECIALIZATIONS = 16
MAX_BOUND_SHAPES = 256


class BoundShapes(NamedTuple):
    """A specialization, bound to the shapes of a call: all that a run needs."""

    specialization: Specialization
    values: dict[str, int]
    """Of the dynamic dimensions."""
    plan: Plan
    """Of the first stage."""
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
        self._declared = self._wide = tuple(symbolic(spec.shape) for spec in model.inputs)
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
                bound = self._bind(self.as_declared, {})
                self.bound_as_declared = self._bound.put(self._declared, bound)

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
        bound = None if shapes == self._declared else self._dynamic(shapes, arrays)
        return bound or self._exact(shapes, arrays, stretch=False)

    def _dynamic(self, shapes: Shapes, arrays: Sequence[Array]) -> BoundShapes | None:
        """`None` where only a specialization for the exact shapes works, or is placed better."""
        wide = widen(self._wide, shapes)
        for signature in dict.fromkeys([self._declared, wide, with_ones(wide, shapes)]):
            if is_fixed(signature) or (values := match(signature, shapes)) is None:
                continue
            try:
                if (specialization := self._specialize(signature, arrays, values)) is None:
                    continue
                by_cost = self.model.config.scheduler == "cost"
                if by_cost or NEEDS_FIXED_SHAPES in specialization.record.reasons:
                    return None
                bound = self._bind(specialization, values)
            except LimitError:
                raise
            except (GuardFailure, InputError, ModelError):
                continue
            is_empty = any(0 in shape for shape in shapes)
            if signature is not self._declared and not is_empty:
                self._wide = wide
            return bound
        return None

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
        return self._bind(specialization, {})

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
        return False

    def _specialize(
        self,
        signature: ShapeSignature,
        arrays: Sequence[Array] | None,
        values: dict[str, int],
        stretch: bool = False,
    ) -> Specialization | None:
        """`None` if the model cannot be compiled without sizes or values that are not given."""
        model, sizes = self.model, Bindings(values)
        while arrays is not None or not self._pins:
            pinned = {
                at: np.array(arrays[at]) for at in self._pins if arrays and _small(arrays[at])
            }
            request = CompileRequest(signature, pinned, stretch)
            if (result := self._cached(request, sizes)) is None:
                try:
                    with model.compiling():
                        result = model.compiler.compile(
                            model.parsed(), model.recipe.outputs, self.probers, request, sizes
                        )
                except (InputError, ModelError):
                    if not is_fixed(signature):  # later calls go straight to their exact shapes
                        self._compiled.put(request.key, NeedsPinning())
                    raise
                self._compiled.put(request.key, result)
                if self._store:
                    write_cached(self._store, model.compiler, request.key, result)
            match result:
                case Specialization():
                    self.latest = result
                    return result
                case NeedsPinning(inputs) if not inputs.issubset(self._pins):
                    self._pins = tuple(sorted({*self._pins, *inputs}))
                    self._bound.clear()
                case NeedsPinning() if is_fixed(signature):
                    raise UnsupportedError("the form of its graph depends on data")
                case _:
                    break
        return None

    def _cached(self, request: CompileRequest, sizes: Bindings) -> CompileResult | None:
        """Raises `GuardFailure` if an earlier trace has shown that these sizes do not fit."""
        key = request.key
        if (result := self._compiled.get(key)) is None and self._store:
            result = read_cached(self._store, self.model.compiler, key)
        if isinstance(result, BrokenGuards):
            check_guards(result.guards, sizes)
            return None
        return result and self._compiled.put(key, result)

    def _bind(self, specialization: Specialization, values: dict[str, int]) -> BoundShapes:
        program, outputs = specialization.program, specialization.outputs
        plan = program.new_plan(program.stages[0], values)
        names = tuple(spec.name for spec in outputs)
        boxed = tuple(spec.name for spec in outputs if holds_object(spec))
        sizes, types = Bindings(values), [x.type for x in program.inputs[: len(self.model.inputs)]]
        layouts = None if self._pins else [(sizes.shape(x.shape), x.dtype, True) for x in types]
        return BoundShapes(specialization, values, plan, names, boxed, layouts)

    def _pinned_bytes(self, arrays: Sequence[Array]) -> tuple[Any, ...]:
        return tuple(arrays[at].tobytes() if _small(arrays[at]) else None for at in self._pins)


def _small(array: Array) -> bool:
    return array.size <= MAX_PINNED_ELEMENTS
