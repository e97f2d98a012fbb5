"""`nnweave export`. Only the command line imports this, so the backend does not depend on it."""

import json
from pathlib import Path
from typing import Any, Literal

import click

from nnweave.backend import Precision
from nnweave_cli.console import note, printable, size
from nnweave_cli.files import check_target
from nnweave_cli.options import ModelChoice, graph_options, precision_option
from nnweave_cpu.export.exporter import export

_FILE_SUFFIXES = ".o", ".obj", ".h", ".c", ".a", ".lib", ".so", ".dll", ".dylib", ".wasm", ".zip"


def _constants(
    _context: click.Context, _option: click.Parameter, texts: list[str]
) -> dict[str, Any]:
    settings = [text.rsplit("=", 1) for text in texts]
    try:
        return {name: json.loads(value) for name, value in settings}
    except ValueError:
        raise click.BadParameter("expected a setting such as sr=16000 or size=[64,48]") from None


@click.command("export")
@graph_options
@click.option(
    "--target", metavar="TRIPLE", help="Such as aarch64-linux-gnu. Default: this machine."
)
@click.option(
    "--cpu", metavar="NAME", help="Such as cortex-a76 or x86-64-v3. Default: any of them."
)
@click.option("--name", metavar="NAME", help="Of the files and functions. Default: the model's.")
@click.option(
    "--until",
    "outputs",
    metavar="TENSOR",
    multiple=True,
    help="End at this tensor. Repeat for more.",
)
@click.option(
    "--constant",
    "constants",
    metavar="INPUT=VALUE",
    multiple=True,
    callback=_constants,
    help="Build an input's value in, such as sr=16000. Repeat for more.",
)
@click.option(
    "--winograd/--no-winograd",
    default=True,
    help="Whether float convolutions may use Winograd's algorithm. Default: they may.",
)
@click.option(
    "--optimize",
    type=click.Choice(["speed", "size"]),
    help="With size, the least flash and RAM. Default: size on a microcontroller, else speed.",
)
@precision_option
@click.option(
    "-o",
    "--output",
    "folder",
    metavar="DIR",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder to write to.",
)
def command(
    model: ModelChoice,
    target: str | None,
    cpu: str | None,
    name: str | None,
    outputs: tuple[str, ...],
    constants: dict[str, Any],
    winograd: bool,
    optimize: Literal["speed", "size"] | None,
    precision: Precision | None,
    folder: Path,
) -> None:
    """Compile MODEL to NAME.o and NAME.h, with an example main.c, for a device with no Python."""
    if folder.suffix.lower() in _FILE_SUFFIXES and not folder.is_dir():
        raise click.UsageError(f"-o names a folder for the files, not a {folder.suffix} file")
    exported = export(
        model.path,
        target=target,
        cpu=cpu,
        name=name,
        shapes=model.shapes(),
        constants=constants,
        outputs=outputs or None,
        winograd=winograd,
        optimize=optimize,
        precision=precision,
        **model.options,
    )
    interface = exported.interface
    if folder.is_dir():
        check_target(folder / f"{interface.name}.o", model.files())
    written = exported.save(folder)
    click.echo(f"Compiled for {interface.target.triple} ({interface.target.isa.name})")
    for port in interface.ports:
        click.echo(printable(f"  {port.variable}: {port.spec}"))
    click.echo(f"  arena: {interface.arena_bytes:,} bytes")
    if footprint := exported.footprint:
        click.echo(f"  flash: {footprint.flash_bytes:,} bytes")
        click.echo(f"  stack: {footprint.stack_bytes:,} bytes")
    for path in written:
        click.echo(printable(f"Wrote {path} ({size(path.stat().st_size)})"))
    if (main := folder / "main.c") not in written:
        note(f"Kept {main}, which is not an unedited example.")
