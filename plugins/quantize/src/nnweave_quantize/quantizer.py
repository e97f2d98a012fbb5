"""From a float model and its data to a quantized one."""

import os
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import numpy as np

from nnweave import ImportedGraph, Session
from nnweave.errors import ConfigError, UnsupportedError
from nnweave.hints import unknown
from nnweave.ir import Array, Builder, Node
from nnweave_cli.files import ImageOptions
from nnweave_quantize.calibration import calibrate
from nnweave_quantize.data import Dataset, is_minmax
from nnweave_quantize.image_inputs import with_image_inputs
from nnweave_quantize.layers import has_large_weights, is_layer, layer_output, select_layers
from nnweave_quantize.models import AnyModel, Model, set_elsewhere
from nnweave_quantize.plan import CHOSEN, QuantizationPlan
from nnweave_quantize.recording import read_minmax
from nnweave_quantize.schemes import SCHEMES, Scheme, SchemeName, is_symmetric, steps_of
from nnweave_quantize.search import Judge, Metric, fewest_float_layers
from nnweave_quantize.statistics import DEFAULT_PERCENTILE, Method, Range, Statistics, check_method
from nnweave_quantize.transform import FullQuantizer, WeightQuantizer


@dataclass(frozen=True)
class Quantized:
    """A quantized model, not yet in any format."""

    model: Model = field(repr=False)
    imported: ImportedGraph = field(repr=False)
    others: Sequence[ImportedGraph] = field(repr=False)
    """The graphs of the model's other signatures."""
    samples: int
    """How many samples it was calibrated on."""
    integer_layers: int
    float_layers: Mapping[str, str]
    """Why each stays in float, by the name of its result."""
    drop: float | None
    """The loss against the float model, in points of the metric, if `max_drop` was given."""
    accuracy: float | None
    """The float model's, in percent, if the drop was measured against labels."""
    data_files: Sequence[Path] = field(repr=False)
    """The files that it was made from, which `save` must not write over."""

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        channels_last: bool = False,
        uint8_pixels: ImageOptions | bool = False,
    ) -> None:
        """As .tflite, .circle or .onnx. The options are those of `convert`."""
        evaluate = self.model.runtime.evaluate
        imported = with_image_inputs(self.imported, evaluate, channels_last, uint8_pixels)
        self.model.save(imported, self.others, path, self.data_files)

    def load(self, **options: Any) -> Session:
        return self.model.start(self.imported, **options)


def quantize(
    model: AnyModel,
    data: Any = None,
    *,
    scheme: SchemeName = "int8",
    method: Method | None = None,
    percentile: float = DEFAULT_PERCENTILE,
    bias_correction: bool = True,
    integer_io: bool = False,
    keep_float: Iterable[str | int] = (),
    max_drop: float | None = None,
    metric: Metric = "top1",
    validation: Any = None,
    labels: Iterable[Any] | None = None,
) -> Quantized:
    """Quantize a float model.

    `data` is a `Dataset` or what one takes, `Statistics`, or the path of a minmax.bin; the schemes
    "weights" and "dynamic" need none. `keep_float` names layers that stay in float, and `max_drop`
    adds the fewest that hold the `metric` on `validation` (by default `data`) within so many
    points of the float model's. "top1" is accuracy where there are `labels`, given here or beside
    the inputs in an .npz, and otherwise agreement with the float model.
    """
    _check_options(scheme, metric, max_drop, integer_io)
    check_method(method, percentile)
    model = Model.of(model)
    graph = model.in_float.graph
    kept = {*select_layers(graph, [keep_float] if isinstance(keep_float, str) else keep_float)}
    if data is None and SCHEMES[scheme].activations:
        raise ConfigError(f'the scheme "{scheme}" needs data to calibrate on')
    data_files = [*_files_of(data), *_files_of(validation)]
    if data is not None and not isinstance(data, Statistics):
        data = read_minmax(model, data) if is_minmax(data) else Dataset.of(data)
    if max_drop is not None:
        validation = _validation_set(validation, data)
    elif validation is not None or labels is not None:
        raise ConfigError("validation data and labels serve only to limit the drop: give max_drop")

    statistics = calibrate(model, data) if isinstance(data, Dataset) else data
    recipe = _Recipe(model, SCHEMES[scheme], integer_io)
    if statistics:
        recipe.use(statistics, method, percentile, bias_correction)
    layers, reasons = recipe.layers(kept)
    if not layers:
        cause = "".join(f"; {reason}" for reason in [*reasons.values()][:1])
        if any(value.quant for value in graph.values()):
            cause = "; it is already quantized"
        raise UnsupportedError(
            f"{model.name}: it has no float layer to quantize as {scheme}{cause}"
        )

    drop = accuracy = None
    if max_drop is not None:
        with model.start(model.in_float) as reference:
            truth = validation.labels() if labels is None else np.array(list(labels))
            judge = Judge(model, reference, validation, metric, truth)
            needed, drop = fewest_float_layers(
                layers, lambda others: recipe.build({*kept, *others}), judge, max_drop
            )
        accuracy = judge.accuracy
        kept |= needed
        layers, reasons = recipe.layers(kept)
    return Quantized(
        model,
        recipe.build(kept),
        recipe.build_others(),
        samples=statistics.samples if statistics else 0,
        integer_layers=len(layers),
        float_layers={layer_output(node).name: reason for node, reason in reasons.items()},
        drop=drop,
        accuracy=accuracy,
        data_files=data_files,
    )


