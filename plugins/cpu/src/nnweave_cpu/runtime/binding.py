"""Binds the generated entries to one model, by filling in the `Closure` that they read."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from types import SimpleNamespace
from typing import Any

import numpy as np

from nnweave.backend import DirectCall, checkpoint
from nnweave.compiler import aligned_bytes, round_up
from nnweave.ir import Array, Bindings, Dim, Expr, TensorType, bounds
from nnweave_cpu.runtime.layouts import FILL, Closure, Tensor
from nnweave_cpu.runtime.object_layout import checked_numpy
from nnweave_cpu.runtime.process import this_process
from nnweave_cpu.runtime.records import Record, empty_pool
from nnweave_cpu.runtime.table_maker import TableMaker

_MAX_HEADROOM = 64 << 20


class _Bound(tuple[Any, ...]):
    """What a builtin is bound to: the closure's address, and all that it points to."""

    fallback: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A builtin pickles as its owner's attribute, so a copy of `run` becomes the fallback."""
        return SimpleNamespace, (), {"run": self.fallback}


def bind_execute(maker: TableMaker) -> Callable[..., int]:
    bound = _bound(maker, {}, [{}] * len(maker.program.tensor_places))
    return this_process(maker.library.cache_dir).execute.bound_to(bound)


def bind_run(
    maker: TableMaker, direct: DirectCall, arenas: Array
) -> Callable[..., dict[str, Array]] | None:
    """The inputs are the arguments, then the states; the outputs the results, then new states."""
    launches = maker.launches
    arguments = len(launches.inputs) - len(direct.states)
    computed = [name for name in direct.output_names if name not in direct.constants]
    copied = () if direct.in_place else direct.states
    successors = [(y.dtype, y.shape) for y in launches.outputs[len(computed) :]]
    fits = direct.in_place or successors == [(state.dtype, state.shape) for state in copied]
    is_distinct = len({*direct.output_names}) == len(direct.output_names)
    if not (fits and is_distinct and (numpy := checked_numpy())):
        return None
    if (tables := _table_fields(maker, direct, launches.inputs[:arguments])) is None:
        return None
    inputs, outputs = ([*map(_array_fields, side)] for side in (launches.inputs, launches.outputs))
    for tensors, names in ((inputs, direct.input_names), (outputs, computed)):
        for tensor, name in zip(tensors, names, strict=False):
            tensor[Tensor.NAME] = name
    for index, value in direct.pinned:
        data = np.array(value, inputs[index][Tensor.DTYPE], order="C")
        inputs[index] |= {Tensor.DATA: data, Tensor.DATA_BYTES: data.nbytes}
    for state, old in zip(direct.states, inputs[arguments:], strict=True):
        assert state.flags.carray
        old[Tensor.DATA] = state
    # New states wait at the arena's start until the run has succeeded.
    state_bytes = 0
    for state, new in zip(copied, outputs[len(computed) :], strict=False):
        new[Tensor.DATA] = state_bytes
        state_bytes += round_up(state.nbytes)

    constants = [part for name, y in direct.constants.items() for part in (name, y.copy)]
    note, number = direct.note or (np.empty(1 + len(maker.symbols), np.int64), 0)
    closure = tables | {
        Closure.STATES: len(direct.states),
        Closure.COPIED: len(copied),
        Closure.RESULTS: dict.fromkeys(direct.output_names),
        Closure.COMPUTED: len(computed),
        Closure.CONSTANTS: Record(constants),
        Closure.CONSTANT_COUNT: len(direct.constants),
        Closure.NOTE: note,
        Closure.NUMBER: number,
        Closure.STATE_BYTES: state_bytes,
        Closure.FALLBACK: direct.fallback,
        Closure.ARENAS: arenas,
        Closure.NEW_ARENA: _roomy_arena if maker.symbols else aligned_bytes,
        Closure.DICT_TYPE: dict if len(direct.input_names) == arguments else 0,
        Closure.ARRAY_TYPE: np.ndarray,
        Closure.NEW_ARRAY: numpy.new_array,
        Closure.SAME_DTYPE: numpy.same_dtype,
    }
    if direct.states:
        closure |= {Closure.ACQUIRE: direct.lock.acquire, Closure.RELEASE: direct.lock.release}
    bound = _bound(maker, closure, [*inputs, *outputs])
    bound.fallback = direct.fallback
    return this_process(maker.library.cache_dir).run.bound_to(bound)


def _table_fields(
    maker: TableMaker, direct: DirectCall, arguments: Sequence[TensorType]
) -> dict[Closure, Any] | None:
    """Where a run gets its table; `None` if the arguments' shapes do not decide that."""
    if not maker.symbols:
        return {Closure.TABLE: np.frombuffer(maker.table(Bindings()), np.uint8)}
    axes = {
        dim: (position, axis)
        for position, type_ in enumerate(arguments)
        for axis, dim in enumerate(type_.shape)
        if isinstance(dim, Expr) and dim.name
    }
    by_name = {dim.name: place for dim, place in axes.items()}
    if by_name.keys() != {*maker.symbols}:
        return None
    filler = maker.filler(maker.program.requiring(_margins(direct, axes, {*maker.symbols})))
    if filler is None:
        return None
    return {
        Closure.TABLES: empty_pool(),
        Closure.FILL: maker.library.address(FILL),
        Closure.FILLER: filler,
        Closure.AXES: np.array([by_name[name] for name in maker.symbols], np.int64),
        Closure.AXIS_COUNT: len(by_name),
    }


def _margins(direct: DirectCall, symbols: Iterable[Expr], known: Set[str]) -> Iterator[Dim]:
    """None is negative if the symbols are within their bounds and the guards hold."""
    for dim in symbols:
        low, high = bounds(dim)
        yield from (dim - int(low), int(high) - dim)
    for guard in direct.guards:
        if guard.symbols <= known:  # the others are left from nodes that were pruned
            yield guard.left - guard.right
            yield guard.right - guard.left if guard.exact else 0


def _roomy_arena(size: int) -> Array:
    """So that sizes which keep growing seldom need another. Untouched pages cost nothing."""
    return aligned_bytes(size + min(size, _MAX_HEADROOM))


def _array_fields(type_: TensorType) -> dict[Tensor, Any]:
    dtype = type_.dtype
    return {Tensor.DTYPE: dtype, Tensor.ITEM_BYTES: dtype.itemsize, Tensor.RANK: type_.rank}


def _bound(
    maker: TableMaker, closure: Mapping[Closure, Any], tensors: Sequence[Mapping[Tensor, Any]]
) -> _Bound:
    closure = {
        Closure.THREAD_POOL: this_process(maker.library.cache_dir).thread_pool,
        Closure.CHECKPOINT: checkpoint,
        Closure.INPUTS: len(maker.launches.inputs),
        Closure.TENSORS: len(tensors),
        **closure,
    }
    fields = [closure.get(field, 0) for field in Closure]
    for tensor, place in zip(tensors, maker.program.tensor_places, strict=True):
        fields += (place if field is Tensor.PLACE else tensor.get(field, 0) for field in Tensor)
    record = Record(fields)
    return _Bound((record.address, record, maker))
