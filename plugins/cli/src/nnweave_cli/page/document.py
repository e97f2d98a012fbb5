"""A page as a tree of elements, so that names from a model can only ever be text."""

import base64
import hashlib
import math
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple, TypeAlias
from xml.etree.ElementTree import Element, tostring

from nnweave.files import write_atomically

HUGE = 1e300


def tag(name: str, /, *children: Element | str, **attributes: object) -> Element:
    """In attribute names, `_` stands for `-`, and is dropped at the end. `None` leaves one out."""
    element = Element(name)
    for key, value in attributes.items():
        if value is not None:
            text = f"{value:.5g}" if isinstance(value, float) else str(value)
            element.set(key.rstrip("_").replace("_", "-"), text)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


class Figure(NamedTuple):
    """A number in a table: what it sorts by, how it reads, and how much of a bar it fills."""

    value: float
    text: str
    bar: float | None = None


Cell: TypeAlias = Element | Figure | str


def cell(content: Cell) -> Element:
    if isinstance(content, Element):
        return tag("td", content)
    if isinstance(content, str):
        return tag("td", content, title=content or None)
    # The page's script sorts by subtracting, so it needs finite numbers. NaN goes last.
    value = HUGE if math.isnan(content.value) else max(-HUGE, min(content.value, HUGE))
    bar = None if content.bar is None else f"--bar:{100 * content.bar:.1f}%"
    return tag("td", content.text, class_="figure", data_value=value, style=bar)


def table(header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> Element:
    """Sorts by a column when its title is clicked."""
    listed = list(rows)
    first = listed[0] if listed else header
    titles = [
        tag("th", tag("button", title), class_="figure" if isinstance(content, Figure) else None)
        for title, content in zip(header, first, strict=True)
    ]
    body = tag("tbody", *(tag("tr", *map(cell, row)) for row in listed))
    grid = tag("table", tag("thead", tag("tr", *titles)), body, class_="sortable")
    return tag("div", grid, class_="scroll")


class Page:
    def __init__(self, title: str, summary: str) -> None:
        self._title = title
        self._summary = summary
        self._sections: list[tuple[str, Element]] = []

    def add(self, title: str, description: str, *content: Element, first: bool = False) -> None:
        anchor = "-".join(title.lower().split())
        section = tag("section", tag("h2", title), tag("p", description), *content, id=anchor)
        self._sections.insert(0 if first else len(self._sections), (title, section))

    def render(self) -> str:
        style, script = (
            (files(__package__) / name).read_text("utf-8") for name in ("page.css", "page.js")
        )
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
        head = tag(
            "head",
            tag("meta", charset="utf-8"),
            tag("meta", http_equiv="Content-Security-Policy", content=policy),
            tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
            tag("title", self._title),
            tag("style", style),
        )
        links = [tag("a", title, href=f"#{section.get('id')}") for title, section in self._sections]
        search = tag("input", type="search", placeholder="Find an operator", aria_label="Find")
        body = tag(
            "body",
            tag("header", tag("h1", self._title), tag("p", self._summary)),
            tag("nav", *links, tag("output"), search),
            tag("main", *(section for _, section in self._sections)),
            tag("script", script),
        )
        return "<!doctype html>\n" + tostring(
            tag("html", head, body, lang="en"), "unicode", method="html"
        )

    def save(self, path: Path) -> None:
        write_atomically(path, self.render().encode("utf-8", "replace"))
