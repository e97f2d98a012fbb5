"""How often a classifier is right on labelled samples."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnweave.errors import InputError
from nnweave.hints import unknown
from nnweave.ir import Array
from nnweave_cli.files import open_arrays, read_lines, to_real
from nnweave_quantize.data import Dataset
from nnweave_quantize.models import AnyModel, Model


@dataclass(frozen=True)
class ClassAccuracy:
    index: int
    name: str
    """From the class names or the folder; empty if there are neither."""
    samples: float
    top1: float


@dataclass(frozen=True)
class Accuracy:
    """In percent. Where a sample has several places to classify, they share its weight."""

    samples: int
    top1: float
    top5: float
    classes: Sequence[ClassAccuracy]
    """Those that occur among the labels, in order."""


def evaluate(
    model: AnyModel,
    data: Any,
    labels: Iterable[Any] | None = None,
    *,
    classes: Sequence[str] = (),
    tensor: str | None = None,
) -> Accuracy:
    """Classify `data` by the last axis of the first output, or of `tensor`.

    `labels` are class numbers. By default they lie beside the inputs in an .npz or a mapping, or
    `data` is a folder of class folders. `classes` are names in place of the model's own.
    """
    data = Dataset.of(data)
    truth = labels_for(data, labels)
    if truth is None and not data.folder:
        raise InputError(
            f'{data.name} has no integer array "labels", "label" or "y"; say where the labels are'
        )
    seen: defaultdict[int, Array] = defaultdict(lambda: np.zeros(3))
    folders: dict[str, int] = {}
    samples = 0
    with Model.of(model).load(outputs=[tensor] if tensor else None) as session:
        spec = session.outputs[0]
        names = classes or spec.labels or ()
        for sample in data.samples(session.inputs, "Evaluating"):
            output = to_real(np.asarray(sample.run(session)[0]), spec)
            scores = as_scores(output, truth, [each.name for each in session.outputs[1:]])
            count = scores.shape[-1]
            if classes and len(classes) != count:
                raise InputError(f"there are {len(classes)} class names for {count} classes")
            if truth is not None:
                label = label_of(truth, samples, scores)
            else:
                assert data.folder
                folders = folders or _class_folders(data.folder, names, count)
                label = np.full(len(scores), _class_of(Path(sample.name), data.folder, folders))
            places = places_of(label, scores)
            for index in np.unique(label).tolist():
                own = places[label == index]
                seen[index] += np.array([len(own), sum(own < 1), sum(own < 5)]) / len(label)
            samples += 1
    check_count(truth, samples)
    titles = {index: name for name, index in folders.items()} | dict(enumerate(names))
    _, top1, top5 = (100 * np.sum([*seen.values()], axis=0) / samples).tolist()
    by_class = [
        ClassAccuracy(index, titles.get(index, ""), float(weight), float(100 * right / weight))
        for index, (weight, right, _) in sorted(seen.items())
    ]
    return Accuracy(samples, top1, top5, by_class)


def labels_for(data: Dataset, given: Iterable[Any] | None) -> Array | None:
    return data.labels() if given is None else np.array(list(given))


def check_count(labels: Array | None, samples: int) -> None:
    if labels is not None and len(labels) != samples:
        raise InputError(f"there are {len(labels)} labels for {samples} samples")


def as_scores(output: Array, labels: Array | None, other_outputs: Sequence[str] = ()) -> Array:
    """With a row for each place to classify. A convolution's `[1, classes, 1, 1]` is one place."""
    if labels is not None and output.shape[2:] == labels.shape[1:] != output.shape[1:-1]:
        output = np.moveaxis(output, 1, -1)  # a label for each pixel, and channels first
    elif output.shape[2:] == (1, 1):
        output = output[:, :, 0, 0]
    if output.dtype.kind not in "iuf" or not (output.ndim and output.size and output.shape[-1] > 1):
        found = f"{output.dtype}{list(output.shape)}"
        remedy = f"; choose from {other_outputs} with --tensor" if other_outputs else ""
        raise InputError(f"the output, {found}, has no classes along its last axis{remedy}")
    return output.reshape(-1, output.shape[-1])


