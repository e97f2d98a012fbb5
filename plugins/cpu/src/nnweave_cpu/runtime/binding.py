"""Binding the generated builtins to one table."""

import ctypes
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from nnweave.backend import DirectCall, checkpoint
from nnweave.ir import Array
from nnweave_cpu.isa import host_target
from nnweave_cpu.runtime.layouts import EXECUTE, MAX_THREADS, RUN, SLOT_WORDS, Plan, Tensor
from nnweave_cpu.runtime.library import Library, cached_objects
from nnweave_cpu.runtime.memory import aligned_bytes, round_up
from nnweave_cpu.runtime.table import Table

_NEW_FROM_DESCR, _EQUIVALENT_TYPES = 94, 182
"""Places in NumPy's table of C functions, which never change."""
_FASTCALL_WITH_KEYWORDS = 0x82
_RUN_DOC = b"Run the model on arrays in its order, or on one dict of them; gives a dict."
_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _Bound(tuple[Any, ...]):
    """What a builtin is bound to. A builtin pickles as an attribute of it, by its name."""

    fallback: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SimpleNamespace, (), {"run": self.fallback}


class _Process:
    """The generated runtime and its workers' memory, which all models share."""

    def __init__(self, cache_dir: Path | None) -> None:
        target = host_target("portable")

        def write() -> Any:
            from nnweave_cpu.runtime.entries import write_entries

            return write_entries(target)

        # The objects' layouts depend on the interpreter.
        key = f"entries-{sys.implementation.cache_tag}{sys.abiflags}"
        objects = cached_objects(target, {key: write}, cache_dir)
        self._library = Library(objects, (EXECUTE, RUN), cache_dir)
        address = self._library.address
        self.execute = _MethodDef(b"execute", address(EXECUTE), _FASTCALL_WITH_KEYWORDS, None)
        self.run = _MethodDef(b"run", address(RUN), _FASTCALL_WITH_KEYWORDS, _RUN_DOC)
        slots = aligned_bytes(MAX_THREADS * SLOT_WORDS * 8)
        self.slots = slots.ctypes.data
        os.register_at_fork(after_in_child=partial(slots.fill, 0))  # a child has no workers yet
        # Workers outlive the interpreter's last collection, so none of this is ever freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self, slots)))


_processes: list[_Process] = []
_arenas: WeakKeyDictionary[Library, list[Array]] = WeakKeyDictionary()
"""The runs of all shapes of a model take their arenas from one list."""


def bind_execute(table: Table) -> Callable[..., int]:
    types = (*table.schedule.inputs, *table.schedule.outputs)
    tensors = [{Tensor.BYTES: type_.nbytes} for type_ in types]
    plan = {Plan.SCRATCH_BYTES: table.scratch_bytes}
    return _bind(_process(table).execute, table, plan, tensors)


def bind_run(table: Table, direct: DirectCall) -> Callable[..., dict[str, Array]] | None:
    inputs, outputs = table.schedule.inputs, table.schedule.outputs
    given, names = len(inputs) - len(direct.states), direct.output_names
    new_states = outputs[len(names) :]
    if (
        "t" in sys.abiflags  # no GIL guards the arenas
        or len(set(names)) < len(names)
        or [(state.dtype, state.shape) for state in direct.states]
        != [(type_.dtype, type_.shape) for type_ in new_states]
    ):
        return None
    assert all(state.flags.carray for state in direct.states)

    tensors: list[dict[Tensor, Any]] = [
        {
            Tensor.BYTES: type_.nbytes,
            Tensor.DTYPE: type_.dtype,
            Tensor.RANK: type_.rank,
            Tensor.SHAPE: np.array(type_.shape, np.int64),
        }
        for type_ in (*inputs, *outputs)
    ]
    for index, name in (*enumerate(direct.input_names), *enumerate(names, len(inputs))):
        tensors[index][Tensor.NAME] = name
    for index, value in direct.pinned:
        tensors[index][Tensor.DATA] = np.array(value, inputs[index].dtype, order="C")
    size = table.scratch_bytes
    for index, state in enumerate(direct.states):
        tensors[given + index][Tensor.DATA] = state
        tensors[len(inputs) + len(names) + index][Tensor.DATA] = size
        size += round_up(state.nbytes)

    arenas = _arenas.setdefault(table.library, [])
    plan = {
        Plan.SCRATCH_BYTES: size,
        Plan.STATES: len(direct.states),
        Plan.FALLBACK: direct.fallback,
        Plan.ARENAS: arenas,
        Plan.NEW_ARENA: partial(_new_arena, arenas, size),
        Plan.DICT_TYPE: dict if len(direct.input_names) == given else 0,
        Plan.ARRAY_TYPE: np.ndarray,
        Plan.NEW_ARRAY: _numpy_function(_NEW_FROM_DESCR),
        Plan.SAME_DTYPE: _numpy_function(_EQUIVALENT_TYPES),
    }
    if direct.states:
        plan |= {Plan.ACQUIRE: direct.lock.acquire, Plan.RELEASE: direct.lock.release}
    return _bind(_process(table).run, table, plan, tensors)


def _process(table: Table) -> _Process:
    if not _processes:  # threads that race here agree on the first
        _processes.append(_Process(table.library.cache_dir))
    return _processes[0]


def _bind(
    method: _MethodDef,
    table: Table,
    plan: Mapping[Plan, Any],
    tensors: Sequence[Mapping[Tensor, Any]],
) -> Callable[..., Any]:
    """Fields that are ints stay; arrays become their data's address, other objects their own."""
    plan = {
        Plan.TABLE: table.address,
        Plan.SLOTS: _process(table).slots,
        Plan.CHECKPOINT: checkpoint,
        Plan.INPUTS: len(table.schedule.inputs),
        Plan.TENSORS: len(tensors),
        **plan,
    }
    fields = [plan.get(field, 0) for field in Plan]
    fields += (tensor.get(field, 0) for tensor in tensors for field in Tensor)
    words = np.array([_word(field) for field in fields], np.int64)
    bound = _Bound((words, table, *fields))
    bound.fallback = plan.get(Plan.FALLBACK)
    builtin: Callable[..., Any] = _new_builtin(ctypes.addressof(method), bound, None)
    return builtin


@cache
def _numpy_function(place: int) -> int:
    signature = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_char_p)
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    return int(signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)[place])


def _word(field: object) -> int:
    if isinstance(field, int | np.integer):
        return int(field)
    return field.ctypes.data if isinstance(field, np.ndarray) else id(field)


def _new_arena(arenas: list[Array], size: int) -> Array:
    arena = aligned_bytes(size)
    arenas[:] = [*(other for other in arenas if other.size >= size), arena]
    return arena
