"""Complex numbers, which in the IR have a last axis for their real and imaginary parts."""

from nnweave import compose, ops
from nnweave.ir import Value, require
from nnweave_tflite.read.call import OperatorCall, Reader


def as_complex(call: OperatorCall, real: Value) -> Value:
    return compose.pad_axis(call.b, compose.unsqueeze(call.b, real, [-1]), -1, 0, 1)


def _parts(call: OperatorCall, position: int, x: Value) -> list[Value]:
    require(call.declared(position).is_complex, f"{x} must be complex")
    return compose.unstack(call.b, x, -1)


def complex_product(call: OperatorCall, x: Value, y: Value) -> Value:
    (a, b), (c, d) = _parts(call, 0, x), _parts(call, 1, y)
    real = call.apply(ops.Sub(), call.apply(ops.Mul(), a, c), call.apply(ops.Mul(), b, d))
    imaginary = call.apply(ops.Add(), call.apply(ops.Mul(), a, d), call.apply(ops.Mul(), b, c))
    return compose.stack(call.b, [real, imaginary], -1)


def complex_abs(call: OperatorCall, x: Value) -> Value:
    squares = (call.apply(ops.Mul(), part, part) for part in _parts(call, 0, x))
    return call.apply(ops.Sqrt(), call.apply(ops.Add(), *squares))


def rfft2d(call: OperatorCall, x: Value, lengths: Value) -> Value:
    require(x.rank >= 2, f"the input must have two axes or more, but is {x}")
    height, width = call.dims(lengths, 2, "the transform's lengths")
    pads = [*[(0, 0)] * (x.rank - 2), (0, height - x.shape[-2]), (0, width - x.shape[-1])]
    rows = call.apply(ops.Fft(x.rank - 1), as_complex(call, compose.pad(call.b, x, pads)))
    half = compose.narrow(call.b, rows, x.rank - 1, 0, width // 2 + 1)
    return half if height == 1 else call.apply(ops.Fft(x.rank - 2), half)


READERS: dict[str, Reader] = {
    "COMPLEX_ABS": complex_abs,
    "IMAG": lambda call, x: _parts(call, 0, x)[1],
    "REAL": lambda call, x: _parts(call, 0, x)[0],
    "RFFT2D": rfft2d,
}