def label_of(labels: Array, number: int, scores: Array) -> Array:
    """The class of each row of a sample's scores."""
    if number >= len(labels):
        raise InputError(f"there are only {len(labels)} labels, but more samples")
    label = np.squeeze(labels[number])
    places, classes = scores.shape
    is_whole = label.dtype.kind in "iuf" and np.array_equal(label, np.trunc(label))
    if not (is_whole and label.size in (1, places) and label.min() >= 0 and label.max() < classes):
        found = f"an array of {list(label.shape)}" if label.ndim else label.tolist()
        raise InputError(
            f"label {number} is {found}, but must be the number of a class, from 0 to {classes - 1}"
        )
    return np.broadcast_to(label.ravel().astype(int), places)


def places_of(label: Array, scores: Array) -> Array:
    """How many classes come before the right one: a tie goes to the lower, as in `argmax`."""
    own = np.take_along_axis(scores, label[:, None], axis=1)
    is_earlier = np.arange(scores.shape[1]) < label[:, None]
    before = np.count_nonzero((scores > own) | ((scores == own) & is_earlier), axis=1)
    return np.where(np.isnan(scores).any(axis=1), np.inf, before)


def _class_folders(folder: Path, names: Sequence[str], count: int) -> dict[str, int]:
    """The class of each folder: by its name among `names`, as a number, or by its place."""
    found = sorted(p.name for p in folder.iterdir() if p.is_dir() and not p.name.startswith("."))
    known: defaultdict[str, set[int]] = defaultdict(set)
    for index, name in enumerate(names):
        known[_folded(name)].add(index)
    whole = set(known)
    for index, name in enumerate(names):  # ImageNet's lists have lines like "n01440764 tench"
        if (word := _folded(name.partition(" ")[0])) not in whole:
            known[word].add(index)
    unmatched = [name for name in found if len(known.get(_folded(name), ())) != 1]
    if not unmatched:
        return {name: min(known[_folded(name)]) for name in found}
    if all(name.isdecimal() and int(name) < count for name in found):
        return {name: int(name) for name in found}
    if len(unmatched) < len(found):
        name = unmatched[0]
        several = f'several classes are called "{name}"' if _folded(name) in known else ""
        raise InputError(f"{folder}: {several or unknown('class', name, names)}")
    if len(found) != count:
        raise InputError(
            f"{folder}: it has {len(found)} folders for the model's {count} classes; "
            "name each by its class's number, or list the classes' names with --classes"
        )
    warnings.warn(f"{folder}: taking its folders in order of name as the classes", stacklevel=1)
    return {name: index for index, name in enumerate(found)}


def _folded(name: str) -> str:
    return name.casefold().replace("_", " ")


def _class_of(path: Path, folder: Path, classes: Mapping[str, int]) -> int:
    top = path.relative_to(folder).parts[0]
    if top not in classes:
        raise InputError(f"{path}: it is in no class's folder; move it, or give --labels")
    return classes[top]


def read_labels(key_or_file: str, samples: Dataset | None) -> Array:
    if samples and (found := samples.labels(key_or_file)) is not None:
        return found
    if not (path := Path(key_or_file)).is_file():
        raise InputError(f'the labels "{key_or_file}" are neither a file nor an array of the data')
    if (arrays := open_arrays(path)) is not None:
        if len(arrays) != 1:
            raise InputError(f"{path}: it must hold the labels alone, but has {list(arrays)}")
        return np.atleast_1d(next(iter(arrays.values())))
    try:
        return np.array([word for line in read_lines(path) for word in line.split()], float)
    except ValueError as error:
        raise InputError(f"{path}: expected a class number on each line: {error}") from error
