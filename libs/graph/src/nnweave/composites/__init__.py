"""Composite operators: whole for a backend that accepts them, and decomposed for any other."""

from nnweave.composites.attention import Attention
from nnweave.composites.block_formats import GGML_FORMATS, Bits, BlockFormat, Field
from nnweave.composites.packed import PackedFullyConnected, PackedGather
from nnweave.composites.softmax import LogSoftmax
from nnweave.composites.weights import DecodeBlocks, DequantizeBlocks, PackedWeights, Widen

__all__ = [
    "GGML_FORMATS",
    "Attention",
    "Bits",
    "BlockFormat",
    "DecodeBlocks",
    "DequantizeBlocks",
    "Field",
    "LogSoftmax",
    "PackedFullyConnected",
    "PackedGather",
    "PackedWeights",
    "Widen",
]
