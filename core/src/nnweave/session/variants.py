"""Finds or builds the program for a call's shapes.

The declared shapes come first. Next is one pattern in which every axis that has ever differed is
a symbol, so that a stream of shapes is built once; then the same with the call's ones fixed. Last
is a build for the very sizes, which either works or names the operator that cannot take them.
"""

from __future__ import annotations

import gc
import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from nnweave.backend import NEEDS_FIXED_SHAPES
from nnweave.concurrency import BoundedCache
from nnweave.errors import InputError, LimitError, ModelError, UnsupportedError
from nnweave.execution.plan import Plan, check_guards
from nnweave.execution.step import GuardFailure
from nnweave.importing import naming, symbolic
from nnweave.ir import Array, Bindings
from nnweave.ir.builder import MAX_PINNED_ELEMENTS
from nnweave.model import ANY_RANK
from nnweave.observer import IExecutionObserver
from nnweave.session.arguments import holds_object
from nnweave.session.loaded import LoadedModel
from nnweave.session.outcomes import Needs, Outcome, Unfit, Variant
from nnweave.session.patterns import Pattern, Shapes, is_fixed, match, samples, widen, with_ones

MAX_VARIANTS = 16
MAX_ENTRIES = 256
COLLECT_ABOVE_BYTES = 8 << 20


class Entry(NamedTuple):
    """All that a call with known shapes needs."""

    variant: Variant
    values: dict[str, int]
    plan: Plan
    names: tuple[str, ...]
    boxed: tuple[str, ...]
    """The outputs that are Python objects."""


