"""The speech front end that LiteRT ships as custom operators."""

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Array, Value, float32, int32, maximum, require
from nnweave.lazy import dataclass
from nnweave_tflite.read.call import OperatorCall, Reader, fixed, require_rank
from nnweave_tflite.read.custom import typed_options
from nnweave_tflite.read.operators.signal import as_complex

_LEAST_ENERGY = 1e-12


@dataclass(frozen=True)
class _SpectrogramOptions:
    window_size: int
    stride: int
    magnitude_squared: bool = False


@dataclass(frozen=True)
class _MfccOptions:
    upper_frequency_limit: float
    lower_frequency_limit: float
    filterbank_channel_count: int
    dct_coefficient_count: int


def spectrogram(call: OperatorCall, x: Value) -> Value:
    """From `[samples, channels]` to `[channels, frames, bins]`, under a periodic Hann window."""
    b = call.b
    options = typed_options(call, _SpectrogramOptions)
    size, stride = options.window_size, options.stride
    require_rank(x, 2, "the sound")
    require(size > 1 and 0 < stride < 2**31, f"it cannot take windows of {size} every {stride}")
    call.tracer.limits.check("tensor_bytes", 8 * size, "its window")
    frames = maximum((x.shape[0] - size) // stride + 1, 0)
    starts = call.apply(ops.Mul(), b.add(ops.Iota(frames, int32)), stride)
    places = b.add(ops.Add(), compose.unsqueeze(b, starts, [1]), b.add(ops.Iota(size, int32)))
    windows = b.add(ops.Gather(1), b.add(ops.Transpose((1, 0)), x), places)
    windows = b.add(ops.Mul(), windows, b.constant(np.hanning(size + 1)[:-1], float32))
    length = 1 << (size - 1).bit_length()
    signal = as_complex(call, compose.pad_axis(b, windows, 2, 0, length - size))
    spectrum = compose.narrow(b, b.add(ops.Fft(2), signal), 2, 0, length // 2 + 1)
    squares = b.add(ops.Mul(), spectrum, spectrum)
    power = compose.reduce(b, ops.ReduceSum, squares, [3], keepdims=False)
    return power if options.magnitude_squared else b.add(ops.Sqrt(), power)


def _mel_filters(options: _MfccOptions, bins: int, rate: int) -> Array:
    """Triangles that are evenly spaced in mels, as `[channels, bins]`."""
    low, high = options.lower_frequency_limit, options.upper_frequency_limit
    places = np.arange(bins)
    hertz_per_bin = rate / 2 / (bins - 1)
    first, last = np.log1p([low / 700, high / 700])
    peaks, spacing = np.linspace(first, last, options.filterbank_channel_count + 2, retstep=True)
    distances = np.abs(np.log1p(places * hertz_per_bin / 700) - peaks[1:-1, None]) / spacing
    is_used = (places > low / hertz_per_bin + 0.5) & (places <= high / hertz_per_bin)
    return np.asarray(np.maximum(1 - distances, 0) * is_used)


def mfcc(call: OperatorCall, power: Value, rate: Value) -> Value:
    b = call.b
    options = typed_options(call, _MfccOptions)
    require_rank(power, 3, "the spectrogram")
    channels = options.filterbank_channel_count
    count = options.dct_coefficient_count
    bins = fixed(power.shape[2])
    rates = call.ints(rate, "the sample rate")
    require(
        len(rates) == 1
        and bins > 1
        and 0 < count <= channels
        and 0 <= options.lower_frequency_limit <= options.upper_frequency_limit - 1 < rates[0] / 2,
        f"{options} do not fit {power} at the sample rate {rates}",
    )
    call.tracer.limits.check("tensor_bytes", 8 * channels * max(bins, count), "its filters")
    filters = b.constant(_mel_filters(options, bins, rates[0]), float32)
    energies = compose.fully_connected(b, b.add(ops.Sqrt(), power), filters)
    logs = b.add(ops.Log(), b.add(ops.Clip(_LEAST_ENERGY), energies))
    cosines = np.cos(np.outer(np.arange(count), np.arange(channels) + 0.5) * np.pi / channels)
    return compose.fully_connected(b, logs, b.constant(cosines * np.sqrt(2 / channels), float32))


READERS: dict[str, Reader] = {"AudioSpectrogram": spectrogram, "Mfcc": mfcc}
