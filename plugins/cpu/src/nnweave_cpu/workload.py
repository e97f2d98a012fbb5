"""A compiled partition with its machine code. It pickles, so a later load can skip the compiler."""

from dataclasses import dataclass
from typing import Any

from nnweave.backend import IExecutable, IWorkload, ModelContext
from nnweave.compiler import LaunchList
from nnweave.ir import Bindings, TensorType, nominal_size
from nnweave.lazy import cached_property
from nnweave_cpu.runtime.executable import Executable
from nnweave_cpu.runtime.library import Library


@dataclass
class Workload(IWorkload):
    program: LaunchList
    objects: dict[str, bytes]
    context: ModelContext
    broadcasts: dict[str, TensorType]
    """By their names in messages. They take no memory, so nothing else bounds the work on them."""

    def bind(self, sizes: Bindings) -> IExecutable:
        for subject, type_ in self.broadcasts.items():
            nbytes = nominal_size(sizes.shape(type_.shape)) * type_.dtype.itemsize
            self.context.limits.check("tensor_bytes", nbytes, subject)
        schedule = self.program.schedule(sizes, self.context.planner)
        return Executable(schedule, self._library, self.context.threads)

    @cached_property
    def _library(self) -> Library:
        return Library(self.objects.values(), self.objects, self.context.cache_dir)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_library"}