class Variants:
    def __init__(self, model: LoadedModel, probers: Sequence[IExecutionObserver]) -> None:
        self.model, self.probers = model, probers
        self._declared: Pattern = tuple(symbolic(spec.shape) for spec in model.inputs)
        self._wide = self._declared
        self._pins: tuple[int, ...] = ()
        """The inputs whose values decide the form of the graph."""
        self._entries: BoundedCache[tuple[Any, ...], Entry] = BoundedCache(MAX_ENTRIES)
        self._built: BoundedCache[object, Outcome] = BoundedCache(MAX_VARIANTS, self._entries.clear)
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
                variant = self.as_declared or self._variant(self._declared, None, None)
            except LimitError:
                raise
            except ModelError:
                # The fault may lie in building with symbols, rather than in the model.
                if is_fixed(self._declared) or not self._sample():
                    raise
                return None
            self.as_declared = variant
            if not (variant and is_fixed(self._declared)) or self._pins:
                return None
            return self._entries.get(self._declared) or self._entries.put(
                self._declared, self._entry(variant, {})
            )

    def representative(self) -> Variant | None:
        """The latest variant, or else one for made-up inputs."""
        if self.latest is None:
            with self.model.building, naming(self.model.name):
                self._sample()
        return self.latest

    def select(self, arrays: Sequence[Array]) -> Entry:
        key = self._key(arrays)
        return self._entries.get(key) or self._resolve(arrays, general=True)

    def specialise(self, arrays: Sequence[Array]) -> Entry:
        """For a call that broke a guard part way: a build that assumes as little as can be."""
        return self._resolve(arrays, general=False)

    def _key(self, arrays: Sequence[Array]) -> tuple[Any, ...]:
        key: list[Any] = [array.shape for array in arrays]
        for position in self._pins:
            key.append(arrays[position].tobytes() if _can_pin(arrays[position]) else None)
        return tuple(key)

    def _resolve(self, arrays: Sequence[Array], general: bool) -> Entry:
        with self.model.building, naming(self.model.name):
            entry = self._find(tuple(array.shape for array in arrays), arrays, general)
            return self._entries.put(self._key(arrays), entry)

    def _find(self, shapes: Shapes, arrays: Sequence[Array], general: bool) -> Entry:
        self._check_ranks(shapes)
        wide = widen(self._wide, shapes)
        as_declared = is_fixed(self._declared) and shapes == self._declared
        patterns = [self._declared, wide, with_ones(wide, shapes)]
        for pattern in dict.fromkeys(patterns if general and not as_declared else []):
            if is_fixed(pattern) or (values := match(pattern, shapes)) is None:
                continue
            try:
                variant = self._variant(pattern, arrays, values)
                if variant and not self._suits_any_size(variant):
                    break
                if variant:
                    entry = self._entry(variant, values)
                    if pattern is not self._declared and all(map(all, shapes)):
                        self._wide = wide
                    return entry
            except LimitError:
                raise
            except (GuardFailure, ModelError):
                continue
        return self._fixed_entry(shapes, arrays, stretch=not general)

    def _fixed_entry(self, shapes: Shapes, arrays: Sequence[Array], stretch: bool) -> Entry:
        try:
            variant = self._variant(shapes, arrays, {}, stretch)
        except (UnsupportedError, LimitError):
            raise
        except ModelError as error:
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
                hint = (
                    "; add a batch axis with x[None]" if len(shape) == len(spec.shape) - 1 else ""
                )
                raise InputError(f"expected the input {spec}, but got {list(shape)}{hint}")

    def _suits_any_size(self, variant: Variant) -> bool:
        """Otherwise a build for the very sizes would be placed better."""
        by_cost = self.model.config.scheduler == "cost"
        return not by_cost and NEEDS_FIXED_SHAPES not in variant.record.reasons

    def _entry(self, variant: Variant, values: dict[str, int]) -> Entry:
        plan = variant.program.plan(variant.program.stages[0], values)
        self.latest = variant
        names = tuple(spec.name for spec in variant.outputs)
        boxed = tuple(spec.name for spec in variant.outputs if holds_object(spec))
        return Entry(variant, values, plan, names, boxed)

    def _sample(self) -> bool:
        limits = self.model.config.limits
        for shapes in samples(self._declared):
            sizes = (math.prod(size or 1 for size in shape) for shape in shapes)
            if max(sizes, default=0) > limits.tensor_bytes:
                continue
            for fill in (1, 0):
                arrays = [
                    np.broadcast_to(np.array(fill, spec.dtype), shape)
                    for spec, shape in zip(self.model.inputs, shapes, strict=True)
                ]
                try:
                    self._find(shapes, arrays, general=True)
                    return True
                except (InputError, LimitError, GuardFailure):
                    if not self._pins:
                        break
        return False

    def _variant(
        self,
        pattern: Pattern,
        arrays: Sequence[Array] | None,
        values: dict[str, int] | None,
        stretch: bool = False,
    ) -> Variant | None:
        """`None` if the model cannot be built without sizes or values that are not given."""
        while not (self._pins and arrays is None):
            pinned = {i: np.array(arrays[i]) for i in self._pins if arrays and _can_pin(arrays[i])}
            match self._outcome(pattern, pinned, Bindings(values), stretch):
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

    def _outcome(
        self, pattern: Pattern, pinned: dict[int, Array], sizes: Bindings, stretch: bool
    ) -> Outcome:
        key = (
            pattern,
            stretch,
            tuple((i, array.shape, array.tobytes()) for i, array in pinned.items()),
        )
        store = None if self.probers else self.model.store
        outcome = self._built.get(key) or (store.get(key) if store else None)
        if isinstance(outcome, Unfit):
            check_guards(outcome.guards, sizes)
        elif outcome:
            return self._built.put(key, outcome)
        try:
            outcome = self._built.put(key, self._build(pattern, pinned, sizes, stretch))
        except ModelError:
            if not is_fixed(pattern):
                self._built.put(key, Needs())
            raise
        if store and not (isinstance(outcome, Variant) and outcome.record.has_faults):
            store.put(key, outcome)
        return outcome

    def _build(
        self, pattern: Pattern, pinned: dict[int, Array], sizes: Bindings, stretch: bool
    ) -> Outcome:
        from nnweave.session.building import build

        model, progress = self.model, self.model.config.progress
        with progress(f"preparing {model.name}") if progress else nullcontext():
            outcome, weights = build(model, self.probers, pattern, pinned, sizes, stretch)
        model.retain_files()
        if weights > COLLECT_ABOVE_BYTES:
            model.forget()
            gc.collect()  # graphs are cyclic, so nothing else frees the original weights
        return outcome


def _can_pin(array: Array) -> bool:
    return array.size <= MAX_PINNED_ELEMENTS
