"""`nnweave compare`."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import click

import nnweave
from nnweave.errors import ModelError
from nnweave_cli.console import note, print_json, printable
from nnweave_cli.files import ImageOptions, holds_input
from nnweave_cli.inputs import inputs_for
from nnweave_cli.options import (
    OUTPUT_FILE,
    PAGE_SUFFIXES,
    ModelChoice,
    backend_names,
    image_options,
    json_option,
    model_options,
    rate_option,
)
from nnweave_quantize import report
from nnweave_quantize.commands.common import DATA, continuous_option, note_skipped, open_model
from nnweave_quantize.comparison import EXACT_DB, RANKING_RUNS, ROUNDED_DB, compare
from nnweave_quantize.data import Dataset


@click.command("compare")
@model_options
@click.argument("other", required=False)
@click.argument("data", type=DATA, required=False)
@image_options
@rate_option
@continuous_option
@click.option(
    "--against",
    metavar="A,B",
    callback=backend_names,
    help="The reference's backends.  [default: builtin, or with OTHER the same as it]",
)
@click.option(
    "--threshold",
    type=float,
    metavar="DB",
    help="The own SQNR under which a layer diverges.  "
    f"[default: {ROUNDED_DB:g} across quantization, else {EXACT_DB:g}]",
)
@click.option(
    "--sort",
    type=click.Choice(["harm", "own", "accumulated", "order"]),
    default="harm",
    help="List layers worst first, or as they run.  [default: harm]",
)
@click.option(
    "--ranking-samples",
    type=click.IntRange(0),
    metavar="N",
    help=f"Measure harm on the first N samples.  [default: as many as take {RANKING_RUNS:,} runs]",
)
@click.option("--html", type=OUTPUT_FILE, help="Write a page: errors, ranges by channel, profile.")
@json_option
def command(
    model: ModelChoice,
    other: str | None,
    data: Path | None,
    images: ImageOptions,
    rate: int | None,
    continuous: bool,
    against: list[str] | None,
    threshold: float | None,
    sort: str,
    ranking_samples: int | None,
    html: Path | None,
    as_json: bool,
) -> None:
    """Measure each layer of OTHER against MODEL, or of MODEL on --backends against builtin.

    Layers are ranked by the harm that their own errors do to the outputs, and "recovered" is how
    far the outputs get without the errors of a layer and those above it. Without DATA the input is
    made up.
    """
    if other and not data and _is_data(Path(other)):
        data, other = Path(other), None
    tested = open_model(replace(model, path=other or model.path))
    if against or not other:
        plain = {"backends": against or ["builtin"], "precision": "full"}
        model = replace(model, options={**model.options, **plain})
    reference = open_model(model)
    dataset = Dataset(data, images=images, rate=rate, continuous=continuous) if data else None
    if html:
        reference.check_target(html, dataset.files() if dataset else (), PAGE_SUFFIXES)
        tested.check_target(html)
    measure = partial(compare, threshold=threshold, ranking_samples=ranking_samples)
    if dataset:
        result = measure(reference, tested, dataset)
        note_skipped(dataset)
    else:
        with inputs_for(reference.inputs, (), images) as arrays:
            dataset = Dataset([tuple(arrays)])
            result = measure(reference, tested, dataset)
    if html:  # first, as the reader of the table may close the pipe
        report.page(result, reference, tested, dataset).save(html)
        note(f"Saved {html}")
    layers = result.layers if sort == "order" else result.ranked(sort == "accumulated")
    if sort == "own":
        layers = sorted(layers, key=lambda layer: layer.own_sqnr)
    if as_json:
        keys = "samples", "ranking_samples", "output_sqnr", "first_divergence"
        print_json({key: getattr(result, key) for key in keys} | {"layers": layers})
    else:
        report.print_layers(layers)
        click.echo("\n" + printable(report.verdict(result)))


def _is_data(path: Path) -> bool:
    """Whether the second of two arguments is DATA rather than OTHER."""
    if not path.is_dir():
        return path.is_file() and holds_input(path)
    try:
        nnweave.Runtime().open(path)
    except ModelError:
        return True
    return False
