"""Measures a float graph on its data, and makes of that the recipe for quantizing it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nnweave import ImportedGraph
from nnweave.errors import ConfigError
from nnweave.ir import DType, Graph, int8, int16
from nnweave_quantize.calibration import measure_tensors
from nnweave_quantize.layers import select_layers
from nnweave_quantize.models import Model
from nnweave_quantize.moments import measure_moments, moments_from_means
from nnweave_quantize.plan import useful_ranges
from nnweave_quantize.recipe import Fallback, Recipe
from nnweave_quantize.rounding import Rounder
from nnweave_quantize.schemes import ACTIVATIONS, SchemeName, is_symmetric, steps_of
from nnweave_quantize.statistics import Method, Range, Statistics
from nnweave_quantize.storage import Storage
from nnweave_quantize.targets.embedded import EmbeddedForm
from nnweave_quantize.verdict import Part


@dataclass(frozen=True, kw_only=True)
class Preparation:
    """The options are those of `quantize`."""

    model: Model
    data: Part | Statistics | None
    form: EmbeddedForm | None
    scheme: SchemeName
    method: Method | None
    percentile: float
    bias_correction: bool
    recovery: bool
    integer_io: bool
    keep_float: Sequence[str | int]
    keep_int16: Sequence[str | int]
    fallback: Fallback

    def recipe(self, imported: ImportedGraph, rescaled: Mapping[str, Range]) -> Recipe:
        """`rescaled` is what `equalize` gives, if it made the graph."""
        model, data, graph = self.model, self.data, imported.graph
        statistics = data if isinstance(data, Statistics) else None
        if isinstance(data, Part) and (self.scheme in ACTIVATIONS or not self.recovery):
            statistics = measure_tensors(model, imported, data)
        ranges = self._ranges(graph, statistics, rescaled) if statistics else {}
        if isinstance(data, Part) and self.recovery and self.scheme != "float16":
            moments = measure_moments(model, imported, graph.nodes, data)
        else:
            moments = moments_from_means(graph.nodes, statistics) if statistics else {}
        return Recipe(
            model,
            imported,
            self.scheme,
            self.fallback,
            self.integer_io,
            kept={*select_layers(graph, self.keep_float)},
            wide={*select_layers(graph, self.keep_int16)},
            ranges=ranges,
            storage=Storage(Rounder(moments, self.bias_correction)),
            rescaled=rescaled,
            form=self.form,
        )

    def _ranges(
        self, graph: Graph, statistics: Statistics, rescaled: Mapping[str, Range]
    ) -> dict[DType, dict[str, Range]]:
        """For each type that an activation may get."""
        if strangers := {*statistics.names} - {value.name for value in graph.values()}:
            raise ConfigError(
                f'the statistics are of another model: {self.model.name} has no "{min(strangers)}"'
            )
        if self.scheme not in ACTIVATIONS:
            return {}
        dtypes = {ACTIVATIONS[self.scheme], *([int8, int16] if self.form else [])}
        if self.keep_int16 or self.fallback == "int16":
            dtypes.add(int16)
        useful = {**useful_ranges(graph), **rescaled} if self.recovery else {}
        ranges = {}
        for dtype in dtypes:
            steps, limits = (steps_of(dtype), is_symmetric(dtype)), {} if dtype == int16 else useful
            found = statistics.ranges(self.method, self.percentile, *steps, limits)
            ranges[dtype] = self.form.tied(found, dtype) if self.form else found
        return ranges
