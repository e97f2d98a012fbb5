"""The page of `nnweave profile --html`."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from pathlib import PurePath
from xml.etree.ElementTree import Element

import nnweave
from nnweave.ir import Origin
from nnweave.partitioning.explanation import OperatorPlacement
from nnweave_builtin.observers import ProfileRow
from nnweave_cli.console import duration, size
from nnweave_cli.page import charts
from nnweave_cli.page.document import Cell, Figure, Page, table, tag
from nnweave_cli.page.graph import anchor, graph_view
from nnweave_cli.profiling import (
    Profile,
    counter_columns,
    figure,
    identify,
    number,
    relative_spread,
)

PALETTE = ("#2a6fb0", "#b8560f", "#1a7f5a", "#8250df", "#bf3989", "#7d6608")
MAX_LINKS = 12


def profile_page(session: nnweave.Session, profile: Profile) -> Page:
    explanation, rows = session.explain(), profile.rows
    operators = explanation.operators
    colours = dict(zip(session.backends, cycle(PALETTE)))
    remarks = profile.summary(), f"Up to {session.config.threads} thread(s).", *explanation.notes
    page = Page(PurePath(session.name).name, " ".join(remarks))
    page.add(
        "Graph",
        f"The {sum(bool(operator.backends) for operator in operators):,} operators that run. "
        "A dot's colour is its backend, and its size is its time.",
        graph_view(operators, rows, colours),
    )
    if any(operator.declined for operator in operators):
        page.add("Fallbacks", "Why a backend passed operators on.", _fallbacks(operators))
    page.add(
        "Kernels",
        "What really runs, slowest first. A fused kernel has the name, types and shapes of its "
        "main operator, with channels last. Times are medians, and about eight runs in ten lie "
        "within the spread.",
        _kernels(session, rows),
    )
    page.add(
        "Timeline",
        "One run, with a lane for each thread and device. Point at a bar for its operators.",
        charts.timeline(profile.tracer.spans(), colours),
    )
    arenas = sorted(session.memory_plan(), key=lambda arena: -arena.size)
    detailed = max(arenas, key=lambda arena: len(arena.tensors), default=None)
    page.add(
        "Memory",
        "The arenas, largest first. "
        "A block is a tensor, with its lifetime across and its place in the arena upward; blocks "
        "overlap where a step works in place. The dashed line is the most that is live at once.",
        *(charts.arena(arena, arena is detailed) for arena in arenas),
    )
    if computing := [row for row in rows if row.flops and row.bytes and row.time_ns]:
        page.add(
            "Roofline",
            "Each backend's roof is the best speed and bandwidth that any of its kernels reached "
            "here, not the machine's peak. A large dot far below its roof is worth a look.",
            charts.roofline(computing, colours),
        )
    return page


def _fallbacks(operators: Sequence[OperatorPlacement]) -> Element:
    groups: defaultdict[tuple[str, str], list[Origin]] = defaultdict(list)
    for operator in operators:
        for refusal in operator.declined.items():
            groups[refusal].append(operator.origin)
    rows: list[list[Cell]] = []
    for (backend, reason), origins in sorted(groups.items(), key=lambda item: -len(item[1])):
        links = [tag("a", number(o), href=f"#{anchor(o)}") for o in origins[:MAX_LINKS]]
        listed = tag("span", *links, "…" * (len(origins) > MAX_LINKS), class_="links")
        rows.append(
            [backend, tag("span", reason), Figure(len(origins), f"{len(origins):,}"), listed]
        )
    return table(["backend", "reason", "count", "operators"], rows)


def _types(row: ProfileRow) -> Element:
    """The first operands and the result, with all of them for whoever points at it."""
    whole = f"{', '.join(row.inputs)} → {', '.join(row.outputs)}"
    lines = [*row.inputs[:2], *(f"→ {output}" for output in row.outputs[:1])]
    return tag("small", "\n".join(lines), title=whole, class_="lines")


def _kernels(session: nnweave.Session, rows: Sequence[ProfileRow]) -> Element:
    counters = counter_columns(session, rows)
    most = max((row.share for row in rows), default=0) or 1

    def cells(row: ProfileRow) -> list[Cell]:
        counts = [row.counters.get(name) for name in counters]
        return [
            *identify(row),
            _types(row),
            row.backend,
            row.name,
            Figure(row.time_ns, duration(row.time_ns / 1e9)),
            Figure(relative_spread(row), f"±{relative_spread(row):.0%}"),
            Figure(row.share, f"{row.share:.1%}", row.share / most),
            Figure(row.gflops, figure(row.gflops or None)),
            Figure(row.bytes, size(row.bytes)),
            *(Figure(count or 0, figure(count)) for count in counts),
        ]

    header = ["#", "operator", "name", "types and shapes", "backend", "kernel"]
    header += ["time", "spread", "share", "GFLOP/s", "bytes"]
    slowest_first = sorted(rows, key=lambda row: -row.time_ns)
    return table([*header, *counters.values()], map(cells, slowest_first))
