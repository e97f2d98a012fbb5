"""Finds or builds the program for a call's shapes.

The declared shapes come first. Next is one pattern in which every axis that has ever differed is
a symbol, so that a stream of shapes is built once; then the same with the call's ones fixed. Last
is a build for the very sizes, which either works or names the operator that cannot take them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nnweave.backend import NEEDS_FIXED_SHAPES
from nnweave.concurrency import BoundedCache
from nnweave.errors import InputError, LimitError, ModelError, UnsupportedError
from nnweave.execution.plan import Plan
from nnweave.execution.step import GuardFailure
from nnweave.importing import naming, symbolic
from nnweave.ir import Array, Bindings
from nnweave.ir.builder import MAX_PINNED_ELEMENTS
from nnweave.ir.dims import nominal_size
from nnweave.model import ANY_RANK
from nnweave.observer import IExecutionObserver
from nnweave.session.arguments import holds_object
from nnweave.session.loaded import LoadedModel
from nnweave.session.outcomes import Needs, Outcomes, Request, Variant
from nnweave.session.patterns import Pattern, Shapes, is_fixed, match, samples, widen, with_ones

MAX_VARIANTS = 16
MAX_ENTRIES = 256


class Entry(NamedTuple):
    """All that a call with known shapes needs."""

    variant: Variant
    values: dict[str, int]
    """Of the pattern's symbols."""
    plan: Plan
    """Of the first stage."""
    names: tuple[str, ...]
    """Of the outputs."""
    boxed: tuple[str, ...]
    """The outputs that are Python objects."""


