"""Writes a minmax.bin from data, and reads one as statistics of the simplified model."""

import os
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnweave.errors import InputError, UnsupportedError
from nnweave.ir import Array, float32
from nnweave_builtin.observers import (
    MinMaxFile,
    MinMaxRecorder,
    MinMaxRun,
    recorded_tensors,
    start_anew,
)
from nnweave_quantize.calibration import checked_samples
from nnweave_quantize.data import Dataset, is_minmax
from nnweave_quantize.extremes import RunExtremes
from nnweave_quantize.models import AnyModel, Model, activations
from nnweave_quantize.statistics import Statistics


class _Place(NamedTuple):
    """What a record is of: an input by its position, or an operator by its index."""

    is_input: bool
    number: int


def record_minmax(
    model: AnyModel, data: Any, path: str | os.PathLike[str], *, append: bool = False
) -> MinMaxRecorder:
    """Run the file as it is and write its runs to a minmax.bin: all of them, or none if one fails.

    An earlier file is moved to another name, with a warning, unless `append` asks to add to it.
    """
    model, data = Model.of(model), Dataset.of(data)
    target = MinMaxFile(path)
    model.check_target(path, () if is_minmax(path) else data.files(), [".bin", ".minmax"])
    if target.path.exists() and (append or not is_minmax(path)):
        target.append(())  # so that a foreign file is refused before the work
    with tempfile.TemporaryDirectory() as folder:
        draft = MinMaxFile(Path(folder, "minmax.bin"))
        recorder = MinMaxRecorder(draft.path)
        with model.load(observers=[recorder]) as session:
            for sample in checked_samples(data, session):
                sample.run(session)
        if not recorder.ranges():
            raise UnsupportedError(f"{model.name}: it has no float tensors to record")
        if not append:
            start_anew(target)
        elif target.path.exists():
            _check_same_model(target, draft, model)
        target.append(draft)
    return recorder


def read_minmax(model: AnyModel, path: str | os.PathLike[str]) -> Statistics:
    """The statistics in a minmax.bin that nnweave or onert recorded from this model."""
    model = Model.of(model)
    row_of: dict[_Place, int] = {}  # an operator's outputs share one place, and so one range
    rows_by_name: defaultdict[str, set[int]] = defaultdict(set)
    for site, _ in recorded_tensors(model.imported(simplified=False).graph):
        if site.subgraph == 0:
            row = row_of.setdefault(_Place(site.is_input, site.number), len(row_of))
            rows_by_name[site.name].add(row)
    sources: dict[str, int] = {}  # the row of each tensor that is left after simplification
    for value in activations(model.in_float.graph):
        for label in value.labels:
            if len(rows := rows_by_name[label.name]) == 1:
                (sources[value.name],) = rows
    statistics = Statistics(list(sources), RunExtremes(len(sources)))
    chosen = np.array(list(sources.values()), int)
    unseen = set(row_of)
    for run in MinMaxFile(path):
        places, records = _of_main_graph(run)
        if strays := {*places} - row_of.keys():
            raise _other_model(path, model, min(strays), "a record, but no float tensor,")
        if places:
            found = [row_of[place] for place in places]
            bounds = np.tile(np.array([np.inf, -np.inf], float32), (len(row_of), 1))
            np.minimum.at(bounds[:, 0], found, records["min"])
            np.maximum.at(bounds[:, 1], found, records["max"])
            statistics.extremes.add(bounds[chosen])
            unseen.difference_update(places)
    if unseen:
        raise _other_model(path, model, min(unseen), "a float tensor, but no record,")
    return statistics


def _of_main_graph(run: MinMaxRun) -> tuple[list[_Place], Array]:
    """The records that are not of a subgraph, and the place of each."""
    operators, inputs = (records[records["subgraph"] == 0] for records in run)
    places = [_Place(False, index) for index in operators["index"].tolist()]
    places += [_Place(True, index) for index in inputs["index"].tolist()]
    return places, np.concatenate([operators, inputs])


def _operator_places(file: MinMaxFile) -> set[_Place]:
    places: set[_Place] = set()
    for run in file:
        places.update(_of_main_graph(run)[0])
    return {place for place in places if not place.is_input}


def _check_same_model(target: MinMaxFile, draft: MinMaxFile, model: Model) -> None:
    theirs, ours = _operator_places(target), _operator_places(draft)
    if theirs and theirs != ours:
        raise _other_model(target.path, model, min(theirs ^ ours), "a record on only one side")


def _other_model(
    path: str | os.PathLike[str], model: Model, place: _Place, fault: str
) -> InputError:
    is_input, number = place
    return InputError(
        f"{path}: it was not recorded from {model.name}: "
        f"there is {fault} for {'input' if is_input else 'operator'} {number}"
    )
