"""`nnweave profile`."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import click

import nnweave
from nnweave_cli.console import duration, line_width, note, print_json, print_table, printable, size
from nnweave_cli.files import ImageOptions, check_target
from nnweave_cli.inputs import files_argument, inputs_for, paths_of
from nnweave_cli.options import (
    OUTPUT_FILE,
    PAGE_SUFFIXES,
    ModelChoice,
    image_options,
    json_option,
    model_options,
    rate_option,
    seconds_option,
)
from nnweave_cli.profiling import (
    Profile,
    counter_columns,
    figure,
    identify,
    measure,
    relative_spread,
)

MAX_SHOWN_NAME = 32
WIDTH_FOR_KERNELS = 170


@click.command("profile")
@model_options
@files_argument
@image_options
@rate_option
@seconds_option
@click.option(
    "--sort",
    type=click.Choice(["order", "time"]),
    default="order",
    help="List rows as they ran, or slowest first.",
)
@click.option("--trace", type=OUTPUT_FILE, help="Write one run as a Chrome trace, for Perfetto.")
@click.option("--html", type=OUTPUT_FILE, help="Write a page: graph, timeline, memory, roofline.")
@click.option("--save-timings", is_flag=True, help="Store the times for the cost scheduler.")
@json_option
def command(
    model: ModelChoice,
    files: Sequence[str],
    images: ImageOptions,
    rate: int | None,
    seconds: float,
    sort: str,
    trace: Path | None,
    html: Path | None,
    save_timings: bool,
    as_json: bool,
) -> None:
    """Time each operator of MODEL as it really runs, fused or not, on FILEs or made-up inputs."""
    if trace and html and trace.resolve() == html.resolve():
        raise click.UsageError("--trace and --html name the same file")
    with model.load() as session:
        timings = session.config.timings_path if save_timings else None
        for target, suffixes in (trace, [".json", ".trace"]), (html, PAGE_SUFFIXES):
            sources = chain([timings], paths_of(files, session.inputs), model.files())
            check_target(target, sources, suffixes)
        with inputs_for(session.inputs, files, images, rate) as arrays:
            profile = measure(session, arrays, seconds)
        # Files come first, as the reader of the table may close the pipe.
        if trace:
            profile.tracer.save(trace)
        if html:
            from nnweave_cli.page import profile_page

            profile_page(session, profile).save(html)
        if timings:
            profile.profiler.save_timings(timings)
        if sort == "time":
            profile.rows.sort(key=lambda row: -row.time_ns)
        if as_json:
            print_json(
                {
                    "model": model.path,
                    "runs": profile.profiler.runs,
                    "seconds": profile.seconds,
                    "rows": [vars(row) | {"gflops": row.gflops} for row in profile.rows],
                    "counters": session.counters,
                    "lanes": profile.device_lanes(),
                }
            )
        else:
            _print(session, profile)
    for path in filter(None, (trace, html, timings)):
        note(f"Saved {path}")


def _shortened(name: str) -> str:
    """Exporters' names differ most at their ends."""
    return name if len(name) <= MAX_SHOWN_NAME else "…" + name[1 - MAX_SHOWN_NAME :]


def _print(session: nnweave.Session, profile: Profile) -> None:
    counters = counter_columns(session, profile.rows)
    numeric = ["time", "spread", "share", "GFLOP/s", "bytes", *counters.values()]
    shows_kernels = line_width() >= WIDTH_FOR_KERNELS
    table = []
    for row in profile.rows:
        numbers, kinds, name = identify(row)
        repeats = f" ×{figure(row.calls)}" if round(row.calls, 2) != 1 else ""
        cells = [numbers, kinds + repeats, _shortened(name), row.backend]
        if shows_kernels:
            cells += ["" if row.is_transfer else _shortened(row.name), ", ".join(row.outputs[:1])]
        cells += [duration(row.time_ns / 1e9), f"±{relative_spread(row):.0%}", f"{row.share:.1%}"]
        cells += [figure(row.gflops or None), size(row.bytes)]
        cells += [figure(row.counters.get(counter)) for counter in counters]
        table.append(cells)
    textual = ["#", "operator", "name", "backend"] + (["kernel", "result"] if shows_kernels else [])
    print_table(textual + numeric, table, numeric)
    click.echo(f"\n{profile.summary()}")
    for lane in profile.device_lanes():
        busy = duration(lane.busy_ns / 1e9)
        click.echo(f"{printable(lane.name)}  busy {busy}, {lane.share:.0%} of a run")
