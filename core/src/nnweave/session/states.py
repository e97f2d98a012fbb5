"""The tensors that last from one run of a session to the next."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from itertools import repeat
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from nnweave.backend import DeviceTensor, IDevice
from nnweave.concurrency import fork_safe_lock, overwrite
from nnweave.errors import InputError
from nnweave.ir import Array, Bindings, DType, State

if TYPE_CHECKING:
    from nnweave.session.background import RunQueue

Tensor: TypeAlias = Array | DeviceTensor
_Key: TypeAlias = tuple[str, tuple[int, ...], DType]
"""Has the shape, so that a batch of another size gets states of its own."""
Snapshot: TypeAlias = Mapping[_Key, tuple[Array, Array]]
"""The present and the initial value of each state that does not grow."""


class Caches(NamedTuple):
    """The states that grow. What lies past a state's length in its buffer means nothing."""

    lengths: dict[str, int]
    buffers: dict[str, tuple[Tensor, int]]
    """By name, each with the axis along which it grows."""

    def trimmed(self) -> Caches:
        cut = {}
        for name, (x, axis) in self.buffers.items():
            shape = _with_size(x.shape, axis, length := self.lengths.get(name, 0))
            cut[name] = _moved(x, axis, length, shape, _device_of(x)), axis
        return Caches(self.lengths, cut)


