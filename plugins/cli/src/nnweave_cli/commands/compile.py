"""`nnweave compile`."""

import stat
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

import nnweave
from nnweave import TensorSpec
from nnweave.cache import CacheMissWarning, cache_files, mark_shipped
from nnweave.errors import ExecutionError, InputError
from nnweave.formats import ANY_RANK, FIRST_GRAPH, open_source
from nnweave.ir import Array
from nnweave_cli.console import is_terminal, note, progress, size
from nnweave_cli.files import ImageOptions, read_inputs
from nnweave_cli.inputs import made_up_inputs
from nnweave_cli.options import (
    CACHE_FOLDER,
    NamedShape,
    backend_names,
    float_io_option,
    name_pairs,
    run_options,
    shape_option,
)

_RUN_SECONDS = 300
"""On made-up values, a loop might never end."""
_READABLE = stat.S_IRUSR | stat.S_IRGRP | stat.S_IROTH
_SEARCHABLE = stat.S_IXUSR | stat.S_IXGRP | stat.S_IXOTH


class Use(NamedTuple):
    """One way in which a program may load a model, and the calls that it may then make."""

    arguments: Mapping[str, Any]
    calls: Sequence[Sequence[Array]]
    is_guess: bool = False
    made_from: Sequence[tuple[int, ...] | str] = ()
    """Stated shapes and samples. Each must suit some model, but need not suit all."""


@click.command("compile")
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option("--cache-dir", type=CACHE_FOLDER, required=True, help="The folder to add them to.")
@shape_option
@click.option(
    "--inputs",
    "samples",
    metavar="FILE",
    multiple=True,
    help="An .npz with the inputs of a call, for a model whose form depends on their values.",
)
@click.option(
    "--isa",
    "isas",
    metavar="A,B",
    callback=backend_names,
    help="Instruction sets, such as avx2,avx512vnni.  [default: this machine's best]",
)
@click.option(
    "--state",
    "states",
    metavar="INPUT=OUTPUT",
    multiple=True,
    callback=name_pairs,
    help="A pair that programs bind as state. Repeat for more, in the programs' order.",
)
@float_io_option
@run_options
def command(
    models: Sequence[str],
    cache_dir: Path,
    shape: Sequence[NamedShape],
    samples: Sequence[str],
    isas: Sequence[str] | None,
    states: Sequence[tuple[str, str]],
    float_io: bool,
    options: dict[str, Any],
) -> None:
    """Compile every signature of each MODEL into a cache that can be shipped.

    Programs that have the folder as their cache_dir then start with no compiling. To state several
    shapes for one input, repeat its --shape.
    """
    options |= {"cache": True, "cache_dir": cache_dir, "float_io": float_io or None}
    runtime = nnweave.Runtime(nnweave.RuntimeConfig(**options))
    cache_dir = runtime.config.cache_dir
    for path in models:
        open_source(path)  # so that a wrong path leaves the folder as it is
    _make_folder(cache_dir)
    mark_shipped(cache_dir)
    unused = {*(sizes for _, sizes in shape), *samples}
    try:
        with warnings.catch_warnings(action="ignore", category=CacheMissWarning):
            for path in models:
                targets = _targets(runtime, isas)
                if not all(_rehearse(runtime, path, options | x) for x in targets):
                    uses = list(_uses(runtime, path, shape, samples, dict(states)))
                    unused -= {given for use in uses for given in use.made_from}
                    for target in targets:
                        _compile(runtime, path, uses, target)
                note(f"Compiled {path}")
    finally:
        total = _open_to_all(cache_dir, runtime)
    if unused:
        given = ", ".join(sorted(str(list(x) if isinstance(x, tuple) else x) for x in unused))
        raise InputError(f"no model has inputs with the names and ranks of {given}")
    note(f"{cache_dir} holds {size(total)}")


def _uses(
    runtime: nnweave.Runtime,
    path: str,
    shapes: Sequence[NamedShape],
    samples: Sequence[str],
    states: Mapping[str, str],
) -> Iterator[Use]:
    signatures = runtime.open(path).signatures
    first = [FIRST_GRAPH] if signatures else []  # as LiteRT's `Interpreter` loads it
    for signature in (None, *signatures, *first):
        inputs = runtime.open(path, signature=signature).inputs
        specs = [spec for spec in inputs if spec.name not in states]
        arguments: dict[str, Any] = {"signature": signature, "states": states}
        stated, varied = [], []
        for table in _shape_tables(specs, shapes):
            stated.append(made_up_inputs(_with_shapes(specs, table)))
            yield Use(arguments | {"shapes": table}, stated[-1:], made_from=[*table.values()])
        for sample in samples:
            with suppress(InputError):  # it may be for another model or signature
                stated.append([*read_inputs([sample], specs, ImageOptions()).values()])
                varied.append(list(map(_one_larger, specs, stated[-1])))
                yield Use(arguments, [], made_from=[sample])
        # Which specialization serves a call depends on the calls before it.
        for calls in ([], *([call] for call in stated), stated, stated[::-1]):
            yield Use(arguments, calls)
        if all(spec.shape != ANY_RANK for spec in specs):
            likely = list(_likely_calls(specs))
            yield from (Use(arguments, [call], is_guess=True) for call in likely)
            # After its first call, a model that branches on a size compiles for all sizes.
            yield Use(arguments, calls := [*stated, *varied, *likely], is_guess=True)
            yield Use(arguments, calls[::-1], is_guess=True)


