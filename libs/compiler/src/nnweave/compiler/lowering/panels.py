"""What all backends share in lowering `PackedFullyConnected` and `PackedGather`."""

from typing import NamedTuple

from nnweave.compiler.kernels.look_up import PanelLookUp
from nnweave.compiler.kernels.panels import PanelLayout
from nnweave.compiler.lowering.context import Context
from nnweave.compiler.lowering.fusion import Group
from nnweave.compiler.lowering.packed_matrix import PackedMatrix, weights_key
from nnweave.compiler.views import Access
from nnweave.ir import Node


class Panels(NamedTuple):
    access: Access
    layout: PanelLayout
    channels: int
    depth: int


def place_panels(c: Context, node: Node, width: int) -> Panels:
    """A node's weights as a constant. All readers of the same weights get the same one."""
    key = weights_key(node), width
    if key not in c.assets.packed:
        matrix = PackedMatrix.of(node)
        layout = matrix.layout(width)
        packed = c.constant(matrix.pack(layout)).access
        c.assets.packed[key] = Panels(packed, layout, matrix.channels, matrix.depth)
    panels: Panels = c.assets.packed[key]
    return panels


def lower_look_up(
    c: Context, group: Group, width: int, converts_halves: bool, lanes: int = 1
) -> PanelLookUp:
    """With the `width` of the backend's products, a tied table exists once."""
    node = group.head
    table = place_panels(c, node, width)
    return PanelLookUp(
        space=node.output.shape,
        indices=c.view_of(node.inputs[0]).access,
        table=table.access,
        layout=table.layout,
        rows=table.channels,
        result=c.destination(node.output).access,
        converts_halves=converts_halves,
        lanes=lanes,
    )
