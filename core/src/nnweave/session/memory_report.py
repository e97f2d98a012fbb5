"""The working memory of a program's latest plans."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nnweave.backend import PlacedTensor
from nnweave.execution.plan import Plan
from nnweave.execution.program import Program
from nnweave.memory import ALIGNMENT, Block, lower_bound
from nnweave.work import bytes_of

__all__ = ["ArenaReport"]


@dataclass(frozen=True)
class ArenaReport:
    """One arena: a kind of memory in a stage, or the inside of a job's scratch memory."""

    name: str
    stage: int
    size: int
    lower_bound: int
    """The most bytes that are live at once."""
    tensors: Sequence[PlacedTensor]


def report(program: Program) -> Iterator[ArenaReport]:
    for number, stage in enumerate(program.stages):
        if plan := program.latest.get(stage):
            yield from _arenas(number, plan)


def _arenas(stage: int, plan: Plan) -> Iterator[ArenaReport]:
    for name, layout in plan.layouts.items():
        tensors = []
        requests = plan.requests[name].items()
        for (slot, request), offset in zip(requests, layout.offsets, strict=False):
            label, size = slot.name or str(request.type), bytes_of(request.type, plan.sizes)
            tensors.append(PlacedTensor(label, offset, size, request.first, request.last))
        yield ArenaReport(name, stage, layout.size, layout.lower_bound, tensors)
    for step in plan.steps:
        if inside := step.executable.scratch_layout():
            least = lower_bound(
                [Block(t.size + -t.size % ALIGNMENT, t.first, t.last) for t in inside]
            )
            name = f"scratch of {step.job.info}"
            yield ArenaReport(name, stage, step.executable.scratch_bytes, least, inside)
