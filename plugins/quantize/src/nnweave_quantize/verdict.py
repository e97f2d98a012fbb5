"""Measures a quantized model against the float one, on samples that calibration did not see."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from nnweave import Error, Session, TensorSpec
from nnweave.errors import InputError
from nnweave.ir import Array
from nnweave_quantize.accuracy import as_scores, check_count, label_of, labels_for, places_of
from nnweave_quantize.calibration import checked_samples
from nnweave_quantize.data import Dataset, Spool
from nnweave_quantize.models import Model
from nnweave_quantize.samples import Sample
from nnweave_quantize.stand_ins import stand_ins
from nnweave_quantize.statistics import Statistics
from nnweave_quantize.tally import OutputPowers

Metric: TypeAlias = Literal["top1", "error"]
Source: TypeAlias = Literal["held-out", "validation", "calibration", "made-up"]

HELD_OUT_SHARE, MIN_HELD_OUT, MAX_HELD_OUT = 5, 2, 200
"""One sample in five is kept out of calibration, unless they are too few to spare any."""
TUNING_SAMPLES = 96


@dataclass(frozen=True)
class Verdict:
    """How a quantized model compares with the float one. Shares are in percent."""

    samples: int
    source: Source
    sqnr: float
    """Of the worst output, in dB."""
    agreement: float | None
    """How often the top class is the float model's, if the first output has classes."""
    accuracy: float | None
    """Top-1, if there are labels."""
    float_accuracy: float | None

    def drop(self, metric: Metric) -> float:
        """In points of accuracy or agreement, or in percent of the output's magnitude."""
        if metric == "error":
            return float(100 * 10 ** (-self.sqnr / 20))
        if self.accuracy is not None and self.float_accuracy is not None:
            return self.float_accuracy - self.accuracy
        assert self.agreement is not None
        return 100 - self.agreement

    def __str__(self) -> str:
        parts = ["no error" if self.sqnr == math.inf else f"an SQNR of {self.sqnr:.1f} dB"]
        if self.agreement is not None:
            parts.append(f"top-1 agreement of {self.agreement:.1f}%")
        if self.accuracy is not None:
            parts.append(f"accuracy of {self.accuracy:.2f}% (in float, {self.float_accuracy:.2f}%)")
        return f"{', '.join(parts)} on {self.samples:,} {self.source} sample(s)"


class Part(Dataset):
    """The samples of a data set at some positions."""

    def __init__(self, whole: Dataset, positions: Collection[int]) -> None:
        self._whole, self.positions = whole, positions

    def samples(self, specs: Sequence[TensorSpec], description: str = "") -> Iterator[Sample]:
        numbered = enumerate(self._whole.samples(specs, description))
        return (sample for number, sample in numbered if number in self.positions)


