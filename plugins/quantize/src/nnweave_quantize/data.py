"""Streams a data set, one sample at a time, in the form that a model takes."""

from __future__ import annotations

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from nnweave import TensorSpec
from nnweave.errors import InputError
from nnweave.ir import Array
from nnweave_builtin.observers import MinMaxFile
from nnweave_cli.console import track
from nnweave_cli.files import (
    LABEL_KEYS,
    ImageOptions,
    StoredArray,
    UnknownFileError,
    at_rate,
    choose_arrays,
    files_in,
    listed,
    open_arrays,
    read_input,
)
from nnweave_quantize.samples import Sample, check_shapes, is_batch

MAX_NAMED = 3


class Dataset:
    """Samples for a model.

    `source` is an .npy or .npz, an array or a mapping of arrays by input name, all with a first
    axis that counts samples; a file or folder of arrays, images or audio, one a sample; or any
    iterable of samples, each an array, a file, or a tuple or mapping of those.

    A model's state is reset before each sample, unless they are `continuous` steps of one stream.
    Audio is resampled to `rate`, or else to the rate in the model's metadata.
    """

    def __init__(
        self,
        source: Any,
        *,
        images: ImageOptions | None = None,
        rate: int | None = None,
        continuous: bool = False,
    ) -> None:
        self._source = Path(source) if isinstance(source, str | os.PathLike) else source
        if not isinstance(self._source, Path | Iterable):
            raise InputError(f"data must be a path or an iterable, not {type(source).__name__}")
        self._images = images or ImageOptions()
        if rate is not None and not rate >= 1:
            raise InputError(f"the sample rate must be at least 1 Hz, but is {rate}")
        self._rate = rate
        self.continuous = continuous
        self.name = str(self._source) if isinstance(self._source, Path) else "the data"
        self._is_folder = isinstance(self._source, Path) and os.path.isdir(self._source)  # noqa: PTH112
        self.folder = self._source if self._is_folder else None
        self.skipped = 0
        """How many files of a folder were no samples, in the last pass."""
        self.first_skipped: list[str] = []
        """The names of a few that were not hidden, which their owner may take for samples."""

    @staticmethod
    def of(data: Any) -> Dataset:
        return data if isinstance(data, Dataset) else Dataset(data)

    def files(self) -> Iterator[Path]:
        """The file, or those of the folder in order of name. Nothing if the source is no path."""
        if isinstance(self._source, Path):
            yield from files_in(self._source) if self._is_folder else [self._source]

    def keep(self) -> None:
        """Allow more than one pass, by moving what an iterator gives to a temporary file."""
        if isinstance(self._source, Iterator):
            self._source = Spool(self._source)

    def labels(self, key: str | None = None) -> Array | None:
        """An array beside the inputs in an .npz or mapping, by default under a usual name."""
        columns = self._columns() or {}
        found = next((name for name in ([key] if key else LABEL_KEYS) if name in columns), None)
        if found is None or len(columns) == 1 or not np.shape(columns[found]):
            return None
        labels = np.asarray(columns[found])
        return labels if key or labels.dtype.kind in "iu" else None

    def samples(self, specs: Sequence[TensorSpec], description: str = "") -> Iterator[Sample]:
        """With a `description`, a terminal shows a progress bar."""
        self.skipped = 0
        self.first_skipped = []
        specs = at_rate(specs, self._rate)
        given = 0
        items, total = self._items(specs)
        for name, item in track(items, description, total):
            if self._is_folder and item.name.startswith("."):
                self.skipped += 1
                continue
            try:
                arrays = self._arrays(item, specs, name)
            except UnknownFileError:
                if not self._is_folder:
                    raise
                self.skipped += 1
                self.first_skipped = [*self.first_skipped, item.name][:MAX_NAMED]
                continue
            shapes = [array.shape for array in arrays]
            check_shapes(shapes, specs, name)
            whole = [np.asarray(array) for array in arrays]
            for part in zip(*whole, strict=True) if is_batch(shapes, specs) else [whole]:
                given += 1
                yield Sample(name, part, resets=not self.continuous)
        if not given:
            others = f", only {self.describe_skipped()}" if self.skipped else ""
            raise InputError(f"{self.name} holds no samples{others}")

    def describe_skipped(self) -> str:
        examples = f", such as {', '.join(self.first_skipped)}" if self.first_skipped else ""
        return f"{self.skipped} file(s) that are hidden or no array, image or audio{examples}"

    def _columns(self) -> Mapping[str, Any] | None:
        """Arrays whose rows are the samples, if the source has that form."""
        if isinstance(self._source, Path):
            return None if self._is_folder else open_arrays(self._source)
        if isinstance(self._source, np.ndarray):
            return {"": self._source}
        return self._source if isinstance(self._source, Mapping) else None

    def _items(self, specs: Sequence[TensorSpec]) -> tuple[Iterable[tuple[str, Any]], int | None]:
        """Each sample as it was given, with its name, and their number if that is known."""
        names = (f"{self.name}, sample {number}" for number in count())
        if (columns := self._columns()) is not None:
            chosen = self._input_columns(columns, specs)
            # Empty rows take no room, so a tiny file could declare any number of them.
            if not any(column.nbytes and column.shape for column in chosen):
                return (), 0
            check_shapes([column.shape[1:] for column in chosen], specs, f"{self.name}, sample 0")
            return zip(names, zip(*chosen, strict=True), strict=False), chosen[0].shape[0]
        if isinstance(self._source, Path):
            return ((str(path), path) for path in self.files()), sum(1 for _ in self.files())
        size = len(self._source) if isinstance(self._source, Sized) else None
        return zip(names, self._source, strict=False), size

    def _input_columns(
        self, columns: Mapping[str, Any], specs: Sequence[TensorSpec]
    ) -> list[Array | StoredArray]:
        chosen = [_with_shape(each, self.name) for each in choose_arrays(columns, specs, self.name)]
        if len({column.shape[:1] for column in chosen}) != 1:
            shapes = ", ".join(str(list(column.shape)) for column in chosen)
            raise InputError(f"{self.name}: the first axes must count samples, but are {shapes}")
        return chosen

    def _arrays(
        self, item: Any, specs: Sequence[TensorSpec], name: str
    ) -> list[Array | StoredArray]:
        if isinstance(item, str | os.PathLike):
            if is_minmax(item):
                raise UnknownFileError(f"{item}: it is a minmax.bin, which holds no samples")
            path = Path(item)
            item = open_arrays(path) or [read_input(path, spec, self._images) for spec in specs[:1]]
        if isinstance(item, Mapping):
            item = tuple(choose_arrays(item, specs, name))
        is_several = isinstance(item, tuple) or (
            isinstance(item, list) and all(hasattr(part, "ndim") for part in item)
        )
        parts = item if is_several else [item]
        if len(parts) != len(specs):
            raise InputError(
                f"{name}: it has {len(parts)} array(s), but the model takes {listed(specs)}"
            )
        return [
            read_input(Path(part), spec, self._images)
            if isinstance(part, str | os.PathLike)
            else _with_shape(part, name)
            for part, spec in zip(parts, specs, strict=True)
        ]


class Spool:
    """The items of an iterator, kept in a temporary file to be read any number of times."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by the finalizer)
        weakref.finalize(self, self._file.close)
        self._count = 0
        for item in items:
            pickle.dump(item, self._file)
            self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))


def is_minmax(data: Any) -> bool:
    is_file = isinstance(data, str | os.PathLike) and os.path.isfile(data)  # noqa: PTH113
    return is_file and MinMaxFile(data).is_one()


def _with_shape(value: Any, name: str) -> Array | StoredArray:
    """A stored array stays unread until its shape has been checked."""
    try:
        return value if isinstance(value, StoredArray) else np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name}: it is no array: {error}") from error