def _shape_tables(
    specs: Sequence[TensorSpec], shapes: Sequence[NamedShape]
) -> list[dict[str, tuple[int, ...]]]:
    """A shape for an input that has one already starts the next table."""
    names, tables = [spec.name for spec in specs], list[dict[str, tuple[int, ...]]]()
    for name, shape in shapes:
        if names and name in ("", *names):
            if not tables or name in tables[-1] or len(tables[-1]) == len(names):
                tables.append({})
            tables[-1][name or next(x for x in names if x not in tables[-1])] = shape
    ranks = {spec.name: len(spec.shape) for spec in specs if spec.shape != ANY_RANK}
    return [x for x in tables if all(ranks.get(name, len(x[name])) == len(x[name]) for name in x)]


def _with_shapes(
    specs: Sequence[TensorSpec], table: Mapping[str, tuple[int, ...]]
) -> list[TensorSpec]:
    """The other inputs follow, where they share a dynamic dimension."""
    pairs = (zip(spec.shape, table.get(spec.name, ()), strict=False) for spec in specs)
    sizes: dict[int | str, int]
    sizes = {dim: n for dim, n in chain(*pairs) if isinstance(dim, str) and dim != "?"}
    return [
        replace(spec, shape=table.get(spec.name, tuple(sizes.get(x, x) for x in spec.shape)))
        for spec in specs
    ]


def _one_larger(spec: TensorSpec, x: Array) -> Array:
    """Along each dynamic axis. Unlike made-up inputs, it has a sample's values."""
    sizes = zip(spec.shape, x.shape, strict=False)
    return np.resize(x, [size + isinstance(dim, str) for dim, size in sizes])


def _likely_calls(specs: Sequence[TensorSpec]) -> Iterator[list[Array]]:
    """A dynamic dimension of 1 may need a specialization of its own, so try with and without.

    The sides of an image are never that small.
    """
    yield made_up_inputs(specs)
    dynamic: set[int | str] = {dim for spec in specs for dim in spec.shape if isinstance(dim, str)}
    batches = dynamic & {spec.shape[0] for spec in specs if spec.shape}
    lengths = dynamic & {dim for spec in specs if len(spec.shape) < 4 for dim in spec.shape}
    for sizes in filter(None, (dict.fromkeys(batches, 2), dict.fromkeys(lengths, 1))):
        shapes = [tuple(sizes.get(dim, dim) for dim in spec.shape) for spec in specs]
        yield made_up_inputs([replace(x, shape=y) for x, y in zip(specs, shapes, strict=True)])


def _targets(runtime: nnweave.Runtime, isas: Sequence[str] | None) -> list[dict[str, Any]]:
    """The set is always named, or a lower one that the folder holds already would serve."""
    config = runtime.config
    if not isas and "cpu" not in (config.backends or runtime.backends):
        return [{}]
    isas = isas or [config.backend_options.get("cpu", {}).get("isa") or "native"]
    chosen = (config.with_options(backend_options={"cpu": {"isa": isa}}) for isa in isas)
    return [{"backend_options": each.backend_options} for each in chosen]


def _rehearse(runtime: nnweave.Runtime, path: str, options: Mapping[str, Any]) -> bool:
    """Says whether a plugin has its own way to load the model."""
    for loader in runtime.loaders.values():
        if loader.rehearse(path, progress=_shown_progress(), **options):
            return loader.rehearse(path, progress=_refuse, **options)
    return False


def _compile(
    runtime: nnweave.Runtime, path: str, uses: Sequence[Use], options: Mapping[str, Any]
) -> None:
    for use in [_try(runtime, path, x, progress=_shown_progress(), **options) for x in uses]:
        _try(runtime, path, use, progress=_refuse, **options)


def _shown_progress() -> Any:
    return progress if is_terminal(sys.stderr) else None


def _refuse(description: str) -> AbstractContextManager[None]:
    """All is loaded twice, and the second time nothing may be left to compile."""
    raise nnweave.Error(
        "it could not be kept in the cache. The disk may be full, or the model may be a folder "
        "or use a backend or an operator that cannot be cached"
    )


def _try(runtime: nnweave.Runtime, path: str, use: Use, **options: Any) -> Use:
    """Gives the use without the guesses that the model refuses."""
    taken = []
    with runtime.load(path, **use.arguments, **options) as session:
        for call in use.calls:
            try:
                session.run(*call, timeout=_RUN_SECONDS)
            except ExecutionError:  # compiled, but the made-up values do not suit it
                pass
            except (nnweave.Error, MemoryError):
                if use.is_guess:
                    continue
                raise
            taken.append(call)
    return Use(use.arguments, taken)


def _make_folder(folder: Path) -> None:
    """Whatever the umask, others may read what this makes, but not write to it."""
    for level in (*reversed(folder.parents), folder):
        if not level.is_dir():
            level.mkdir(exist_ok=True)
            level.chmod(0o755)


def _open_to_all(cache_dir: Path, runtime: nnweave.Runtime) -> int:
    """Let any user read the cache, and give its size."""
    folders = cache_files(cache_dir, runtime.backends)
    for folder in (cache_dir, *(cache_dir / name for name in folders)):
        _allow(folder, _READABLE | _SEARCHABLE)
    return sum(_allow(file, _READABLE) for file in chain(*folders.values()))


def _allow(path: Path, rights: int) -> int:
    """Gives the file's size."""
    with suppress(FileNotFoundError):  # another process's draft
        status = path.stat()
        if status.st_mode & rights != rights:
            path.chmod(stat.S_IMODE(status.st_mode) | rights)
        return status.st_size
    return 0