def _split(count: int, is_stream: bool, holds_out: bool) -> tuple[set[int], set[int], set[int]]:
    """The positions to calibrate on, a few of those to tune on, and the ones that are held out.

    They are drawn at random, as a data set may be in order of class. A stream is cut in two.
    """
    order = (
        list(range(count)) if is_stream else np.random.default_rng(0).permutation(count).tolist()
    )
    spared = min(count // HELD_OUT_SHARE, MAX_HELD_OUT)
    used = count - spared if holds_out and spared >= MIN_HELD_OUT else count
    return {*order[:used]}, {*order[: min(used, TUNING_SAMPLES)]}, {*order[used:]}


class Judge:
    """Holds samples with the float model's outputs for them, in a temporary file."""

    def __init__(
        self,
        reference: Session,
        samples: Iterable[tuple[int, Sample]],
        source: Source,
        labels: Array | None = None,
        needs_classes: bool = False,
    ) -> None:
        """`samples` come with their positions among the `labels`."""
        self.source, self._labels = source, labels
        self._needs_classes = needs_classes or labels is not None
        reference.reset()
        self.cases = Spool((n, sample, sample.run(reference)) for n, sample in samples)

    def verdict(self, session: Session) -> Verdict:
        powers = OutputPowers()
        shares = []
        session.reset()
        for number, sample, expected in self.cases:
            found = sample.run(session)
            powers.add(expected, found)
            if self._needs_classes or _is_one_classification(expected[0]):
                shares.append(self._shares(number, expected[0], found[0]))
        means = (100 * np.mean(shares, axis=0)).tolist() if shares else []
        agreement, accuracy, float_accuracy = [*means, None, None, None][:3]
        sqnr = powers.worst_sqnr()
        return Verdict(len(self.cases), self.source, sqnr, agreement, accuracy, float_accuracy)

    def doubts(self) -> Iterator[str]:
        """What makes these samples unfit to speak for others."""
        _, first, _ = next(iter(self.cases))
        samples = (sample for _, sample, _ in self.cases)
        are_many = len(self.cases) > 1 and self.source != "held-out"
        if are_many and all(_are_equal(first, sample) for sample in samples):
            yield "the samples are all the same, so the result is fit for that input alone"
        for _, sample, outputs in self.cases:
            if any(np.isnan(y).any() for y in outputs if _is_real(y)):
                yield f"it gives NaN for {sample.name}, which says nothing of the result's error"
                return

    def _shares(self, number: int, expected: Array, found: Array) -> list[float]:
        try:
            scores = as_scores(expected, self._labels)
        except InputError as error:
            raise InputError(f'{error}; use the metric "error", and no labels') from error
        is_alike = found.shape == expected.shape
        after = as_scores(found, self._labels) if is_alike else np.full(scores.shape, np.nan)
        rights = [scores.argmax(axis=1) == after.argmax(axis=1) if is_alike else False]
        if self._labels is not None:
            label = label_of(self._labels, number, scores)
            rights += [places_of(label, each) == 0 for each in (after, scores)]
        return [float(np.mean(each)) for each in rights]


def set_aside(
    model: Model,
    data: Dataset | Statistics | None,
    validation: Any,
    labels: Iterable[Any] | None,
    by_class: bool,
) -> tuple[Part | Statistics | None, list[Judge]]:
    """What is left to calibrate on, and the judges: the last has the best claim to be fair."""
    with model.start(model.in_float) as reference:

        def count(dataset: Dataset, is_labelled: bool) -> tuple[int, Array | None]:
            dataset.keep()
            total = sum(1 for _ in checked_samples(dataset, reference, "Reading samples"))
            truth = labels_for(dataset, labels) if is_labelled else None
            if truth is not None and labels is None and not by_class:  # they were not asked for
                first = next(dataset.samples(reference.inputs)).run(reference)[0]
                return total, truth if _are_classes(truth, total, first) else None
            check_count(truth, total)
            return total, truth

        def judge(
            dataset: Dataset, positions: Iterable[int], source: Source, truth: Array | None
        ) -> Judge:
            ordered = sorted(positions)
            samples = Part(dataset, {*ordered}).samples(reference.inputs, "Running the float model")
            return Judge(reference, zip(ordered, samples, strict=True), source, truth, by_class)

        judges = []
        calibration: Part | Statistics | None
        if isinstance(data, Dataset):
            total, truth = count(data, validation is None)
            used, tuning, held_out = _split(total, data.continuous, validation is None)
            if validation is None or not by_class:  # else these lack the labels
                judges.append(judge(data, tuning, "calibration", truth))
            if held_out:
                judges.append(judge(data, held_out, "held-out", truth))
            calibration = Part(data, used)
        else:
            calibration = data
        if validation is not None:
            total, truth = count(validation := Dataset.of(validation), True)
            judges.append(judge(validation, range(total), "validation", truth))
        elif not isinstance(data, Dataset):
            with suppress(Error):  # the model may refuse inputs that mean nothing
                made_up = stand_ins(model, data)
                judges.append(judge(Dataset(made_up), range(len(made_up)), "made-up", None))
    real = (each for each in judges if each.source != "made-up")
    for doubt in dict.fromkeys(doubt for each in real for doubt in each.doubts()):
        warnings.warn(f"{model.name}: {doubt}", stacklevel=1)
    return calibration, judges


def _are_equal(first: Sample, second: Sample) -> bool:
    return all(map(np.array_equal, first.arrays, second.arrays))


def _is_real(output: Array) -> bool:
    return isinstance(output, np.ndarray) and output.dtype.kind == "f"


def _are_classes(labels: Array, samples: int, output: Array) -> bool:
    is_fit = _is_one_classification(output) and labels.size == samples
    return is_fit and 0 <= labels.min() <= labels.max() < output.size


def _is_one_classification(output: Array) -> bool:
    return _is_real(output) and output.size > 1 and output.shape[-1:] == (output.size,)
