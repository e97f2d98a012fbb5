"""A device's tensors as parts of one buffer, which passes from each shape to the next."""

from collections.abc import Sequence
from typing import Any

from nnweave.backend import DeviceTensor, IDevice, IMemoryManager, ITensorManager, TensorRequest
from nnweave.ir import Bindings, Value
from nnweave.memory import Block, plan_memory
from nnweave.work import bytes_of

HEADROOM = 1.25
"""Over the size that a larger shape needs, so that a growing one seldom needs a new buffer."""


class DeviceTensorManager(ITensorManager):
    def __init__(self, device: IDevice) -> None:
        self.device = device
        self._spare: list[tuple[Any, int]] = []
        """Buffers, with their sizes."""
        self.outgrown = 0
        """How many buffers a larger one has replaced."""

    def constant(self, value: Value) -> DeviceTensor:
        assert value.data is not None
        return self.device.tensor(value.data)

    def plan(self, requests: Sequence[TensorRequest]) -> IMemoryManager:
        return _Layout(self, requests)

    def take(self, size: int) -> tuple[Any, int]:
        try:
            if (spare := self._spare.pop())[1] >= size:
                return spare
            size = min(int(size * HEADROOM), self.device.max_buffer_bytes)
            del spare
            self.outgrown += 1
        except IndexError:
            pass
        with self.device.in_use():
            return self.device.allocate(size), size

    def give_back(self, arena: tuple[Any, int]) -> None:
        self._spare = [arena]

    def close(self) -> None:
        self._spare = []


class _Tensors(list[DeviceTensor]):
    arena: tuple[Any, int]


class _Layout(IMemoryManager):
    def __init__(self, manager: DeviceTensorManager, requests: Sequence[TensorRequest]) -> None:
        self._manager, self._types = manager, [request.type for request in requests]
        blocks = [Block(bytes_of(r.type, Bindings()), r.first, r.last) for r in requests]
        plan = plan_memory(blocks, manager.device.alignment)
        self.size, self.lower_bound, self.offsets = plan.size, plan.lower_bound, plan.offsets
        if plan.size > manager.device.max_buffer_bytes:  # each tensor gets a buffer of its own
            self.size, self.offsets = sum(block.size for block in blocks), ()

    def acquire(self) -> Sequence[DeviceTensor]:
        device = self._manager.device
        if not self.offsets:
            return [*map(device.empty, self._types)]
        arena = self._manager.take(self.size)
        places = zip(self.offsets, self._types, strict=True)
        tensors = _Tensors(DeviceTensor(device, arena[0], *place) for place in places)
        tensors.arena = arena
        return tensors

    def release(self, tensors: Sequence[Any]) -> None:
        if isinstance(tensors, _Tensors):
            self._manager.give_back(tensors.arena)
