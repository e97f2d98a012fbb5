"""`nnweave trix`."""

from collections.abc import Sequence
from pathlib import Path

import click

import nnweave
from nnweave.config import backend_options
from nnweave.files import write_atomically
from nnweave.importing import naming
from nnweave_cli.console import note, print_json, print_table, size
from nnweave_cli.files import check_target
from nnweave_cli.options import OUTPUT_FILE, ModelChoice, json_option, model_options
from nnweave_trix.compiler import compile_model
from nnweave_trix.program import read_header_from


@click.group("trix")
def command() -> None:
    """Compile and inspect programs for the trix NPU. The format is nnweave's own, not .tvn."""


@command.command("compile")
@model_options
@click.option("-o", "--output", type=OUTPUT_FILE, required=True, help="The .trix file to write.")
@click.option(
    "--tensor",
    "tensors",
    metavar="NAME",
    multiple=True,
    help="End the program at this tensor, not at the model's outputs. Repeat for more.",
)
def compile_(model: ModelChoice, output: Path, tensors: Sequence[str]) -> None:
    """Compile MODEL to one program, for the device that --option trix.KEY=VALUE describes."""
    if model.options.get("float_io"):
        raise click.UsageError("a program takes and gives integers: use --float-io when running it")
    check_target(output, model.files(), [".trix"])
    config = nnweave.RuntimeConfig(backend_options=model.options.get("backend_options"))
    runtime = nnweave.Runtime(config)
    device = backend_options(config, runtime.backends["trix"])
    imported = runtime.import_graph(
        model.path,
        outputs=tensors or None,
        signature=model.options.get("signature"),
        shapes=model.shapes(),
        standalone=True,
    )
    with naming(model.path):
        program = compile_model(imported, device)
    write_atomically(output, program)
    note(f"Saved {output} ({size(len(program))})")


@command.command("inspect")
@click.argument("program", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@json_option
def inspect(program: Path, as_json: bool) -> None:
    """Show the header of PROGRAM, without reading the rest."""
    with naming(str(program)):
        header = read_header_from(program)
    if as_json:
        print_json(header.model_dump())
        return
    sides = {"input": header.inputs, "output": header.outputs}
    rows = [
        [side, p.name, f"{p.dtype}{list(p.shape)}", p.layout, f"{p.scale:.6g}", str(p.zero_point)]
        for side, ports in sides.items()
        for p in ports
    ]
    titles = ["", "name", "type", "layout", "scale", "zero point"]
    print_table(titles, rows, titles[-2:])
    sizes = {"code": header.code_bytes, "weights": header.weight_bytes, "DRAM": header.dram_bytes}
    click.echo("\n" + ", ".join(f"{name} {size(count)}" for name, count in sizes.items()))
