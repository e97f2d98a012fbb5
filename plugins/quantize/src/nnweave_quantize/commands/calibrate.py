"""`nnweave calibrate`."""

from pathlib import Path

import click

from nnweave_builtin.observers import MinMaxFile
from nnweave_cli.console import print_json
from nnweave_cli.files import ImageOptions
from nnweave_cli.options import (
    OUTPUT_FILE,
    ModelChoice,
    image_options,
    json_option,
    model_options,
    rate_option,
)
from nnweave_quantize.commands.common import (
    DATA,
    continuous_option,
    note_saved,
    note_skipped,
    open_model,
)
from nnweave_quantize.data import Dataset
from nnweave_quantize.recording import record_minmax


@click.command("calibrate")
@model_options
@click.argument("data", type=DATA)
@image_options
@rate_option
@continuous_option
@click.option(
    "-o",
    "--output",
    type=OUTPUT_FILE,
    default="minmax.bin",
    show_default=True,
    help="The file to write.",
)
@click.option("--append", is_flag=True, help="Add to the file's runs, which must be of this model.")
@json_option
def command(
    model: ModelChoice,
    data: Path,
    images: ImageOptions,
    rate: int | None,
    continuous: bool,
    output: Path,
    append: bool,
    as_json: bool,
) -> None:
    """Run MODEL on DATA and write each tensor's range in each run to a minmax.bin.

    DATA is an .npy or .npz whose first axis counts samples, or a folder of arrays, images or audio.
    `quantize` takes the file in place of DATA. An earlier one is kept under another name, such as
    minmax.1.bin. With --append, several processes may add to one file at once.
    """
    dataset = Dataset(data, images=images, rate=rate, continuous=continuous)
    recorder = record_minmax(open_model(model), dataset, output, append=append)
    ranges, total = recorder.ranges(), sum(1 for _ in MinMaxFile(output))
    note_skipped(dataset)
    note_saved(output)
    if as_json:
        counts = {"samples": recorder.runs, "skipped": dataset.skipped, "runs_in_file": total}
        print_json(counts | {"ranges": ranges, "not_finite": sorted(recorder.not_finite)})
    else:
        click.echo(
            f"Recorded {len(ranges)} tensors over {recorder.runs:,} sample(s); "
            f"the file now holds {total:,} run(s)"
        )
