"""`nnweave quantize`."""

from collections import defaultdict
from itertools import chain
from pathlib import Path
from typing import Any, get_args

import click

from nnweave_cli.console import note, print_json, print_table
from nnweave_cli.files import ImageOptions
from nnweave_cli.options import ModelChoice, image_options, json_option, model_options, rate_option
from nnweave_quantize.accuracy import read_labels
from nnweave_quantize.commands.common import (
    DATA,
    channels_last_option,
    continuous_option,
    model_output,
    note_saved,
    note_skipped,
    open_model,
    uint8_pixels_option,
)
from nnweave_quantize.data import Dataset, is_minmax
from nnweave_quantize.image_inputs import with_image_inputs
from nnweave_quantize.quantizer import Quantized, quantize
from nnweave_quantize.recipe import SENSITIVE, Fallback
from nnweave_quantize.schemes import SCHEMES
from nnweave_quantize.search import DEFAULT_MIN_SQNR
from nnweave_quantize.statistics import DEFAULT_PERCENTILE, METHODS
from nnweave_quantize.targets import TARGETS
from nnweave_quantize.verdict import Metric

MAX_LISTED = 8
FEW_SAMPLES = 10


@click.command("quantize", context_settings={"show_default": True})
@model_options
@click.argument("data", type=DATA, required=False)
@image_options
@rate_option
@continuous_option
@model_output
@channels_last_option
@uint8_pixels_option
@click.option(
    "--target",
    type=click.Choice(list(TARGETS)),
    help="Where it must run. The last two get integers alone, at the inputs and outputs too.",
)
@click.option(
    "--scheme",
    type=click.Choice(list(SCHEMES)),
    default="int8",
    help="The activations' type; from dynamic on, the weights' alone, which needs no DATA.",
)
@click.option(
    "--method",
    type=click.Choice(METHODS),
    help="How ranges are chosen.  [default: mse; for a minmax.bin, minmax]",
)
@click.option(
    "--percentile",
    default=DEFAULT_PERCENTILE,
    metavar="P",
    help="Of the samples' extremes, for that method.",
)
@click.option(
    "--bias-correction/--no-bias-correction",
    default=True,
    help="Make up for the mean effect of rounding the weights.",
)
@click.option(
    "--recovery/--no-recovery",
    default=True,
    help="Equalise channels, fit ranges to their readers, and round weights by their effect.",
)
@click.option("--integer-io", is_flag=True, help="Quantize the inputs and outputs too.")
@click.option(
    "--keep-float",
    metavar="LAYER",
    multiple=True,
    help="A layer's index, name or kind; * is wild. Repeat for more.",
)
@click.option(
    "--keep-int16", metavar="LAYER", multiple=True, help="The same, for 16-bit activations."
)
@click.option(
    "--fallback",
    type=click.Choice(get_args(Fallback)),
    default="float",
    help="What layers are raised to, to keep the limits.",
)
@click.option(
    "--min-sqnr",
    type=click.FloatRange(0),
    metavar="DB",
    help=f"The least SQNR; 0 accepts any.  [default: {DEFAULT_MIN_SQNR:g}; with --max-drop, 0]",
)
@click.option(
    "--max-drop",
    type=click.FloatRange(0),
    metavar="POINTS",
    help="The greatest loss by --metric.",
)
@click.option(
    "--metric",
    type=click.Choice(get_args(Metric)),
    default="top1",
    help="For --max-drop: accuracy or agreement on classes, or the outputs' error in percent.",
)
@click.option("--validation", type=DATA, help="Samples to measure on, in place of a fifth of DATA.")
@click.option(
    "--labels",
    metavar="KEY|FILE",
    help="Class numbers: an array of the samples' .npz, an .npy or a text file.",
)
@json_option
def command(
    model: ModelChoice,
    data: Path | None,
    images: ImageOptions,
    rate: int | None,
    continuous: bool,
    output: Path,
    channels_last: bool,
    uint8_pixels: bool,
    validation: Path | None,
    labels: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Calibrate MODEL on DATA and write it quantized, if it keeps its answers.

    DATA is an .npy or .npz whose first axis counts samples, a folder of arrays, images or audio, or
    a minmax.bin. Inputs and outputs stay float unless --integer-io is given.
    """
    if options["percentile"] != DEFAULT_PERCENTILE and options["method"] != "percentile":
        raise click.UsageError("--percentile needs --method percentile")
    samples, held_out = (
        Dataset(path, images=images, rate=rate, continuous=continuous) if path else None
        for path in (data, validation)
    )
    datasets = list(filter(None, (samples, held_out)))
    source = open_model(model)
    others = [Path(labels)] if labels else []
    source.check_target(output, chain(others, *(dataset.files() for dataset in datasets)))
    target = TARGETS.get(options["target"])
    if target:
        target.check_path(output)
    if not (target and target.is_embedded):  # that has its own check, on fixed shapes
        source.check_writable(output)
    pixels = uint8_pixels and images
    with_image_inputs(
        source.in_float, source.runtime.evaluate, channels_last, pixels
    )  # fails early
    result = quantize(
        source,
        data if is_minmax(data) else samples,
        validation=held_out,
        labels=read_labels(labels, held_out or samples) if labels else None,
        **options,
    )
    result.save(output, channels_last=channels_last, uint8_pixels=pixels)
    for dataset in datasets:
        note_skipped(dataset)
    if is_minmax(data) and options["bias_correction"]:
        note("Biases are not corrected, as a minmax.bin holds no means")
    note_saved(output)
    if as_json:
        keys = ["samples", "verdict", "integer_layers", "float_layers", "raised_layers"]
        keys += "multiply_adds", "drop", "accuracy"
        skipped = sum(dataset.skipped for dataset in datasets)
        print_json({key: getattr(result, key) for key in keys} | {"skipped": skipped})
    else:
        _print(result, options["scheme"])


def _print(result: Quantized, scheme: str) -> None:
    calibrated = f", calibrated on {result.samples:,} sample(s)" if result.samples else ""
    click.echo(f"Quantized {result.integer_layers} layer(s) as {scheme}{calibrated}")
    if result.multiply_adds.keys() - {scheme}:
        shares = (f"{share:.1f}% {each}" for each, share in result.multiply_adds.items())
        click.echo(f"Its multiply-adds are {', '.join(shares)}")
    click.echo(f"It has {result.verdict}" if result.verdict else "It is not measured")
    if not result.verdict or result.verdict.source == "made-up":
        note("Give samples with --validation, to know and limit its error")
    elif result.verdict.samples < FEW_SAMPLES:
        note("On so few samples that may be off by several dB; give 100 or more as DATA")
    if result.drop is not None:
        start = "" if result.accuracy is None else f", from an accuracy of {result.accuracy:.2f}%"
        click.echo(f"The drop is {result.drop:.2f} points{start}")
    if result.raised_layers:
        print_table(["raised", "to"], result.raised_layers.items())
    by_reason = defaultdict(list)
    for name, reason in result.float_layers.items():
        by_reason[reason].append(name)
    rows = [
        (name, reason)
        for reason, names in by_reason.items()
        if reason != SENSITIVE
        for name in (
            names if len(names) <= MAX_LISTED else [f"{names[0]} and {len(names) - 1} more"]
        )
    ]
    if rows:
        print_table(["still in float", "why"], rows)
