"""A file's tensors and signatures, as LiteRT's `Interpreter` reports them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnweave.formats import ModelSource
from nnweave.ir import Array
from nnweave_tflite.format.flat import Record
from nnweave_tflite.format.types import DTYPES
from nnweave_tflite.read.file import File, Namespace

Details: TypeAlias = dict[str, Any]


class Signature(NamedTuple):
    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


class TensorTable:
    def __init__(self, source: ModelSource) -> None:
        self._file = File(source.view().data, Namespace())
        self.subgraphs: Sequence[Record] = self._file.model["subgraphs"]
        self.signatures = {
            entry["signature_key"]: Signature(
                entry["subgraph_index"], _by_name(entry["inputs"]), _by_name(entry["outputs"])
            )
            for entry in sorted(
                self._file.model["signature_defs"], key=lambda e: e["signature_key"]
            )
        }
        records = [record for subgraph in self.subgraphs for record in subgraph["tensors"]]
        self.has_variable_tensors = any(record["is_variable"] for record in records)
        self.has_resources = any(record["type"] == "RESOURCE" for record in records)

    def indices(self, subgraph: int) -> range:
        return range(len(self.subgraphs[subgraph]["tensors"]))

    def computed(self) -> dict[int, str]:
        """The results of the first subgraph's operators, with their names in a session."""
        first = self._file.subgraphs[0]
        results = {y for operation in first.operations for y in operation.outputs}
        kept = {y for y in results if y.type_name in DTYPES} | {*first.outputs}
        return {at: tensor.name for at, tensor in enumerate(first.tensors) if tensor in kept}

    def zeros(self, subgraph: int, index: int, shape: Sequence[Any] | None = None) -> Array:
        record = self._record(subgraph, index)
        dtype = DTYPES[record["type"]]
        return np.full(
            record["shape"] if shape is None else shape, b"" if dtype.hasobject else 0, dtype
        )

    def constant(self, subgraph: int, index: int) -> Array:
        record = self._record(subgraph, index)
        raw, dtype = self._file.buffer(record["buffer"]), DTYPES.get(record["type"])
        if dtype is None or dtype.hasobject or record["sparsity"] or not raw.size:
            raise ValueError(
                f"Tensor data is null: tensor {index} is no input, output or plain constant; "
                "for others' results set experimental_preserve_all_tensors"
            )
        return raw.view(dtype).reshape(record["shape"])

    def details(self, subgraph: int, index: int, shape: Sequence[int] | None) -> Details:
        """`shape` is its present one, if that may differ from the file's."""
        record = self._record(subgraph, index)
        table = record["quantization"] or {}
        scales = np.array(table.get("scale", ()), np.float32)
        zeros = np.array(table.get("zero_point", ()) if scales.size else (), np.int32)
        is_one = scales.size == zeros.size == 1
        present = np.array(record["shape"] if shape is None else shape, np.int32)
        dtype = DTYPES.get(record["type"], np.dtype(np.int8 if "INT" in record["type"] else object))
        return {
            "name": record["name"],
            "index": index,
            "shape": present,
            "shape_signature": np.array(record["shape_signature"] or present, np.int32),
            "dtype": np.bytes_ if record["type"] == "STRING" else dtype.type,
            "quantization": (float(scales[0]), int(zeros[0])) if is_one else (0.0, 0),
            "quantization_parameters": {
                "scales": scales,
                "zero_points": zeros,
                "quantized_dimension": table["quantized_dimension"] if scales.size else 0,
                "block_size": (table.get("details") or {}).get("block_size", 0),
            },
            "sparsity_parameters": record["sparsity"] or {},
        }

    def _record(self, subgraph: int, index: int) -> Record:
        if index not in self.indices(subgraph):
            raise ValueError(f"Invalid tensor index {index}: it has {len(self.indices(subgraph))}")
        record: Record = self.subgraphs[subgraph]["tensors"][index]
        return record


def _by_name(entries: Sequence[Record]) -> dict[str, int]:
    return dict(sorted((entry["name"], entry["tensor_index"]) for entry in entries))
