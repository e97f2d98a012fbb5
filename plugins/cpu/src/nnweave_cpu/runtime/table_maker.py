"""Makes the table of a loaded model for given sizes: natively, or else exactly in Python."""

import ctypes
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from nnweave.backend import Limits
from nnweave.compiler import LaunchList, SizeFunction
from nnweave.errors import LimitError
from nnweave.ir import Bindings, TensorType, int64, nominal_size
from nnweave.lazy import cached_property
from nnweave.platform import allowed_cpus
from nnweave_cpu.runtime.layouts import FILL, MAX_THREADS, Filler, Header
from nnweave_cpu.runtime.library import Library
from nnweave_cpu.runtime.records import Record
from nnweave_cpu.runtime.table import TableProgram, has_native_ramps

_Fill = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p)
_CONTENTS_KEPT = 4
"""For each size table that Python computes, so that a few shapes in turn need not wait for it."""


class TableMaker:
    """A table is a bytearray, and is valid for as long as this lives."""

    def __init__(
        self,
        launches: LaunchList,
        program: TableProgram,
        library: Library,
        threads: int,
        limits: Limits,
        broadcasts: Mapping[str, TensorType],
    ) -> None:
        self.launches, self.program, self.library = launches, program, library
        self.symbols = sorted(program.sizes.symbols)
        self._limits, self._broadcasts = limits, broadcasts
        cpus = min(allowed_cpus(), MAX_THREADS)
        self._inputs: dict[Any, int] = {
            **{key: library.address(key) for key in program.sizes.inputs if isinstance(key, str)},
            **launches.weight_offsets(),
            Header.THREADS: min(threads, cpus),
            Header.WORKERS: cpus - 1,
            Header.CONSTANTS: launches.constants.ctypes.data,
        }
        functions = list(launches.tables.values())
        self._in_python = {n: f for n, f in enumerate(functions) if not has_native_ramps(f)}
        self._size_tables = _SizeTables(functions, self.symbols, program.offsets_place)

    def table(self, sizes: Bindings) -> bytearray:
        if not self.symbols:
            return self._fixed_table
        try:
            values = struct.pack(f"{len(self.symbols)}q", *map(sizes.values.get, self.symbols))
        except struct.error:  # data has given a size past int64
            return self._exact_table(sizes)
        return self._fill(values) or self._exact_table(sizes)

    def registers(self, sizes: Bindings) -> list[int]:
        program = self.program.sizes
        return program.run(program.registers(self._inputs), sizes.values)

    def filler(self, program: TableProgram) -> Record | None:
        """The `Filler` for this or a stricter program; `None` if a constant is past int64."""
        sizes = program.sizes
        try:
            registers = np.array(sizes.registers(self._inputs), int64)
        except OverflowError:
            return None
        fields = {
            Filler.REGISTERS: registers,
            Filler.REGISTER_BYTES: registers.nbytes,
            Filler.CODE: sizes.code,
            Filler.INSTRUCTIONS: len(sizes.code),
            Filler.SYMBOLS: np.array([sizes.symbols[name] for name in self.symbols], np.int32),
            Filler.SYMBOL_COUNT: len(self.symbols),
            Filler.SOURCES: program.sources,
            Filler.WORDS: len(program.sources),
            Filler.COMPLETE: partial(self._size_tables.write, list(self._in_python))
            if self._in_python
            else 0,
        }
        return Record([fields[field] for field in Filler])

    @cached_property
    def _fill(self) -> Callable[[bytes], Any]:
        if (filler := self.filler(self.program)) is None:
            return lambda values: None
        return partial(_Fill(self.library.address(FILL)), filler)

    @cached_property
    def _fixed_table(self) -> bytearray:
        return self._exact_table(Bindings())

    def _exact_table(self, sizes: Bindings) -> bytearray:
        for subject, type_ in self._broadcasts.items():
            nbytes = nominal_size(sizes.shape(type_.shape)) * type_.dtype.itemsize
            self._limits.check("tensor_bytes", nbytes, subject)
        registers = self.registers(sizes)
        words = [registers[source] for source in self.program.sources.tolist()]
        self._limits.check("memory_bytes", words[Header.SCRATCH_BYTES], "a run")
        self._limits.check("memory_bytes", words[Header.BYTES] - words[Header.TABLES], "a run")
        # A size that data has given may be past int64 here, and only Python would read it.
        start = self.program.offsets_place + len(self.launches.tables)
        words[start : start + len(self.symbols)] = [0] * len(self.symbols)
        words[Header.MARGIN] = 0
        table = bytearray(words[Header.BYTES])
        try:
            struct.pack_into(f"{len(words)}q", table, 0, *words)
        except struct.error as error:
            raise LimitError("with these inputs, a size is over 2**63") from error
        self._size_tables.write(range(len(self.launches.tables)), table, sizes)
        return table


class _SizeTables:
    """Computes size tables in Python."""

    def __init__(
        self, functions: Sequence[SizeFunction], symbols: Sequence[str], place: int
    ) -> None:
        self._functions, self._symbols, self._place = functions, symbols, place

        @lru_cache(_CONTENTS_KEPT * len(functions))
        def contents(number: int, arguments: tuple[int, ...]) -> bytes:
            function = functions[number]
            return function.compute(*arguments).astype(function.type.dtype).tobytes()

        self._contents = contents

    def write(
        self, numbers: Iterable[int], table: bytearray, sizes: Bindings | None = None
    ) -> None:
        """Into a table whose words are complete. By default the sizes are read from those."""
        with memoryview(table) as view, view.cast("q") as words:
            if sizes is None:
                values = words[self._place + len(self._functions) :][: len(self._symbols)].tolist()
                sizes = Bindings(dict(zip(self._symbols, values, strict=True)))
            for number in numbers:
                contents = self._contents(number, sizes.shape(self._functions[number].sizes))
                start = words[Header.TABLES] + words[self._place + number]
                view[start : start + len(contents)] = contents
