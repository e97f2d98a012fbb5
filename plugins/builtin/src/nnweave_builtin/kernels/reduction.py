"""Kernels that combine the elements along axes."""

import math
from typing import Any

import numpy as np

from nnweave import integer, ops
from nnweave.ir import Array, static, value_range
from nnweave_builtin.kernels.table import KernelCall, KernelTable, widened

kernels = KernelTable()


@kernels.of(ops.ReduceSum, ops.ReduceMean)
def sum_or_mean(op: ops.ReduceSum | ops.ReduceMean, call: KernelCall, x: Array) -> Any:
    count = math.prod(x.shape[axis] for axis in op.axes) if isinstance(op, ops.ReduceMean) else 1
    (x_type,), y = call.inputs, call.output
    if x_type.quant:
        sums = np.sum(x.astype(np.int64) - x_type.quant.zero_point, op.axes, keepdims=True)
        steps = sums.astype(np.float32) * integer.ratio(x_type, y)
        return integer.store(steps / np.float32(count), y)
    if x.dtype.kind == "f":
        return np.sum(x, op.axes, np.float64, keepdims=True) / count
    return np.sum(x, op.axes, x.dtype, keepdims=True)


@kernels.of(ops.ReduceProd)
def product(op: ops.ReduceProd, call: KernelCall, x: Array) -> Any:
    return np.prod(x, op.axes, widened(x).dtype, keepdims=True)


@kernels.of(ops.ReduceMax)
def maximum(op: ops.ReduceMax, call: KernelCall, x: Array) -> Any:
    combine = np.fmax if op.skip_nan else np.maximum
    return combine.reduce(x, op.axes, keepdims=True, initial=value_range(x.dtype)[0])


@kernels.of(ops.ReduceMin)
def minimum(op: ops.ReduceMin, call: KernelCall, x: Array) -> Any:
    combine = np.fmin if op.skip_nan else np.minimum
    return combine.reduce(x, op.axes, keepdims=True, initial=value_range(x.dtype)[1])


@kernels.of(ops.ArgMax, ops.ArgMin)
def arg_extreme(op: ops.ArgExtreme, call: KernelCall, x: Array) -> Any:
    find = np.argmax if isinstance(op, ops.ArgMax) else np.argmin
    if op.last:
        return x.shape[op.axis] - 1 - find(np.flip(x, op.axis), op.axis, keepdims=True)
    return find(x, op.axis, keepdims=True)


@kernels.of(ops.TopK)
def top_k(op: ops.TopK, call: KernelCall, x: Array) -> tuple[Array, Array]:
    if op.largest:
        # Reversing before and after a stable sort keeps ties in their first order.
        rising = np.argsort(np.flip(x, op.axis), op.axis, kind="stable")
        order = x.shape[op.axis] - 1 - np.flip(rising, op.axis)
    else:
        order = np.argsort(x, op.axis, kind="stable")
    chosen = order.take(np.arange(*static([op.k])), op.axis)
    return np.take_along_axis(x, chosen, op.axis), chosen


@kernels.of(ops.CumSum)
def cumulative_sum(op: ops.CumSum, call: KernelCall, x: Array) -> Array:
    direction = -1 if op.reverse else 1
    lines = widened(x).swapaxes(0, op.axis)[::direction]
    sums = np.cumsum(lines, 0, lines.dtype)
    if op.exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return sums[::direction].swapaxes(0, op.axis)


@kernels.of(ops.Softmax)
def softmax(op: ops.Softmax, call: KernelCall, x: Array) -> Any:
    greatest = np.max(x, op.axis, keepdims=True, initial=value_range(x.dtype)[0])
    if not op.quant:
        powers = np.exp((widened(x) - greatest) * op.beta)
        return powers / powers.sum(op.axis, keepdims=True)
    powers = integer.softmax_table(call.inputs[0], op.beta)[greatest.astype(np.intp) - x]
    total = powers.sum(op.axis, np.int64, keepdims=True).astype(np.float32)
    factor = np.float32(1 / op.quant.scale) / total
    return integer.store(powers.astype(np.float32) * factor, call.output)


@kernels.of(ops.Normalize)
def normalize(op: ops.Normalize, call: KernelCall, x: Array) -> Any:
    def mean(values: Array) -> Any:
        return values.sum(-1, keepdims=True) / x.shape[-1]

    deviations = x.astype(np.float64)
    if op.centre:
        deviations -= mean(deviations)
        if x.dtype == np.float64:  # its mean was rounded, which a constant row would show
            deviations -= mean(deviations)
    return deviations / np.sqrt(mean(deviations * deviations) + op.epsilon)


@kernels.of(ops.Fft)
def fft(op: ops.Fft, call: KernelCall, x: Array) -> Array:
    parts = np.array(x, np.float64, order="C")  # the one copy, which is transformed in place
    signal = parts.view(np.complex128)[..., 0]
    is_real = ~signal.imag.any(op.axis)
    (np.fft.ifft if op.inverse else np.fft.fft)(signal, axis=op.axis, out=signal)
    # Two bins of a real signal are real. Noise there would give a phase of pi a random sign.
    bins = np.moveaxis(signal.imag, op.axis, 0)
    real_bins = bins[:1] if len(bins) % 2 else bins[:: max(len(bins) // 2, 1)]
    np.copyto(real_bins, 0, where=is_real)
    return parts
