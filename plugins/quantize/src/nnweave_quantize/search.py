"""Finds the few layers that must be raised to a higher precision to keep a model's accuracy."""

import bisect
import math
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache

from nnweave import ImportedGraph
from nnweave.ir import Node
from nnweave_cli.console import is_terminal, progress
from nnweave_quantize.harm import Rounding, measure_roundings, work
from nnweave_quantize.recipe import Choice, Recipe, multiply_adds
from nnweave_quantize.schemes import Precision
from nnweave_quantize.verdict import Judge, Metric, Verdict

DEFAULT_MIN_SQNR = 20.0
SIZE_COST = 60
"""Float weights take four times the room, and a smaller file is the surest gain of quantizing."""
SPARE_SHARE, EXCESS_COST = 0.2, 10
"""Multiply-adds beyond this share are raised last: they are what an accelerator is there for."""


@dataclass(frozen=True)
class Limits:
    min_sqnr: float | None
    max_drop: float | None
    metric: Metric

    def complaint(self, verdict: Verdict) -> str | None:
        if self.min_sqnr and not verdict.sqnr >= self.min_sqnr:
            return f"the SQNR is still {verdict.sqnr:.1f} dB, not at least {self.min_sqnr:g}"
        if self.max_drop is not None and not (drop := verdict.drop(self.metric)) <= self.max_drop:
            return f"the drop is still {drop:.3g} points, not at most {self.max_drop:g}"
        return None


@dataclass(frozen=True)
class Outcome:
    recipe: Recipe
    raised: Choice
    imported: ImportedGraph
    verdict: Verdict | None
    complaint: str | None
    """Which limit it misses."""

    @property
    def sqnr(self) -> float:
        return self.verdict.sqnr if self.verdict else math.nan


@dataclass(frozen=True)
class Trial:
    """The first judge's samples rank the layers, and the last one gives the verdict."""

    judges: Sequence[Judge]
    limits: Limits

    def attempt(self, recipe: Recipe, raised: Choice) -> Outcome:
        step = f"Trying {len(raised)} raised layer(s)" if raised else "Rounding weights"
        with progress(step) if is_terminal(sys.stderr) else nullcontext():
            built = recipe.build(raised)
            if not self.judges:
                return Outcome(recipe, raised, built, None, None)
            with recipe.model.start(built, float_io=True) as session:
                verdicts = [judge.verdict(session) for judge in self.judges]
        complaints = filter(None, map(self.limits.complaint, verdicts[::-1]))
        return Outcome(recipe, raised, built, verdicts[-1], next(complaints, None))


def raise_layers(trial: Trial, first: Outcome) -> Outcome:
    """The first model, as layers are raised, that keeps the limits; or else the last."""
    recipe = first.recipe
    choices = _ever_more_raised(recipe, measure_roundings(recipe, trial.judges[0]))
    outcome = cache(lambda step: trial.attempt(recipe, choices[step]) if step else first)
    # A few steps mostly suffice, so the bound doubles before the gap is halved.
    low, high, last = 0, min(4, len(choices) - 1), len(choices) - 1
    while outcome(high).complaint and high < last:
        low, high = high, min(2 * high, last)
    step = bisect.bisect_left(
        range(last + 1), True, low, high, key=lambda n: not outcome(n).complaint
    )
    return outcome(step)


def _ever_more_raised(recipe: Recipe, roundings: Sequence[Rounding]) -> list[Choice]:
    """From no layer to all. Each step removes the rounding that does most harm for its cost."""
    ladders = recipe.ladders
    works = {node: work(node) for node in ladders}
    sizes = {node: sum(x.data.size for x in node.inputs if x.data is not None) for node in ladders}
    all_work, all_sizes = sum(works.values()) or 1, sum(sizes.values()) or 1
    all_products = sum(map(multiply_adds, ladders)) or 1
    products = {node: multiply_adds(node) / all_products for node in ladders}
    raised: dict[Node, Precision] = {}

    def missing(rounding: Rounding) -> dict[Node, Precision]:
        return {
            node: wanted
            for node, wanted in rounding.remedy.items()
            if ladders[node].index(wanted) > ladders[node].index(raised.get(node, ladders[node][0]))
        }

    def cost(node: Node, wanted: Precision) -> float:
        """Shares of the model's time, layers and size."""
        time = 0 if node in raised else works[node] / all_work + 0.25 / len(ladders)
        grows = wanted == "float" or ladders[node][0] == "int4"
        return time + grows * SIZE_COST * sizes[node] / all_sizes + math.ulp(1)

    def worth(rounding: Rounding) -> float:
        needed = missing(rounding)
        added = sum(products[node] for node in needed if node not in raised)
        beyond = min(added, max(added - spare, 0))
        return rounding.harm / (sum(cost(*each) for each in needed.items()) + EXCESS_COST * beyond)

    choices: list[Choice] = [{}]
    while roundings := [each for each in roundings if missing(each)]:
        spare = SPARE_SHARE - sum(products[node] for node in raised)
        raised |= missing(max(roundings, key=worth))
        choices.append(dict(raised))
    return choices
