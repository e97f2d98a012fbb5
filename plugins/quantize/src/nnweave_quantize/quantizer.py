"""From a float model and its data to a quantized one."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from nnweave import ImportedGraph, Session
from nnweave.errors import ConfigError, UnsupportedError
from nnweave.hints import unknown
from nnweave.ir import Graph, Node
from nnweave_cli.files import ImageOptions
from nnweave_quantize.data import Dataset, is_minmax
from nnweave_quantize.equalization import equalize
from nnweave_quantize.image_inputs import with_image_inputs
from nnweave_quantize.layers import layer_output, select_layers
from nnweave_quantize.models import AnyModel, Model
from nnweave_quantize.preparation import Preparation
from nnweave_quantize.recipe import Fallback, Recipe, multiply_adds
from nnweave_quantize.recording import read_minmax
from nnweave_quantize.rounding import Rounder
from nnweave_quantize.schemes import (
    ACTIVATIONS,
    SCHEMES,
    Precision,
    SchemeName,
)
from nnweave_quantize.search import DEFAULT_MIN_SQNR, Limits, Outcome, Trial, raise_layers
from nnweave_quantize.statistics import DEFAULT_PERCENTILE, Method, Statistics, check_method
from nnweave_quantize.storage import Storage
from nnweave_quantize.targets import Target, TargetName
from nnweave_quantize.targets.embedded import EmbeddedForm
from nnweave_quantize.verdict import Metric, Part, Verdict, set_aside

AMPLE_SQNR = 30.0
"""A model that is this good is not equalised, which would only add work and layers."""
RUINED_SQNR = 10.0
"""On made-up inputs. Without recorded ranges to imitate, they earn only a warning."""


@dataclass(frozen=True)
class Quantized:
    """A quantized model, not yet in any format. Layers go by the names of their results."""

    model: Model = field(repr=False)
    imported: ImportedGraph = field(repr=False)
    others: Sequence[ImportedGraph] = field(repr=False)
    """The graphs of the model's other signatures."""
    samples: int
    """How many samples it was calibrated on."""
    verdict: Verdict | None
    """None if there were no samples to measure it on, and the model refuses made-up ones."""
    integer_layers: int
    """How many layers have integer activations or narrowed weights."""
    float_layers: Mapping[str, str] = field(repr=False)
    """Why each has float activations under an integer scheme, or float32 weights under another."""
    raised_layers: Mapping[str, Precision]
    """Those that were given a higher precision to keep the limits."""
    multiply_adds: Mapping[Precision, float]
    """The share that each precision has, in percent."""
    drop: float | None
    """The loss against the float model, in points of the metric, if `max_drop` was given."""
    data_files: Sequence[Path] = field(repr=False)
    """The files that it was made from, which `save` must not write over."""
    target: Target | None = None

    @property
    def accuracy(self) -> float | None:
        """The float model's, in percent, if there were labels."""
        return self.verdict.float_accuracy if self.verdict else None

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
        if self.target:
            self.target.check_path(path)
            if channels_last or uint8_pixels:
                self.target.check(self.model, imported.graph)
        self.model.save(imported, self.others, path, self.data_files)

    def load(self, **options: Any) -> Session:
        return self.model.start(self.imported, **options)


