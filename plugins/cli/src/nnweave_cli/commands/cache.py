"""`nnweave cache`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

import nnweave
from nnweave.cache import MODELS_LIMIT_BYTES, DiskCache, EntryIndex, cache_files, mark_shipped
from nnweave_cli.console import print_json, print_table, printable, size
from nnweave_cli.options import CACHE_FOLDER, json_option


@click.command("cache")
@click.option("--cache-dir", type=CACHE_FOLDER, help="The cache.  [default: as configured]")
@click.option("--clear", is_flag=True, help="Delete it all. Running programs come to no harm.")
@json_option
def command(cache_dir: Path | None, clear: bool, as_json: bool) -> None:
    """List the compiled models, weights and kernels in the cache, or clear it."""
    runtime = nnweave.Runtime(nnweave.RuntimeConfig(cache_dir=cache_dir))
    cache_dir = runtime.config.cache_dir
    files = cache_files(cache_dir, runtime.backends)
    folders = [_usage(name, paths) for name, paths in files.items()]
    if clear:
        _clear(cache_dir, files)
    models = _models(cache_dir) if "models" in files and not clear else []
    total = sum(folder["bytes"] for folder in folders)
    if as_json:
        report = {"cleared": folders} if clear else {"models": models, "folders": folders}
        print_json({"cache_dir": cache_dir, **report})
        return
    click.echo(printable(f"{'Cleared ' if clear else ''}{cache_dir}: {size(total)}"))
    if models:
        click.echo()
        rows = ([x["name"], x["inputs"], x["targets"], size(x["weight_bytes"])] for x in models)
        print_table(["model", "inputs", "compiled for", "weights"], rows)
    if folders and not clear:
        click.echo()
        rows = ([x["name"], x["files"], size(x["bytes"])] for x in folders)
        print_table(["folder", "files", "size"], rows, numeric=["files", "size"])


def _usage(name: str, files: Sequence[Path]) -> dict[str, Any]:
    sizes = []
    for file in files:
        with suppress(FileNotFoundError):  # a running program has evicted it
            sizes.append(file.lstat().st_size)
    return {"name": name, "files": len(sizes), "bytes": sum(sizes)}


def _models(cache_dir: Path) -> list[dict[str, Any]]:
    """Large weights are stored once, but count here for each model that uses them."""
    entries = DiskCache(cache_dir / "models", MODELS_LIMIT_BYTES).values()
    models = [
        {
            "name": index.name,
            "inputs": index.summary,
            "targets": "; ".join(index.targets),
            "weight_bytes": sum(index.weight_bytes.values()) + sum(index.part_bytes[1:]),
        }
        for index in EntryIndex.all_in(entries)
        if index.summary is not None
    ]
    return sorted(models, key=lambda model: [*model.values()])


def _clear(cache_dir: Path, files: Mapping[str, Sequence[Path]]) -> None:
    """Files are only unlinked, so whoever has one mapped keeps its contents."""
    failures = []
    for file in (file for paths in files.values() for file in paths):
        try:
            file.unlink(missing_ok=True)
        except OSError as error:  # read-only, or on Windows in use
            failures.append(error)
    if failures:
        first = f"{failures[0].filename}: {failures[0].strerror}"
        raise nnweave.Error(f"{len(failures)} files could not be deleted; the first is {first}")
    mark_shipped(cache_dir, False)
