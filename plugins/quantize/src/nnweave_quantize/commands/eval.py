"""`nnweave eval`."""

from pathlib import Path

import click

from nnweave_cli.console import print_json, print_table
from nnweave_cli.files import ImageOptions, read_lines
from nnweave_cli.options import ModelChoice, image_options, json_option, model_options, rate_option
from nnweave_quantize.accuracy import evaluate, read_labels
from nnweave_quantize.commands.common import DATA, continuous_option, note_skipped, open_model
from nnweave_quantize.data import Dataset

WORST_CLASSES = 5


@click.command("eval")
@model_options
@click.argument("data", type=DATA)
@image_options
@rate_option
@continuous_option
@click.option(
    "--labels",
    metavar="KEY|FILE",
    help="Each sample's class number: an array of DATA's .npz, an .npy or a text file.",
)
@click.option(
    "--classes",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Class names, one a line, in place of the model's own.",
)
@click.option("--tensor", metavar="NAME", help="The scores.  [default: the first output]")
@json_option
def command(
    model: ModelChoice,
    data: Path,
    images: ImageOptions,
    rate: int | None,
    continuous: bool,
    labels: str | None,
    classes: Path | None,
    tensor: str | None,
    as_json: bool,
) -> None:
    """Measure MODEL's top-1 and top-5 accuracy on DATA, and list the classes it does worst on.

    DATA is an .npz with an array called labels, label or y; a folder with a folder for each class;
    or any samples, with --labels.
    """
    dataset = Dataset(data, images=images, rate=rate, continuous=continuous)
    result = evaluate(
        open_model(model),
        dataset,
        read_labels(labels, dataset) if labels else None,
        classes=read_lines(classes) if classes else (),
        tensor=tensor,
    )
    note_skipped(dataset)
    if as_json:
        print_json(vars(result) | {"skipped": dataset.skipped})
        return
    click.echo(
        f"top-1 {result.top1:.2f}%  top-5 {result.top5:.2f}%  of {result.samples:,} sample(s)"
    )
    missed = sorted((each for each in result.classes if each.top1 < 100), key=lambda c: c.top1)
    if rows := [
        (f"{each.index} {each.name}".rstrip(), f"{each.samples:,.6g}", f"{each.top1:.1f}%")
        for each in missed[:WORST_CLASSES]
    ]:
        click.echo()
        print_table(["worst classes", "samples", "top-1"], rows, ["samples", "top-1"])
