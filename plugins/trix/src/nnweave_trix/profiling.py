"""A run's requests as steps on the devices' lanes."""

from collections.abc import Iterator, Sequence

from nnweave.backend import Counter, StepProfile
from nnweave.ir import Origin
from nnweave_trix.context import Completion

_NOTE = "With the simulator, an estimate for the described device."
CYCLES = Counter("est. cycles", "cycles", f"Over all samples and devices. {_NOTE}")
MAC_USE = Counter("est. MAC use", "%", f"The share of the MAC array that is at work. {_NOTE}")
TRAFFIC = Counter("est. DRAM", "bytes", f"Read and written, over all samples. {_NOTE}")
MEMORY_BOUND = Counter(
    "est. memory-bound", "1 = yes", f"Whether traffic takes longer than arithmetic. {_NOTE}"
)
COUNTERS = CYCLES, MAC_USE, TRAFFIC, MEMORY_BOUND


def steps(requests: Sequence[Completion], origins: tuple[Origin, ...] | None) -> list[StepProfile]:
    """`origins`, if given, stand for those of every layer."""
    found: list[StepProfile] = []
    for position, request in enumerate(requests):
        found += _split(request, origins, is_first=position == 0)
    return found


def _split(
    request: Completion, origins: tuple[Origin, ...] | None, is_first: bool
) -> Iterator[StepProfile]:
    """A request's measured time is shared among its layers by their cycles."""
    lane = f"trix:{request.device}"
    start = request.start_ns
    samples = request.samples
    if not (total := sum(layer.cycles for layer in request.layers)):
        yield StepProfile("Bulk", origins or (), start, request.duration_ns, lane=lane)
        return
    for position, layer in enumerate(request.layers):
        duration = request.duration_ns * layer.cycles // total
        traffic = samples * layer.dram_bytes
        counters: dict[str, float] = {CYCLES.name: samples * layer.cycles, TRAFFIC.name: traffic}
        if is_first:  # profiles add counters up, and these are the same on every device
            counters[MAC_USE.name] = 100 * layer.mac_use
            counters[MEMORY_BOUND.name] = int(layer.memory_bound)
        name = f"Bulk[{position}] {layer.name}"
        flops = samples * layer.flops
        yield StepProfile(
            name, origins or layer.origins, start, duration, flops, traffic, lane, counters
        )
        start += duration
