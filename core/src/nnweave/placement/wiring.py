"""Turns placed units into jobs over slots, with transfers between kinds of memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from nnweave import ops
from nnweave.backend import HOST, IDevice, ITensorHandleFactory, ITensorManager, IWeightStore
from nnweave.execution.jobs import Job, Slot, Transfer
from nnweave.ir import Composite, Graph, Value
from nnweave.observer import JobInfo
from nnweave.partitioning.partitions import Unit
from nnweave.placement.backends import ActiveBackend
from nnweave.work import Work


class Wiring:
    """The jobs of each stage, and the slots of the graph's inputs, outputs and constants."""

    def __init__(
        self,
        graph: Graph,
        stages: Sequence[Sequence[Unit]],
        manager: Callable[[ITensorHandleFactory], ITensorManager],
        weights: IWeightStore,
    ) -> None:
        self._manager, self._weights = manager, weights
        self.constants: dict[Slot, Any] = {}
        self.stages: list[list[Job]] = []
        self._copies: defaultdict[Value, list[Slot]] = defaultdict(list)
        self._writers: dict[Slot, ActiveBackend | None] = {}
        self._readers: defaultdict[Value, list[Unit]] = defaultdict(list)
        for unit in (unit for stage in stages for unit in stage):
            for value in unit.inputs:
                self._readers[value].append(unit)
        users = len(graph.outputs) - len(graph.states)
        homes = self._state_homes(graph, stages)
        self._resident = {
            y: home
            for y, home in zip(graph.outputs[users:], homes, strict=True)
            if home is not HOST
        }
        memories = [HOST] * (len(graph.inputs) - len(homes)) + homes
        self.inputs = [
            self._new_slot(value, memory, is_callers=True)
            for value, memory in zip(graph.inputs, memories, strict=True)
        ]
        for stage in stages:
            self.stages.append([])
            for unit in stage:
                self._add(unit)
        self._given: set[Slot] = set()
        self.outputs = [*map(self._output, graph.outputs, [HOST] * users + homes)]

    def _state_homes(
        self, graph: Graph, stages: Sequence[Sequence[Unit]]
    ) -> list[ITensorHandleFactory]:
        """A state stays on a device that both reads it and computes its next value."""
        writers = {y: unit for stage in stages for unit in stage for y in unit.outputs}
        homes = []
        for position in range(-len(graph.states), 0):
            writer, readers = (
                writers.get(graph.outputs[position]),
                self._readers[graph.inputs[position]],
            )
            home = _memories(writer)[0] if writer else HOST
            is_read_there = any(_memories(reader)[0] is home for reader in readers)
            homes.append(home if isinstance(home, IDevice) and is_read_there else HOST)
        return homes

    def _new_slot(self, value: Value, memory: ITensorHandleFactory, **flags: Any) -> Slot:
        slot = Slot(value.name, value.type, memory, **flags)
        self._copies[value].append(slot)
        return slot

    def _add(self, unit: Unit) -> None:
        inputs = [self._input(unit, value) for value in unit.inputs]
        outputs = [self._home(unit, value, inputs) for value in unit.outputs]
        self._writers.update(dict.fromkeys(outputs, unit.backend))
        first, *others = unit.nodes
        info = JobInfo(
            name=f"{first} to {others[-1]}" if others else str(first),
            backend=unit.backend.id if unit.backend else "",
            work=tuple(map(Work.of, unit.nodes)),
            has_subgraphs=_calls_bodies(unit),
        )
        assert unit.workload
        binds = first.op.binds
        job = Job(
            info, unit.workload, inputs, outputs, unit.backend, produces=bool(binds), binds=binds
        )
        self.stages[-1].append(job)

    def _home(self, unit: Unit, value: Value, inputs: Sequence[Slot]) -> Slot:
        """Put a result in the producer's memory that the fewest readers cannot use."""
        if isinstance(value.op, ops.Overwrite):
            old = inputs[unit.inputs.index(value.operands[0])]
            return self._new_slot(value, old.memory, is_callers=old.is_callers, alias_of=old)
        if value in self._resident:
            return self._new_slot(value, self._resident[value], is_callers=True)
        choices, readers = _memories(unit), self._readers[value]
        memory = choices[0]
        if len(choices) > 1:
            wishes = [_memories(reader) for reader in readers]
            if value.is_output:
                wishes.append((HOST,))
            memory = min(choices, key=lambda choice: sum(not _lists(w, choice) for w in wishes))
        is_callers = (
            value.is_output
            and memory is HOST
            and not unit.binds
            and all(map(_takes_callers, (unit, *readers)))
        )
        return self._new_slot(value, memory, is_callers=is_callers)

    def _input(self, unit: Unit, value: Value) -> Slot:
        memories = _memories(unit)
        takes_callers = _takes_callers(unit)
        for slot in self._copies[value]:
            if _lists(memories, slot.memory) and (takes_callers or not _reaches_caller(slot)):
                return slot
        if value.data is not None:
            return self._constant(unit.constants.get(value, value), value, memories[0])
        source, memory = self._copies[value][0], memories[0]
        exported = (
            source.memory.exports(value.type)
            and memory.imports(value.type)
            and (takes_callers or not source.is_callers)
            and not any(isinstance(user.op, ops.Overwrite) for user in value.users)
        )
        target = self._new_slot(value, memory, alias_of=source if exported else None)
        return self._transfer(source, target, unit.backend)

    def _constant(self, seen: Value, value: Value, memory: ITensorHandleFactory) -> Slot:
        if seen is value:
            assert value.data is not None
            value.data = self._weights.share(value.data)
        slot = self._new_slot(value, memory)
        self.constants[slot] = self._manager(memory).constant(seen)
        return slot

    def _output(self, value: Value, memory: ITensorHandleFactory) -> Slot:
        """The caller owns each output, so one that is anything else besides is copied."""
        source = next(iter(self._copies[value]), None)
        if value.data is not None and not (source and source.memory is HOST):
            source = self._constant(value, value, HOST)
        assert source
        is_result = source.is_callers and source.memory is memory and source in self._writers
        if is_result and source not in self._given:
            self._given.add(source)
            return source
        return self._transfer(source, Slot(value.name, value.type, memory, is_callers=True), None)

    def _transfer(self, source: Slot, target: Slot, reader: ActiveBackend | None) -> Slot:
        device = self._writers.get(source) if target.memory is HOST else reader
        kind = "Export" if target.alias_of else "Copy"
        route = f"from {source.memory.id} to {target.memory.id}"
        info = JobInfo(
            name=f"{kind} {source.name or source.type} {route}",
            backend=device.id if device else "",
            work=(Work(kind, (), (source.type,), (target.type,)),),
            is_transfer=True,
        )
        workload = Transfer(source, target)
        job = Job(info, workload, [source], [target], device, produces=kind == "Export")
        self.stages[-1].append(job)
        return target


def _memories(unit: Unit) -> Sequence[ITensorHandleFactory]:
    return unit.backend.factories if unit.backend and not unit.binds else (HOST,)


def _lists(memories: Sequence[ITensorHandleFactory], memory: ITensorHandleFactory) -> bool:
    return any(listed.id == memory.id for listed in memories)


def _takes_callers(unit: Unit) -> bool:
    backend = unit.backend
    return (
        backend is None
        or backend.capabilities.preimported_io
        or _memories(unit)[0] is backend.device
    )


def _reaches_caller(slot: Slot) -> bool:
    return (slot.alias_of or slot).is_callers


def _calls_bodies(unit: Unit) -> bool:
    """An untouched node with subgraphs runs them through the core; a fused one runs them itself."""
    node = unit.nodes[0]
    if isinstance(node.op, Composite):  # the reference backend runs its decomposition as a body
        return bool(unit.backend and unit.backend.capabilities.reference)
    return not unit.is_fused and bool(node.subgraphs)
