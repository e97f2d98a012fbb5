"""Brings packed weights of any source into panels, a few at a time and without widening them.

On the way, arrays are `[..., panels, blocks, width]`, so that NumPy works on long rows of bytes.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import replace
from math import gcd

import numpy as np

from nnweave.compiler.kernels.panels import QUAD, SLAB, PanelLayout, Storage, planes
from nnweave.compiler.memory import round_up
from nnweave.composites import (
    Bits,
    BlockFormat,
    DecodeBlocks,
    DequantizeBlocks,
    Field,
    PackedFullyConnected,
    PackedGather,
    Widen,
)
from nnweave.composites.block_formats import read_half
from nnweave.ir import Array, ElementType, Node, TensorType, Value, ceil_div
from nnweave.ir.paging import page_out_after
from nnweave.ir.types import float16, float32, uint8

_WEIGHTS_AT_ONCE = 1 << 19
"""The weights that are packed at a time: few enough to stay in the processor's cache."""
_MIN_GROUP = SLAB // 2


class PackedMatrix(ABC):
    """The `[channels, depth]` weights of a `PackedFullyConnected` or a `PackedGather`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.channels, self.depth = shape

    @staticmethod
    def of(node: Node) -> "PackedMatrix":
        op, (stored, shape, transposed) = _packed_op(node).weights, _operands(node)
        if isinstance(op, DecodeBlocks):
            return _RawBlocks(shape, op.format, *stored)
        if isinstance(op, DequantizeBlocks):
            return _Codes(shape, transposed, op.block, *stored)
        assert isinstance(op, Widen)
        if not op.quant:
            return _Floats(shape, stored[0].T if transposed else stored[0])
        scales, zeros = (np.broadcast_to(x, (shape[0], 1)) for x in op.quant.arrays(2))
        return _Codes(shape, False, shape[1], stored[0], scales, zeros)

    @abstractmethod
    def layout(self, width: int) -> PanelLayout: ...

    def pack(self, layout: PanelLayout) -> Array:
        """The bytes, `[panels, blocks, bytes of a block]`. Spare channels are zeros."""
        width = layout.width
        packed = np.empty(
            (ceil_div(self.channels, width), layout.blocks, layout.block_bytes), uint8
        )
        step = ceil_div(_WEIGHTS_AT_ONCE, width * layout.depth)
        for first in range(0, len(packed), step):
            piece = packed[first : first + step]
            self._fill(piece, layout, slice(first * width, (first + step) * width))
            page_out_after(piece)
        return packed

    @abstractmethod
    def _fill(self, panels: Array, layout: PanelLayout, rows: slice) -> None: ...


class _Floats(PackedMatrix):
    def __init__(self, shape: tuple[int, ...], weights: Array) -> None:
        super().__init__(shape)
        self._weights = weights

    def layout(self, width: int) -> PanelLayout:
        floats: Storage = "float16" if self._weights.dtype == float16 else "bfloat16"
        return PanelLayout(width=width, blocks=ceil_div(self.depth, SLAB), bits=16, floats=floats)

    def _fill(self, panels: Array, layout: PanelLayout, rows: slice) -> None:
        halves = _in_panels(self._weights[rows].view(np.uint16), layout.width, layout.blocks, SLAB)
        _write(panels, layout, "codes", halves)


class _RawBlocks(PackedMatrix):
    def __init__(self, shape: tuple[int, ...], form: BlockFormat, raw: Array) -> None:
        super().__init__(shape)
        self._format, self._raw = form, raw

    def layout(self, width: int) -> PanelLayout:
        form, factors = self._format, self._format.scale_factors
        return PanelLayout(
            width=width,
            blocks=self.depth // form.size,
            size=form.size,
            group=form.group,
            bits=form.codes.bits,
            zero=form.codes.zero + _sign_bit(form.codes.bits),
            scales="float16",
            offsets=None if form.offset is None else "float16",
            factor_bits=factors.bits if factors else 0,
            factor_zero=factors.zero + _sign_bit(factors.bits) if factors else 0,
        )

    def _fill(self, panels: Array, layout: PanelLayout, rows: slice) -> None:
        form = self._format
        raw = _in_panels(self._raw[rows], layout.width, layout.blocks, form.nbytes).copy()
        codes = form.codes.read(raw)
        codes = codes.reshape(-1, SLAB, *codes.shape[1:])
        _write_numbers(panels, layout, "codes", _unsigned(codes, layout.bits), layout.bits)
        _write(panels, layout, "scales", read_half(raw, form.scale)[None])
        if form.offset is not None:
            offsets = read_half(raw, form.offset)[None]
            _write(panels, layout, "offsets", -offsets if form.offset_factors else offsets)
        if fields := [x for x in (form.scale_factors, form.offset_factors) if x]:
            factors = np.concatenate([field.read(raw) for field in fields])[None]
            bits = layout.factor_bits
            _write_numbers(panels, layout, "factors", _unsigned(factors, bits), bits)


class _Codes(PackedMatrix):
    """Integers, with their scales and zero points in arrays of their own."""

    def __init__(
        self,
        shape: tuple[int, ...],
        transposed: bool,
        block: int,
        codes: Array,
        scales: Array,
        zeros: Array,
    ) -> None:
        super().__init__(shape)
        self._codes, self._transposed = codes, transposed
        self._element = ElementType.of(codes.dtype)
        self._sign_bit = 2 ** (self._element.bits - 1) * (self._element.widened.kind == "i")
        self._block = block if block < self.depth else round_up(self.depth, SLAB)
        self._group = self._block if self._block % SLAB == 0 else gcd(self._block, SLAB)
        self._scales = self._per_block(scales)
        self._zeros = np.asarray(self._per_block(zeros) + self._sign_bit)

    def layout(self, width: int) -> PanelLayout:
        zero, size = float(self._zeros.flat[0]), max(self._group, SLAB)
        is_shared = zero in range(256) and (self._zeros == zero).all()
        return PanelLayout(
            width=width,
            blocks=ceil_div(self.depth, size),
            size=size,
            group=self._group,
            bits=self._element.bits,
            zero=int(zero) if is_shared else 0,
            scales=_narrowest(self._scales, "bfloat16", "float16"),
            zeros=None if is_shared else _narrowest(self._zeros, "uint8", "bfloat16", "float16"),
        )

    def _per_block(self, stored: Array) -> Array:
        values = ElementType.of(stored.dtype).widen(stored).astype(float32, copy=False)
        if not values.ndim:
            return values
        values = values.T if self._transposed else values
        return values[: self.channels, : ceil_div(self.depth, self._block)]

    def _fill(self, panels: Array, layout: PanelLayout, rows: slice) -> None:
        width, bits, element = layout.width, layout.bits, self._element
        slabs = layout.depth // SLAB
        if self._transposed:
            stored = self._codes[:, rows.start // element.per_item : rows.stop // element.per_item]
            octets = element.widen(stored).view(uint8) & (2**bits - 1)
            codes = _in_panels(octets.T[: self.channels - rows.start], width, slabs, SLAB)
        else:
            octets = _in_panels(self._codes[rows].view(uint8), width, slabs, SLAB * bits // 8)
            codes = Field((Bits(0, SLAB, bits, 1),)).read(octets.copy())
        codes = codes ^ self._sign_bit if self._sign_bit else codes
        codes = codes.reshape(SLAB, len(panels), layout.blocks, -1, width)
        _write_numbers(panels, layout, "codes", np.moveaxis(codes, 3, 0), bits)
        for name, storage, values in (
            ("scales", layout.scales, self._scales),
            ("zeros", layout.zeros, self._zeros),
        ):
            if storage:
                values = np.broadcast_to(values, self._scales.shape)[rows]
                starts = np.arange(0, layout.depth, layout.group)
                values = values.take(starts // self._block, 1, mode="clip")
                values = _in_panels(
                    _stored_as(values, storage), width, layout.blocks, layout.groups
                )
                _write(panels, layout, name, values)


def packed_objection(node: Node) -> str | None:
    """The `check` for `PackedFullyConnected` and `PackedGather`."""
    op, (stored, shape, transposed) = _packed_op(node).weights, _operands(node)
    if len(stored) < len(_stored_inputs(node)) or 0 in shape:
        return "needs packed weights to be constant and not empty"
    if isinstance(op, DequantizeBlocks):
        if op.axis != (0 if transposed else 1):
            return "takes blocks of weights only along the depth"
        if op.block % _MIN_GROUP and op.block < shape[1]:
            return f"takes blocks of a multiple of {_MIN_GROUP} weights, got {op.block}"
    if isinstance(op, DecodeBlocks):
        form = op.format
        if transposed or form.size % SLAB or form.group % _MIN_GROUP:
            return f"takes {form} only in whole slabs along the depth"
    elif ElementType.of(stored[0].dtype).bits > (16 if isinstance(op, Widen) else 8):
        return f"takes codes of up to 8 bits, got {stored[0].dtype}"
    elif isinstance(op, Widen) and op.quant and op.quant.axis not in (None, 0):
        return "takes a scale only for each channel"
    return None


def weights_key(node: Node) -> Hashable:
    """The same for all readers of the same memory as the same weights, such as a tied table has."""
    stored, _, transposed = _operands(node)
    places = (
        (x.ctypes.data if x.ndim else x.tobytes(), x.shape, x.strides, x.dtype) for x in stored
    )
    return replace(_packed_op(node).weights, int8_activations=False), transposed, *places


def _packed_op(node: Node) -> PackedFullyConnected | PackedGather:
    assert isinstance(node.op, PackedFullyConnected | PackedGather)
    return node.op


def _stored_inputs(node: Node) -> tuple[Value, ...]:
    return node.inputs[2 if isinstance(node.op, PackedFullyConnected) else 1 :]


def _operands(node: Node) -> tuple[list[Array], tuple[int, ...], bool]:
    """The constants that hold the weights, `(channels, depth)`, and whether they are transposed."""
    op, inputs = _packed_op(node), _stored_inputs(node)
    type_ = op.weights.infer(*(x.type for x in inputs))
    assert isinstance(type_, TensorType)
    transposed = isinstance(op, PackedFullyConnected) and op.transposed
    shape = type_.static_shape[:: -1 if transposed else 1]
    return [x.data for x in inputs if x.data is not None], shape, transposed


def _sign_bit(bits: int) -> int:
    """A block format's whole bytes are signed."""
    return 128 if bits == 8 else 0


