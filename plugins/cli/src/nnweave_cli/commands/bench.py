"""`nnweave bench`."""

from collections.abc import Sequence
from time import perf_counter

import click
import numpy as np

import nnweave
from nnweave.ir import Array
from nnweave_cli.console import duration, print_json
from nnweave_cli.files import ImageOptions
from nnweave_cli.inputs import files_argument, inputs_for
from nnweave_cli.options import (
    ModelChoice,
    image_options,
    json_option,
    model_options,
    rate_option,
    seconds_option,
)

MIN_RUNS = 5
WARM_UP_SHARE = 0.1


@click.command("bench")
@model_options
@files_argument
@image_options
@rate_option
@seconds_option
@click.option("--runs", type=click.IntRange(1), metavar="N", help="Time this many runs instead.")
@json_option
def command(
    model: ModelChoice,
    files: Sequence[str],
    images: ImageOptions,
    rate: int | None,
    seconds: float,
    runs: int | None,
    as_json: bool,
) -> None:
    """Time MODEL from NumPy arrays in to NumPy arrays out, on FILEs or on made-up inputs."""
    if runs:
        seconds = 0
    start = perf_counter()
    session = model.load()
    load = perf_counter() - start
    with session, inputs_for(session.inputs, files, images, rate) as arrays:
        (first,) = _times(session, arrays, runs=1)
        _times(session, arrays, runs=1, seconds=seconds * WARM_UP_SHARE)
        times = _times(session, arrays, runs or MIN_RUNS, seconds)
        shapes = {spec.name: a.shape for spec, a in zip(session.inputs, arrays, strict=True)}
    best, median, p90, p99 = np.percentile(times, [0, 50, 90, 99])
    if as_json:
        figures = {"min": best, "median": median, "p90": p90, "p99": p99, "mean": np.mean(times)}
        figures |= {"load": load, "first_run": first}
        print_json({"model": model.path, "shapes": shapes, "runs": len(times), "seconds": figures})
        return
    click.echo(
        f"load       {duration(load)}\n"
        f"first run  {duration(first)}\n"
        f"median     {duration(median)}  ({1 / median:,.1f} runs a second)\n"
        f"spread     min {duration(best)}, p90 {duration(p90)}, p99 {duration(p99)}, "
        f"over {len(times):,} runs"
    )


def _times(
    session: nnweave.Session, arrays: Sequence[Array], runs: int, seconds: float = 0
) -> list[float]:
    """The seconds that each run took, for at least so many runs and at least so long."""
    times: list[float] = []
    deadline = perf_counter() + seconds
    while len(times) < runs or perf_counter() < deadline:
        start = perf_counter()
        session.run(*arrays)
        times.append(perf_counter() - start)
    return times