def _validation_set(validation: Any, data: Dataset | Statistics | None) -> Dataset:
    if validation is None and not isinstance(data, Dataset):
        raise ConfigError("measuring a drop needs samples: give validation data")
    dataset = Dataset.of(data if validation is None else validation)
    dataset.keep()
    return dataset


def _files_of(data: Any) -> Iterable[Path]:
    return Dataset.of(data).files() if isinstance(data, Dataset | str | os.PathLike) else ()


def _check_options(scheme: str, metric: str, max_drop: float | None, integer_io: bool) -> None:
    if scheme not in SCHEMES:
        raise ConfigError(unknown("scheme", scheme, SCHEMES))
    if metric not in get_args(Metric):
        raise ConfigError(unknown("metric", metric, get_args(Metric)))
    if max_drop is not None and not max_drop >= 0:
        raise ConfigError(f"the greatest drop must be 0 or more points, but is {max_drop}")
    if integer_io and not SCHEMES[scheme].activations:
        raise ConfigError(f'the scheme "{scheme}" has float activations, so also float inputs')


@dataclass
class _Recipe:
    """All that is settled before the choice of float layers."""

    model: Model
    scheme: Scheme
    integer_io: bool
    ranges: dict[str, Range] = field(default_factory=dict)
    means: dict[str, Array] = field(default_factory=dict)

    def use(
        self,
        statistics: Statistics,
        method: Method | None,
        percentile: float,
        bias_correction: bool,
    ) -> None:
        graph = self.model.in_float.graph
        if strangers := {*statistics.names} - {value.name for value in graph.values()}:
            raise ConfigError(
                f'the statistics are of another model: {self.model.name} has no "{min(strangers)}"'
            )
        if dtype := self.scheme.activations:
            self.ranges = statistics.ranges(
                method, percentile, steps_of(dtype), is_symmetric(dtype)
            )
        if bias_correction:
            self.means = {n: s / statistics.samples for n, s in statistics.channel_sums.items()}

    def layers(self, kept: Collection[Node]) -> tuple[Sequence[Node], dict[Node, str]]:
        """The layers that get integers, and why others do not."""
        nodes = self.model.in_float.graph.nodes
        if not self.scheme.activations:
            layers = list(filter(has_large_weights, nodes))
            reasons = {node: CHOSEN for node in layers if node in kept}
            return [node for node in layers if node not in kept], reasons
        plan = self._plan(kept)
        return [node for node in nodes if node in plan.integer and is_layer(node)], plan.reasons

    def build(self, kept: Collection[Node]) -> ImportedGraph:
        b, imported = Builder(self.model.runtime.evaluate), self.model.in_float
        if self.scheme.activations:
            plan = self._plan(kept)
            return FullQuantizer(b, self.scheme, self.means, plan, self.integer_io).rebuild(
                imported
            )
        layers, _ = self.layers(kept)
        return WeightQuantizer(b, self.scheme, self.means, set(layers)).rebuild(imported)

    def build_others(self) -> list[ImportedGraph]:
        """The samples fit one signature only, so the others' activations stay as they are."""
        model = self.model
        if not model.others:
            return []
        if self.scheme.activations:
            warnings.warn(
                f"{model.name}: its other signatures are kept as they are; to quantize one, "
                "give the result again with --signature and that signature's data",
                stacklevel=1,
            )
            return model.others
        rebuilt = []
        for other in model.parsed.other_graphs():
            imported = model.to_float(model.runtime.import_graph(other, simplified=False))
            layers = set(filter(has_large_weights, imported.graph.nodes))
            b = Builder(model.runtime.evaluate)
            rebuilt.append(WeightQuantizer(b, self.scheme, {}, layers).rebuild(imported))
        return rebuilt

    def _plan(self, kept: Collection[Node]) -> QuantizationPlan:
        assert self.scheme.activations
        imported = self.model.in_float
        inputs = imported.graph.inputs[: len(imported.input_names)] if self.integer_io else ()
        unseen = set_elsewhere(imported.graph, self.model.others)
        return QuantizationPlan(
            imported.graph,
            self.scheme.activations,
            self.ranges,
            kept,
            inputs,
            unseen,
        )
