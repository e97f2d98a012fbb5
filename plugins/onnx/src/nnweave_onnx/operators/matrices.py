"""Matrix products and Einsum."""

from collections import Counter
from string import ascii_letters

from nnweave import compose, ops
from nnweave.composites import PackedWeights
from nnweave.ir import Value, product, require, require_equal
from nnweave_onnx.context import Converter, NodeContext, require_rank
from nnweave_onnx.operators.activations import find_activation
from nnweave_onnx.operators.elementwise import as_float


def is_weight(x: Value) -> bool:
    """Whether a value is a constant, perhaps still to be widened, dequantized or transposed."""
    while x.producer and isinstance(x.op, ops.Dequantize | ops.Transpose):
        x = x.producer.inputs[0]
    return x.data is not None or isinstance(x.op, PackedWeights)


def matmul(c: NodeContext, a: Value, b: Value, bias: Value | None = None) -> Value:
    if b.rank != 2 or not is_weight(b) or not (b.quant or b.dtype.kind == "f"):
        return c.add_optional(compose.matmul(c.b, a, b), bias)
    if bias is not None and bias.shape == b.shape[1:]:
        return compose.fully_connected(c.b, a, c.transpose(b, 1, 0), bias)
    return c.add_optional(compose.fully_connected(c.b, a, c.transpose(b, 1, 0)), bias)


def _transposed_if(c: NodeContext, flag: str, x: Value) -> Value:
    return compose.move_axis(c.b, x, -1, -2) if c.flag(flag) and x.rank > 1 else x


