"""Lowers concatenation and padding, whose inputs are mostly in place already."""

from dataclasses import replace

import numpy as np

from nnweave import ops
from nnweave.compiler import View
from nnweave.ir import Dim, Node
from nnweave_cpu.lowering.context import Context


def assemble(c: Context, node: Node) -> None:
    """Bring in the other pieces, and fill the border."""
    for value, piece in c.buffers.pieces(node):
        c.copy(value, c.view_of(value), piece)
    op, y = node.op, node.output
    rest = c.destination(y)
    if isinstance(op, ops.Pad):
        stored = np.array(op.value).astype(y.dtype).item()
        for axis, (before, after) in enumerate(op.pads):
            size = node.inputs[0].shape[axis]
            for border in _borders(rest, axis, before, size, after):
                c.fill(y, border, stored)
            rest = rest.narrowed(axis, before, size)


def _borders(view: View, axis: int, before: Dim, size: Dim, after: Dim) -> list[View]:
    """What lies before and after the inside on one axis: as one view if they are alike."""
    first, second = view.narrowed(axis, 0, before), view.narrowed(axis, before + size, after)
    if before != after:
        return [first, second]
    distance = (before + size) * view.strides[axis]
    return [replace(first, shape=(2, *first.shape), strides=(distance, *first.strides))]
