"""Fits a recording to an input that takes a waveform, and makes one of an output."""

import io
import re
import warnings
from dataclasses import replace
from typing import IO

import numpy as np

from nnweave.errors import InputError
from nnweave.formats import TensorSpec
from nnweave.ir import Array
from nnweave_cli.files.arrays import check_bytes
from nnweave_cli.files.fitting import from_real, shape_of_sequence, to_real

AUDIO_FORMATS = {
    ".wav": "WAV",
    ".flac": "FLAC",
    ".ogg": "OGG",
    ".mp3": "MP3",
    ".aif": "AIFF",
    ".aiff": "AIFF",
}
"""libsndfile's name for each suffix."""
AUDIO_SIGNATURE = re.compile(
    rb".{8}WAVE|FORM.{4}AIF[FC]|fLaC|OggS|ID3[\x02-\x04]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]", re.DOTALL
)
"""An MP3 starts with a tag, or with the header of a frame of layer III."""
UNKNOWN_LENGTH = 0x7F000000
"""A program that writes to a pipe cannot know the length, and declares more than this."""
UNCOUNTED = 2**63 - 1
NO_COUNT = "its header counts no samples; if it came from a pipe, save it to a file"
MISSING_DATA = re.compile(r"^ ?(?:data|SSND) : (\d+) \(should be (\d+)\)", re.MULTILINE)
"""libsndfile reads what is left of a file that was cut short, and says so only in its log."""
RF64_FRAMES = re.compile(r"Data size : (\d+).*Block Align +: (\d+)", re.DOTALL)
BROKEN_OGG_PAGE = "Junk after the last page"
PCM_FULL_SCALE = 32768
MAX_MP3_FRAME_BYTES = 1441
MAX_CHANNELS = 8
BLOCK_FRAMES = 1 << 16


def read_audio(file: IO[bytes], spec: TensorSpec) -> Array:
    """Samples from -1 to 1, or 16-bit PCM for a plain int16 input, at the input's rate if any."""
    frames, rate = _decode(file)
    if not frames.size:
        raise InputError(NO_COUNT)
    if spec.sample_rate not in (None, rate):
        import soxr

        assert spec.sample_rate
        check_bytes(frames.nbytes * spec.sample_rate // rate, "the resampled recording")
        frames, rate = soxr.resample(frames, rate, spec.sample_rate), spec.sample_rate
    if (samples := _arranged(frames, spec)) is None:
        raise InputError(
            f"its {len(frames):,} samples at {rate:,} Hz do not fill {spec}; give the model's "
            "--rate, cut it to that length or, if the model takes features such as MFCCs, give "
            "them as .npy"
        )
    if spec.sample_rate is None:
        warnings.warn(
            f'audio was fed to "{spec.name}" at its own {rate:,} Hz, as the model names no rate; '
            "--rate resamples it",
            stacklevel=1,
        )
    if _is_pcm(spec):
        pcm: Array = np.rint(samples * PCM_FULL_SCALE).clip(-PCM_FULL_SCALE, PCM_FULL_SCALE - 1)
        return pcm.astype(np.int16)
    return from_real(samples, spec)


def _is_pcm(spec: TensorSpec) -> bool:
    return spec.dtype == np.int16 and not spec.quantization


def _decode(file: IO[bytes]) -> tuple[Array, int]:
    """The samples, with a column for each channel, and their rate."""
    import soundfile

    try:
        with soundfile.SoundFile(file) as sound:
            if sound.frames == UNCOUNTED:
                raise InputError(NO_COUNT)
            check_bytes(4 * sound.frames * sound.channels, "the recording")
            frames = sound.read(sound.frames, "float32", always_2d=True)
            kind, rate, log, declared = sound.format, sound.samplerate, sound.extra_info, len(sound)
    except soundfile.LibsndfileError as error:
        raise InputError(f"it is a damaged audio file: {error.error_string}") from error
    if kind == "RF64" and (sizes := RF64_FRAMES.search(log)):
        declared = int(sizes[1]) // max(int(sizes[2]), 1)
    if kind == "MP3" and len(frames) == declared:
        rest = file.read(2 * MAX_MP3_FRAME_BYTES)
        if len(rest) > MAX_MP3_FRAME_BYTES and rest[0] == 0xFF:  # more frames, rather than a tag
            raise InputError("it is longer than its first frame tells; encode it again, to a file")
    if len(frames) < declared and (kind != "MP3" or _counts_its_frames(file)):
        raise InputError(
            f"it is cut short: it declares {declared:,} samples, but has {len(frames):,}"
        )
    if missing := MISSING_DATA.search(log):
        declared, found = map(int, missing.groups())
        if found < declared < UNKNOWN_LENGTH:
            raise InputError(
                f"it is cut short: it declares {declared:,} bytes of samples, but has {found:,}"
            )
    if BROKEN_OGG_PAGE in log:
        raise InputError("it is cut short or damaged: it does not end with a whole page")
    return frames, rate


def _counts_its_frames(mp3: IO[bytes]) -> bool:
    """Without a Xing or Info header in its first frame, an MP3's length is only an estimate."""
    mp3.seek(0)
    head = mp3.read(10)
    if head.startswith(b"ID3"):  # the tag's length has seven bits a byte
        mp3.seek(sum(byte << 7 * at for at, byte in enumerate(head[:5:-1])), io.SEEK_CUR)
    return bool(re.search(b"Xing|Info", mp3.read(48)))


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


def encode_audio(values: Array, spec: TensorSpec, suffix: str) -> bytes:
    """Of an output's two axes, the shorter counts channels. A WAV holds real numbers exactly."""
    import soundfile

    frames = np.atleast_2d(to_real(values, spec).squeeze())
    if frames.ndim > 2 or min(frames.shape) > MAX_CHANNELS or not frames.size:
        raise InputError(f"{spec} is not a waveform of up to {MAX_CHANNELS} channels; use .npy")
    if frames.dtype.kind != "f" and not _is_pcm(spec):
        raise InputError(f"{spec} holds neither real numbers nor 16-bit samples; use .npy")
    if not spec.sample_rate:
        raise InputError(f'the model does not name the sample rate of "{spec.name}"; give --rate')
    frames = frames.T if len(frames) < frames.shape[1] else frames
    subtype = None
    if not _is_pcm(spec):
        frames = frames.astype(np.float32)
        if suffix == ".wav":
            subtype = "FLOAT"
        elif not (peak := np.abs(frames).max()) <= 1:
            raise InputError(f"it holds samples from -1 to 1, but they reach {peak:g}; use .wav")
    file, kind = io.BytesIO(), AUDIO_FORMATS[suffix]
    try:
        with soundfile.SoundFile(
            file, "w", spec.sample_rate, frames.shape[1], subtype, format=kind
        ) as sound:
            for start in range(0, len(frames), BLOCK_FRAMES):  # Vorbis puts a block on the stack
                sound.write(frames[start : start + BLOCK_FRAMES])
    except soundfile.LibsndfileError as error:
        raise InputError(f"it cannot hold {spec}: {error.error_string}") from error
    return file.getvalue()