def quantize(
    model: AnyModel,
    data: Any = None,
    *,
    target: TargetName | None = None,
    scheme: SchemeName = "int8",
    method: Method | None = None,
    percentile: float = DEFAULT_PERCENTILE,
    bias_correction: bool = True,
    recovery: bool = True,
    integer_io: bool = False,
    keep_float: Iterable[str | int] = (),
    keep_int16: Iterable[str | int] = (),
    fallback: Fallback = "float",
    min_sqnr: float | None = None,
    max_drop: float | None = None,
    metric: Metric = "top1",
    validation: Any = None,
    labels: Iterable[Any] | None = None,
) -> Quantized:
    """Quantize a float model, and measure the result.

    `data` is a `Dataset` or what one takes, `Statistics`, or the path of a minmax.bin; schemes with
    float activations need none. The result is measured on `validation`, or on a fifth of `data`
    that calibration does not see. Layers are raised to `fallback` until its SQNR is `min_sqnr` dB
    (20 unless there is a `max_drop`; 0 for no limit), and the `metric` is within `max_drop` points
    of the float model's. "top1" is accuracy where there are `labels`, given here or beside the
    inputs in an .npz, and otherwise agreement. `recovery` equalises channels and rounds weights by
    their effect. With a `target`, the result runs there, or an error says why it would not.
    """
    _check_options(scheme, fallback, metric, min_sqnr, max_drop)
    check_method(method, percentile)
    model, dtype = Model.of(model), ACTIVATIONS.get(scheme)
    goal, form = Target.named(target) if target else None, None
    if goal and goal.is_embedded:
        goal.check_options(scheme, keep_float)
        form = EmbeddedForm(model, goal)
        model, integer_io, fallback = form.model, True, "none" if fallback == "none" else "int16"
    imported = form.imported if form else model.in_float
    keep_float, keep_int16 = ([k] if isinstance(k, str) else [*k] for k in (keep_float, keep_int16))
    select_layers(imported.graph, [*keep_float, *keep_int16])  # fails early
    if dtype is None and (integer_io or keep_int16 or fallback == "int16"):
        raise ConfigError(
            f'the scheme "{scheme}" has float activations, so also float inputs and no int16'
        )
    if data is None and dtype is not None:
        raise ConfigError(f'the scheme "{scheme}" needs data to calibrate on')
    data_files = [*_files_of(data), *_files_of(validation)]
    if data is not None and not isinstance(data, Statistics):
        data = read_minmax(model, data) if is_minmax(data) else Dataset.of(data)
    if form and form.has_new_tensors and isinstance(data, Statistics):
        raise ConfigError(f"{target} needs samples, to measure the insides of norms and loops")
    has_samples = validation is not None or isinstance(data, Dataset)
    if not has_samples and (min_sqnr or max_drop is not None or labels is not None):
        raise ConfigError("measuring the result needs samples: give validation data")
    if min_sqnr is None and max_drop is None and has_samples:
        min_sqnr = DEFAULT_MIN_SQNR
    limits, by_class = Limits(min_sqnr, max_drop, metric), max_drop is not None and metric == "top1"
    data, judges = set_aside(model, data, validation, labels, by_class)

    preparation = Preparation(
        model=model,
        data=data,
        form=form,
        scheme=scheme,
        method=method,
        percentile=percentile,
        bias_correction=bias_correction,
        recovery=recovery,
        integer_io=integer_io,
        keep_float=keep_float,
        keep_int16=keep_int16,
        fallback=fallback,
    )
    trial, recipe = Trial(judges, limits), preparation.recipe(imported, {})
    if form:
        form.target.refuse_layers(model, recipe.reasons({}))
    _check_layers(recipe)
    outcome = trial.attempt(recipe, {})
    if recovery and (outcome.complaint or outcome.sqnr < AMPLE_SQNR):
        outcome = _equalized(preparation, trial, outcome)
    if outcome.complaint:
        outcome = raise_layers(trial, outcome)
    _check_outcome(trial, outcome)

    recipe, raised, verdict = outcome.recipe, outcome.raised, outcome.verdict
    if verdict and verdict.source == "made-up" and verdict.sqnr < RUINED_SQNR and min_sqnr is None:
        problem = (
            f"{model.name}: as {scheme} it may be ruined, as it has {verdict}; "
            "give samples, as the data or with --validation, to have it measured and repaired"
        )
        if data is not None:
            raise UnsupportedError(f"{problem}, or --min-sqnr 0 to write it as it is")
        warnings.warn(problem, stacklevel=1)
    if goal:
        goal.check(model, outcome.imported.graph)
    graph = recipe.imported.graph
    precisions = recipe.precisions(raised)
    return Quantized(
        model,
        outcome.imported,
        [] if form else _other_signatures(recipe),
        samples=len(data.positions) if isinstance(data, Part) else data.samples if data else 0,
        verdict=verdict,
        integer_layers=sum(each != "float" for each in precisions.values()),
        float_layers={layer_output(n).name: why for n, why in recipe.reasons(raised).items()},
        raised_layers={layer_output(n).name: raised[n] for n in graph.nodes if n in raised},
        multiply_adds=_shares(graph, precisions),
        drop=verdict.drop(metric) if verdict and max_drop is not None else None,
        data_files=data_files,
        target=goal,
    )


