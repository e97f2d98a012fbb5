"""A TFLite or Circle file with its indices checked and resolved."""

from dataclasses import field

import numpy as np

from nnweave.errors import ModelError, UnsupportedError
from nnweave.ir import Array, Origin, require
from nnweave.lazy import dataclass
from nnweave_tflite.format.codes import OPERATORS, PLACEHOLDER
from nnweave_tflite.format.flat import Record, unpack
from nnweave_tflite.format.schemas import CIRCLE, OPTIONS_OF, TFLITE
from nnweave_tflite.read.tensors import Tensor, pick

SCHEMAS = {schema.identifier: schema for schema in (TFLITE, CIRCLE)}
_CHANNELS_FIRST = 1


@dataclass(frozen=True)
class Operation:
    """An operator of the file. An optional input that is left out is `None`."""

    origin: Origin
    is_custom: bool
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    intermediates: list[Tensor]
    options: Record
    custom_options: Array

    @property
    def callees(self) -> list[int]:
        return [index for name, index in self.options.items() if name.endswith("subgraph_index")]


@dataclass(frozen=True, eq=False)
class Subgraph:
    """`number` is unique among the subgraphs of a package."""

    number: int
    tensors: list[Tensor]
    inputs: list[Tensor]
    outputs: list[Tensor]
    operations: list[Operation]


@dataclass
class Namespace:
    """Keeps tensor names and subgraph numbers distinct, across the models of a package too."""

    names: set[str] = field(default_factory=set)
    subgraphs: int = 0
    operations: int = 0

    def claim(self, name: str, index: int) -> str:
        while not name or name in self.names:
            name += f"#{self.subgraphs}.{index}" if self.subgraphs else f"#{index}"
        self.names.add(name)
        return name


class File:
    """Constants stay views of `data`."""

    def __init__(self, data: bytes | memoryview, namespace: Namespace) -> None:
        identifier = bytes(data[4:8])
        require(
            identifier in SCHEMAS,
            f"bytes 4 to 7 of a TFLite or Circle file are TFL3 or CIR0, but are {identifier!r}",
        )
        self.data = data
        self._schema = SCHEMAS[identifier]
        self.model = unpack(self._schema, memoryview(data))
        self.subgraphs = [self._subgraph(entry, namespace) for entry in self.model["subgraphs"]]
        require(self.subgraphs, "the file holds no graph")

    def reachable(self, start: Subgraph, through_initializers: bool = True) -> list[Subgraph]:
        """A subgraph and all that it calls."""
        found = {start: None}
        pending = [start]
        while pending:
            for operation in pending.pop().operations:
                if through_initializers or operation.origin.kind != "CALL_ONCE":
                    called = [self.subgraph(index) for index in operation.callees]
                    pending += [subgraph for subgraph in called if subgraph not in found]
                    found |= dict.fromkeys(called)
        return list(found)

    def subgraph(self, index: int) -> Subgraph:
        return pick(self.subgraphs, index, "subgraph")

    def buffer(self, index: int) -> Array:
        if index == 0 and not self.model["buffers"]:
            return np.empty(0, np.uint8)
        record = pick(self.model["buffers"], index, "buffer")
        return self._inside_or_outside(record["data"], record["offset"], record["size"])

    def _inside_or_outside(self, inside: Array, offset: int, size: int) -> Array:
        """Data that a large model keeps after the FlatBuffer. An offset of 1 is a placeholder."""
        if offset <= 1:
            return inside
        if offset + size > len(self.data):
            raise ModelError(
                f"the file is cut short: it has {len(self.data):,} bytes, "
                f"but its data runs to byte {offset + size:,}; download or export it again"
            )
        return np.frombuffer(self.data, np.uint8, size, offset)

    def _subgraph(self, record: Record, namespace: Namespace) -> Subgraph:
        if record.get("data_format") == _CHANNELS_FIRST:
            raise UnsupportedError("channels-first Circle graphs are not supported")
        tensors: list[Tensor] = []
        for index, entry in enumerate(record["tensors"]):
            name = namespace.claim(entry["name"], index)
            tensors.append(Tensor(name, entry, self.buffer(entry["buffer"]), tensors))
        operations = [
            self._operation(entry, index, namespace.subgraphs, tensors)
            for index, entry in enumerate(record["operators"])
        ]
        inputs, outputs = (
            [pick(tensors, index, "tensor") for index in record[key]]
            for key in ("inputs", "outputs")
        )
        namespace.subgraphs += 1
        namespace.operations += len(operations)
        return Subgraph(namespace.subgraphs - 1, tensors, inputs, outputs, operations)

    def _operation(
        self, record: Record, index: int, subgraph: int, tensors: list[Tensor]
    ) -> Operation:
        code = pick(self.model["operator_codes"], record["opcode_index"], "operator code")
        kind = _builtin_name(code)
        is_custom = kind == "CUSTOM"
        inputs = [None if i == -1 else pick(tensors, i, "tensor") for i in record["inputs"]]
        outputs, intermediates = (
            [pick(tensors, i, "tensor") for i in record[key]]
            for key in ("outputs", "intermediates")
        )
        name = outputs[0].name if outputs else ""
        origin = Origin(index, code["custom_code"] if is_custom else kind, name, subgraph)
        custom = self._inside_or_outside(
            record["custom_options"],
            record["large_custom_options_offset"],
            record["large_custom_options_size"],
        )
        options = {} if is_custom else self._options(record, origin)
        return Operation(origin, is_custom, inputs, outputs, intermediates, options, custom)

    def _options(self, record: Record, origin: Origin) -> Record:
        if origin.kind not in OPTIONS_OF:
            return {}
        table = OPTIONS_OF[origin.kind].table
        options: Record | None = record["builtin_options"] or record["builtin_options2"]
        if not options or not options["kind"]:
            return self._schema.defaults(table)
        require(options["kind"] == table, f"{origin} needs {table}, but has {options['kind']}")
        return options


def _builtin_name(code: Record) -> str:
    """Old files fill only the narrow field; Circle's negative codes may be in either."""
    narrow, wide = code["deprecated_builtin_code"], code["builtin_code"]
    number = wide if narrow in (0, PLACEHOLDER) or wide > PLACEHOLDER else narrow
    return OPERATORS.get(number, f"builtin operator {number}")
