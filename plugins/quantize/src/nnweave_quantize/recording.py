"""Writes a minmax.bin from data, and reads one as statistics of the simplified model."""

import os
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from nnweave.errors import InputError, UnsupportedError
from nnweave.ir.types import float32
from nnweave_builtin.observers.minmax import MinMaxRecorder, Site, recorded_tensors
from nnweave_builtin.observers.minmax_file import MinMaxFile
from nnweave_quantize.calibration import checked_samples
from nnweave_quantize.data import Dataset, is_minmax
from nnweave_quantize.models import AnyModel, Model, activations
from nnweave_quantize.statistics import RunExtremes, Statistics


def record_minmax(model: AnyModel, data: Any, path: str | os.PathLike[str]) -> MinMaxRecorder:
    """Run the file as it is and add its runs to a minmax.bin: all of them, or none if one fails."""
    model, data, target = Model.of(model), Dataset.of(data), MinMaxFile(path)
    model.check_target(path, () if is_minmax(path) else data.files())
    if target.path.exists():
        target.append(())  # so that a foreign file is refused before the work
    with tempfile.TemporaryDirectory() as folder:
        draft = MinMaxFile(Path(folder, "minmax.bin"))
        recorder = MinMaxRecorder(draft.path)
        with model.load(observers=[recorder]) as session:
            for sample in checked_samples(data, session):
                sample.run(session)
        if not recorder.ranges():
            raise UnsupportedError(f"{model.name}: it has no float tensors to record")
        if target.path.exists():
            _check_same_model(target, draft, model)
        target.append(draft)
    return recorder


def read_minmax(model: AnyModel, path: str | os.PathLike[str]) -> Statistics:
    """The statistics in a minmax.bin that nnweave or onert recorded from this model."""
    model = Model.of(model)
    sites = [site for site, _ in recorded_tensors(model.imported(simplified=False).graph)]
    rows: defaultdict[str, list[int]] = defaultdict(list)
    # An operator's outputs share one index, and so one range.
    places = list(dict.fromkeys(site[:3] for site in sites if not site.subgraph))
    row_of = {place: row for row, place in enumerate(places)}
    for site in sites:
        if not site.subgraph:
            rows[site.name].append(row_of[site[:3]])
    sources = {
        value.name: found[0]
        for value in activations(model.in_float.graph)
        for label in value.labels
        if len(set(found := rows[label.name])) == 1
    }
    statistics = Statistics(list(sources), RunExtremes(len(sources)))
    chosen, seen = np.array(list(sources.values()), int), np.zeros(len(places), bool)
    for run in MinMaxFile(path):
        bounds = np.tile(np.array([np.inf, -np.inf], float32), (len(places), 1))
        for is_input, records in enumerate(run):
            records = records[records["subgraph"] == 0]
            found = [row_of.get((0, bool(is_input), n), -1) for n in records["index"].tolist()]
            if -1 in found:
                stray = Site(0, bool(is_input), records["index"][found.index(-1)], "")
                raise _other_model(path, model, stray, "a record, but no float tensor,")
            np.minimum.at(bounds[:, 0], found, records["min"])
            np.maximum.at(bounds[:, 1], found, records["max"])
        if (present := bounds[:, 0] <= bounds[:, 1]).any():
            statistics.extremes.add(bounds[chosen])
            seen |= present
    if not seen.all():
        missing = Site(*places[int(np.argmin(seen))], "")
        raise _other_model(path, model, missing, "a float tensor, but no record,")
    return statistics


def _check_same_model(target: MinMaxFile, draft: MinMaxFile, model: Model) -> None:
    theirs, ours = (
        {n for run in file for n in run.operators["index"][run.operators["subgraph"] == 0].tolist()}
        for file in (target, draft)
    )
    if theirs and theirs != ours:
        site = Site(0, False, min(theirs ^ ours), "")
        raise _other_model(target.path, model, site, "a record on only one side")


def _other_model(path: str | os.PathLike[str], model: Model, site: Site, fault: str) -> InputError:
    place = f"{'input' if site.is_input else 'operator'} {site.number}"
    return InputError(
        f"{path}: it was not recorded from {model.name}: there is {fault} for {place}"
    )
