"""The tensors that a file declares."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from nnweave.errors import ModelError, UnsupportedError
from nnweave.ir import Array, Builder, DType, Quantization, Value, require
from nnweave.ir.dims import MAX_EXTENT
from nnweave.lazy import cached_property
from nnweave.limits import Limits
from nnweave_tflite.format.flat import Record
from nnweave_tflite.format.types import COMPUTED_AS, DTYPES, PACKED_BITS
from nnweave_tflite.read import encodings

_T = TypeVar("_T")
_MAX_RANK = 32
_MAX_ELEMENTS = MAX_EXTENT**2 // 16  # so that NumPy can count the bytes of the widest type
_REAL_TYPES = ("FLOAT", "BFLOAT", "INT", "UINT")
_NEGLIGIBLE_SCALE = 2.0**-64  # stands for the zero that converters give a channel of zeros


def pick(items: Sequence[_T], index: int, subject: str) -> _T:
    """An item by an index that comes from the file."""
    if not 0 <= index < len(items):
        raise ModelError(f"the file refers to {subject} {index}, but has {len(items)}")
    return items[index]


@dataclass(eq=False)
class Tensor:
    """`name` is unique in the file. `siblings` are the tensors of the same subgraph."""

    name: str
    record: Record
    raw: Array
    siblings: Sequence[Tensor]

    @property
    def type_name(self) -> str:
        return str(self.record["type"])

    @property
    def is_complex(self) -> bool:
        return self.type_name.startswith("COMPLEX")

    @property
    def is_variable(self) -> bool:
        return bool(self.record["is_variable"])

    @property
    def dtype(self) -> DType:
        """The element type in the IR."""
        if self.type_name not in COMPUTED_AS:
            raise UnsupportedError(f'"{self.name}" has the unsupported type {self.type_name}')
        return COMPUTED_AS[self.type_name]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(self.record["shape"])
        require(
            len(shape) <= _MAX_RANK
            and min(shape, default=0) >= 0
            and math.prod(filter(None, shape)) <= _MAX_ELEMENTS,
            f'"{self.name}" has the impossible shape {list(shape[: _MAX_RANK + 1])}',
        )
        return shape

    @property
    def free_shape(self) -> tuple[int | str, ...]:
        """The shape, with a name for each size that the file leaves open."""
        stated = self.record["shape_signature"]
        free = {axis for axis, size in enumerate(stated) if size < 0}
        names = ("batch", *(f"{self.name}[{axis}]" for axis in range(1, len(self.shape))))
        return tuple(names[axis] if axis in free else size for axis, size in enumerate(self.shape))

    @property
    def quant(self) -> Quantization | None:
        """The quantization in the IR. Wide integers have none: only a conversion reads theirs."""
        return self.stated_quant if self.dtype.itemsize <= 2 else None

    @cached_property
    def stated_quant(self) -> Quantization | None:
        table = self.record["quantization"]
        if not table or self.dtype.kind not in "iu":
            return None
        scales, zeros = table["scale"], table["zero_point"]
        axis = table["quantized_dimension"] if len(self.record["shape"]) > 1 else 0
        with self._decoding():
            if not scales.any():
                return None
            scales = np.where(scales == 0, _NEGLIGIBLE_SCALE, scales)
            return Quantization.of(scales, zeros if zeros.size else 0, axis)

    def constant(self, b: Builder) -> Value:
        """The tensor's contents. They are a view of the file, unless the IR lacks their type."""
        quant = self.quant
        with self._decoding():
            if self.record.get("external_buffer") or self.record.get("compression_type"):
                raise UnsupportedError("compressed weights and separate weight files are not read")
            require(self.raw.size or 0 in self.shape, "it is read before any operator writes it")
            if details := (self.record["quantization"] or {}).get("details"):
                return b.constant(self._dequantize_blocks(self._contents(), details))
            return b.constant(self._contents(), quant=quant)

    def initial_state(self, shape: tuple[int, ...]) -> Array:
        """What a variable holds before the first run: real zeros."""
        quant = self.quant
        require(not quant or quant.axis is None, f'the variable "{self.name}" has several scales')
        return np.broadcast_to(np.array(quant.zero_point if quant else 0).astype(self.dtype), shape)

    def checked_bytes(self, limits: Limits) -> int:
        """The size of the contents once they are expanded, which must be within the limit."""
        size = max(math.prod(self.shape) * self.dtype.itemsize, self.raw.size)
        limits.check("tensor_bytes", size, f'"{self.name}"')
        return size

    def _contents(self) -> Array:
        size = math.prod(self.shape)
        if sparsity := self.record["sparsity"]:
            positions = encodings.sparse_positions(sparsity, self.shape, self.raw.size)
            stored = self._elements(positions.size)
            flat = np.zeros(size, stored.dtype)
            flat[positions] = stored
        else:
            flat = self._elements(size)
        if self.is_complex:
            return flat.view(self.dtype).reshape(*self.shape, 2)
        return flat.astype(self.dtype, copy=False).reshape(self.shape)

    def _elements(self, count: int) -> Array:
        dtype, name = self.dtype, self.type_name
        require(name != "RESOURCE", "a resource cannot be a constant")
        if not count:
            return np.empty(0, DTYPES.get(name, dtype))
        if name in PACKED_BITS:
            return encodings.packed_integers(self.raw, PACKED_BITS[name], dtype, count)
        if name == "BFLOAT16":
            return encodings.bfloat16s(self.raw, count)
        if name == "STRING":
            return encodings.strings(self.raw, count)
        return encodings.elements(self.raw, DTYPES[name], count)

    def _dequantize_blocks(self, data: Array, details: Record) -> Array:
        """Weights with a scale for each run of elements along the last axis, as float32."""
        if not details["kind"] or details["block_shape"]:
            raise UnsupportedError("its kind of quantization is not supported")
        block = details["block_size"]
        require(
            data.dtype.kind in "iu" and data.ndim and block > 0 and data.shape[-1] % block == 0,
            f"blocks of {block} do not fit {data.dtype}{list(data.shape)}",
        )
        blocks = data.reshape(data.size // block, block).astype(np.float32)

        def per_block(index: int) -> Array:
            tensor = pick(self.siblings, index, "tensor")
            require(
                math.prod(tensor.shape) == len(blocks) and tensor.type_name.startswith(_REAL_TYPES),
                f'"{tensor.name}" must hold a number for each of {len(blocks)} blocks',
            )
            return tensor._contents().reshape(-1, 1).astype(np.float32)

        zeros = 0 if details["zero_points"] < 0 else per_block(details["zero_points"])
        return np.asarray((blocks - zeros) * per_block(details["scales"])).reshape(data.shape)

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        """Name the tensor in errors. A damaged number may be any NaN, of which NumPy would warn."""
        try:
            with np.errstate(all="ignore"):
                yield
        except ModelError as error:
            raise type(error)(f'tensor "{self.name}": {error}') from error
