"""Options that subcommands share. Each decorator gathers its options into one parameter."""

import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import wraps
from pathlib import Path
from typing import Any, TypeAlias

import click

import nnweave
from nnweave.config import CONFIG_FILE
from nnweave.errors import InputError
from nnweave.formats import open_source
from nnweave_cli.console import is_terminal, progress
from nnweave_cli.files import ImageOptions, model_files

__all__ = [
    "OUTPUT_FILE",
    "PAGE_SUFFIXES",
    "ModelChoice",
    "backend_names",
    "graph_options",
    "image_options",
    "json_option",
    "model_options",
    "precision_option",
    "rate_option",
]

Function: TypeAlias = Callable[..., Any]
NamedShape: TypeAlias = tuple[str, tuple[int, ...]]

MAX_SAMPLE_RATE = 10_000_000
PAGE_SUFFIXES = ".html", ".htm"
OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)
CACHE_FOLDER = click.Path(file_okay=False, path_type=Path)


@dataclass(frozen=True)
class ModelChoice:
    """MODEL and how to load it. Options that were not given are left to the configuration."""

    path: str
    options: Mapping[str, Any] = field(default_factory=dict)
    given_shapes: Sequence[NamedShape] = ()

    def load_options(self) -> dict[str, Any]:
        shown = progress if is_terminal(sys.stderr) else None
        return {"shapes": self.shapes() or None, "progress": shown, **self.options}

    def load(self, **overrides: Any) -> nnweave.Session:
        return nnweave.load(self.path, **self.load_options() | overrides)

    def files(self) -> Iterator[Path]:
        """All that loading it reads, for `check_target`."""
        yield CONFIG_FILE
        yield from model_files(open_source(self.path), nnweave.Runtime())

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The --shape options by input name; those without one go to the other inputs in order."""
        shapes = {name: shape for name, shape in self.given_shapes if name}
        if unnamed := [shape for name, shape in self.given_shapes if not name]:
            model = nnweave.Runtime().open(self.path, signature=self.options.get("signature"))
            others = [spec.name for spec in model.inputs if spec.name not in shapes]
            if len(unnamed) > len(others):
                raise InputError(
                    f"{len(self.given_shapes)} shapes were given for {len(model.inputs)} input(s)"
                )
            shapes.update(zip(others, unnamed, strict=False))
        return shapes


def _parsed(parse: Callable[[str], Any], expected: str) -> Function:
    """A click callback that parses an option's text, or each text of a repeated option."""

    def one(text: str) -> Any:
        try:
            return parse(text)
        except ValueError:
            raise click.BadParameter(f"expected {expected}, but got {text!r}") from None

    def callback(_context: click.Context, option: click.Parameter, value: Any) -> Any:
        if option.multiple:
            return [one(text) for text in value]
        return None if value is None else one(value)

    return callback


def _names(text: str) -> list[str]:
    if not (names := text.replace(",", " ").split()):
        raise ValueError
    return names


backend_names = _parsed(_names, "names such as cpu,builtin")


def _numbers(text: str) -> tuple[float, ...]:
    numbers = tuple(map(float, text.split(",")))
    if not all(map(math.isfinite, numbers)):
        raise ValueError
    return numbers


def _ends(text: str) -> tuple[float, ...]:
    if len({*(ends := _numbers(text))}) != 2 or len(ends) != 2:
        raise ValueError
    return ends


two_ends = _parsed(_ends, "two different numbers, LOW,HIGH")


def _shape(text: str) -> NamedShape:
    name, _, sizes = text.rpartition("=")
    shape = tuple(int(size) for size in re.split("[,x]", sizes.strip("[]() ")) if size)
    if min(shape, default=0) < 0:
        raise ValueError
    return name, shape


def _setting(text: str) -> tuple[str, str, str]:
    key, value = text.split("=", 1)
    backend, option = key.split(".", 1)
    return backend, option, value


def _pair(text: str) -> tuple[str, str]:
    first, second = text.split("=")
    return first, second


name_pairs = _parsed(_pair, "two names, such as past=present")


def _colour(text: str) -> str:
    from PIL import ImageColor

    ImageColor.getrgb(text)
    return text


def _take(parameters: dict[str, Any], *keys: str) -> dict[str, Any]:
    """Remove these parameters, and return those that the user gave."""
    return {key: value for key in keys if (value := parameters.pop(key))}


