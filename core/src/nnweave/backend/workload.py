"""The work that a backend does for a node, in three phases: per model, per shape and per run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from nnweave.ir import Array, Bindings, Guard, Origin
from nnweave.lazy import dataclass


class DirectCall(NamedTuple):
    """What an executable that covers a whole model needs to stand in for `Session.run`."""

    output_names: tuple[str, ...]
    states: tuple[Array, ...]
    """The last inputs. A run that succeeds overwrites them with its last outputs."""
    lock: Any
    """A `threading.Lock` to hold while the states are in use; `None` without states."""
    fallback: Callable[..., dict[str, Array]]
    """Takes over any call whose arguments are not exactly the planned arrays. It pickles, and the
    direct call should pickle as it, for the sake of `pool.map(session.run, inputs)`."""
    pinned: tuple[tuple[int, Array], ...] = ()
    """Positions of arguments, with the values that the plan takes them to hold."""
    input_names: tuple[str, ...] = ()
    """Of the arguments, for calls that pass one dict."""
    guards: tuple[Guard, ...] = ()
    """Shapes that break one, or a limit, go to the fallback. This and the rest are set only for
    `direct_call_for_all`."""
    constants: Mapping[str, Array] = MappingProxyType({})
    """Outputs that the workload does not compute. Each call gives copies."""
    in_place: bool = False
    """Whether the outputs after the named ones are the last inputs themselves, and need no copy."""
    note: tuple[Array, int] | None = None
    """Each call that it takes writes this number to these int64s, then its symbols by name."""


class StepProfile(NamedTuple):
    """One step inside an executable, such as a fused kernel, as it really ran."""

    name: str
    origins: tuple[Origin, ...]
    start_ns: int
    """On the clock of `time.perf_counter_ns`."""
    duration_ns: int
    flops: int = 0
    bytes: int = 0
    lane: str = ""
    """The device that it ran on, if not the calling thread."""
    counters: Mapping[str, float] = MappingProxyType({})
    """Values for the counters of the backend's profiling context."""


class LazySteps(Sequence[StepProfile]):
    """Steps that are made from raw timings only when somebody reads them, after the run."""

    def __init__(self, make: Callable[[], Sequence[StepProfile]]) -> None:
        self._make = make

    def __iter__(self) -> Iterator[StepProfile]:
        return iter(self._make())

    def __len__(self) -> int:
        return len(self._make())

    def __getitem__(self, index: Any) -> Any:
        return self._make()[index]


@dataclass(frozen=True)
class PlacedTensor:
    """A tensor in an arena, live from step `first` to step `last`, for reports."""

    name: str
    offset: int
    size: int
    first: int
    last: int


class IExecutable(ABC):
    """A workload for one set of sizes. It is immutable, so many runs may use it at once."""

    scratch_bytes: int = 0
    """Working memory that each run must bring, aligned to 64 bytes, with any contents."""

    in_place: bool = False
    """Whether the one output may share the memory of an input of its type that dies here."""

    subtensors: Sequence[tuple[int, ...]] = ()
    """For a concatenation: where each input starts in the one output, so that the tensor manager
    can make them views of it. That may be refused, so `execute` copies those that are not."""

    @abstractmethod
    def execute(self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> None:
        """Fill `outputs`, and leave `inputs` as they are.

        Host tensors are dense, aligned arrays of the planned types; a backend with its own memory
        gets its own handles. The three arguments are the execution data: they belong to one run,
        and the next call may bring others, the caller's own buffers among them.
        """

    def produce(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """In place of `execute` where data decides the outputs' sizes: return them, on the host."""
        raise NotImplementedError

    def profile(
        self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any
    ) -> Sequence[StepProfile]:
        """Execute, and report the steps inside. With none, the caller times the whole."""
        self.execute(inputs, outputs, scratch)
        return ()

    def scratch_layout(self) -> Sequence[PlacedTensor]:
        """The tensors that lie in the scratch memory, if it holds any worth reporting."""
        return ()

    def direct_call(self, call: DirectCall) -> Callable[..., dict[str, Array]] | None:
        """A faster `Session.run` that is safe from any thread, if the backend has one."""
        return None


class IWorkload(ABC):
    """A node or a whole partition, compiled and packed once for all sizes."""

    presenter: Callable[[Array], Sequence[Array]] | None = None
    """If it is an `ops.Custom` that `presents`: the function, which a direct call may run."""

    @abstractmethod
    def bind(self, sizes: Bindings) -> IExecutable:
        """Prepare for these values of the symbols; the graph's guards hold for them."""

    def direct_call_for_all(self, call: DirectCall) -> Callable[..., dict[str, Array]] | None:
        """As `IExecutable.direct_call`, but it reads the symbols from its arguments' shapes."""
        return None

    def close(self) -> None:  # noqa: B027
        """Free what the workload holds on a device. No executable of it will run again."""
