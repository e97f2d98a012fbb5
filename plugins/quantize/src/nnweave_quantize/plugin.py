"""Offers the subcommands, each imported only when it is used."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any

from nnweave import Command, hookimpl

SUMMARIES = {
    "calibrate": "Record the range of each tensor over a data set.",
    "quantize": "Write a float model as integers, to .tflite, .circle or .onnx.",
    "compare": "Find the layer where two models, or two backends, part ways.",
    "eval": "Measure a classifier's top-1 and top-5 accuracy on labelled samples.",
    "convert": "Write a model with the types that it has, to .tflite, .circle or .onnx.",
}


def _command(name: str) -> Any:
    return import_module(f"nnweave_quantize.commands.{name}").command


@hookimpl
def nnweave_commands() -> Sequence[Command]:
    return [Command(name, summary, partial(_command, name)) for name, summary in SUMMARIES.items()]
