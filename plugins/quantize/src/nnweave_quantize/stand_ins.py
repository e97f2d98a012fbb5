"""Makes up samples to measure a model on, where there are only the ranges of its tensors."""

from itertools import product
from typing import TypeAlias

import numpy as np

from nnweave.ir import Array
from nnweave_cli.inputs import made_up_inputs
from nnweave_quantize.calibration import measure_tensors
from nnweave_quantize.data import Dataset
from nnweave_quantize.models import Model
from nnweave_quantize.statistics import Range, Statistics

Samples: TypeAlias = list[tuple[Array, ...]]

SAMPLES = 8
SLOPES = 2, 0
"""The powers of the frequency by which amplitudes fall: as in a photo, and as in white noise."""
GAINS = 1, 1 / 3, 1 / 9
"""A spectrogram's range is that of its one wide band, which the others never fill."""


def stand_ins(model: Model, statistics: Statistics | None) -> Samples:
    """The kind of noise on which the float model's tensors come closest to their recorded ranges.

    Any other would be clipped or lost in rounding, and condemn a sound model.
    """
    plain = made_up_inputs(model.inputs)
    if statistics is None:
        return [tuple(plain)]
    recorded, rng = statistics.ranges("minmax"), np.random.default_rng(0)
    spans = [recorded.get(x.name) for x in model.in_float.graph.inputs]

    def made(slope: float, gain: float) -> Samples:
        def array(like: Array, span: Range | None) -> Array:
            if span is None or like.dtype.kind != "f" or not like.size:
                return like
            rest = np.clip(0, *span)
            noise = np.interp(_noise(rng, like.shape, slope), (0, 1), span)
            return np.asarray(rest + gain * (noise - rest), like.dtype)

        return [tuple(map(array, plain, spans)) for _ in range(SAMPLES)]

    def misfit(samples: Samples) -> float:
        found = measure_tensors(model, model.in_float, Dataset(samples)).ranges("minmax")
        widths = [(np.ptp(found.get(name, 0)), np.ptp(span)) for name, span in recorded.items()]
        return sum(abs(ours - theirs) / (ours + theirs) for ours, theirs in widths if theirs)

    return min((made(*kind) for kind in product(SLOPES, GAINS)), key=misfit)


def _noise(rng: np.random.Generator, shape: tuple[int, ...], slope: float) -> Array:
    """From 0 to 1."""
    if np.prod(shape) < 2:
        return rng.random(shape)
    # A short axis holds colours, which are alike but not so much as to make the image grey.
    axes = (np.fft.fftfreq(n) if n > 4 else np.sign(np.arange(n)) / 20 for n in shape)
    squares = sum(wave**2 for wave in np.meshgrid(*axes, indexing="ij", sparse=True))
    weights = np.maximum(squares, max(shape) ** -2.0) ** (-slope / 2)
    noise = np.fft.ifftn(np.fft.fftn(rng.normal(size=shape)) * weights).real
    return np.asarray((noise - noise.min()) / np.ptp(noise))