def _scaled(c: NodeContext, x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    return c.cast(c.mul(as_float(c, x), factor), x.dtype)


def gemm(c: NodeContext, a: Value, b: Value, bias: Value | None = None) -> Value:
    require_rank(b, 2, "B")
    a, b = _transposed_if(c, "transA", a), _transposed_if(c, "transB", b)
    alpha, beta = c.real("alpha", 1.0), c.real("beta", 1.0)
    bias = _scaled(c, bias, beta) if bias is not None and beta else None
    require(bias is None or bias.rank <= a.rank, f"C, {bias}, must broadcast to the product")
    if alpha == 1:
        return matmul(c, a, b, bias)
    return c.add_optional(_scaled(c, matmul(c, a, b), alpha), bias)


def fused_gemm(c: NodeContext, a: Value, b: Value, bias: Value | None = None) -> Value:
    function, defaults = find_activation(c.text("activation"))
    parameters = {name: c.real(f"activation_{name}", usual) for name, usual in defaults.items()}
    c.ignore("activation_alpha", "activation_beta", "activation_gamma")  # those it has no use for
    return function(c.b, gemm(c, a, b, bias), **parameters)


def fused_matmul(c: NodeContext, a: Value, b: Value) -> Value:
    def arranged(x: Value, side: str) -> Value:
        if c.flag(f"transBatch{side}"):
            x = compose.move_axis(c.b, x, 0, -2)
        return _transposed_if(c, f"trans{side}", x)

    return _scaled(c, matmul(c, arranged(a, "A"), arranged(b, "B")), c.real("alpha", 1.0))


def _parse_equation(equation: str, inputs: tuple[Value, ...]) -> tuple[list[str], str]:
    """One letter for each axis of each input and of the result; an ellipsis becomes new letters."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    require_equal(len(terms), len(inputs), f"the number of terms of {equation!r}")
    named = [term.replace("...", "", 1) for term in (*terms, right)]
    require(set("".join(named)) <= set(ascii_letters), f"{equation!r} is no Einsum equation")
    hidden = [x.rank - len(letters) for x, letters in zip(inputs, named, strict=False)]
    spare = "".join(chr(ord("\N{GREEK SMALL LETTER ALPHA}") + i) for i in range(max(hidden)))
    spelt = [
        term.replace("...", spare[len(spare) - count :], 1)
        for term, count in zip(terms, hidden, strict=True)
    ]
    for term, x in zip(spelt, inputs, strict=True):
        require(len(term) == x.rank, f"{equation!r} does not fit {x}")
    counts = Counter("".join(named[:-1]))
    once = "".join(sorted(letter for letter, count in counts.items() if count == 1))
    result = right.replace("...", spare, 1) if arrow else spare + once
    require(
        len(set(result)) == len(result) and set(result) <= set("".join(spelt)),
        f"the result of {equation!r} must use each of the inputs' letters at most once",
    )
    return spelt, result


def _arranged(c: NodeContext, x: Value, letters: str, order: str) -> Value:
    return c.transpose(x, *map(letters.index, order))


def _keep(c: NodeContext, x: Value, letters: str, needed: str) -> tuple[Value, str]:
    """Take the diagonal of repeated letters, and sum over those that nothing else needs."""
    while twice := next((letter for letter in letters if letters.count(letter) > 1), None):
        pair = [axis for axis, letter in enumerate(letters) if letter == twice][:2]
        rest = [axis for axis in range(x.rank) if axis not in pair]
        x = c.transpose(x, *rest, *pair)
        letters = "".join(letters[i] for i in rest) + twice
        size = require_equal(x.shape[-1], x.shape[-2], f"the size of the repeated axis {twice}")
        flat = c.reshape(x, *x.shape[:-2], size * size)
        diagonal = c.mul(c.positions((size,), 0), c.b.from_dims(size + 1))
        x = c.b.add(ops.Gather(flat.rank - 1), flat, diagonal)
    summed = [axis for axis, letter in enumerate(letters) if letter not in needed]
    kept = "".join(letter for letter in letters if letter in needed)
    return compose.reduce(c.b, ops.ReduceSum, x, summed, keepdims=False), kept


def _contract(
    c: NodeContext, a: Value, left: str, b: Value, right: str, needed: str
) -> tuple[Value, str]:
    """Multiply as `[batch, rows, inner] @ [batch, inner, columns]`, by the axes' letters."""
    shared = [letter for letter in left if letter in right]
    batch = "".join(letter for letter in shared if letter in needed)
    inner = "".join(letter for letter in shared if letter not in needed)
    rows, columns = ("".join(x for x in side if x not in shared) for side in (left, right))
    a = _arranged(c, a, left, batch + rows + inner)
    b = _arranged(c, b, right, batch + inner + columns)
    batch_end = len(batch)
    row_end, inner_end = len(batch + rows), len(batch + inner)
    a = compose.expand(
        c.b, a, b.shape[batch_end:inner_end]
    )  # a summed axis of size 1 broadcasts too
    b = compose.expand(c.b, b, (*a.shape[row_end:], *b.shape[inner_end:]))
    depth = product(a.shape[row_end:])
    row_shape, column_shape = a.shape[batch_end:row_end], b.shape[inner_end:]
    result = matmul(
        c,
        c.reshape(a, *a.shape[:batch_end], product(row_shape), depth),
        c.reshape(b, *b.shape[:batch_end], depth, product(column_shape)),
    )
    shape = (*result.shape[:batch_end], *row_shape, *column_shape)
    return c.reshape(result, *shape), batch + rows + columns


def einsum(c: NodeContext, first: Value, *others: Value) -> Value:
    terms, result = _parse_equation(c.text("equation"), (first, *others))
    x, letters = _keep(c, first, terms[0], "".join(terms[1:]) + result)
    for position, other in enumerate(others, 1):
        later = "".join(terms[position + 1 :]) + result
        y, y_letters = _keep(c, other, terms[position], letters + later)
        x, letters = _contract(c, x, letters, y, y_letters, needed=later)
    return _arranged(c, x, letters, result)


OPERATORS: dict[str, Converter] = {
    "Einsum": einsum,
    "Gemm": gemm,
    "MatMul": lambda c, a, b: matmul(c, a, b),
    "com.microsoft.FusedGemm": fused_gemm,
    "com.microsoft.FusedMatMul": fused_matmul,
}
