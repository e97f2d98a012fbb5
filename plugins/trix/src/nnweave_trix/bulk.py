"""A compiled program as an operator, and as a model of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nnweave import TensorSpec, ops
from nnweave.formats import IModel, Limits
from nnweave.ir import Array, Builder, Dim, Origin, TensorType, Value, operator, require
from nnweave.lazy import cached_property
from nnweave.ops import require_shape
from nnweave_trix.driver import HostAllowance
from nnweave_trix.host import HostProgram
from nnweave_trix.program import Header, Port, decode, read_header


@operator
class Bulk(ops.Custom):
    """Runs `program` once for each sample. In a session without trix, the host runs it."""

    program: bytes = field(repr=False)

    @property
    def kind(self) -> str:
        return "Bulk"

    @property
    def header(self) -> Header:
        return read_header(self.program)


@dataclass(eq=False)
class _OnHost:
    """The function of a `Bulk` operator, for sessions without trix."""

    program: bytes
    limits: Limits

    def __call__(self, *inputs: Array) -> Sequence[Array]:
        header, host = self._loaded
        samples = inputs[0].size // header.inputs[0].size if inputs else 1
        rows = [
            x.reshape(samples, port.size) for x, port in zip(inputs, header.inputs, strict=True)
        ]
        outputs = [np.empty((samples, port.size), port.dtype) for port in header.outputs]
        host.run(rows, outputs)
        shapes = [_type(port, samples).static_shape for port in header.outputs]
        return [y.reshape(shape) for y, shape in zip(outputs, shapes, strict=True)]

    @cached_property
    def _loaded(self) -> tuple[Header, HostProgram]:
        header, graph = decode(self.program, self.limits)
        return header, HostProgram(graph, HostAllowance(limits=self.limits))

    def __getstate__(self) -> dict[str, Any]:
        return {"program": self.program, "limits": self.limits}


class ProgramModel(IModel):
    """Takes any batch if all of the program's inputs and outputs start with an axis of size 1."""

    def __init__(self, name: str, program: bytes, limits: Limits) -> None:
        self._name = name
        self._on_host = _OnHost(program, limits)
        header, _ = decode(program, limits)
        self._header = header
        for ports in header.inputs, header.outputs:
            names = [port.name for port in ports]
            require(len(set(names)) == len(names), f"the program repeats a name in {names}")
        ports = (*header.inputs, *header.outputs)
        self._has_batch = bool(header.inputs) and all(port.shape[:1] == (1,) for port in ports)
        self.inputs = list(map(self._spec, header.inputs))
        self.outputs = list(map(self._spec, header.outputs))

    def build(self, b: Builder, inputs: Sequence[Value]) -> Mapping[str, Value]:
        header = self._header
        batch = inputs[0].shape[0] if self._has_batch and inputs[0].rank else 1
        with b.source(Origin(0, "Bulk", self._name)):
            for port, x in zip(header.inputs, inputs, strict=True):
                expected = _type(port, batch)
                subject = f'the input "{port.name}"'
                same = (x.dtype, x.quant) == (expected.dtype, expected.quant)
                require(same, f"{subject} must be {expected}, but is {x.type}")
                require_shape(x.shape, expected.shape, subject)
            results = tuple(_type(port, batch) for port in header.outputs)
            op = Bulk("Bulk", self._on_host, self._on_host.program, results=results)
            outputs = zip(header.outputs, b.add_all(op, *inputs), strict=True)
            return {port.name: b.label(value, port.name) for port, value in outputs}

    def _spec(self, port: Port) -> TensorSpec:
        shape: tuple[int | str, ...] = port.shape
        if self._has_batch:
            shape = ("batch", *shape[1:])
        return TensorSpec(port.name, port.type.dtype, shape, port.type.quant)


def _type(port: Port, batch: Dim) -> TensorType:
    return port.type if batch == 1 else port.type.with_shape((batch, *port.shape[1:]))
