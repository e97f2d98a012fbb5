"""The three ways in which the device's tensors get memory."""

from collections import Counter
from collections.abc import Hashable
from itertools import count

from nnweave.backend import IAllocator
from nnweave.ir import Array
from nnweave.lazy import cached_property
from nnweave.memory import ALIGNMENT, Block, MemoryPlan, Planner, plan_memory
from nnweave_acl_sim.checking import LifetimeChecker
from nnweave_acl_sim.tensors import Tensor, poison


def _allocate(allocator: IAllocator, size: int, checking: bool) -> Array:
    memory = allocator.allocate(size, ALIGNMENT)
    if checking:
        poison(memory)
    return memory


class ConstantManager:
    """Gives each constant a block of its own, so that each can be freed by itself."""

    def __init__(self, allocator: IAllocator) -> None:
        self.tensors: dict[Hashable, Tensor] = {}
        self._allocator = allocator
        self._uses: Counter[Hashable] = Counter()
        self._waiting: list[Tensor] = []
        self._unused: list[Hashable] = []
        """Uses that have ended. They are only noted here, as a finalizer may run at any time."""

    def add(self, index: Hashable, tensor: Tensor, uses: int) -> None:
        self.tensors[index] = tensor
        self._uses[index] = uses
        self._waiting.append(tensor)

    def mark_unused(self, index: Hashable) -> None:
        """One of the constant's users has repacked it, or is gone."""
        self._unused.append(index)

    def allocate(self) -> None:
        while self._waiting:
            tensor = self._waiting.pop()
            tensor.memory = _allocate(self._allocator, tensor.nbytes, tensor.options.checking)

    def deallocate_unused(self) -> None:
        while self._unused:
            index = self._unused.pop()
            self._uses[index] -= 1
            if self._uses[index] <= 0:
                self._free(index)

    def deallocate(self) -> None:
        self._waiting.clear()
        for index in list(self.tensors):
            self._free(index)

    def _free(self, index: Hashable) -> None:
        del self._uses[index]
        if (tensor := self.tensors.pop(index, None)) and tensor.memory is not None:
            self._allocator.free(tensor.memory)
            tensor.memory = None


class PoolManager:
    """Tensors share one block, as far as the order of their starts and finishes allows."""

    def __init__(self, allocator: IAllocator, planner: Planner, checking: bool) -> None:
        self.tensors: dict[Hashable, Tensor] = {}
        self._allocator = allocator
        self._planner = planner
        self._checking = checking
        self._clock = count(1)
        self._starts: dict[Tensor, int] = {}
        self._finishes: dict[Tensor, int] = {}
        self._memory: Array | None = None

    def start_lifetime(self, tensor: Tensor) -> None:
        """The first start counts, and the last finish, for a tensor and all its views."""
        self._starts.setdefault(tensor, next(self._clock))
        self._finishes.pop(tensor, None)

    def finish_lifetime(self, tensor: Tensor) -> None:
        self._finishes[tensor] = next(self._clock)

    @cached_property
    def blocks(self) -> dict[Tensor, Block]:
        """A tensor with no start lives from the outset, and one with no finish to the end."""
        end = next(self._clock)
        return {
            tensor: Block(
                tensor.nbytes, self._starts.get(tensor, 0), self._finishes.get(tensor, end)
            )
            for tensor in self.tensors.values()
        }

    @cached_property
    def plan(self) -> MemoryPlan:
        return plan_memory(list(self.blocks.values()), planner=self._planner)

    @cached_property
    def offsets(self) -> dict[Tensor, int]:
        return dict(zip(self.blocks, self.plan.offsets, strict=True))

    def allocate(self) -> None:
        if self._memory is not None or not self.tensors:
            return
        self._memory = _allocate(self._allocator, self.plan.size, self._checking)
        checker = LifetimeChecker(self.blocks) if self._checking else None
        for tensor, offset in self.offsets.items():
            tensor.memory = self._memory[offset : offset + tensor.nbytes]
            tensor.watch = checker

    def deallocate(self) -> None:
        for tensor in self.tensors.values():
            tensor.memory = tensor.watch = None
        if self._memory is not None:
            self._allocator.free(self._memory)
            self._memory = None


class InternalBufferManager(PoolManager):
    """Kernels' scratch. The device runs one kernel at a time, so no two buffers live at once."""

    def add(self, index: Hashable, tensor: Tensor) -> None:
        self.tensors[index] = tensor
        self.start_lifetime(tensor)
        self.finish_lifetime(tensor)
