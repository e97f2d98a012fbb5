"""Fits a recording to an input that takes a waveform."""

import re
from dataclasses import replace
from typing import IO

import numpy as np

from nnweave.errors import InputError
from nnweave.ir import Array
from nnweave.model import TensorSpec
from nnweave_cli.files.fitting import from_real, shape_of_sequence

UNKNOWN_LENGTH = 0x7F000000
"""A program that writes to a pipe cannot know the length, and declares more than this."""
MISSING_DATA = re.compile(r"^data : (\d+) \(should be (\d+)\)", re.MULTILINE)
"""libsndfile reads what is left of a file that was cut short, and says so only in its log."""
PCM_FULL_SCALE = 32768


def read_wav(file: IO[bytes], spec: TensorSpec) -> Array:
    """Samples from -1 to 1, or 16-bit PCM for a plain int16 input. Nothing is resampled."""
    frames, rate = _decode(file)
    if not frames.size:
        raise InputError("its header counts no samples; if it came from a pipe, save it to a file")
    if (samples := _arranged(frames, spec)) is None:
        raise InputError(
            f"its {len(frames):,} samples at {rate:,} Hz do not fill {spec}; cut it to "
            "that length or, if the model takes features such as MFCCs, give them as .npy"
        )
    if spec.dtype == np.int16 and not spec.quantization:
        pcm: Array = np.rint(samples * PCM_FULL_SCALE).clip(-PCM_FULL_SCALE, PCM_FULL_SCALE - 1)
        return pcm.astype(np.int16)
    return from_real(samples, spec)


def _decode(file: IO[bytes]) -> tuple[Array, int]:
    """The samples, with a column for each channel, and their rate."""
    import soundfile

    try:
        with soundfile.SoundFile(file) as sound:
            if missing := MISSING_DATA.search(sound.extra_info):
                declared, found = map(int, missing.groups())
                if found < declared < UNKNOWN_LENGTH:
                    raise InputError(
                        f"it is cut short: it declares {declared:,} bytes of samples, "
                        f"but has {found:,}"
                    )
            return sound.read(sound.frames, "float32", always_2d=True), sound.samplerate
    except soundfile.LibsndfileError as error:
        raise InputError(f"it is a damaged WAV file: {error.error_string}") from error


def _arranged(frames: Array, spec: TensorSpec) -> Array | None:
    """In the input's shape, if they fill it. Channels are mixed unless an axis counts them."""
    length, channels = frames.shape
    if channels > 1 and channels in spec.shape:
        axis = spec.shape.index(channels)
        one_channel = replace(spec, shape=spec.shape[:axis] + spec.shape[axis + 1 :])
        if (shape := shape_of_sequence(length, one_channel)) is None:
            return None
        return np.stack([channel.reshape(shape) for channel in frames.T], axis)
    if 2 in spec.shape and len(spec.shape) > 1:
        raise InputError(
            f"it has {channels} channel(s), but {spec} has an axis of 2; give a stereo WAV, or .npy"
        )
    shape = shape_of_sequence(length, spec)
    return None if shape is None else frames.mean(axis=1).reshape(shape)
