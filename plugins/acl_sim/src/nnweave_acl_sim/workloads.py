"""The workloads that use the reference kernels, and what all workloads share."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nnweave import ops
from nnweave.backend import Counter, IExecutable, IWorkload, StepProfile
from nnweave.ir import Array, Bindings, Node, Value
from nnweave.observer import Work
from nnweave_acl_sim.memory import DeviceMemory
from nnweave_acl_sim.tensors import AclTensor, SubTensor, Tensor
from nnweave_builtin.kernels import evaluate

LANE = "acl_sim queue"
FOOTPRINT = Counter("footprint", "bytes", "The output with its padding; 0 if it is a view.")
SCRATCH = Counter("scratch", "bytes", "The internal buffer that the kernel works in.")


class Layer(IWorkload):
    """Keeps a node without its graph, and the device's copies of the constants that it reads."""

    def __init__(self, nodes: Sequence[Node], memory: DeviceMemory, operands: int) -> None:
        """`operands` counts the first inputs, which the kernel reads as they are."""
        first = nodes[0]
        self.node = Node(first.op, [Value(x.type) for x in first.inputs], [first.output.type])
        self.work = [Work.of(node) for node in nodes]
        # The result can lie either over an input or in a concatenation, which saves a copy too.
        is_joined = any(isinstance(user.op, ops.Concat) for user in first.output.users)
        self.in_place = isinstance(first.op, ops.Elementwise) and not is_joined
        self.constants = [
            None if x.data is None else memory.hold(x, self) for x in first.inputs[:operands]
        ]

    def bind(self, sizes: Bindings) -> IExecutable:
        kind = _Concatenation if isinstance(self.node.op, ops.Concat) else _Reference
        return kind(self, sizes)


@dataclass
class Kernel(IExecutable):
    layer: Layer
    sizes: Bindings

    @abstractmethod
    def run(self, operands: Sequence[AclTensor], output: AclTensor, scratch: Any) -> None: ...

    def execute(self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> None:
        operands = [own or given for own, given in zip(self.layer.constants, inputs, strict=False)]
        self.run(operands, outputs[0], scratch)

    def profile(
        self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any
    ) -> Sequence[StepProfile]:
        start = time.perf_counter_ns()
        self.execute(inputs, outputs, scratch)
        duration = time.perf_counter_ns() - start
        work = self.layer.work
        footprint = outputs[0].nbytes if isinstance(outputs[0], Tensor) else 0
        step = StepProfile(
            " + ".join(part.kind for part in work),
            tuple(dict.fromkeys(origin for part in work for origin in part.origins)),
            start,
            duration,
            flops=sum(part.flops(self.sizes) for part in work),
            bytes=work[0].bytes(self.sizes),
            lane=LANE,
            counters={FOOTPRINT.name: footprint, SCRATCH.name: self.scratch_bytes},
        )
        return [step]


class _Reference(Kernel):
    def __init__(self, layer: Layer, sizes: Bindings) -> None:
        super().__init__(layer, sizes)
        self._op = layer.node.op.resolved(sizes)
        self.in_place = layer.in_place

    def run(self, operands: Sequence[AclTensor], output: AclTensor, scratch: Any) -> None:
        target: Array = output.write()
        (target[...],) = evaluate(self.layer.node, [x.read() for x in operands], self._op)


class _Concatenation(Kernel):
    """Has nothing to do for the inputs that were written in their places in the output."""

    def __init__(self, layer: Layer, sizes: Bindings) -> None:
        super().__init__(layer, sizes)
        op = layer.node.op_as(ops.Concat)
        start = [0] * layer.node.output.rank
        starts = []
        for x in layer.node.inputs:
            starts.append(tuple(start))
            start[op.axis] += sizes(x.shape[op.axis])
        self.subtensors: Sequence[tuple[int, ...]] = starts

    def run(self, operands: Sequence[AclTensor], output: AclTensor, scratch: Any) -> None:
        for x, start in zip(operands, self.subtensors, strict=True):
            if not (isinstance(x, SubTensor) and x.parent is output):
                SubTensor(output, x.shape, start).write()[...] = x.read()
