"""A comparison for people: as rows, in a sentence and on a page."""

import math
from collections.abc import Sequence
from dataclasses import replace
from xml.etree.ElementTree import Element

from nnweave_cli.files import to_real
from nnweave_cli.page import Figure, Page, profile_page, table, tag
from nnweave_cli.profiling import measure, number
from nnweave_quantize.comparison import EXACT_DB, ROUNDED_DB, Comparison, LayerError
from nnweave_quantize.data import Dataset
from nnweave_quantize.models import Model

HEADER = "#", "operator", "tensor", "own SQNR", "accumulated SQNR", "clipped"
PROFILE_SECONDS = 0.1


def row(layer: LayerError) -> list[str]:
    origin = layer.operator
    return [
        number(origin) if origin else "-",
        origin.kind if origin else "input",
        layer.name,
        _decibels(layer.own_sqnr),
        _decibels(layer.accumulated_sqnr),
        f"{layer.clipped:.2%}" if layer.clipped else "",
    ]


def verdict(result: Comparison) -> str:
    outputs = [layer.accumulated_sqnr for layer in result.layers if layer.is_output]
    worst = min(outputs, default=math.inf)
    ending = "are identical" if worst == math.inf else f"have an SQNR of {_decibels(worst)}"
    summary = f"Over {result.samples:,} sample(s) the outputs {ending}."
    if (first := result.first_divergence) is None:
        cause = ": the error builds up from layer to layer" if worst < ROUNDED_DB else ""
        return f"{summary} None of the {len(result.layers)} tensors diverges{cause}."
    index, kind, *_ = row(first)
    place = f"operator {index}, {kind}" if first.operator else kind
    return (
        f'{summary} The first that diverges is "{first.name}" ({place}), '
        f"with an own SQNR of {_decibels(first.own_sqnr)}."
    )


def page(result: Comparison, reference: Model, tested: Model, data: Dataset) -> Page:
    """The tested model's profile, with the errors at its head."""
    specs = reference.inputs
    sample = next(data.samples(specs))
    real = list(map(to_real, sample.fitted(specs), specs))
    with tested.load() as session:
        arrays = replace(sample, arrays=real).fitted(session.inputs)
        document = profile_page(session, measure(session, arrays, PROFILE_SECONDS))
    document.add(
        "Error by layer",
        f"Against {reference.name}. {verdict(result)} A layer's own error is what it adds when "
        "both sides get the same inputs. Longer bars are worse.",
        table(HEADER, map(_cells, result.ranked())),
        first=True,
    )
    return document


def _cells(layer: LayerError) -> Sequence[Element | Figure | str]:
    index, kind, name, own, accumulated, clipped = row(layer)
    return [
        Figure(layer.operator.index if layer.operator else -1, index),
        tag("strong", f"{kind} diverges") if layer.diverges else kind,
        name,
        Figure(layer.own_sqnr, own, _badness(layer.own_sqnr)),
        Figure(layer.accumulated_sqnr, accumulated, _badness(layer.accumulated_sqnr)),
        Figure(layer.clipped, clipped, layer.clipped),
    ]


def _badness(sqnr: float) -> float:
    return min(max(1 - sqnr / EXACT_DB, 0), 1)


def _decibels(sqnr: float) -> str:
    return "exact" if sqnr == math.inf else f"{sqnr:.1f} dB"
