"""The timeline, the memory plan and the roofline, as SVG."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

from nnweave.session.memory_report import ArenaReport
from nnweave_builtin.observers import ProfileRow, Span
from nnweave_cli.console import duration, size
from nnweave_cli.page.document import tag
from nnweave_cli.profiling import identify

NEUTRAL_COLOUR = "#8c959f"
TRANSFER_COLOUR = "#57606a"
MAX_SPANS = 20_000
BAR_HEIGHT = 20
ARENA_HEIGHT = 200
PLOT_WIDTH, PLOT_HEIGHT = 900, 380
LEFT, RIGHT = 64, PLOT_WIDTH - 20
TOP, BOTTOM = 12, PLOT_HEIGHT - 44
"""The edges of the roofline's grid, within the plot."""


def _percent(part: float, whole: float) -> str:
    return f"{100 * part / (whole or 1):.4f}%"


def _zoomable(*content: Element) -> Element:
    slider = tag("input", type="range", min=0, max=8, step="any", value=0)
    view = tag("div", tag("div", *content), class_="scroll")
    return tag("div", tag("label", "Zoom ", slider), view, class_="zoomable")


def timeline(spans: Sequence[Span], colours: Mapping[str, str]) -> Element:
    """A lane for each thread and device, with nested spans under those that hold them."""
    start = spans[0].start_ns
    whole = max(span.start_ns + span.duration_ns for span in spans) - start
    lanes: defaultdict[str, list[Span]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: -span.duration_ns)[:MAX_SPANS]:
        lanes[span.lane].append(span)
    parts = []
    for lane, members in lanes.items():
        parts += [tag("h3", lane), _lane(members, start, whole, colours)]
    ticks = (tag("span", duration(whole * quarter / 4e9)) for quarter in range(5))
    return _zoomable(tag("div", *ticks, class_="ticks"), *parts)


def _lane(spans: Sequence[Span], start: int, whole: int, colours: Mapping[str, str]) -> Element:
    bars = []
    open_until: list[int] = []  # the ends of the spans that hold the current one
    depth = 1
    for span in sorted(spans, key=lambda span: span.start_ns):
        while open_until and open_until[-1] <= span.start_ns:
            open_until.pop()
        if span.category == "transfer":
            colour = TRANSFER_COLOUR
        else:
            colour = colours.get(span.details.get("backend", ""), NEUTRAL_COLOUR)
        heading = f"{span.name}: {duration(span.duration_ns / 1e9)}"
        title = "\n".join([heading, *span.details.get("operators", ())])
        style = (
            f"left:{_percent(span.start_ns - start, whole)};"
            f"width:{_percent(span.duration_ns, whole)};"
            f"top:{BAR_HEIGHT * len(open_until)}px;background:{colour}"
        )
        bars.append(tag("div", span.name, title=title, style=style))
        open_until.append(span.start_ns + span.duration_ns)
        depth = max(depth, len(open_until))
    return tag("div", *bars, class_="lane", style=f"height:{BAR_HEIGHT * depth}px")


def arena(report: ArenaReport, is_open: bool) -> Element:
    """Offsets upward and steps rightward, with a line at the lower bound."""
    first = min((tensor.first for tensor in report.tensors), default=0)
    steps = max((tensor.last for tensor in report.tensors), default=0) + 1 - first
    blocks = [
        tag(
            "rect",
            tag("title", f"{tensor.name}: {size(tensor.size)} at {tensor.offset:,}"),
            x=_percent(tensor.first - first, steps),
            width=_percent(tensor.last + 1 - tensor.first, steps),
            y=_percent(report.size - tensor.offset - tensor.size, report.size),
            height=_percent(tensor.size, report.size),
        )
        for tensor in report.tensors
    ]
    level = _percent(report.size - report.lower_bound, report.size)
    bound = tag("line", x1=0, x2="100%", y1=level, y2=level, class_="roof", stroke=TRANSFER_COLOUR)
    stage = f" in stage {report.stage}" if report.stage else ""
    title = f"{report.name}{stage}: {size(report.size)}, lower bound {size(report.lower_bound)}"
    drawing = tag("svg", *blocks, bound, class_="arena", width="100%", height=ARENA_HEIGHT)
    return tag("details", tag("summary", title), _zoomable(drawing), open="" if is_open else None)


class _LogAxis:
    """Spreads the whole decades that hold `values` between two coordinates."""

    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        first, last = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1
        self.ticks = [10.0**power for power in range(first, last + 1)]
        self._start = start
        self._decade = (end - start) / (last - first)

    def __call__(self, value: float) -> float:
        return self._start + self._decade * math.log10(value / self.ticks[0])


def roofline(rows: Sequence[ProfileRow], colours: Mapping[str, str]) -> Element:
    """Speed against arithmetic intensity, for rows that have flops, bytes and time."""
    x = _LogAxis([row.flops / row.bytes for row in rows], LEFT, RIGHT)
    y = _LogAxis([row.gflops for row in rows], BOTTOM, TOP)
    parts = _grid(x, y)
    for line, backend in enumerate(dict.fromkeys(row.backend for row in rows), 1):
        own = [row for row in rows if row.backend == backend]
        peak = max(row.gflops for row in own)
        bandwidth = max(row.bytes / row.time_ns for row in own)
        corners = max(x.ticks[0], y.ticks[0] / bandwidth), peak / bandwidth, x.ticks[-1]
        points = " ".join(f"{x(at):.1f},{y(min(peak, at * bandwidth)):.1f}" for at in corners)
        colour = colours.get(backend, NEUTRAL_COLOUR)
        parts.append(tag("polyline", points=points, class_="roof", stroke=colour))
        label = f"{backend}: {peak:.3g} GFLOP/s, {bandwidth:.3g} GB/s"
        parts.append(tag("text", label, x=LEFT + 8, y=TOP + 16 * line, style=f"fill:{colour}"))
    for row in rows:
        about = f"{' '.join(identify(row))}\n{row.gflops:.3g} GFLOP/s, {row.share:.1%} of the time"
        dot = tag(
            "circle",
            tag("title", about),
            fill=colours.get(row.backend, NEUTRAL_COLOUR),
            cx=x(row.flops / row.bytes),
            cy=y(row.gflops),
            r=2.5 + 18 * math.sqrt(row.share),
        )
        parts.append(dot)
    return tag("svg", *parts, class_="roofline", viewBox=f"0 0 {PLOT_WIDTH} {PLOT_HEIGHT}")


def _grid(x: _LogAxis, y: _LogAxis) -> list[Element]:
    parts = [
        tag("text", "FLOP per byte", x=PLOT_WIDTH // 2, y=PLOT_HEIGHT - 6, text_anchor="middle"),
        tag("text", "GFLOP/s", transform=f"translate(14 {BOTTOM / 2 + 30:g}) rotate(-90)"),
    ]
    for tick in x.ticks:
        parts.append(tag("line", x1=x(tick), x2=x(tick), y1=TOP, y2=BOTTOM, class_="grid"))
        parts.append(tag("text", f"{tick:g}", x=x(tick), y=BOTTOM + 16, text_anchor="middle"))
    for tick in y.ticks:
        parts.append(tag("line", x1=LEFT, x2=RIGHT, y1=y(tick), y2=y(tick), class_="grid"))
        parts.append(tag("text", f"{tick:g}", x=LEFT - 6, y=y(tick) + 4, text_anchor="end"))
    return parts
