"""Binds the generated entries to one table, by filling in the `Closure` that they read."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from nnweave.backend import DirectCall, checkpoint
from nnweave.compiler import aligned_bytes, round_up
from nnweave.ir import Array, TensorType
from nnweave_cpu.runtime.layouts import IDLE_ARENAS, Closure, Tensor
from nnweave_cpu.runtime.library import Library
from nnweave_cpu.runtime.object_layout import checked_numpy
from nnweave_cpu.runtime.process import this_process
from nnweave_cpu.runtime.table import CallTable

_arenas: WeakKeyDictionary[Library, Array] = WeakKeyDictionary()
"""The runs of all shapes of a model take their arenas from one pool."""


class _Bound(tuple[Any, ...]):
    """What a builtin is bound to: the closure's address, its words, and all that they point to."""

    fallback: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A builtin pickles as its owner's attribute, so a copy of `run` becomes the fallback."""
        return SimpleNamespace, (), {"run": self.fallback}


def bind_execute(table: CallTable) -> Callable[..., int]:
    types = (*table.schedule.inputs, *table.schedule.outputs)
    tensors = [{Tensor.BYTES: type_.nbytes} for type_ in types]
    closure = {Closure.SCRATCH_BYTES: table.scratch_bytes}
    return this_process(table.library.cache_dir).execute.bound_to(_bound(table, closure, tensors))


def bind_run(table: CallTable, direct: DirectCall) -> Callable[..., dict[str, Array]] | None:
    """The inputs are the arguments, then the states; the outputs the results, then new states."""
    if not ((numpy := checked_numpy()) and _can_run_natively(table, direct)):
        return None
    inputs = [_array_fields(type_) for type_ in table.schedule.inputs]
    outputs = [_array_fields(type_) for type_ in table.schedule.outputs]
    arguments, results = len(inputs) - len(direct.states), len(direct.output_names)
    for tensors, names in ((inputs, direct.input_names), (outputs, direct.output_names)):
        for tensor, name in zip(tensors, names, strict=False):
            tensor[Tensor.NAME] = name
    for index, value in direct.pinned:
        inputs[index][Tensor.DATA] = np.array(value, inputs[index][Tensor.DTYPE], order="C")
    # New states wait at the arena's end until the run has succeeded.
    arena_bytes = table.scratch_bytes
    for state, old, new in zip(direct.states, inputs[arguments:], outputs[results:], strict=True):
        assert state.flags.carray
        old[Tensor.DATA] = state
        new[Tensor.DATA] = arena_bytes
        arena_bytes += round_up(state.nbytes)

    closure = {
        Closure.SCRATCH_BYTES: arena_bytes,
        Closure.STATES: len(direct.states),
        Closure.FALLBACK: direct.fallback,
        Closure.ARENAS: _arenas.setdefault(table.library, _empty_pool()),
        Closure.NEW_ARENA: partial(aligned_bytes, arena_bytes),
        Closure.DICT_TYPE: dict if len(direct.input_names) == arguments else 0,
        Closure.ARRAY_TYPE: np.ndarray,
        Closure.NEW_ARRAY: numpy.new_array,
        Closure.SAME_DTYPE: numpy.same_dtype,
    }
    if direct.states:
        closure |= {Closure.ACQUIRE: direct.lock.acquire, Closure.RELEASE: direct.lock.release}
    bound = _bound(table, closure, [*inputs, *outputs])
    bound.fallback = direct.fallback
    return this_process(table.library.cache_dir).run.bound_to(bound)


def _can_run_natively(table: CallTable, direct: DirectCall) -> bool:
    names = direct.output_names
    states = [(state.dtype, state.shape) for state in direct.states]
    new_states = [(type_.dtype, type_.shape) for type_ in table.schedule.outputs[len(names) :]]
    return len(set(names)) == len(names) and states == new_states


def _array_fields(type_: TensorType) -> dict[Tensor, Any]:
    return {
        Tensor.BYTES: type_.nbytes,
        Tensor.DTYPE: type_.dtype,
        Tensor.RANK: type_.rank,
        Tensor.SHAPE: np.array(type_.shape, np.int64),
    }


def _bound(
    table: CallTable, closure: Mapping[Closure, Any], tensors: Sequence[Mapping[Tensor, Any]]
) -> _Bound:
    closure = {
        Closure.TABLE: table.address,
        Closure.THREAD_POOL: this_process(table.library.cache_dir).thread_pool,
        Closure.CHECKPOINT: checkpoint,
        Closure.INPUTS: len(table.schedule.inputs),
        Closure.TENSORS: len(tensors),
        **closure,
    }
    fields = [closure.get(field, 0) for field in Closure]
    fields += (tensor.get(field, 0) for tensor in tensors for field in Tensor)
    words = np.array([_word(field) for field in fields], np.int64)
    return _Bound((words.ctypes.data, words, table, *fields))


def _word(field: object) -> int:
    """An int stays; an array becomes its data's address, and any other object its own."""
    if isinstance(field, int | np.integer):
        return int(field)
    return field.ctypes.data if isinstance(field, np.ndarray) else id(field)


def _empty_pool() -> Array:
    """An array of null references. When it is freed, NumPy releases what runs have left in it."""
    pool = np.empty(IDLE_ARENAS, object)
    ctypes.memset(pool.ctypes.data, 0, pool.nbytes)
    return pool
