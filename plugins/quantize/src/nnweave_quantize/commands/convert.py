"""`nnweave convert`."""

from pathlib import Path

import click

from nnweave_cli.options import ModelChoice, model_options
from nnweave_quantize.commands.common import model_output, note_saved, open_model
from nnweave_quantize.models import convert


@click.command("convert")
@model_options
@model_output
def command(model: ModelChoice, output: Path) -> None:
    """Write MODEL as .tflite or .circle, with the types and the inputs' layout that it has.

    Metadata and signatures are kept; --signature writes that one alone.
    The batch may stay dynamic; fix other dynamic dimensions with --shape.
    """
    if model.options.get("float_io"):
        raise click.UsageError("--float-io changes how a model is run, not what is written")
    convert(open_model(model), output)
    note_saved(output)