class Variants:
    """The builds of a model with the probes of these observers. Clones of a session share it."""

    def __init__(self, model: LoadedModel, probers: Sequence[IExecutionObserver]) -> None:
        self.model, self.probers = model, probers
        self._declared: Pattern = tuple(symbolic(spec.shape) for spec in model.inputs)
        self._wide = self._declared
        self._pins: tuple[int, ...] = ()
        """The inputs whose values decide the form of the graph."""
        self._entries: BoundedCache[tuple[Any, ...], Entry] = BoundedCache(MAX_ENTRIES)
        self._outcomes = Outcomes(model, probers, MAX_VARIANTS, on_evict=self._entries.clear)
        self.latest: Variant | None = None
        self.as_declared: Variant | None = None

    def load(self) -> Entry | None:
        """Build for the declared shapes, if that can be done before a call."""
        with self.model.building, naming(self.model.name):
            for spec in self.model.inputs:
                self.model.config.limits.check("rank", len(spec.shape), f'the input "{spec.name}"')
            if any(spec.shape == ANY_RANK for spec in self.model.inputs):
                return None
            try:
                variant = self.as_declared or self._variant(self._declared, None, {})
            except LimitError:
                raise
            except (InputError, ModelError):
                # The fault may lie in building with symbols, rather than in the model.
                if is_fixed(self._declared) or not self._sample():
                    raise
                return None
            self.as_declared = variant
            if not (variant and is_fixed(self._declared)) or self._pins:
                return None
            entry = self._entries.get(self._declared) or self._entry(variant, {})
            return self._entries.put(self._declared, entry)

    def representative(self) -> Variant | None:
        """The latest variant, or else one for made-up inputs."""
        if self.latest is None:
            with self.model.building, naming(self.model.name):
                self._sample()
        return self.latest

    def select(self, arrays: Sequence[Array]) -> Entry:
        """The entry for a call. Only shapes or pinned values that are new take a lock."""
        return self._entries.get(self._key(arrays)) or self._resolve(arrays, specialised=False)

    def specialise(self, arrays: Sequence[Array]) -> Entry:
        """For a call that broke a guard part way: a build that assumes as little as can be."""
        return self._resolve(arrays, specialised=True)

    def _key(self, arrays: Sequence[Array]) -> tuple[Any, ...]:
        key: list[Any] = [array.shape for array in arrays]
        for position in self._pins:
            key.append(arrays[position].tobytes() if _can_pin(arrays[position]) else None)
        return tuple(key)

    def _resolve(self, arrays: Sequence[Array], specialised: bool) -> Entry:
        shapes = tuple(array.shape for array in arrays)
        with self.model.building, naming(self.model.name):
            if specialised:
                entry = self._fixed_entry(shapes, arrays, stretch=True)
            else:
                entry = self._find(shapes, arrays)
            return self._entries.put(self._key(arrays), entry)

    def _find(self, shapes: Shapes, arrays: Sequence[Array]) -> Entry:
        self._check_ranks(shapes)
        entry = None if shapes == self._declared else self._symbolic_entry(shapes, arrays)
        return entry or self._fixed_entry(shapes, arrays, stretch=False)

    def _symbolic_entry(self, shapes: Shapes, arrays: Sequence[Array]) -> Entry | None:
        wide = widen(self._wide, shapes)
        for pattern in dict.fromkeys([self._declared, wide, with_ones(wide, shapes)]):
            if is_fixed(pattern) or (values := match(pattern, shapes)) is None:
                continue
            try:
                if (variant := self._variant(pattern, arrays, values)) is None:
                    continue
                if not self._suits_any_size(variant):
                    return None
                entry = self._entry(variant, values)
            except LimitError:
                raise
            except (GuardFailure, InputError, ModelError):
                continue
            is_empty = any(0 in shape for shape in shapes)
            if pattern is not self._declared and not is_empty:
                self._wide = wide
            return entry
        return None

    def _fixed_entry(self, shapes: Shapes, arrays: Sequence[Array], stretch: bool) -> Entry:
        try:
            variant = self._variant(shapes, arrays, {}, stretch)
        except (UnsupportedError, LimitError):
            raise
        except (InputError, ModelError) as error:
            found = ", ".join(str(list(shape)) for shape in shapes)
            expected = ", ".join(map(str, self.model.inputs))
            raise InputError(
                f"its inputs are {expected}, and {found} do not fit: {error}"
            ) from error
        assert variant
        return self._entry(variant, {})

    def _check_ranks(self, shapes: Shapes) -> None:
        for spec, shape in zip(self.model.inputs, shapes, strict=True):
            if len(shape) != len(spec.shape) and spec.shape != ANY_RANK:
                lacks_batch = len(shape) == len(spec.shape) - 1
                hint = "; add a batch axis with x[None]" if lacks_batch else ""
                raise InputError(f"expected the input {spec}, but got {list(shape)}{hint}")

    def _suits_any_size(self, variant: Variant) -> bool:
        """False where a build for the very sizes would be placed better."""
        by_cost = self.model.config.scheduler == "cost"
        return not by_cost and NEEDS_FIXED_SHAPES not in variant.record.reasons

    def _entry(self, variant: Variant, values: dict[str, int]) -> Entry:
        plan = variant.program.plan(variant.program.stages[0], values)
        self.latest = variant
        names = tuple(spec.name for spec in variant.outputs)
        boxed = tuple(spec.name for spec in variant.outputs if holds_object(spec))
        return Entry(variant, values, plan, names, boxed)

    def _sample(self) -> bool:
        """Build for made-up inputs, and say whether any fitted."""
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

    def _variant(
        self,
        pattern: Pattern,
        arrays: Sequence[Array] | None,
        values: dict[str, int],
        stretch: bool = False,
    ) -> Variant | None:
        """`None` if the model cannot be built without sizes or values that are not given."""
        while arrays is not None or not self._pins:
            request = Request(pattern, self._pinned(arrays) if arrays else {}, stretch)
            match self._outcomes.get(request, Bindings(values)):
                case Variant() as variant:
                    self.latest = variant
                    return variant
                case Needs(inputs) if not inputs.issubset(self._pins):
                    self._pins = tuple(sorted({*self._pins, *inputs}))
                    self._entries.clear()
                case Needs() if is_fixed(pattern):
                    raise UnsupportedError("the form of its graph depends on data")
                case _:
                    break
        return None

    def _pinned(self, arrays: Sequence[Array]) -> dict[int, Array]:
        return {at: np.array(arrays[at]) for at in self._pins if _can_pin(arrays[at])}


def _can_pin(array: Array) -> bool:
    return array.size <= MAX_PINNED_ELEMENTS
