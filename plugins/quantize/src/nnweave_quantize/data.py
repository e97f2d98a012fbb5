"""Streams a data set, one sample at a time, in the form that a model takes."""

from __future__ import annotations

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from nnweave import Error, Session, TensorSpec
from nnweave.errors import InputError
from nnweave.ir import Array
from nnweave.model import ANY_RANK
from nnweave_builtin.observers.minmax_file import MinMaxFile
from nnweave_cli.console import track
from nnweave_cli.files import ImageOptions, StoredArray, UnknownFileError, open_arrays, read_input
from nnweave_cli.files.faults import blaming
from nnweave_cli.files.fitting import from_real
from nnweave_cli.files.reading import LABEL_KEYS, choose_arrays, listed

Shape: TypeAlias = tuple[int, ...]

MAX_NAMED = 3


@dataclass(frozen=True)
class Sample:
    name: str
    arrays: Sequence[Array]
    """One for each input, perhaps still without a batch axis."""
    resets: bool

    def fitted(self, specs: Sequence[TensorSpec]) -> list[Array]:
        return list(map(_fitted, self.arrays, specs))

    def run(self, session: Session, *more: Array) -> list[Array]:
        """The outputs in order. `more` are inputs that follow the model's own."""
        if self.resets:
            session.reset()
        try:
            return list(session.run(*self.fitted(session.inputs), *more).values())
        except Error as error:
            cause = str(error).removeprefix(f"{session.name}: ")
            raise type(error)(f"{self.name}: {cause}") from error


class Dataset:
    """Samples for a model.

    `source` is an .npy or .npz, an array or a mapping of arrays by input name, all with a first
    axis that counts samples; a file or folder of arrays, images or WAVs, one a sample; or any
    iterable of samples, each an array, a file, or a tuple or mapping of those.

    A model's state is reset before each sample, unless they are `continuous` steps of one stream.
    """

    def __init__(
        self, source: Any, *, images: ImageOptions | None = None, continuous: bool = False
    ) -> None:
        self._source = Path(source) if isinstance(source, str | os.PathLike) else source
        if not isinstance(self._source, Path | Iterable):
            raise InputError(f"data must be a path or an iterable, not {type(source).__name__}")
        self._images, self._continuous = images or ImageOptions(), continuous
        self.name = str(self._source) if isinstance(self._source, Path) else "the data"
        self._is_folder = isinstance(self._source, Path) and os.path.isdir(self._source)  # noqa: PTH112
        self.skipped = 0
        """The files of a folder that were no samples, in the last pass."""
        self.first_skipped: list[str] = []
        """The names of a few that were not hidden, which their owner may take for samples."""

    @staticmethod
    def of(data: Any) -> Dataset:
        return data if isinstance(data, Dataset) else Dataset(data)

    def files(self) -> Iterator[Path]:
        """All that a path stands for, in order of name."""
        if isinstance(self._source, Path):
            yield from _files_in(self._source) if self._is_folder else [self._source]

    def keep(self) -> None:
        """Allow more than one pass, by moving what an iterator gives to a temporary file."""
        if isinstance(self._source, Iterator):
            self._source = _Spool(self._source)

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
        self.skipped, self.first_skipped, given = 0, [], 0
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
            _check_shapes(shapes, specs, name)
            whole = [np.asarray(array) for array in arrays]
            for part in zip(*whole, strict=True) if _is_batch(shapes, specs) else [whole]:
                given += 1
                yield Sample(name, part, not self._continuous)
        if not given:
            others = f", only {self.describe_skipped()}" if self.skipped else ""
            raise InputError(f"{self.name} holds no samples{others}")

    def describe_skipped(self) -> str:
        examples = f", such as {', '.join(self.first_skipped)}" if self.first_skipped else ""
        return f"{self.skipped} file(s) that are hidden or no array, image or WAV{examples}"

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
            chosen = [
                _with_shape(each, self.name) for each in choose_arrays(columns, specs, self.name)
            ]
            lengths = {column.shape[0] if column.shape else 0 for column in chosen}
            if len(lengths) != 1:
                shapes = ", ".join(str(list(column.shape)) for column in chosen)
                raise InputError(
                    f"{self.name}: the first axes must count samples, but are {shapes}"
                )
            # Empty rows take no room, so a tiny file could declare any number of them.
            if not (any(column.nbytes for column in chosen) and (total := lengths.pop())):
                return (), 0
            _check_shapes([column.shape[1:] for column in chosen], specs, f"{self.name}, sample 0")
            return zip(names, zip(*chosen, strict=True), strict=False), total
        if isinstance(self._source, Path):
            return ((str(path), path) for path in self.files()), sum(1 for _ in self.files())
        size = len(self._source) if isinstance(self._source, Sized) else None
        return zip(names, self._source, strict=False), size

    def _arrays(
        self, item: Any, specs: Sequence[TensorSpec], name: str
    ) -> list[Array | StoredArray]:
        if isinstance(item, str | os.PathLike):
            if is_minmax(item):
                raise UnknownFileError(f"{item}: it is a minmax.bin, which holds no samples")
            path = Path(item)
            item = open_arrays(path) or [read_input(path, s, self._images) for s in specs[:1]]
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


class _Spool:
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


def _files_in(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Its own files, then its folders'. A hidden folder counts as one file.

    Links are followed, unless they lead back up.
    """
    with blaming(folder):
        above |= {folder.resolve()}
        entries = sorted((entry.is_dir(), entry) for entry in folder.iterdir())
    for is_folder, entry in entries:
        if not is_folder or entry.name.startswith("."):
            yield entry
        elif not any(seen.is_relative_to(entry.resolve()) for seen in above):
            yield from _files_in(entry, above)


def _with_shape(value: Any, name: str) -> Array | StoredArray:
    """A stored array stays unread until its shape has been checked."""
    try:
        return value if isinstance(value, StoredArray) else np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name}: it is no array: {error}") from error


def _is_batch(shapes: Sequence[Shape], specs: Sequence[TensorSpec]) -> bool:
    """Whether each row is a sample, as the model takes one at a time."""
    return len({shape[:1] for shape in shapes}) == 1 and all(
        len(shape) == len(spec.shape) > 1 and spec.shape[0] == 1
        for shape, spec in zip(shapes, specs, strict=True)
    )


def _check_shapes(shapes: Sequence[Shape], specs: Sequence[TensorSpec], name: str) -> None:
    """A session would adapt the model to another size, which is not the model to be written."""
    is_batch = _is_batch(shapes, specs)
    for shape, spec in zip(shapes, specs, strict=True):
        found = shape[1:] if is_batch else shape
        wanted = spec.shape[1:] if len(spec.shape) == len(found) + 1 else spec.shape
        fits = len(wanted) == len(found) and all(
            isinstance(size, str) or size == given
            for size, given in zip(wanted, found, strict=True)
        )
        if not (fits or spec.shape == ANY_RANK):
            raise InputError(f"{name}: its shape is {list(shape)}, but the input is {spec}")


def _fitted(array: Array, spec: TensorSpec) -> Array:
    """With a batch axis, filled with copies if the model fixes it, and quantized if it must be."""
    if array.ndim == len(spec.shape) - 1 and spec.shape != ANY_RANK:
        batch = spec.shape[0]
        array = np.broadcast_to(array, (batch if isinstance(batch, int) else 1, *array.shape))
    return from_real(array, spec) if spec.quantization and array.dtype.kind == "f" else array