def _unsigned(numbers: Array, bits: int) -> Array:
    return numbers ^ sign if (sign := _sign_bit(bits)) else numbers


def _narrowest(values: Array, *choices: Storage) -> Storage:
    """The first that holds all the values exactly."""
    for storage in choices:
        if storage == "bfloat16":
            fits = not (values.view(np.uint32) & 0xFFFF).any()
        else:  # most that fail do so on their first few
            parts = values.flat[:64], values
            fits = all((_stored_as(part, storage) == part).all() for part in parts)
        if fits:
            return storage
    return "float32"


def _stored_as(values: Array, storage: Storage) -> Array:
    if storage == "bfloat16":
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    with np.errstate(all="ignore"):
        return values.astype(storage)


def _in_panels(rows: Array, width: int, blocks: int, count: int) -> Array:
    """`[channels, blocks * count]` as `[count, panels, blocks, width]`, filled up with zeros."""
    rows = rows[:, : blocks * count]
    missing = -len(rows) % width, blocks * count - rows.shape[1]
    if any(missing):
        rows = np.pad(rows, [(0, size) for size in missing])
    return rows.reshape(-1, width, blocks, count).transpose(3, 0, 2, 1)


def _write(panels: Array, layout: PanelLayout, name: str, values: Array) -> None:
    """Store `[count, panels, blocks, width]` as one part of each block."""
    start, size = layout.starts[name] * layout.width, len(values) * layout.width * values.itemsize
    part = panels[..., start : start + size].view(values.dtype)
    part.reshape(*panels.shape[:2], len(values), layout.width)[...] = values.transpose(1, 2, 0, 3)


def _write_numbers(panels: Array, layout: PanelLayout, name: str, series: Array, bits: int) -> None:
    """Store `[series, count, panels, blocks, width]` small numbers, each series in its planes."""
    count, rest = series.shape[1], series.shape[2:]
    words = np.empty((len(series), count * bits // 32, *rest, QUAD), uint8)
    for width, place, first_word in planes(bits, count):
        part = series if width == bits else series >> place & (2**width - 1)
        layers = part.reshape(len(series), -1, 8 // width, QUAD, *rest)
        octets = layers[:, :, 0]
        for layer in range(1, 8 // width):
            octets = octets | layers[:, :, layer] * 2 ** (layer * width)
        for byte in range(QUAD):
            words[:, first_word : first_word + octets.shape[1], ..., byte] = octets[:, :, byte]
    _write(panels, layout, name, words.view(np.uint32).reshape(-1, *rest))
