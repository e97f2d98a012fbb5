"""Lowers concatenation, padding and `Overwrite`, whose inputs are mostly in place already."""

from dataclasses import replace

import numpy as np

from nnweave import ops
from nnweave.compiler.lowering.context import Context
from nnweave.compiler.lowering.fusion import Group
from nnweave.compiler.views import View
from nnweave.ir import Dim


def lower_concatenation(c: Context, group: Group) -> None:
    """Copy the inputs that are not in place yet, and fill a `Pad`'s border."""
    node = group.head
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
