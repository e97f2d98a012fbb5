"""A compiled partition with its machine code. It pickles, so a later load can skip the compiler."""

from collections.abc import Callable
from dataclasses import field, fields
from functools import partial
from typing import Any

from nnweave.backend import DirectCall, IExecutable, IWorkload, ModelContext
from nnweave.compiler import LaunchList
from nnweave.ir import Array, Bindings, TensorType
from nnweave.lazy import cached_property, dataclass
from nnweave_cpu.runtime.binding import bind_execute, bind_run
from nnweave_cpu.runtime.executable import Executable
from nnweave_cpu.runtime.layouts import FILL
from nnweave_cpu.runtime.library import Library, cached_objects
from nnweave_cpu.runtime.records import empty_pool
from nnweave_cpu.runtime.table import TableProgram, compile_table
from nnweave_cpu.runtime.table_maker import TableMaker


@dataclass
class Workload(IWorkload):
    program: LaunchList
    objects: dict[str, bytes]
    context: ModelContext
    broadcasts: dict[str, TensorType]
    """By their names in messages. They take no memory, so nothing else bounds the work on them."""
    table: TableProgram = field(init=False)

    def __post_init__(self) -> None:
        context, broadcasts = self.context, self.broadcasts.values()
        self.table = compile_table(self.program, context.planner, context.limits, broadcasts)
        if self.table.sizes.symbols:
            from nnweave_cpu.runtime.filler import write_fill

            target = context.runtime.target
            sources = {FILL: partial(write_fill, target)}
            (self.objects[FILL],) = cached_objects(target, sources, context.cache_dir)

    def bind(self, sizes: Bindings) -> IExecutable:
        return Executable(self._maker, self._execute, sizes)

    def direct_call_for_all(self, call: DirectCall) -> Callable[..., dict[str, Array]] | None:
        return bind_run(self._maker, call, self._arenas)

    @cached_property
    def _maker(self) -> TableMaker:
        context = self.context
        library = Library(self.objects.values(), self.objects, context.cache_dir)
        return TableMaker(
            self.program, self.table, library, context.threads, context.limits, self.broadcasts
        )

    @cached_property
    def _execute(self) -> Callable[..., int]:
        return bind_execute(self._maker)

    @cached_property
    def _arenas(self) -> Array:
        """The direct calls of a session and its clones take their arenas from one pool."""
        return empty_pool()

    def __getstate__(self) -> dict[str, Any]:
        return {kept.name: getattr(self, kept.name) for kept in fields(self)}
