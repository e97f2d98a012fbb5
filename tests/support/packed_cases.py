"""Weights in each packed form, as an operator and its constants."""

import numpy as np

from nnweave.composites import (
    GGML_FORMATS,
    DecodeBlocks,
    DequantizeBlocks,
    PackedFullyConnected,
    PackedGather,
    Widen,
)
from nnweave.ir import NARROW_TYPES, ElementType, Quantization, ceil_div


def ggml(name):
    def make(rng, channels, depth):
        form = GGML_FORMATS[name]
        raw = rng.integers(0, 256, (channels, ceil_div(depth, form.size), form.nbytes), np.uint8)
        spread = depth**-0.5 / 2**form.codes.bits / (64 if form.scale_factors else 1)
        for start in {form.scale, form.offset} - {None}:
            raw[..., start : start + 2].view("f2")[..., 0] = rng.normal(0, spread, raw.shape[:2])
        return DecodeBlocks(form), [raw.reshape(channels, -1)], False

    return make


def stored(rng, name, shape, spread=1.0):
    element = NARROW_TYPES.get(name) or ElementType.of(np.dtype(name))
    if element.widened.kind != "f":
        items = shape[0], ceil_div(shape[1], element.per_item)
        return rng.integers(0, 256, items, np.uint8).view(element.dtype)
    reals = rng.normal(0, spread, shape).astype("f4")
    if name == "bfloat16":
        return (reals.view("u4") >> 16).astype("u2").view(element.dtype)
    return reals.astype(name)


def blocks(codes, block, scales, zeros=None, transposed=False):
    def make(rng, channels, depth):
        shape = (depth, channels) if transposed else (channels, depth)
        op, integers = (
            DequantizeBlocks(shape, int(not transposed), block),
            stored(rng, codes, shape),
        )
        spread = depth**-0.5 / 2 ** ElementType.of(integers.dtype).bits
        zero = stored(rng, zeros, op.blocks) if zeros else np.uint8(2 * codes.startswith("u"))
        return op, [integers, stored(rng, scales, op.blocks, spread), zero], transposed

    return make


def narrow(name, transposed=False):
    def make(rng, channels, depth):
        shape, quant = (depth, channels) if transposed else (channels, depth), None
        if "int" in name:
            quant = Quantization.of(rng.uniform(1, 2, channels) / 16 * depth**-0.5, 0, axis=0)
        return Widen(quant), [stored(rng, name, shape, depth**-0.5)], transposed

    return make


FORMS = {
    **{name: ggml(name) for name in GGML_FORMATS},
    "uint4 by 32": blocks("uint4", 32, "float32"),
    "uint4 by 16 with zeros": blocks("uint4", 16, "float16", "uint4"),
    "int4 by 48, transposed": blocks("int4", 48, "bfloat16", "int4", transposed=True),
    "uint2 by 128 with real zeros": blocks("uint2", 128, "float32", "float32"),
    "int8 by 64": blocks("int8", 64, "float16"),
    "uint8 by channel with zeros": blocks("uint8", 2**20, "float32", "uint8"),
    "int4 by channel": narrow("int4"),
    "float16": narrow("float16"),
    "bfloat16, transposed": narrow("bfloat16", transposed=True),
}


def product(b, x, weights, rounds):
    op, arrays, transposed = weights
    op = PackedFullyConnected(type(op)(**op.attributes | {"int8_activations": rounds}), transposed)
    channels = shape_of(b, weights)[0]
    bias = b.constant(np.linspace(0, 1, channels), "f4")
    return b.add(op, x, bias, *map(b.constant, arrays))


def look_up(b, indices, weights, is_tied=True):
    op, arrays, _ = weights
    return b.add(PackedGather(op, is_tied), indices, *map(b.constant, arrays))


def shape_of(b, weights):
    """The channels and the depth."""
    op, arrays, transposed = weights
    return op.infer(*(b.constant(x).type for x in arrays)).shape[:: -1 if transposed else 1]
