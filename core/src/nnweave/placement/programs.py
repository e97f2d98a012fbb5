"""From a graph to a program: place, wire, and work out what each stage depends on."""

from collections.abc import Sequence

from nnweave.config import RuntimeConfig
from nnweave.execution.jobs import Job, Slot
from nnweave.execution.program import Program
from nnweave.execution.resources import Resources
from nnweave.execution.stage import Stage
from nnweave.ir import Bindings, Graph, Guard, Origin
from nnweave.ir.dims import symbols_of
from nnweave.job_order import Urgency, order_by_tier
from nnweave.partitioning.cost import CostScheduler
from nnweave.partitioning.explanation import PlacementRecord
from nnweave.partitioning.islands import drop_islands
from nnweave.placement.backends import ActiveBackend
from nnweave.placement.placer import Placer
from nnweave.placement.wiring import Wiring
from nnweave.selectors import select
from nnweave.shape_signatures import without_implied
from nnweave.timings import Timings

MIN_WORKERS = 2
"""Jobs that wait on a device overlap even on one core."""
NS_PER_AMOUNT = 0.05
"""Without a profile, ranks take a flop or a byte to cost this much."""


def make_program(
    graph: Graph,
    symbols: frozenset[str],
    backends: Sequence[ActiveBackend],
    config: RuntimeConfig,
    resources: Resources,
    record: PlacementRecord,
) -> Program:
    """`symbols` are all that the graph takes from its inputs or from an enclosing graph."""
    executor = resources.executor
    placer = Placer(graph, backends, config)
    timings = Timings()
    if config.scheduler == "cost":
        timings = Timings.read(config.timings_path)
        CostScheduler(graph, placer.assignment, timings, executor.concurrent).reassign()
    elif not config.strict:
        drop_islands(graph, placer.partitions(), placer.assignment)
    placed = placer.place(executor.concurrent)
    fused = (node for units in placed for unit in units if unit.is_fused for node in unit.nodes)
    record.add(placer.assignment, fused)
    wiring = Wiring(graph, placed, resources.manager, backends[-1].context.weights)
    guards = _guards_by_stage(placer, wiring)
    kept = _kept_slots(wiring.stages)
    stages = []
    for number, (units, jobs) in enumerate(
        zip(placed, map(_overlapped, wiring.stages), strict=True)
    ):
        if len(placed) > 1:
            # Keyed on its own symbols alone, a stage's plan is found again more often.
            slots = (slot for job in jobs for slot in (*job.inputs, *job.outputs))
            symbols = symbols_of(dim for slot in slots for dim in slot.type.shape).union(
                *(placer.dependencies.symbols[node] for unit in units for node in unit.nodes),
                *(guard.symbols for guard in guards[number]),
            )
        urgencies = None if executor.in_order else [_urgency(job, config, timings) for job in jobs]
        stage = Stage(
            jobs=jobs,
            symbols=tuple(sorted(symbols)),
            guards=guards[number],
            kept=kept[number],
            workers=max(MIN_WORKERS, config.threads),
            urgencies=urgencies,
        )
        stages.append(stage)
    return Program(graph.name, wiring.inputs, wiring.outputs, wiring.constants, stages, resources)


def _overlapped(jobs: Sequence[Job]) -> Sequence[Job]:
    """Fill the devices' queues first, and wait for a download only when nothing else is left."""
    if not any(job.device for job in jobs):
        return jobs
    writers = {slot: number for number, job in enumerate(jobs) for slot in job.outputs}
    needs = [{writers[slot] for slot in job.inputs if slot in writers} for job in jobs]
    tiers = [
        2 if any(jobs[need].is_download for need in needed) else 0 if job.device else 1
        for job, needed in zip(jobs, needs, strict=True)
    ]
    return [jobs[number] for number in order_by_tier(tiers, needs)]


def _kept_slots(stages: Sequence[Sequence[Job]]) -> list[set[Slot]]:
    """The results of each stage that are read after it, as the inputs of its binders are.

    So may be those that it uploads, since the host does not wait for that.
    """
    kept = []
    read_later: set[Slot] = set()
    for jobs in reversed(stages):
        late = (job for job in jobs if job.binds or job.is_upload)
        read_later.update(slot.alias_of or slot for job in late for slot in job.inputs)
        kept.append({slot for job in jobs for slot in job.outputs if slot in read_later})
        read_later.update(slot.alias_of or slot for job in jobs for slot in job.inputs)
    return kept[::-1]


def _guards_by_stage(placer: Placer, wiring: Wiring) -> list[dict[Guard, Origin | None]]:
    """Each guard is checked as soon as its symbols are known."""
    known_from = {
        name: number + 1
        for number, jobs in enumerate(wiring.stages)
        for name in symbols_of(dim for job in jobs for dim in job.binds)
    }
    guards: list[dict[Guard, Origin | None]] = [{} for _ in wiring.stages]
    for guard, origin in without_implied(placer.guards).items():
        stage = max((known_from.get(name, 0) for name in guard.symbols), default=0)
        guards[stage][guard] = origin
    return guards


def _urgency(job: Job, config: RuntimeConfig, timings: Timings) -> Urgency:
    ranks = []
    expected_ns = 0.0
    for work in job.info.work:
        if (rank := select(config.ranks, work.origins, work.kind)) is not None:
            ranks.append(rank)
        amount = work.amount(Bindings())
        measured = timings.estimate(job.info.backend, work.key, amount)
        expected_ns += measured or amount * NS_PER_AMOUNT
    return Urgency(max(ranks, default=0.0), expected_ns)
