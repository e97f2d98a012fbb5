"""The logarithm of a softmax."""

from nnweave import compose, ops
from nnweave.ir import Builder, Composite, TensorType, Value, operator
from nnweave.ops.checks import FLOAT, require_plain


@operator
class LogSoftmax(ops.AlongAxis, Composite):
    """`x - log(sum(exp(x)))` along `axis`. A result near 0 keeps its digits."""

    def infer(self, x: TensorType) -> TensorType:
        self.check_input(x)
        require_plain(x, FLOAT)
        return x

    def decompose(self, b: Builder, x: Value) -> Value:
        """The peak's own 1 is kept out of the sum."""
        total = ops.ReduceSum((self.axis,))
        shifted = b.add(ops.Sub(), x, b.add(ops.ReduceMax((self.axis,)), x))
        peaks = compose.cast(b, compose.apply(b, ops.Equal(), shifted, 0), x.dtype)
        others = b.add(total, b.add(ops.Sub(), b.add(ops.Exp(), shifted), peaks))
        ties = compose.apply(b, ops.Sub(), b.add(total, peaks), 1)
        return b.add(ops.Sub(), shifted, compose.log1p(b, b.add(ops.Add(), others, ties)))