def _equalized(preparation: Preparation, trial: Trial, plain: Outcome) -> Outcome:
    """The model with its channels equalised, unless it keeps the limits better without."""
    recipe, data = plain.recipe, preparation.data
    if not (recipe.first_plan and isinstance(data, Part)):
        return plain
    imported, rescaled = equalize(recipe.model, recipe.imported, recipe.first_plan.integer, data)
    if not rescaled:
        return plain
    even = trial.attempt(preparation.recipe(imported, rescaled), {})
    # In a ruined model one layer may hide all that the others have gained.
    return even if plain.complaint or (even.sqnr > plain.sqnr and not even.complaint) else plain


def _check_outcome(trial: Trial, outcome: Outcome) -> None:
    """Refuse a model that misses the limits or keeps them only in float, and name what would do."""
    recipe = outcome.recipe
    is_float = {*recipe.precisions(outcome.raised).values()} == {"float"}
    if not (outcome.complaint or is_float):
        return
    problem = "only float keeps the limits"
    if outcome.complaint:
        raising = f"with its layers raised to {recipe.fallback}, " if outcome.raised else ""
        problem = raising + outcome.complaint
    remedy = "allow more error with --min-sqnr or --max-drop"
    for scheme in () if recipe.form else ("weights", "float16"):
        other = replace(recipe, scheme=scheme, fallback="none", integer_io=False)
        if other.ladders and not (found := trial.attempt(other, {})).complaint:
            remedy = f"--scheme {scheme} gives {found.sqnr:.1f} dB; or {remedy}"
            break
    if recipe.integer_io and not recipe.form:
        remedy += ", or leave the inputs and outputs in float"
    raise UnsupportedError(f"{recipe.model.name}: as {recipe.scheme}, {problem}; {remedy}")


def _check_layers(recipe: Recipe) -> None:
    if {*recipe.precisions({}).values()} <= {"float"}:
        cause = "".join(f"; {reason}" for reason in [*recipe.reasons({}).values()][:1])
        if any(value.quant for value in recipe.imported.graph.values()):
            cause = "; it is already quantized"
        raise UnsupportedError(
            f"{recipe.model.name}: it has no float layer to quantize as {recipe.scheme}{cause}"
        )


def _check_options(
    scheme: str, fallback: str, metric: str, min_sqnr: float | None, max_drop: float | None
) -> None:
    for what, given, known in (
        ("scheme", scheme, SCHEMES),
        ("fallback", fallback, get_args(Fallback)),
        ("metric", metric, get_args(Metric)),
    ):
        if given not in known:
            raise ConfigError(unknown(what, given, known))
    if max_drop is not None and not max_drop >= 0:
        raise ConfigError(f"the greatest drop must be 0 or more points, but is {max_drop}")
    if min_sqnr is not None and not min_sqnr >= 0:
        raise ConfigError(f"the least SQNR must be 0 or more dB, but is {min_sqnr}")


def _files_of(data: Any) -> Iterable[Path]:
    return Dataset.of(data).files() if isinstance(data, Dataset | str | os.PathLike) else ()


def _shares(graph: Graph, precisions: Mapping[Node, Precision]) -> dict[Precision, float]:
    counts: defaultdict[Precision, float] = defaultdict(float)
    for node in filter(multiply_adds, graph.nodes):
        counts[precisions.get(node, "float")] += multiply_adds(node)
    return {each: 100 * count / sum(counts.values()) for each, count in counts.items()}


def _other_signatures(recipe: Recipe) -> list[ImportedGraph]:
    """The samples fit one signature only, so the others' activations stay as they are."""
    model = recipe.model
    if not model.others:
        return []
    if recipe.scheme in ACTIVATIONS:
        warnings.warn(
            f"{model.name}: its other signatures are kept as they are; to quantize one, "
            "give the result again with --signature and that signature's data",
            stacklevel=1,
        )
        return model.others
    graphs = (model.runtime.import_graph(m, simplified=False) for m in model.parsed.other_graphs())
    return [
        replace(recipe, imported=model.to_float(graph), storage=Storage(Rounder({}))).build({})
        for graph in graphs
    ]
