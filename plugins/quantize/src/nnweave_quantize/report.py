"""A comparison for people: as rows, in a sentence and on a page."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from xml.etree.ElementTree import Element

import numpy as np

from nnweave.ir import Array
from nnweave_cli.console import print_table
from nnweave_cli.files import to_real
from nnweave_cli.page import Figure, Page, profile_page, table, tag
from nnweave_cli.profiling import measure, number
from nnweave_quantize.comparison import EXACT_DB, ROUNDED_DB, Comparison, LayerError
from nnweave_quantize.data import Dataset
from nnweave_quantize.models import Model
from nnweave_quantize.pairing import has_channels_last

PROFILE_SECONDS = 0.1
OPEN_CHARTS = 3
MAX_BARS = 384
CHART_HEIGHT = 120
MEANINGS = {
    "alone": "Alone: the outputs' SQNR with only this layer's error.",
    "recovered": "Recovered: without its error and those of all worse layers.",
    "own SQNR": "Own: the layer's, when both sides get the same inputs.",
    "accumulated": "Accumulated: with all errors before it.",
    "clipped": "Clipped: beyond the quantized range.",
    "steps": "Steps: how many the median channel spans.",
}


def print_layers(layers: Sequence[LayerError]) -> None:
    figures = _figures(layers)
    rows = (
        [_index(layer).text, _kind(layer), layer.name, *(each[n].text for each in figures.values())]
        for n, layer in enumerate(layers)
    )
    print_table(["#", "operator", "tensor", *figures], rows, figures)


def _figures(layers: Sequence[LayerError]) -> dict[str, list[Figure]]:
    """The columns of numbers by their titles, but for those that would be empty."""
    columns = {
        "alone": [_sqnr(layer.alone_sqnr) for layer in layers],
        "recovered": [_sqnr(layer.recovered_sqnr)._replace(bar=None) for layer in layers],
        "own SQNR": [_sqnr(layer.own_sqnr) for layer in layers],
        "accumulated": [_sqnr(layer.accumulated_sqnr) for layer in layers],
        "clipped": [_figure(layer.clipped or None, "{:.2%}") for layer in layers],
        "steps": [_figure(layer.median_steps, "{:,.0f}") for layer in layers],
    }
    return {title: cells for title, cells in columns.items() if any(cell.text for cell in cells)}


def _figure(value: float | None, style: str) -> Figure:
    return Figure(math.nan, "") if value is None else Figure(value, style.format(value))


def _sqnr(value: float | None) -> Figure:
    if value is None:
        return Figure(math.nan, "")
    return Figure(value, _decibels(value), bar=min(max(1 - value / EXACT_DB, 0), 1))


def _decibels(sqnr: float) -> str:
    return "exact" if sqnr == math.inf else f"{sqnr:.1f} dB"


def _index(layer: LayerError) -> Figure:
    return (
        Figure(layer.operator.index, number(layer.operator)) if layer.operator else Figure(-1, "-")
    )


def _kind(layer: LayerError) -> str:
    return layer.operator.kind if layer.operator else "input"


def _named(layer: LayerError) -> str:
    place = f"operator {_index(layer).text}, " if layer.operator else ""
    return f'"{layer.name}" ({place}{_kind(layer)})'


def verdict(result: Comparison) -> str:
    sqnr = result.output_sqnr
    ending = "are identical" if sqnr == math.inf else f"have an SQNR of {_decibels(sqnr)}"
    summary = f"Over {result.samples:,} sample(s) the outputs {ending}."
    ranked = result.ranked()
    if (alone := ranked[0].alone_sqnr) is not None and alone < math.inf:
        return (
            f"{summary} The layer that hurts them most is {_named(ranked[0])}: on "
            f"{result.ranking_samples:,} sample(s), its error alone leaves {_decibels(alone)}. "
            f"{_recovery(ranked)}"
        )
    if (first := result.first_divergence) is None:
        return f"{summary} None of the {len(result.layers)} tensors diverges."
    return (
        f"{summary} The first that diverges is {_named(first)}, "
        f"with an own SQNR of {_decibels(first.own_sqnr)}."
    )


def _recovery(ranked: Sequence[LayerError]) -> str:
    """How many layers it takes to get sound outputs back."""
    reached = [layer.recovered_sqnr for layer in ranked if layer.recovered_sqnr is not None]
    count = next((n for n, sqnr in enumerate(reached, 1) if sqnr >= ROUNDED_DB), len(reached))
    sqnr = reached[count - 1]
    outcome = "are exact" if sqnr == math.inf else f"reach {_decibels(sqnr)}"
    if count == 1:
        return f"Without it they {outcome}."
    return f"No one layer is to blame: without the errors of the worst {count}, they {outcome}."


def page(result: Comparison, reference: Model, tested: Model, data: Dataset) -> Page:
    """The tested model's profile, with the errors and the ranges at its head."""
    specs = reference.inputs
    sample = next(data.samples(specs))
    real = list(map(to_real, sample.fitted(specs), specs))
    with tested.load() as session:
        for place, (ours, theirs) in enumerate(zip(specs, session.inputs, strict=True)):
            if has_channels_last(theirs.shape, ours.shape):
                real[place] = real[place].transpose(0, 2, 3, 1)
        arrays = replace(sample, arrays=real).fitted(session.inputs)
        document = profile_page(session, measure(session, arrays, PROFILE_SECONDS))
    ranked = result.ranked()
    charts = _charts(ranked, result.channels)
    document.add(
        "Ranges by channel",
        "A bar spans one channel's values in the reference, and dashed lines what the quantized "
        "tensor can hold. Where a few channels set the scale, the others get few steps.",
        tag("div", *charts.values(), class_="scroll charts"),
        first=True,
    )
    figures = _figures(ranked)
    rows = (
        [
            _index(layer),
            tag("strong", f"{_kind(layer)} diverges") if layer.diverges else _kind(layer),
            tag("a", layer.name, href=f"#ranges-{n}", title=layer.name, class_="name")
            if n in charts
            else layer.name,
            *(cells[n] for cells in figures.values()),
        ]
        for n, layer in enumerate(ranked)
    )
    document.add(
        "Error by layer",
        f"Against {reference.name}. {verdict(result)}",
        tag("p", " ".join(MEANINGS[title] for title in figures), " Longer bars are worse."),
        table(["#", "operator", "tensor", *figures], rows),
        first=True,
    )
    return document


