"""Functions of the last axis that several formats have as one operator."""

from nnweave import ops
from nnweave.compose.arithmetic import apply, cast
from nnweave.compose.shapes import reshape_to, squeeze, unsqueeze
from nnweave.ir import Builder, Dim, Value, require
from nnweave.ir.dims import product


def local_response_norm(
    b: Builder, x: Value, reach: tuple[int, int], *, alpha: float, beta: float, bias: float
) -> Value:
    """`x * (bias + alpha * mean) ** -beta`, for the mean square over a window of the last axis.

    `reach` counts the neighbours before and after; those past the ends count as zeros.
    """
    pads = ((0, 0), reach)
    pool = ops.AveragePool2D((1, sum(reach) + 1), counted_pads=pads, pads=pads)
    squares = reshape_to(b, b.add(ops.Mul(), x, x), (product(x.shape[:-1]), 1, x.shape[-1], 1))
    mean = reshape_to(b, b.add(pool, squares), x.shape)
    base = apply(b, ops.Add(), apply(b, ops.Mul(), mean, alpha), bias)
    if beta == 0.75:  # as in nearly every model, and far cheaper than a power
        root = b.add(ops.Sqrt(), base)
        return b.add(ops.Div(), x, b.add(ops.Mul(), root, b.add(ops.Sqrt(), root)))
    return b.add(ops.Mul(), x, apply(b, ops.Pow(), base, -beta))


def multinomial(b: Builder, logits: Value, samples: Dim, seed: int | None) -> Value:
    """Draws classes, as int64. The greatest of the logits plus Gumbel noise is such a sample."""
    require(logits.rank == 2, f"the logits must have two axes, but are {logits}")
    batch, classes = logits.shape
    uniform = b.add(ops.Random((batch, samples, classes), "uniform", seed))
    minus_gumbel = b.add(ops.Log(), b.add(ops.Neg(), b.add(ops.Log(), uniform)))
    scores = b.add(ops.Sub(), unsqueeze(b, logits, [1]), cast(b, minus_gumbel, logits.dtype))
    return squeeze(b, b.add(ops.ArgMax(2), scores), [2])
