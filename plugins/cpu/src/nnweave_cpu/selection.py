"""Runs the operators whose result has a number of rows that depends on the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnweave.backend import IExecutable, IWorkload
from nnweave.compiler import aligned_bytes
from nnweave.ir import Array, Bindings, TensorType
from nnweave.lazy import dataclass
from nnweave_cpu.workload import Workload


@dataclass(frozen=True)
class SelectionWorkload(IWorkload):
    """`padded` gives room for every possible row, and how many are used."""

    padded: Workload

    def bind(self, sizes: Bindings) -> IExecutable:
        types = [y.with_shape(sizes.shape(y.shape)) for y in self.padded.program.outputs]
        return _Trimmed(self.padded.bind(sizes), types)


@dataclass(frozen=True)
class _Trimmed(IExecutable):
    padded: IExecutable
    types: Sequence[TensorType]

    def produce(self, inputs: Sequence[Array]) -> Sequence[Array]:
        rows, count = outputs = [np.empty(y.static_shape, y.dtype) for y in self.types]
        self.padded.execute(inputs, outputs, aligned_bytes(self.padded.scratch_bytes))
        return [rows[:count].copy()]

    def execute(self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> None:
        outputs[0][...] = self.produce(inputs)[0]
