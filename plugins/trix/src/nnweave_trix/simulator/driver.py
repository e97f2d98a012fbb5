"""Simulated devices, with their own memory and ids, a pace and faults."""

import hashlib
import random
import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from nnweave.errors import ExecutionError
from nnweave.ir import Array
from nnweave_trix.driver import HostAllowance, IDevice, IDriver, LayerReport
from nnweave_trix.host import HostProgram
from nnweave_trix.options import TrixOptions
from nnweave_trix.program import decode
from nnweave_trix.simulator.cost import estimate

HEAD_START = 200e-6
"""Seconds for which a paced device leaves the host's cores alone. Hardware needs none of them, so
its simulation must not delay the start of the other devices."""


class LoadedProgram:
    """All that is made of a program's bytes. It never changes, so the devices share it."""

    def __init__(self, program: bytes, options: TrixOptions, host: HostAllowance) -> None:
        header, graph = decode(program, host.limits)
        self.dram_bytes = header.dram_bytes
        _require_room(self.dram_bytes, options.dram_bytes)
        self.layers = tuple(estimate(graph, options))
        self.seconds = sum(layer.cycles for layer in self.layers) / (options.clock_mhz * 1e6)
        threads = max(1, host.threads // options.devices)
        self.host = HostProgram(graph, replace(host, threads=threads))


class _Request(NamedTuple):
    model: LoadedProgram
    inputs: Sequence[Array]
    outputs: Sequence[Array]


class Simulator(IDriver):
    def __init__(self, options: TrixOptions) -> None:
        self.options = options
        self._loaded: weakref.WeakValueDictionary[tuple[bytes, HostAllowance], LoadedProgram] = (
            weakref.WeakValueDictionary()
        )

    def count(self) -> int:
        return self.options.devices

    def open(self, index: int) -> IDevice:
        return SimulatedDevice(self, index)

    def load(self, program: bytes, host: HostAllowance) -> LoadedProgram:
        key = hashlib.sha256(program).digest(), host
        if (loaded := self._loaded.get(key)) is None:
            loaded = self._loaded[key] = LoadedProgram(program, self.options, host)
        return loaded


class SimulatedDevice(IDevice):
    def __init__(self, simulator: Simulator, index: int) -> None:
        self._simulator = simulator
        self._options = options = simulator.options
        self.name = (
            f"simulated NPU {index}: {options.mac_rows}×{options.mac_columns} MACs "
            f"at {options.clock_mhz:g} MHz"
        )
        self.models: dict[int, LoadedProgram] = {}
        self.requests: dict[int, _Request] = {}
        # Models and requests draw on one series, so that no two devices agree on ids for long.
        self._ids = count(1)
        self._is_faulty = options.faulty_devices is None or index in options.faulty_devices
        self._random = random.Random(f"{options.seed} {index}")
        self._closed = threading.Event()

    @property
    def free_bytes(self) -> int:
        used = sum(model.dram_bytes for model in list(self.models.values()))
        return self._options.dram_bytes - used

    def register_model(self, program: bytes, host: HostAllowance) -> int:
        if self._strikes(self._options.registration_failure_rate):
            raise ExecutionError("an injected failure")
        model = self._simulator.load(program, host)
        _require_room(model.dram_bytes, self.free_bytes)
        model_id = next(self._ids)
        self.models[model_id] = model
        return model_id

    def unregister_model(self, model: int) -> None:
        del self.models[model]

    def create_request(self, model: int, inputs: Sequence[Array], outputs: Sequence[Array]) -> int:
        request_id = next(self._ids)
        self.requests[request_id] = _Request(self.models[model], inputs, outputs)
        return request_id

    def submit_request(self, request: int) -> Sequence[LayerReport]:
        start = time.perf_counter()
        model, inputs, outputs = self.requests[request]
        if self._strikes(self._options.hang_rate):
            self._closed.wait()
            raise ExecutionError("closed while it hung")
        if self._strikes(self._options.error_rate):
            raise ExecutionError(f"an injected error in request {request}")
        if not self._options.pace:
            model.host.run(inputs, outputs)
            return model.layers
        seconds = len(outputs[0]) * model.seconds
        self._closed.wait(min(HEAD_START, seconds / 10))
        model.host.run(inputs, outputs)
        self._closed.wait(start + seconds - time.perf_counter())
        return model.layers

    def remove_request(self, request: int) -> None:
        del self.requests[request]

    def close(self) -> None:
        self.models.clear()
        self.requests.clear()
        self._closed.set()

    def _strikes(self, rate: float) -> bool:
        return self._is_faulty and self._random.random() < rate


def _require_room(needed: int, free: int) -> None:
    if needed > free:
        raise ExecutionError(
            f"it needs {needed:,} bytes of DRAM, but {free:,} are free; "
            "close other sessions, or raise the option dram_bytes"
        )
