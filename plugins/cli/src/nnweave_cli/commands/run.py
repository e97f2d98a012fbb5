"""`nnweave run`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from nnweave import Session, TensorSpec
from nnweave.errors import InputError
from nnweave_cli.console import note, print_json, printable
from nnweave_cli.files import ImageOptions, read_lines
from nnweave_cli.files.fitting import at_rate
from nnweave_cli.files.outputs import OutputFile
from nnweave_cli.files.runs import plan_runs
from nnweave_cli.inputs import files_argument, inputs_for, paths_of
from nnweave_cli.options import (
    OUTPUT_FILE,
    ModelChoice,
    image_options,
    json_option,
    model_options,
    rate_option,
    two_ends,
)
from nnweave_cli.summary import as_text, summarize


@click.command("run")
@model_options
@files_argument
@image_options
@rate_option
@click.option(
    "-o",
    "--output",
    type=OUTPUT_FILE,
    help="Save the outputs as .npz or .json, or one as .npy, .bin, .csv, an image or audio.",
)
@click.option(
    "--output-range",
    metavar="LOW,HIGH",
    callback=two_ends,
    help="The values that are black and white in a saved image.  [default: by the values]",
)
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
    rate: int | None,
    output: Path | None,
    output_range: tuple[float, ...] | None,
    tensors: Sequence[str],
    top: int,
    labels_file: Path | None,
    as_json: bool,
) -> None:
    """Run MODEL on .npy, .npz, raw .bin, image or audio files, and summarise its outputs.

    Give one file for each input, in order or as NAME=FILE, or one .npz that holds them all. An
    image is resized to its input; for a float input, say how to scale it. One FILE may be a
    folder, to run each file in it: -o then needs {name}, as in masks/{name}.png.
    """
    labels = read_lines(labels_file) if labels_file else []
    reports = []
    with model.load(outputs=list(tensors) or None) as session:
        runs = plan_runs(files, session.inputs, output)
        sources = [labels_file, *paths_of(files, session.inputs)]
        if any(run.target and os.path.lexists(run.target) for run in runs):
            sources += model.files()  # listing those reads the whole model again
        for run in runs:
            run.check_target(sources)
        specs = _with_rates(session, rate)
        if output:
            OutputFile(output, specs, output_range).check()
        for run in runs:
            session.reset()
            with inputs_for(session.inputs, run.files, images, rate) as arrays, run.naming():
                results = session.run(*arrays)
            summaries = list(summarize(session.outputs, results, top, labels))
            if labels and top:
                _check_labelled(summaries, labels_file, len(labels))
            if run.target:
                remark = OutputFile(run.target, specs, output_range).save(results)
                note(f"Saved {run.target} {remark}".rstrip())
            if as_json:
                reports.append({"file": run.member, "outputs": summaries})
                continue
            lines = [line for summary in summaries for line in as_text(summary)]
            if run.member:
                lines = [str(run.member), *(f"  {line}" for line in lines)]
            click.echo("\n".join(map(printable, lines)))
    if as_json:
        print_json({"files": reports} if runs[0].member else {"outputs": summaries})


def _check_labelled(summaries: Sequence[dict[str, Any]], path: Path | None, count: int) -> None:
    if not any("label" in entry for summary in summaries for entry in summary.get("top", ())):
        shapes = ", ".join(str(summary["shape"]) for summary in summaries)
        raise InputError(f"{path}: it names {count} classes, but the outputs are {shapes}")


def _with_rates(session: Session, rate: int | None) -> list[TensorSpec]:
    """An output that names no sample rate has that of the input."""
    fed = next(filter(None, (spec.sample_rate for spec in at_rate(session.inputs, rate))), rate)
    return [replace(spec, sample_rate=spec.sample_rate or fed) for spec in session.outputs]
