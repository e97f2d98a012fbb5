"""What the cpu backend supplies to the compiler's lowering."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import field

from nnweave.backend import Precision
from nnweave.compiler import Access, Encoding
from nnweave.compiler.kernels import FusedExpression, Kernel, KernelSignature
from nnweave.compiler.lowering import Context, Group
from nnweave.ir import Node, Shape, Value, int16
from nnweave.lazy import cached_property, dataclass
from nnweave_cpu.isa import Target
from nnweave_cpu.lowering import arithmetic
from nnweave_cpu.lowering.maps import lower_expression
from nnweave_cpu.lowering.pipelines import chains, lower_chain

MINOR_SHARE = 1 / 2000


@dataclass(eq=False, kw_only=True)
class CpuContext(Context):
    target: Target
    winograd: bool
    """Whether float convolutions may use it. Integer ones are exact, and always may."""
    precision: Precision
    on_kernel: Callable[[KernelSignature], None]
    """Sees each new kernel at once, so that it can compile while the rest is lowered."""
    operands: dict[Hashable, Access] = field(init=False, default_factory=dict)
    """The activations that have been prepared for products with packed weights."""

    def is_minor(self, flops: int) -> bool:
        """Whether this much work is too small a part of the graph's to be worth much code."""
        return flops < MINOR_SHARE * self._flops_by_filter.total()

    def share_of_work(self, node: Node) -> float:
        """With the layers whose weights have its shape, as those mostly share its code."""
        flops = self._flops_by_filter
        own = flops[node.inputs[1].shape]
        return own / flops.total() if own else 1  # a loop's body may run any number of times

    @cached_property
    def _flops_by_filter(self) -> Counter[Shape]:
        flops = Counter[Shape]()
        for node in self.graph.nodes:
            shape = node.inputs[1].shape if len(node.inputs) > 1 else ()
            flops[shape] += math.prod(map(self.estimate, node.flops or (0,)))
        return flops

    def expression_kernel(self, space: Shape, expression: FusedExpression) -> Kernel:
        return lower_expression(space, expression, self.target.isa, self.estimate)

    def wanted_encodings(self, node: Node) -> Mapping[Value, Encoding]:
        return arithmetic.wanted_encodings(node, self.target.isa, self.estimate)

    def default_encoding(self, value: Value) -> Encoding:
        is_bytes = value.quant and value.dtype.itemsize == 1
        return Encoding(int16) if is_bytes else Encoding.of(value.type)

    def launch(self, kernel: Kernel) -> None:
        kernels, known = self.assets.kernels, len(self.assets.kernels)
        super().launch(kernel)
        if len(kernels) > known:
            self.on_kernel(next(reversed(kernels.values())))

    def launch_groups(self, groups: Sequence[Group]) -> None:
        for chain in chains(self, self.target.isa, groups):
            self.nodes = [node for group in chain for node in group.nodes]
            if len(chain) == 1:
                super().launch_groups(chain)
            else:
                self.launch(lower_chain(self, chain, self.target.isa))
