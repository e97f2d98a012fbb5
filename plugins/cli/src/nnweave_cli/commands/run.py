"""`nnweave run`."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import click

from nnweave.errors import InputError
from nnweave_cli.console import note, print_json, printable
from nnweave_cli.files import ImageOptions, check_target, read_lines, save_arrays
from nnweave_cli.inputs import files_argument, inputs_for, paths_of
from nnweave_cli.options import OUTPUT_FILE, ModelChoice, image_options, json_option, model_options
from nnweave_cli.summary import as_text, summarize


@click.command("run")
@model_options
@files_argument
@image_options
@click.option("-o", "--output", type=OUTPUT_FILE, help="Save the outputs as .npz, or one as .npy.")
@click.option(
    "--tensor",
    "tensors",
    metavar="NAME",
    multiple=True,
    help="Give this tensor of the file in place of the outputs. Repeat for more.",
)
@click.option("--top", type=click.IntRange(0), default=5, metavar="N", help="Classes to list.")
@click.option(
    "--labels",
    "labels_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Class names, one a line, in place of the model's own.",
)
@json_option
def command(
    model: ModelChoice,
    files: Sequence[str],
    images: ImageOptions,
    output: Path | None,
    tensors: Sequence[str],
    top: int,
    labels_file: Path | None,
    as_json: bool,
) -> None:
    """Run MODEL on .npy, .npz, raw .bin, image or WAV files, and summarise its outputs.

    Give one file for each input, in order or as NAME=FILE, or one .npz that holds them all. An
    image is resized to its input; for a float input, say how to scale it.
    """
    labels = read_lines(labels_file) if labels_file else []
    with model.load(outputs=list(tensors) or None) as session:
        check_target(output, chain([labels_file], paths_of(files, session.inputs), model.files()))
        with inputs_for(session.inputs, files, images) as arrays:
            results = session.run(*arrays)
    summaries = list(summarize(session.outputs, results, top, labels))
    classes = [entry for summary in summaries for entry in summary.get("top", ())]
    if labels and top and not any("label" in entry for entry in classes):
        shapes = ", ".join(str(summary["shape"]) for summary in summaries)
        raise InputError(
            f"{labels_file}: it names {len(labels)} classes, but the outputs are {shapes}"
        )
    if output:
        save_arrays(output, results)
        note(f"Saved {output}")
    if as_json:
        print_json({"outputs": summaries})
        return
    for summary in summaries:
        click.echo("\n".join(map(printable, as_text(summary))))
