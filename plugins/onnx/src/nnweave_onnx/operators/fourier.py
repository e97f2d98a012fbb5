"""DFT and STFT. A signal's last axis holds its real part and perhaps its imaginary part."""

from nnweave import compose, ops
from nnweave.ir import Dim, Value, require, require_equal
from nnweave_onnx.context import Converter, NodeContext, require_rank


def _resized(c: NodeContext, x: Value, axis: int, size: Dim) -> Value:
    """Cut short, or filled up with zeros."""
    return compose.pad_axis(c.b, x, axis, 0, size - x.shape[axis])


def _transform(c: NodeContext, x: Value, axis: int, *, inverse: bool, onesided: bool) -> Value:
    parts = c.fixed(x.shape[-1], "the size of the signal's last axis")
    require(parts in (1, 2), f"the last axis of the signal {x} must have size 1 or 2")
    y = c.apply(ops.Fft(axis, inverse), _resized(c, x, x.rank - 1, 2))
    return compose.narrow(c.b, y, axis, 0, y.shape[axis] // 2 + 1) if onesided else y


def _real_inverse(c: NodeContext, x: Value, axis: int, size: Dim) -> Value:
    """The real signal of which `x` is half the spectrum. The other half mirrors its conjugate."""
    half = _resized(c, x, axis, size // 2 + 1)
    mirrored = compose.flip(c.b, compose.narrow(c.b, half, axis, 1, (size - 1) // 2), [axis])
    conjugate = c.mul(mirrored, c.b.constant([1, -1], x.dtype))
    whole = compose.concat(c.b, [half, conjugate], axis)
    signal = _transform(c, whole, axis, inverse=True, onesided=False)
    return compose.narrow(c.b, signal, -1, 0, 1)


def dft(c: NodeContext, x: Value, length: Value | None = None, axis: Value | None = None) -> Value:
    given = c.integer("axis", 1 if c.opset < 20 else -2)
    if axis is not None:
        given = c.known_integer(axis, "the axis")
    along = compose.axis_index(given, x.rank)
    inverse, onesided = c.flag("inverse"), c.flag("onesided")
    natural = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    size = natural if length is None else c.dim(length, "dft_length")
    if inverse and onesided:
        return _real_inverse(c, x, along, size)
    return _transform(c, _resized(c, x, along, size), along, inverse=inverse, onesided=onesided)


def stft(
    c: NodeContext, x: Value, step: Value, window: Value | None = None, length: Value | None = None
) -> Value:
    x = compose.unsqueeze(c.b, x, [2]) if x.rank == 2 else x  # as PyTorch exports a real signal
    require_rank(x, 3, "the signal")
    hop = c.known_integer(step, "frame_step")
    require(hop > 0, f"frame_step must be positive, but is {hop}")
    if window is not None:
        size = window.type.size
        if length is not None:
            require_equal(c.dim(length, "frame_length"), size, "with this window, frame_length")
    else:
        size = x.shape[1] if length is None else c.dim(length, "frame_length")
    grid = ((x.shape[1] - size) // hop + 1, size)
    samples = c.add(c.mul(c.positions(grid, 0), hop), c.positions(grid, 1))
    frames = c.apply(ops.Gather(1), x, samples)
    if window is not None:
        frames = c.mul(frames, c.along(window, 2, 4))
    return _transform(c, frames, 2, inverse=False, onesided=c.flag("onesided", True))


OPERATORS: dict[str, Converter] = {"DFT": dft, "STFT": stft}
