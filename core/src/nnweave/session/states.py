"""The tensors that last from one run of a session to the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from nnweave.concurrency import fork_safe_lock, overwrite
from nnweave.errors import InputError
from nnweave.ir import Array, Bindings, DType, State

if TYPE_CHECKING:
    from nnweave.session.background import Background

_Key: TypeAlias = tuple[str, tuple[int, ...], DType]
"""Has the shape, so that a batch of another size gets states of its own."""
Snapshot: TypeAlias = Mapping[_Key, tuple[Array, Array]]
"""The present and the initial value of each state that does not grow."""


class Caches(NamedTuple):
    """The states that grow. They have one length; what lies past it in a buffer means nothing."""

    length: int
    buffers: dict[str, tuple[Array, int]]
    """By name, each with the axis along which it grows."""

    def trimmed(self) -> Caches:
        buffers = self.buffers.items()
        cut = {name: (_start(x, axis, self.length).copy(), axis) for name, (x, axis) in buffers}
        return Caches(self.length, cut)


class States:
    """The sessions for a file's signatures share one of these; a clone has its own."""

    def __init__(self, snapshot: Snapshot | None = None, caches: Caches | None = None) -> None:
        self.turn = fork_safe_lock()
        """Held, before `lock`, from reading the caches' length until a run has committed it."""
        self.lock = fork_safe_lock()
        """Held while the arrays are read or written."""
        self._values: dict[_Key, tuple[Array, Array]] = {}
        self._caches: dict[Any, Caches] = {...: caches or Caches(0, {})}
        """Under the key by which `overwrite` replaces them together with the other states."""
        self.background: Background | None = None
        """One queue for all the sessions, which keeps their asynchronous runs in order."""
        self.restore(snapshot or {})

    @property
    def length(self) -> int:
        return self._caches[...].length

    def arrays(self, states: Sequence[State], sizes: Bindings) -> tuple[Array, ...]:
        """The present values. One that does not grow stays one array, which direct calls keep."""
        arrays = []
        for state in states:
            shape = sizes.shape(state.shape or state.initial.shape)
            if state.axis is None:
                arrays.append(self._fixed(state.name, shape, state.initial))
            else:
                arrays.append(self._cache(state, state.axis, shape))
        return tuple(arrays)

    def commit(
        self, states: Sequence[State], old: Sequence[Array], new: Sequence[Array], sizes: Bindings
    ) -> None:
        """Take a run's results, all or none. Those that were updated in place cost nothing."""
        targets: list[Any] = []
        sources: list[Any] = []
        length, buffers = self._caches[...]
        replaced = {}
        for state, before, after in zip(states, old, new, strict=True):
            if state.axis is not None:
                length = sizes(state.next_length or after.shape[state.axis])
                replaced[state.name] = after, state.axis
            elif after is not before:
                targets.append(before)
                sources.append(after)
        overwrite([*targets, self._caches], [*sources, Caches(length, buffers | replaced)])

    def truncate(self, length: int) -> None:
        with self.turn:
            if not (isinstance(length, Integral) and 0 <= length <= self.length):
                raise InputError(f"the state's length is {self.length}, so it cannot be {length!r}")
            self._caches[...] = Caches(int(length), self._caches[...].buffers)

    def reset(self) -> None:
        with self.turn, self.lock:
            present, initial = zip(
                *self._values.values(), (self._caches, Caches(0, {})), strict=True
            )
            overwrite(present, initial)

    def copy(self) -> States:
        return States(*self._contents())

    def restore(self, snapshot: Snapshot) -> None:
        arrays = [self._fixed(name, shape, x) for (name, shape, _), (_, x) in snapshot.items()]
        with self.lock:
            overwrite(arrays, [present for present, _ in snapshot.values()])

    def __reduce__(self) -> tuple[Any, ...]:
        return States, self._contents()

    def _contents(self) -> tuple[Snapshot, Caches]:
        with self.turn, self.lock:
            entries = list(self._values.items())
            snapshot = {key: (present.copy(), initial) for key, (present, initial) in entries}
            return snapshot, self._caches[...].trimmed()

    def _fixed(self, name: str, shape: tuple[int, ...], initial: Array) -> Array:
        if (key := (name, shape, initial.dtype)) not in self._values:
            # Another thread may be adding it too.
            self._values.setdefault(key, (np.full(shape, initial, initial.dtype), initial))
        return self._values[key][0]

    def _cache(self, state: State, axis: int, shape: tuple[int, ...]) -> Array:
        """Its buffer, which moves if it has another size than the run needs."""
        length, buffers = self._caches[...]
        old, _ = buffers.get(state.name, (None, axis))
        if old is not None and old.shape == shape:
            return old
        new = np.zeros(shape, state.initial.dtype)
        if length:
            kept = _start(new, axis, length)
            if old is None or (old := _start(old, axis, length)).shape != kept.shape:
                held = "nothing" if old is None else list(old.shape)
                raise InputError(
                    f'these inputs need the state "{state.name}" to be {list(kept.shape)}, '
                    f"but it holds {held}; call reset() first"
                )
            kept[...] = old
        buffers[state.name] = new, axis
        return new


def _start(array: Array, axis: int, length: int) -> Array:
    return array[(slice(None),) * axis + (slice(length),)]
