"""Saves a model's outputs in the format that a file's suffix names."""

import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nnweave.errors import InputError
from nnweave.files import write_atomically
from nnweave.formats import ANY_RANK, TensorSpec
from nnweave.ir import Array
from nnweave_cli.console import plain
from nnweave_cli.files.audio import AUDIO_FORMATS, encode_audio
from nnweave_cli.files.faults import blaming
from nnweave_cli.files.pictures import PICTURE_SUFFIXES, encode_picture, value_range
from nnweave_cli.files.reading import RAW_SUFFIXES, listed

DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": " "}
OUTPUT_SUFFIXES = (
    *(".npz", ".json", ".npy"),
    *(*RAW_SUFFIXES, *DELIMITERS, *PICTURE_SUFFIXES, *AUDIO_FORMATS),
)


@dataclass(frozen=True)
class OutputFile:
    """A path with one of `OUTPUT_SUFFIXES`, or with none for an .npz."""

    path: Path
    specs: Sequence[TensorSpec]
    range: tuple[float, ...] | None = None
    """The values that are black and white in a picture."""

    @property
    def _suffix(self) -> str:
        return self.path.suffix.lower() or ".npz"

    def check(self) -> None:
        """Refuse, before the run, what the format cannot hold, as far as the specs tell."""
        with blaming(self.path):
            if self.range and self._suffix not in PICTURE_SUFFIXES:
                raise InputError("--output-range is for pictures")
            if self._suffix in (".npz", ".json"):
                return
            if len(self.specs) != 1:
                raise InputError(
                    f"it can hold one output, but the model gives {listed(self.specs)}; "
                    "choose one with --tensor, or use .npz"
                )
            (spec,) = self.specs
            is_known = spec.shape != ANY_RANK and all(isinstance(n, int) for n in spec.shape[1:])
            if is_known and not spec.dtype.hasobject:
                shape = [size if isinstance(size, int) else 1 for size in spec.shape]
                self._encode_one(np.zeros(shape, spec.dtype), spec)

    def save(self, results: Mapping[str, Any]) -> str:
        """Returns what a user should know of how the values were changed, if they were."""
        remark = ""
        with blaming(self.path):
            if self._suffix == ".npz":
                data = _encode_npz(results)
            elif self._suffix == ".json":
                data = json.dumps(plain(dict(results))).encode()
            else:
                (spec,) = self.specs
                values = _storable(spec.name, results[spec.name])
                spec = replace(spec, dtype=values.dtype, shape=values.shape)
                data = self._encode_one(values, spec)
                if self._suffix in PICTURE_SUFFIXES:
                    black, white = self.range or value_range(values, spec)
                    remark = f"with {black:g} as black and {white:g} as white"
                elif self._suffix in AUDIO_FORMATS:
                    remark = f"at {spec.sample_rate:,} Hz"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path, data)
        return remark

    def _encode_one(self, values: Array, spec: TensorSpec) -> bytes:
        file = io.BytesIO()
        if self._suffix == ".npy":
            np.save(file, values)
        elif values.dtype.kind not in "biuf":
            raise InputError(f"{spec} holds no real numbers; use .npy or .json")
        elif self._suffix in PICTURE_SUFFIXES:
            return encode_picture(values, spec, self._suffix, self.range)
        elif self._suffix in AUDIO_FORMATS:
            return encode_audio(values, spec, self._suffix)
        elif self._suffix in RAW_SUFFIXES:
            return values.astype(values.dtype.newbyteorder("<")).tobytes()
        elif values.size:
            rows = np.atleast_1d(values)
            style = "%s" if values.dtype.kind == "f" else "%d"
            np.savetxt(file, rows.reshape(-1, rows.shape[-1]), style, DELIMITERS[self._suffix])
        return file.getvalue()


def _encode_npz(arrays: Mapping[str, Any]) -> bytes:
    """np.savez takes names as keywords, so it cannot hold one called "file"."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _storable(name, array))
    return file.getvalue()


def _storable(name: str, array: Any) -> Array:
    if isinstance(array, np.ndarray) and not array.dtype.hasobject:
        return array
    if isinstance(array, np.ndarray) and all(isinstance(item, str) for item in array.flat):
        return array.astype(str)
    raise InputError(f'the output "{name}" is no tensor, so NumPy cannot save it; use .json')
