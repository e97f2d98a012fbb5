"""What the opencl backend supplies to the compiler's lowering."""

from collections.abc import Callable
from dataclasses import dataclass

from nnweave.backend import Precision
from nnweave.compiler import merge_axes
from nnweave.compiler.kernels import FusedExpression, Kernel
from nnweave.compiler.lowering import Context
from nnweave.ir import Shape
from nnweave_opencl.families import Tile
from nnweave_opencl.kernels.map import Map
from nnweave_opencl.kernels.product import Product
from nnweave_opencl.lowering.vectors import lanes_for
from nnweave_opencl.target import Target


@dataclass(eq=False, kw_only=True)
class GpuContext(Context):
    target: Target
    precision: Precision
    choose_tile: Callable[["GpuContext", Product, int], Tile]
    """Chooses the tile for a product with about so many rows."""

    def expression_kernel(self, space: Shape, expression: FusedExpression) -> Kernel:
        space, strides = merge_axes(space, expression.strides, keep_one=True)
        expression = expression.with_strides(strides)
        return Map(space, expression, lanes_for(space[-1], expression))
