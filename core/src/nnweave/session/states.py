"""The tensors that last from one run of a session to the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from nnweave.concurrency import fork_safe_lock, overwrite
from nnweave.ir import Array, DType, State

if TYPE_CHECKING:
    from nnweave.session.background import Background

_Key: TypeAlias = tuple[str, tuple[int, ...], DType]
"""Has the shape, so that a batch of another size gets states of its own."""
Snapshot: TypeAlias = Mapping[_Key, tuple[Array, Array]]
"""The present and the initial value of each state."""


class States:
    """The sessions for a file's signatures share one of these; a clone has its own."""

    def __init__(self, snapshot: Snapshot | None = None) -> None:
        self.lock = fork_safe_lock()
        """Held while the arrays are read or written."""
        self._values: dict[_Key, tuple[Array, Array]] = {}
        self.background: Background | None = None
        """One queue for all the sessions, which keeps their asynchronous runs in order."""
        self.restore(snapshot or {})

    def arrays(self, states: Sequence[State]) -> tuple[Array, ...]:
        """The present values. Each stays one array for good, as direct calls keep its address."""
        keys = [(state.name, state.initial.shape, state.initial.dtype) for state in states]
        for key, state in zip(keys, states, strict=True):
            if key not in self._values:  # another thread may be adding it too
                self._values.setdefault(key, (state.initial.copy(), state.initial))
        return tuple(self._values[key][0] for key in keys)

    def reset(self) -> None:
        with self.lock:
            values = list(self._values.values())
            overwrite([present for present, _ in values], [initial for _, initial in values])

    def snapshot(self) -> Snapshot:
        with self.lock:
            entries = list(self._values.items())
            return {key: (present.copy(), initial) for key, (present, initial) in entries}

    def restore(self, snapshot: Snapshot) -> None:
        states = [State(name, initial) for (name, _, _), (_, initial) in snapshot.items()]
        with self.lock:
            overwrite(self.arrays(states), [present for present, _ in snapshot.values()])

    def __reduce__(self) -> tuple[Any, ...]:
        return States, (self.snapshot(),)
