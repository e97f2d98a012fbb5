"""The calls that a vendor's library offers. Implement them to replace the simulator.

Any call may raise. An error fails only the operation that made the call.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from importlib_metadata import entry_points

from nnweave.errors import BackendUnavailable, ConfigError
from nnweave.formats import Limits
from nnweave.hints import unknown
from nnweave.ir import Array, Origin
from nnweave_trix.options import TrixOptions

ENTRY_POINT_GROUP = "nnweave.trix.drivers"


@dataclass(frozen=True)
class HostAllowance:
    """What a driver may use of the host for one model. Hardware is likely to need none of it."""

    threads: int = 1
    """For all devices together."""
    cache_dir: Path | None = None
    limits: Limits = field(default_factory=Limits)


@dataclass(frozen=True)
class LayerReport:
    """The counters of one instruction of a program, for one sample."""

    name: str
    origins: tuple[Origin, ...]
    flops: int
    cycles: int
    mac_use: float
    """The share of the MAC array that does useful work during those cycles."""
    dram_bytes: int
    memory_bound: bool


class IDevice(ABC):
    """An open device. Its ids mean nothing on another.

    One thread at a time makes and runs requests. Others may register and unregister meanwhile.
    """

    name: str

    @abstractmethod
    def register_model(self, program: bytes, host: HostAllowance) -> int:
        """Load the contents of a program file, and give the model's id."""

    @abstractmethod
    def unregister_model(self, model: int) -> None:
        """The model has no request at this time."""

    @abstractmethod
    def create_request(self, model: int, inputs: Sequence[Array], outputs: Sequence[Array]) -> int:
        """The arrays are dense, and each has one row for each sample to run."""

    @abstractmethod
    def submit_request(self, request: int) -> Sequence[LayerReport]:
        """Block until the outputs are filled. Give the layers' counters, if there are any."""

    @abstractmethod
    def remove_request(self, request: int) -> None:
        """Follows every `create_request`, unless the request passed its deadline."""

    @abstractmethod
    def close(self) -> None:
        """Release all that is left on the device, and make a submit that is stuck return."""


class IDriver(ABC):
    """Its entry point is called with the `TrixOptions`."""

    @abstractmethod
    def count(self) -> int:
        """How many devices there are."""

    @abstractmethod
    def open(self, index: int) -> IDevice: ...


def load_driver(options: TrixOptions) -> IDriver:
    found = entry_points(group=ENTRY_POINT_GROUP)
    if options.driver not in found.names:
        raise ConfigError(unknown("trix driver", options.driver, sorted(found.names)))
    try:
        driver: IDriver = found[options.driver].load()(options)
    except Exception as error:
        raise BackendUnavailable(f'the driver "{options.driver}" cannot start: {error}') from error
    return driver
