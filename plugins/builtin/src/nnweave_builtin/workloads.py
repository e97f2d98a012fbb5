"""The builtin backend's workloads, which all compute new arrays and then copy them out."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from nnweave import ops
from nnweave.backend import (
    IExecutable,
    ILayerSupport,
    IWorkload,
    IWorkloadFactory,
    ModelContext,
    Refusal,
)
from nnweave.errors import ExecutionError
from nnweave.ir import Array, Bindings, Composite, Node, Operator, TensorType, Value, decomposition
from nnweave_builtin import control, kernels

Compute = Callable[[Sequence[Array]], Sequence[Array]]


class LayerSupport(ILayerSupport):
    def check(self, node: Node) -> Refusal | None:
        if isinstance(node.op, ops.Opaque | ops.Scan | Composite) or kernels.has_kernel(node.op):
            return None
        return Refusal(f"has no kernel for {node.op.kind}")


class WorkloadFactory(IWorkloadFactory):
    def __init__(self, context: ModelContext) -> None:
        self._context = context

    def create_workload(self, node: Node) -> IWorkload:
        op = node.op
        compile_body = self._context.compile
        run: Callable[[Bindings, Sequence[Array]], Sequence[Array]]
        match op:
            case ops.If():
                run = partial(control.run_if, compile_body(op.then), compile_body(op.otherwise))
            case ops.While():
                loop = control.Loop(op.results, op.free, op.stacked, self._context.limits)
                run = partial(control.run_while, compile_body(op.body), loop)
            case ops.Scan():
                rows = _types(op.body.outputs[op.carried :])
                sweep = control.Sweep(op.steps, op.carried, op.scanned, op.reverse, rows)
                run = partial(control.run_scan, compile_body(op.body), sweep)
            case Composite():  # a backend accepted it, and then gave it back
                body = decomposition(node, self._context.evaluate)
                run = partial(control.run_decomposition, compile_body(body))
            case ops.Custom():
                workload = _Control(partial(control.run_custom, op))
                workload.presenter = op.function if op.presents else None
                return workload
            case _:
                return _Kernel(op, _types(node.inputs), _types(node.outputs))
        return _Control(run)


class _Kernel(IWorkload):
    """Keeps a copy of the node, as the original would keep the graph and its weights alive."""

    def __init__(
        self, op: Operator, inputs: Sequence[TensorType], outputs: Sequence[TensorType]
    ) -> None:
        self._node = Node(op, [*map(Value, inputs)], outputs)
        self._generator = kernels.random_generator(op)

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the generator, which would repeat its numbers after each load."""
        return _Kernel, (self._node.op, _types(self._node.inputs), _types(self._node.outputs))

    def bind(self, sizes: Bindings) -> IExecutable:
        op = self._node.op.resolved(sizes)
        compute = partial(kernels.evaluate, self._node, op=op, generator=self._generator)
        return _Executable(compute, in_place=True)


class _Control(IWorkload):
    def __init__(self, run: Callable[[Bindings, Sequence[Array]], Sequence[Array]]) -> None:
        self._run = run

    def bind(self, sizes: Bindings) -> IExecutable:
        return _Executable(partial(self._run, sizes), in_place=False)


class _Executable(IExecutable):
    def __init__(self, compute: Compute, in_place: bool) -> None:
        self._compute, self.in_place = compute, in_place

    def produce(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return self._compute(inputs)

    def execute(self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> None:
        results = self._compute(inputs)
        for position, (output, result) in enumerate(zip(outputs, results, strict=True)):
            if result.shape != output.shape or result.dtype != output.dtype:
                raise ExecutionError(
                    f"output {position} must be {output.dtype}{list(output.shape)}, "
                    f"but is {result.dtype}{list(result.shape)}"
                )
            np.copyto(output, result)


def _types(values: Sequence[Value]) -> list[TensorType]:
    return [value.type for value in values]