def _charts(ranked: Sequence[LayerError], channels: Mapping[str, Array]) -> dict[int, Element]:
    """By the layer's rank. A link to a chart opens it."""
    charts: dict[int, Element] = {}
    for rank, layer in enumerate(ranked):
        ranges = channels.get(layer.name)
        if ranges is None or not (finite := ranges[np.isfinite(ranges)]).size:
            continue
        title = f"{layer.name}: {ranges.shape[1]:,} channel(s) "
        title += f"within {finite.min():.3g} to {finite.max():.3g}"
        if layer.median_steps is not None:
            title += f"; the median one spans {layer.median_steps:,.0f} steps"
        drawing = _range_chart(np.where(np.isfinite(ranges), ranges, 0), layer.bounds or ())
        drawing.set("id", f"ranges-{rank}")
        is_open = "" if len(charts) < OPEN_CHARTS else None
        charts[rank] = tag("details", tag("summary", title), drawing, open=is_open)
    return charts


def _range_chart(ranges: Array, bounds: Sequence[float]) -> Element:
    """Where there are too many channels to tell apart, neighbours share a bar."""
    starts = np.arange(0, ranges.shape[1], math.ceil(ranges.shape[1] / MAX_BARS))
    lows, highs = np.minimum.reduceat(ranges[0], starts), np.maximum.reduceat(ranges[1], starts)
    least, most = min(0, lows.min(), *bounds), max(0, highs.max(), *bounds)

    def level(value: float) -> int:
        return round(CHART_HEIGHT * (most - value) / ((most - least) or 1))

    bars = "".join(
        f"M{x} {level(high)}v{max(level(low) - level(high), 1)}"
        for x, (low, high) in enumerate(zip(lows, highs, strict=True))
    )
    across = "".join(f"M-.5 {level(bound)}h{len(starts)}" for bound in bounds)
    plot = tag(
        "svg",
        tag("path", d=f"M-.5 {level(0)}h{len(starts)}", class_="grid"),
        tag("path", d=bars, class_="bars"),
        tag("path", d=across, class_="roof"),
        viewBox=f"-.5 0 {len(starts)} {CHART_HEIGHT}",
        preserveAspectRatio="none",
        height=CHART_HEIGHT,
    )
    scale = tag("div", tag("span", f"{most:.3g}"), tag("span", f"{least:.3g}"))
    return tag("div", scale, plot, class_="ranges")
