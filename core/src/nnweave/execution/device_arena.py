"""A device's tensors as parts of one buffer."""

from collections.abc import Sequence
from typing import Any

from nnweave.backend import DeviceTensor, IDevice, IMemoryManager, ITensorManager, TensorRequest
from nnweave.ir import Value
from nnweave.memory import Block, plan_memory


class DeviceTensorManager(ITensorManager):
    def __init__(self, device: IDevice) -> None:
        self.device = device

    def constant(self, value: Value) -> DeviceTensor:
        assert value.data is not None
        return self.device.tensor(value.data)

    def plan(self, requests: Sequence[TensorRequest]) -> IMemoryManager:
        return _Layout(self.device, requests)


class _Layout(IMemoryManager):
    def __init__(self, device: IDevice, requests: Sequence[TensorRequest]) -> None:
        blocks = [Block(r.type.nbytes, r.first, r.last) for r in requests]
        plan = plan_memory(blocks, device.alignment)
        self.size, self.lower_bound, self.offsets = plan.size, plan.lower_bound, plan.offsets
        self._device, self._requests = device, requests

    def acquire(self) -> Sequence[DeviceTensor]:
        with self._device.in_use():
            buffer = self._device.allocate(max(self.size, 1))
        places = zip(self.offsets, self._requests, strict=True)
        return [DeviceTensor(self._device, buffer, at, request.type) for at, request in places]

    def release(self, tensors: Sequence[Any]) -> None:
        """The buffer goes with its last reference."""
