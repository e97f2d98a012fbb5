"""The tensors that a file declares."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

from nnweave.composites import GGML_FORMATS, DecodeBlocks, DequantizeBlocks, Widen
from nnweave.errors import ModelError, UnsupportedError
from nnweave.formats import Limits
from nnweave.ir import (
    MAX_EXTENT,
    Array,
    Builder,
    DType,
    ElementType,
    Quantization,
    Value,
    require,
    uint8,
)
from nnweave.lazy import cached_property, dataclass
from nnweave_tflite.format.flat import Record
from nnweave_tflite.format.types import COMPUTED_AS, DTYPES, GGML_TYPES, NARROW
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
        """The tensor's contents. A matrix stays in the form that the file gives it."""
        quant = self.quant
        with self._decoding():
            if self.record.get("external_buffer") or self.record.get("compression_type"):
                raise UnsupportedError("compressed weights and separate weight files are not read")
            require(self.raw.size or 0 in self.shape, "it is read before any operator writes it")
            if self.type_name in GGML_TYPES:
                return self._decode_blocks(b)
            if details := (self.record["quantization"] or {}).get("details"):
                return self._dequantize_blocks(b, details)
            if self._is_narrow_matrix:
                return b.add(Widen(quant), b.constant(self._stored()))
            return b.constant(self._contents(), quant=quant)

    def initial_state(self, shape: tuple[int, ...]) -> Array:
        """What a variable holds before the first run: real zeros."""
        quant = self.quant
        require(not quant or quant.axis is None, f'the variable "{self.name}" has several scales')
        return np.broadcast_to(np.array(quant.zero_point if quant else 0).astype(self.dtype), shape)

    def checked_bytes(self, limits: Limits) -> int:
        """The size of the contents once they are expanded, which must be within the limit."""
        itemsize = 1 if self.type_name in GGML_TYPES else self.dtype.itemsize  # they stay packed
        size = max(math.prod(self.shape) * itemsize, self.raw.size)
        limits.check("tensor_bytes", size, f'"{self.name}"')
        return size

    @property
    def _is_narrow_matrix(self) -> bool:
        """Whether it is a dense matrix of a narrow type, whose rows each start at a whole byte."""
        element = NARROW.get(self.type_name)
        if not element or len(self.shape) != 2 or self.record["sparsity"]:
            return False
        return self.shape[1] % element.per_item == 0 and 0 not in self.shape

    def _stored(self) -> Array:
        """The contents, which keep a narrow type if they are a matrix."""
        if not self._is_narrow_matrix:
            return self._contents()
        items = encodings.elements(self.raw, NARROW[self.type_name], math.prod(self.shape))
        return items.reshape(self.shape[0], -1)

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
        require(name not in GGML_TYPES, f"only weights can be of type {name}")
        if not count:
            return np.empty(0, DTYPES.get(name, dtype))
        if name == "STRING":
            return encodings.strings(self.raw, count)
        element = NARROW.get(name) or ElementType.of(DTYPES[name])
        return element.widen(encodings.elements(self.raw, element, count))[:count]

    def _decode_blocks(self, b: Builder) -> Value:
        """onert multiplies by these with GGML, which rounds the other operand to 8 bits."""
        form, shape = GGML_FORMATS[self.type_name.removeprefix("GGML_")], self.shape
        require(shape and shape[-1] % form.size == 0, f"blocks of {form} do not fit {list(shape)}")
        stored = (*shape[:-1], shape[-1] // form.size * form.nbytes)
        raw = encodings.elements(self.raw, ElementType.of(uint8), math.prod(stored))
        return b.add(DecodeBlocks(form, int8_activations=True), b.constant(raw.reshape(stored)))

    def _dequantize_blocks(self, b: Builder, details: Record) -> Value:
        """Weights with a scale for each run of elements along the last axis.

        LiteRT's kernels round what they multiply them by to 8 bits.
        """
        if not details["kind"] or details["block_shape"]:
            raise UnsupportedError("its kind of quantization is not supported")
        shape, block = self.shape, details["block_size"]
        require(
            self.dtype.kind in "iu" and shape and block > 0 and shape[-1] % block == 0,
            f"blocks of {block} do not fit {self.dtype}{list(shape)}",
        )
        blocks = (*shape[:-1], shape[-1] // block)

        def per_block(index: int) -> Value:
            tensor = pick(self.siblings, index, "tensor")
            count = math.prod(blocks)
            require(
                math.prod(tensor.shape) == count and tensor.type_name.startswith(_REAL_TYPES),
                f'"{tensor.name}" must hold a number for each of {count} blocks',
            )
            return b.constant(tensor._contents().reshape(blocks), np.float32)

        zeros = (
            b.constant(0, np.int8)
            if details["zero_points"] < 0
            else per_block(details["zero_points"])
        )
        op = DequantizeBlocks(shape, len(shape) - 1, block, int8_activations=True)
        return b.add(op, b.constant(self._stored()), per_block(details["scales"]), zeros)

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        """Name the tensor in errors. A damaged number may be any NaN, of which NumPy would warn."""
        try:
            with np.errstate(all="ignore"):
                yield
        except ModelError as error:
            raise type(error)(f'tensor "{self.name}": {error}') from error
