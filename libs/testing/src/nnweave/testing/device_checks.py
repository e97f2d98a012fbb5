"""The kit's tests of an `IDevice`. They skip for a backend that has none."""

import numpy as np
import pytest

from nnweave.backend import DeviceTensor, IDevice, IEvent
from nnweave.backend.device import finish
from nnweave.ir import Array, TensorType
from nnweave.testing.rig import Rig
from nnweave.testing.subject import BackendUnderTest

_LARGE_BYTES = 4 << 20
"""Enough that a copy outlasts the call that queues it."""


class DeviceChecks(BackendUnderTest):
    def test_transfers_keep_to_their_tensors(self, rig: Rig) -> None:
        """At odd offsets and sizes, and within one buffer."""
        device = self._device(rig)
        for width in (1, 3, 64, 1001):
            expected, new = _bytes(0, 5, width), _bytes(1, width)
            whole, row = device.tensor(expected), np.empty_like(new)
            finish(device.upload(new, whole.row(1)))
            finish(device.copy(whole.row(2), whole.row(3)))
            finish(device.download(whole.row(4), row))
            expected[1], expected[3] = new, expected[2]
            np.testing.assert_array_equal(row, expected[4], "a download missed its tensor")
            np.testing.assert_array_equal(whole.read(), expected, "a transfer missed its tensor")

    def test_the_queue_keeps_its_order(self, rig: Rig) -> None:
        """Only the last event is waited for; all the work before it must then be done."""
        device = self._device(rig)
        arrays = [_bytes(seed, min(_LARGE_BYTES, device.max_buffer_bytes)) for seed in range(4)]
        first, second = (device.empty(TensorType(x.dtype, x.shape)) for x in arrays[:2])
        results = [np.zeros_like(array) for array in arrays]
        events: list[IEvent] = []
        for array, result in zip(arrays, results, strict=True):
            events += device.upload(array, first), device.copy(first, second)
            events.append(device.download(second, result))
        finish(events[-1])
        arrived = [*map(np.array_equal, reversed(results), reversed(arrays))]
        assert all(arrived), "an event came before the work of the queue was done in order"
        assert all(event.is_done() for event in events), "an earlier event is not done"

    def test_a_wait_can_end_before_the_work(self, rig: Rig) -> None:
        """Timeouts and Ctrl-C depend on it. The work doubles until it outlasts `wait(0)`."""
        device = self._device(rig)
        array = _bytes(0, min(_LARGE_BYTES, device.max_buffer_bytes))
        source, target = device.tensor(array), device.tensor(array)
        blocked = 0
        for count in (4, 8, 16, 32, 64):
            events: list[IEvent] = [device.copy(source, target) for _ in range(count)]
            was_pending = not events[-1].is_done()
            events[-1].wait(0)
            has_returned_early = not events[-1].is_done()
            finish(events[-1])
            if has_returned_early:
                return
            blocked += was_pending
        assert blocked < 4, "wait(0) always lasted until the work was done"

    def test_tensors_stay_on_the_device(self, rig: Rig) -> None:
        """Inputs and outputs, and from one session to the next, even of another runtime."""
        device, sample = self._device(rig), self._ordinary(rig)
        with Rig(self.backend, self.plugins, self.options).load(sample) as session:
            runs = [session.run(*map(device.tensor, x), on_device=True) for x in sample.feeds]
        for feed, outputs in zip(sample.feeds, runs, strict=True):
            rig.compare(sample, feed, {name: np.asarray(y) for name, y in outputs.items()})
            is_shared = all(y.device is device for y in outputs.values())
            assert is_shared, "two runtimes have two objects for one device"

    def _device(self, rig: Rig) -> IDevice:
        sample = self._ordinary(rig)
        with rig.load(sample) as session:
            for output in session.run(*sample.feeds[0], on_device=True).values():
                if isinstance(output, DeviceTensor):
                    return output.device
        pytest.skip("its memory is no IDevice")


def _bytes(seed: int, *shape: int) -> Array:
    return np.random.default_rng(seed).integers(1, 256, shape, np.uint8)
