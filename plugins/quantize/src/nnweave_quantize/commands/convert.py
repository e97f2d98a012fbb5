"""`nnweave convert`."""

import json
from pathlib import Path

import click

from nnweave_cli.files import ImageOptions
from nnweave_cli.options import ModelChoice, image_options, model_options
from nnweave_quantize.commands.common import (
    channels_last_option,
    model_output,
    note_saved,
    open_model,
    uint8_pixels_option,
)
from nnweave_quantize.conversion import convert


@click.command("convert")
@model_options
@model_output
@channels_last_option
@uint8_pixels_option
@image_options
@click.option(
    "--constant",
    metavar="NAME=VALUE",
    multiple=True,
    help="Put a number or a JSON array in place of an input, such as sr=16000. Repeat for more.",
)
def command(
    model: ModelChoice,
    output: Path,
    channels_last: bool,
    uint8_pixels: bool,
    images: ImageOptions,
    constant: tuple[str, ...],
) -> None:
    """Write MODEL as .tflite, .circle or .onnx, with the types that it has.

    Metadata and signatures are kept where the format has them; --signature writes that one alone.
    In .tflite and .circle only the batch may stay dynamic; fix other dimensions with --shape.
    """
    if model.options.get("float_io"):
        raise click.UsageError("--float-io changes how a model is run, not what is written")
    if images != ImageOptions() and not uint8_pixels:
        raise click.UsageError("the options for images need --uint8-pixels")
    try:
        pairs = (text.rsplit("=", 1) for text in constant)
        constants = {name: json.loads(value) for name, value in pairs}
    except ValueError:
        raise click.UsageError("--constant takes NAME=VALUE, such as sr=16000") from None
    pixels = uint8_pixels and images
    convert(
        open_model(model),
        output,
        channels_last=channels_last,
        uint8_pixels=pixels,
        constants=constants,
    )
    note_saved(output)
