"""What the subcommands share."""

from pathlib import Path

import click

from nnweave_cli.console import note, size
from nnweave_cli.options import OUTPUT_FILE, ModelChoice
from nnweave_quantize.data import Dataset
from nnweave_quantize.models import Model

DATA = click.Path(exists=True, path_type=Path)

model_output = click.option(
    "-o",
    "--output",
    type=OUTPUT_FILE,
    required=True,
    help="The .tflite, .circle or .onnx to write.",
)
channels_last_option = click.option(
    "--channels-last", is_flag=True, help="Take images as [batch, height, width, channels]."
)
uint8_pixels_option = click.option(
    "--uint8-pixels",
    is_flag=True,
    help="Take images as bytes, and scale them in the model as --range, --mean and --std say.",
)
continuous_option = click.option(
    "--continuous", is_flag=True, help="Keep a model's state from one sample to the next."
)


def open_model(choice: ModelChoice) -> Model:
    return Model(choice.path, **choice.load_options())


def note_skipped(data: Dataset) -> None:
    if data.skipped:
        note(f"Skipped {data.describe_skipped()}, in {data.name}")


def note_saved(path: Path) -> None:
    note(f"Saved {path} ({size(path.stat().st_size)})")
