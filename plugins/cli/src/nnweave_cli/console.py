"""Printing for people and for programs. Results go to stdout and everything else to stderr."""

import json
import math
import re
import shutil
import sys
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any, TextIO, TypeVar

import click
import numpy as np

__all__ = [
    "is_terminal",
    "note",
    "print_json",
    "print_table",
    "printable",
    "progress",
    "size",
    "track",
]

_T = TypeVar("_T")

UNLIMITED_WIDTH = 10_000
PATIENCE_SECONDS = 0.3
CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""Control codes, line breaks, overrides of the writing direction, and undecoded bytes."""


def printable(text: str) -> str:
    """Names come from files, so they must not be able to steer the terminal."""
    return CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def is_terminal(stream: TextIO | None) -> bool:
    """A standard stream is `None` if it was closed from the start."""
    return stream is not None and stream.isatty()


def note(text: str) -> None:
    click.secho(printable(text), err=True, dim=True)


@contextmanager
def progress(description: str) -> Iterator[None]:
    """A spinner and a clock on stderr, for a step that turns out to be long."""
    done = threading.Event()

    def show() -> None:
        if done.wait(PATIENCE_SECONDS):
            return
        from rich.console import Console
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        columns = (
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            TimeElapsedColumn(),
        )
        with Progress(*columns, console=Console(stderr=True), transient=True) as display:
            display.add_task(printable(description), total=None)
            done.wait()

    watcher = threading.Thread(target=show)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def track(items: Iterable[_T], description: str, total: int | None = None) -> Iterable[_T]:
    """The items, with a bar on stderr if that is a terminal and there is a description."""
    if not (description and is_terminal(sys.stderr)):
        return items
    import rich.console
    import rich.progress

    terminal = rich.console.Console(stderr=True)
    return rich.progress.track(items, description, total, console=terminal, transient=True)


def print_json(data: Any) -> None:
    click.echo(json.dumps(plain(data), indent=2))


def plain(data: Any) -> Any:
    """Data as strict JSON holds it: NaN and infinities become null, and the unknown its text."""
    match data:
        case np.ndarray() | np.generic():
            return plain(data.tolist())
        case dict():
            return {str(key): plain(value) for key, value in data.items()}
        case list() | tuple():
            return [plain(item) for item in data]
        case float() if not math.isfinite(data):
            return None
        case None | str() | int() | float():
            return data
        case _ if is_dataclass(data):
            return plain(vars(data))
    return str(data)


def line_width() -> int:
    return shutil.get_terminal_size().columns if is_terminal(sys.stdout) else UNLIMITED_WIDTH


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], numeric: Collection[str] = ()
) -> None:
    """Columns whose titles are in `numeric` align right, and are never cut.

    On a narrow terminal the other cells wrap, or in a table of numbers are cut to one line.
    """
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    cells = [[Text(printable(str(cell)), no_wrap=bool(numeric)) for cell in row] for row in rows]
    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(header):
        if title in numeric:
            words = [*title.split(), *(row[index].plain for row in cells)]
            width = max(map(len, words)) if is_terminal(sys.stdout) else None
            table.add_column(Text(title), justify="right", width=width)
        else:
            table.add_column(Text(title), overflow="ellipsis" if numeric else "fold")
    for row in cells:
        table.add_row(*row)
    console = Console(width=line_width())
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def duration(seconds: float) -> str:
    if seconds >= 1:
        amount, unit = seconds, "s"
    elif seconds >= 1e-3:
        amount, unit = seconds * 1e3, "ms"
    else:
        amount, unit = seconds * 1e6, "µs"
    return f"{amount:.2f} {unit}" if amount < 10 else f"{amount:.1f} {unit}"


def size(count: float) -> str:
    if count >= 1e6:
        return f"{count / 1e6:,.1f} MB"
    if count >= 1e3:
        return f"{count / 1e3:,.1f} kB"
    return f"{count:,.0f} B"
