"""A graph of fixed shapes as a list of instructions, and back.

Tensors are numbered: the inputs, then the constants, then one result for each instruction. The
constants' data follow one another in the weights. Nothing in a file is believed: types are
inferred again, and every instruction must be one that the compiler could have written.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import cache
from typing import Annotated, Any, Literal, get_type_hints

import numpy as np
from pydantic import ConfigDict, Field, JsonValue, TypeAdapter, ValidationError

from nnweave.errors import ModelError
from nnweave.formats import Limits
from nnweave.hints import unknown
from nnweave.ir import (
    Graph,
    Node,
    Origin,
    Quantization,
    TensorType,
    Value,
    check_type,
    infer,
    recording,
    require,
)
from nnweave_trix.program.container import (
    Header,
    Int32,
    Port,
    Record,
    Shape,
    Size,
    complaint,
    parse,
    seal,
    unseal,
)
from nnweave_trix.support import INSTRUCTIONS, objection
from nnweave_trix.tiling import dram_bytes

ElementType = Literal["int8", "uint8", "int16", "int32", "int64"]


class Scales(Record):
    scales: tuple[float, ...]
    zero_points: tuple[Int32, ...]
    axis: Int32 | None

    @staticmethod
    def of(quant: Quantization | None) -> "Scales | None":
        return Scales(**vars(quant)) if quant else None

    def checked(self) -> Quantization:
        return Quantization.of(self.scales, self.zero_points, self.axis)


class Constant(Record):
    dtype: ElementType
    shape: Shape
    quant: Scales | None


class Instruction(Record):
    kind: str
    inputs: Annotated[tuple[Size, ...], Field(min_length=1)]
    attributes: dict[str, JsonValue]
    quant: Scales | None = None
    dtype: ElementType | None = None
    origins: tuple[Origin, ...]
    """The operators of the model's file, for profiles."""


class Code(Record):
    constants: tuple[Constant, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[Size, ...]


def encode(graph: Graph, input_names: Sequence[str], output_names: Sequence[str]) -> bytes:
    constants = {value: value.data for value in graph.values() if value.data is not None}
    tensors = (*graph.inputs, *constants, *(node.output for node in graph.nodes))
    numbers = {value: number for number, value in enumerate(tensors)}
    code = Code(
        constants=tuple(map(_describe_constant, constants)),
        instructions=tuple(_describe_node(node, numbers) for node in graph.nodes),
        outputs=tuple(numbers[value] for value in graph.outputs),
    )
    return seal(
        list(map(Port.of, input_names, graph.inputs)),
        list(map(Port.of, output_names, graph.outputs)),
        dram_bytes(graph),
        code.model_dump_json().encode(),
        b"".join(
            data.astype(data.dtype.newbyteorder("<")).tobytes() for data in constants.values()
        ),
    )


def _describe_constant(value: Value) -> Constant:
    given = {"dtype": value.dtype.name, "shape": value.shape, "quant": Scales.of(value.quant)}
    return Constant.model_validate(given)


def _describe_node(node: Node, numbers: dict[Value, int]) -> Instruction:
    attributes = node.op.attributes
    quant, dtype = attributes.pop("quant", None), attributes.pop("dtype", None)
    return Instruction(
        kind=node.op.kind,
        inputs=tuple(numbers[value] for value in node.inputs),
        attributes={name: _plain(value) for name, value in attributes.items()},
        quant=Scales.of(quant),
        dtype=None if dtype is None else dtype.name,
        origins=node.origins,
    )


def _plain(attribute: Any) -> Any:
    if isinstance(attribute, tuple):
        return list(map(_plain, attribute))
    return attribute.item() if isinstance(attribute, np.generic) else attribute


def decode(program: bytes, limits: Limits) -> tuple[Header, Graph]:
    """The verified graph, or a `ModelError`."""
    header, code, weights = unseal(program)
    graph = read_graph(header, code, weights, limits)
    found = [y.type for y in graph.outputs]
    declared = [port.type for port in header.outputs]
    require(found == declared, f"the program's header promises {declared}, but it gives {found}")
    require(
        header.dram_bytes == (needed := dram_bytes(graph)),
        f"the program's header asks for {header.dram_bytes:,} bytes, but it needs {needed:,}",
    )
    return header, graph


def read_graph(header: Header, text: bytes, weights: memoryview, limits: Limits) -> Graph:
    code = parse(Code, text, "the program's code")
    limits.check("nodes", len(code.instructions), "the program")
    graph = Graph(inputs=[Value(port.type) for port in header.inputs])
    tensors = [*graph.inputs, *_read_constants(code.constants, weights)]
    for position, instruction in enumerate(code.instructions):
        try:
            graph.nodes.append(_read_node(instruction, _look_up(instruction.inputs, tensors)))
        except ModelError as error:
            raise ModelError(f"instruction {position} of the program: {error}") from error
        tensors.append(graph.nodes[-1].output)
    graph.set_outputs(_look_up(code.outputs, tensors))
    limits.check_graph(graph)
    return graph


def _read_constants(constants: Sequence[Constant], weights: memoryview) -> Iterator[Value]:
    start = 0
    for constant in constants:
        dtype = np.dtype(constant.dtype)
        end = start + math.prod(constant.shape) * dtype.itemsize
        require(end <= len(weights), "the program's constants reach past the end of its weights")
        quant = constant.quant.checked() if constant.quant else None
        check_type(type_ := TensorType(dtype, constant.shape, quant))
        data = np.frombuffer(weights[start:end], dtype.newbyteorder("<")).astype(dtype)
        yield Value(type_, data.reshape(constant.shape))
        start = end
    require(start == len(weights), "the program has weights that belong to no constant")


def _look_up(numbers: Sequence[int], tensors: Sequence[Value]) -> list[Value]:
    for number in numbers:
        require(number < len(tensors), f"tensor {number} is read before anything writes it")
    return [tensors[number] for number in numbers]


def _read_node(instruction: Instruction, inputs: Sequence[Value]) -> Node:
    if (kind := INSTRUCTIONS.get(instruction.kind)) is None:
        raise ModelError(unknown("instruction", instruction.kind[:40], INSTRUCTIONS))
    given: dict[str, Any] = {}
    if instruction.quant:
        given["quant"] = instruction.quant.checked()
    if instruction.dtype:
        given["dtype"] = np.dtype(instruction.dtype)
    adapters = _adapters(instruction.kind)
    for name, value in instruction.attributes.items():
        require(name in adapters, f"{instruction.kind} has no attribute {name[:40]!r}")
        try:
            given[name] = adapters[name].validate_python(value)
        except ValidationError as error:
            raise ModelError(f"{name}: {complaint(error)}") from error
    try:
        op = kind(**given)
    except TypeError as error:  # an attribute is missing, or one is not the operator's
        raise ModelError(str(error)) from error
    with recording():
        node = Node(op, inputs, infer(op, [x.type for x in inputs]), instruction.origins)
    if reason := objection(node):
        raise ModelError(f"the device {reason}")
    return node


@cache
def _adapters(instruction: str) -> dict[str, TypeAdapter[Any]]:
    """From the operator's own annotations. JSON cannot make a symbol, so each size is a number."""
    kind = INSTRUCTIONS[instruction]
    hints = get_type_hints(kind)
    config = ConfigDict(arbitrary_types_allowed=True)
    names = {field.name for field in fields(kind)} - {"quant", "dtype"}
    return {name: TypeAdapter(hints[name], config=config) for name in names}
