"""The graph, drawn with one operator a row and its edges on rails, so that it grows only down."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element

from nnweave.ir import Origin
from nnweave.partitioning.explanation import OperatorPlacement
from nnweave_builtin.observers import ProfileRow
from nnweave_cli.console import duration
from nnweave_cli.page.document import Cell, Figure, cell, tag
from nnweave_cli.profiling import number

ROW = 24  # as page.css has it
RAIL_WIDTH = 16
MAX_WIDTH = 280
MARGIN = 14
TITLES = "#", "operator", "backend", "time", "name", "declined"


def graph_view(
    operators: Sequence[OperatorPlacement], rows: Sequence[ProfileRow], colours: Mapping[str, str]
) -> Element:
    placed = {operator.origin: operator for operator in operators}
    inputs = _computed_inputs(placed)
    times, leaders = _times(rows)
    slowest = max(times.values(), default=0) or 1
    whole = sum(row.time_ns for row in rows) or 1

    dots, lines = {}, []
    for origin in inputs:
        operator = placed[origin]
        weight = times.get(origin, 0) / slowest
        colour = colours[operator.backends[0]]
        dots[origin] = {"r": 3 + 7 * math.sqrt(weight), "fill": colour}
        text = ""
        if origin in times:
            text = f"{duration(times[origin] / 1e9)} · {times[origin] / whole:.1%}"
        elif origin in leaders:
            text = f"fused with {number(leaders[origin])}"
        lines.append(_line(operator, colour, Figure(weight, text, bar=weight)))
    header = tag("tr", *(tag("th", title) for title in TITLES))
    listing = tag("table", tag("thead", header), tag("tbody", *lines))
    return tag("div", _drawing(inputs, dots), listing, class_="scroll graph")


def _line(operator: OperatorPlacement, colour: str, time: Figure) -> Element:
    origin = operator.origin
    backends = tag("span", ", ".join(operator.backends), class_="chip", style=f"--colour:{colour}")
    reasons = "; ".join(f"{name}: {why}" for name, why in operator.declined.items())
    cells: list[Cell] = [number(origin), origin.kind, backends, time, origin.name, reasons]
    return tag("tr", *map(cell, cells), id=anchor(origin))


def _drawing(
    inputs: Mapping[Origin, Sequence[Origin]], dots: Mapping[Origin, Mapping[str, object]]
) -> Element:
    """A dot for each operator, with the attributes in `dots`, and the edges between them."""
    rails = dict(_rails(inputs))
    last_rail = max(rails.values(), default=0)
    step = min(RAIL_WIDTH, MAX_WIDTH / (last_rail + 1))
    points: dict[Origin, tuple[float, float]] = {}
    edges, circles = [], []
    for row, (origin, sources) in enumerate(inputs.items()):
        x, y = points[origin] = MARGIN + step * rails[origin], ROW * (row + 0.5)
        for source in sources:
            start_x, start_y = points[source]
            bend = f"c0 {ROW / 2:g} {x - start_x:g} {ROW / 2:g} {x - start_x:g} {ROW}"
            edges.append(f"M{start_x:g} {start_y:g}V{y - ROW:g}{bend}")
        circles.append(tag("circle", cx=x, cy=f"{y:g}", **dots[origin]))
    width, height = 2 * MARGIN + step * last_rail, ROW * len(inputs)
    return tag("svg", tag("path", d="".join(edges)), *circles, width=width, height=height)


def anchor(origin: Origin) -> str:
    return f"operator-{origin.subgraph}-{origin.index}"


def _computed_inputs(placed: Mapping[Origin, OperatorPlacement]) -> dict[Origin, list[Origin]]:
    """The operators that run, producers first, with edges that pass through the folded ones."""
    sources: dict[Origin, list[Origin]] = {}
    inputs: dict[Origin, list[Origin]] = {}
    entered = set()
    pending = list(placed)[::-1]
    while pending:
        origin = pending.pop()
        if origin in sources or origin not in placed:
            continue
        if origin not in entered:
            entered.add(origin)
            pending += [origin, *(o for o in placed[origin].inputs[::-1] if o not in entered)]
            continue
        found = list(dict.fromkeys(s for o in placed[origin].inputs for s in sources.get(o, ())))
        sources[origin] = [origin] if placed[origin].backends else found
        if placed[origin].backends:
            inputs[origin] = found
    return inputs


def _rails(inputs: Mapping[Origin, Sequence[Origin]]) -> Iterator[tuple[Origin, int]]:
    """Each result keeps the leftmost free rail until its last reader."""
    last_reader = {source: origin for origin, sources in inputs.items() for source in sources}
    rails: dict[Origin, int] = {}
    free: list[int] = []
    for origin, sources in inputs.items():
        for source in sources:
            if last_reader[source] == origin:
                heapq.heappush(free, rails.pop(source))
        rail = heapq.heappop(free) if free else len(rails)
        if origin in last_reader:
            rails[origin] = rail
        else:
            heapq.heappush(free, rail)
        yield origin, rail


def _times(rows: Sequence[ProfileRow]) -> tuple[dict[Origin, float], dict[Origin, Origin]]:
    """A fused kernel's time goes to its main operator, which leads the others."""
    times: defaultdict[Origin, float] = defaultdict(float)
    leaders = {}
    for row in rows:
        if row.origins and not row.is_transfer:
            leader, *others = row.origins
            times[leader] += row.time_ns
            leaders.update(dict.fromkeys(others, leader))
    return dict(times), leaders