def _decorated(function: Function, *decorators: Function) -> Function:
    for decorator in reversed(decorators):
        function = decorator(function)
    return function


shape_option = click.option(
    "--shape",
    metavar="[NAME=]SIZES",
    multiple=True,
    callback=_parsed(_shape, "sizes such as 1,3,224,224"),
    help="An input's shape, such as x=1,3,224,224. Repeat for more inputs.",
)
float_io_option = click.option(
    "--float-io", is_flag=True, help="Floats in and out of a quantized model."
)
precision_option = click.option(
    "--precision",
    type=click.Choice(["full", "fast"]),
    help="fast trades the last digits of floats for speed. Default: full.",
)


def graph_options(command: Function) -> Function:
    """Adds the argument MODEL and the options that decide its graph, as `model: ModelChoice`."""

    @wraps(command)
    def gather(model: str, shape: Any, **others: Any) -> Any:
        options = _take(others, "signature", "float_io")
        return command(model=ModelChoice(model, options, shape), **others)

    return _decorated(
        gather,
        click.argument("model"),
        shape_option,
        click.option("--signature", metavar="NAME", help="Which of the model's signatures to use."),
        float_io_option,
    )


def model_options(command: Function) -> Function:
    """As `graph_options`, with the options for running the model too."""

    @wraps(command)
    def gather(model: ModelChoice, options: dict[str, Any], **others: Any) -> Any:
        return command(model=replace(model, options={**model.options, **options}), **others)

    return _decorated(gather, graph_options, run_options)


def run_options(command: Function) -> Function:
    """Adds the options for running a model, as `options`: those of `load` that were given."""

    @wraps(command)
    def gather(option: Any, **others: Any) -> Any:
        options = _take(others, "backends", "threads", "precision", "executor", "strict")
        for backend, key, value in option:
            options.setdefault("backend_options", {}).setdefault(backend, {})[key] = value
        return command(options=options, **others)

    return _decorated(
        gather,
        click.option(
            "--backends",
            metavar="A,B",
            callback=backend_names,
            help="Backends in order of preference.",
        ),
        click.option("--threads", type=click.IntRange(1), metavar="N", help="Threads for a run."),
        precision_option,
        click.option(
            "--executor", metavar="NAME", help="linear, dataflow, parallel or a plugin's."
        ),
        click.option("--strict", is_flag=True, help="Compute only on the backends named."),
        click.option(
            "--option",
            metavar="BACKEND.KEY=VALUE",
            multiple=True,
            callback=_parsed(_setting, "a setting such as cpu.isa=avx2"),
            help="A backend's option. Repeat for more.",
        ),
    )


def image_options(command: Function) -> Function:
    """Adds the options for turning pictures into numbers, as `images: ImageOptions`."""

    @wraps(command)
    def gather(**others: Any) -> Any:
        images = ImageOptions(**{each.name: others.pop(each.name) for each in fields(ImageOptions)})
        return command(images=images, **others)

    def numbers(name: str, metavar: str, help_: str) -> Function:
        callback = _parsed(_numbers, "numbers with commas between them")
        return click.option(name, metavar=metavar, callback=callback, help=help_)

    return _decorated(
        gather,
        numbers("--range", "LOW,HIGH", "What an image's black and white become, such as -1,1."),
        numbers("--mean", "M[,M,M]", "Subtract from pixels, which are 0 to 255 without --range."),
        numbers("--std", "S[,S,S]", "Then divide by this."),
        click.option(
            "--background",
            metavar="COLOUR",
            callback=_parsed(_colour, "a colour such as white or #808080"),
            help="What lies behind an image's transparent pixels.",
        ),
        click.option(
            "--raw-pixels", is_flag=True, help="Read an image's bytes as int8, unshifted."
        ),
    )


rate_option = click.option(
    "--rate",
    type=click.IntRange(1, MAX_SAMPLE_RATE),
    metavar="HZ",
    help="The model's sample rate, to which audio is resampled.  [default: as in its metadata]",
)


def json_option(command: Function) -> Function:
    """Adds --json, as `as_json: bool`."""
    return click.option("--json", "as_json", is_flag=True, help="Report as JSON.")(command)


seconds_option = click.option(
    "--seconds",
    type=click.FloatRange(0),
    default=1.0,
    metavar="S",
    help="How long to keep running.  [default: 1]",
)