class States:
    """The sessions for a file's signatures share one of these; a clone has its own."""

    def __init__(self, snapshot: Snapshot | None = None, caches: Caches | None = None) -> None:
        """Both are copied, as a pickle's arrays may be read-only, or shared with others."""
        self.turn = fork_safe_lock()
        """Held, before `lock`, from reading the caches' length until a run has committed it."""
        self.lock = fork_safe_lock()
        """Held while the arrays are read or written."""
        self._values: dict[_Key, tuple[Array, Array]] = {}
        self._caches: dict[Any, Caches] = {...: (caches or Caches({}, {})).trimmed()}
        """Under the key by which `overwrite` replaces them together with the other states."""
        self._resident: dict[Any, dict[_Key, DeviceTensor]] = {...: {}}
        """Under that key too: the states on a device, whose arrays in `_values` are out of date."""
        self._spares: dict[_Key, DeviceTensor] = {}
        self._has_left_host = self._has_direct_call = False
        self.background: RunQueue | None = None
        """One queue for all the sessions, which keeps their asynchronous runs in order."""
        self.restore(snapshot or {})

    def length(self, names: Collection[str]) -> int:
        """Of those of these states that grow. They can run together only if they all have it."""
        return max(map(self._caches[...].lengths.get, names, repeat(0)), default=0)

    def arrays(
        self, states: Sequence[State], sizes: Bindings, devices: Sequence[IDevice | None] = ()
    ) -> list[Any]:
        """The present values, each moved to its device or to the host. Hold `lock`."""
        arrays, length = [], self.length([state.name for state in states])
        for state, device in zip(states, devices or repeat(None), strict=False):
            shape = sizes.shape(state.shape or state.initial.shape)
            if state.axis is not None:
                arrays.append(self._cache(state, state.axis, length, shape, device))
                continue
            array = self._fixed(state.name, shape, state.initial)
            is_host = not (device or self._has_left_host)
            arrays.append(array if is_host else self._on(device, _key(state, array)))
        return arrays

    def for_direct_call(self, states: Sequence[State], sizes: Bindings) -> tuple[Array, ...]:
        """Arrays that hold the present values from now on, even if a device computes them."""
        self._has_direct_call = True
        with self.lock if self._has_left_host else nullcontext():
            self._bring_home()
            return tuple(self.arrays(states, sizes))

    def take_spare(self, state: State, present: DeviceTensor) -> DeviceTensor | None:
        """A tensor for the next value. Two take turns, so that a failed run changes nothing."""
        spare = self._spares.pop(_key(state, present), None)
        return spare if spare and spare.device is present.device else None

    def commit(
        self, states: Sequence[State], old: Sequence[Any], new: Sequence[Any], sizes: Bindings
    ) -> None:
        """Take a run's results, all or none. Those that were updated in place cost nothing."""
        targets: list[Any] = [self._caches, self._resident]
        sources: list[Any] = []
        lengths, buffers = self._caches[...]
        grown, replaced, resident, spares = {}, {}, {}, {}
        for state, before, after in zip(states, old, new, strict=True):
            if state.axis is not None:
                grown[state.name] = sizes(state.next_length or after.shape[state.axis])
                replaced[state.name] = after, state.axis
            elif isinstance(after, DeviceTensor) and self._has_direct_call:
                targets.append(self._values[_key(state, after)][0])
                sources.append(after.read())
            elif isinstance(after, DeviceTensor):
                key = _key(state, after)
                resident[key] = after
                if after is not before:
                    spares[key] = before
            elif after is not before:
                targets.append(before)
                sources.append(after)
        caches = Caches(lengths | grown, buffers | replaced)
        overwrite(targets, [caches, self._resident[...] | resident, *sources])
        self._spares |= spares

    def buffers(self, names: Sequence[str], length: int) -> list[Tensor]:
        """Those of these growing states that exist with this length, as they are. Hold `lock`."""
        lengths, buffers = self._caches[...]
        return [buffers[name][0] for name in names if lengths.get(name) == length]

    def set_length(self, names: Collection[str], length: int) -> None:
        """Hold `turn`."""
        lengths, buffers = self._caches[...]
        self._caches[...] = Caches(lengths | dict.fromkeys(names, length), buffers)

    def truncate(self, names: Collection[str], length: int) -> None:
        with self.turn:
            now, lengths = self.length(names), self._caches[...].lengths
            if not (isinstance(length, Integral) and 0 <= length <= now):
                raise InputError(f"the state's length is {now}, so it cannot be {length!r}")
            self.set_length([x for x in names if lengths.get(x, 0) > int(length)], int(length))

    def reset(self) -> None:
        with self.turn, self.lock:
            emptied: Any = (self._caches, Caches({}, {})), (self._resident, {})
            present, initial = zip(*self._values.values(), *emptied, strict=True)
            overwrite(present, initial)

    def copy(self) -> States:
        snapshot, caches = self._contents()
        (copy := States(snapshot))._caches[...] = caches
        return copy

    def restore(self, snapshot: Snapshot) -> None:
        arrays = [self._fixed(name, shape, x) for (name, shape, _), (_, x) in snapshot.items()]
        with self.lock:
            self._bring_home()
            overwrite(arrays, [present for present, _ in snapshot.values()])

    def __reduce__(self) -> tuple[Any, ...]:
        return States, self._contents()

    def _contents(self) -> tuple[Snapshot, Caches]:
        with self.turn, self.lock:
            entries, resident = list(self._values.items()), self._resident[...]
            snapshot = {key: (np.array(resident.get(key, x)), first) for key, (x, first) in entries}
            return snapshot, self._caches[...].trimmed()

    def _fixed(self, name: str, shape: tuple[int, ...], initial: Array) -> Array:
        if (key := (name, shape, initial.dtype)) not in self._values:
            # Another thread may be adding it too.
            self._values.setdefault(key, (np.full(shape, initial, initial.dtype), initial))
        return self._values[key][0]

    def _on(self, device: IDevice | None, key: _Key) -> Tensor:
        """A state that does not grow, moved if it is elsewhere."""
        self._has_left_host = True
        array, resident = self._values[key][0], self._resident[...]
        if key in resident and resident[key].device is not device:
            array[...] = resident[key].read()
            del resident[key]
        if device and key not in resident:
            return device.tensor(array)  # it becomes the present value only with a result
        return resident.get(key, array)

    def _bring_home(self) -> None:
        for key in list(self._resident[...]):
            self._on(None, key)

    def _cache(
        self, state: State, axis: int, length: int, shape: tuple[int, ...], device: IDevice | None
    ) -> Tensor:
        """Its buffer, which moves if it has another size or place than the run needs."""
        lengths, buffers = self._caches[...]
        (old, _), own = buffers.get(state.name, (None, axis)), lengths.get(state.name, 0)
        if old is not None and (own, old.shape) == (length, shape) and _device_of(old) is device:
            return old
        kept = _with_size(shape, axis, length)
        if not length:
            old = np.empty(kept, state.initial.dtype)
        if old is None or _with_size(old.shape, axis, min(own, old.shape[axis])) != kept:
            held = "nothing" if old is None else list(_with_size(old.shape, axis, own))
            raise InputError(
                f'these inputs need the state "{state.name}" to be {list(kept)}, '
                f"but it holds {held}; call reset() first"
            )
        buffers[state.name] = (new := _moved(old, axis, length, shape, device)), axis
        return new


def _key(state: State, present: Tensor) -> _Key:
    return state.name, present.shape, present.dtype


def _device_of(tensor: Tensor) -> IDevice | None:
    return tensor.device if isinstance(tensor, DeviceTensor) else None


def _with_size(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _moved(
    old: Tensor, axis: int, length: int, shape: tuple[int, ...], device: IDevice | None
) -> Tensor:
    """A new tensor that starts, along an axis, as the old one does."""
    if isinstance(old, DeviceTensor) and old.device is device:
        return old.resized(axis, shape[axis], length)
    new, start = np.zeros(shape, old.dtype), (slice(None),) * axis + (slice(length),)
    new[start] = np.asarray(old)[start]
    return device.tensor(new) if device else new
