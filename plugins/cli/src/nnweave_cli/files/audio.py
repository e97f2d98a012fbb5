"""Fits a recording to an input that takes a waveform."""

import os
from typing import IO

import numpy as np

from nnweave.errors import InputError
from nnweave.ir import Array
from nnweave.model import TensorSpec
from nnweave_cli.files.fitting import from_real, shape_of_sequence

UNKNOWN_LENGTH = 0x7FFF0000
"""A program that writes to a pipe cannot know the length, and declares this or more."""


def read_wav(file: IO[bytes], spec: TensorSpec) -> Array:
    """Mono samples from -1 to 1, or 16-bit PCM for a plain int16 input. Nothing is resampled."""
    import soundfile

    if 2 in spec.shape and len(spec.shape) > 1:
        raise InputError(f"a WAV is read as mono, but {spec} may take two channels; give an .npy")
    _check_length(file)
    try:
        channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise InputError(f"it is a damaged WAV file: {error.error_string}") from error
    samples = channels.mean(axis=1)
    if not samples.size or not (shape := shape_of_sequence(samples.size, spec)):
        raise InputError(
            f"its {samples.size:,} samples at {rate:,} Hz do not fill {spec}; cut it to "
            "that length or, if the model takes features such as MFCCs, give them as .npy"
        )
    if spec.dtype == np.int16 and not spec.quantization:
        pcm: Array = np.rint(samples * 32768).clip(-32768, 32767).astype(np.int16)
        return pcm.reshape(shape)
    return from_real(samples.reshape(shape), spec)


def _check_length(file: IO[bytes]) -> None:
    """libsndfile reads what is left of a file that was cut short, and does not say so."""
    head, size = file.read(8), file.seek(0, os.SEEK_END)
    file.seek(0)
    declared = int.from_bytes(head[4:], "little")
    if head.startswith(b"RIFF") and size < declared < UNKNOWN_LENGTH:
        raise InputError(f"it is cut short: it declares {declared:,} bytes, but has {size:,}")
