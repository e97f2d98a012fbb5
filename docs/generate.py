"""Rewrites the parts of the docs that come from the code.

A part runs from `<!-- generated: WHAT -->` to `<!-- end -->`. WHAT is a key of PARTS, or the path
of a source file to show.
"""

import inspect
import re
import textwrap
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import click

import nnweave_onnx
import nnweave_tflite
from nnweave import composites, hookspecs, ops
from nnweave.ir import Operator
from nnweave_cli.main import all_commands

DOCS = Path(__file__).parent
PART = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
PUBLIC_MODULES = {
    "Running models": ["nnweave", "nnweave.errors", "nnweave_llm"],
    "Reports": [
        *("nnweave.partitioning.explanation", "nnweave.session.memory_report", "nnweave.timings"),
    ],
    "Plugin contracts": [
        *("nnweave.backend", "nnweave.formats", "nnweave.observer", "nnweave.execution"),
        *("nnweave.memory", "nnweave.testing"),
    ],
    "Graphs": [
        *("nnweave.ir", "nnweave.ops", "nnweave.compose", "nnweave.passes", "nnweave.integer"),
        *("nnweave.composites", "nnweave.importing", "nnweave.state_pairs"),
    ],
    "The compiler library": [
        "nnweave.compiler",
        *(f"nnweave.compiler.{part}" for part in ("dsl", "kernels", "lowering", "rules")),
    ],
    "Support for plugins": [
        *("nnweave.cache", "nnweave.concurrency", "nnweave.config", "nnweave.files"),
        *("nnweave.hints", "nnweave.lazy", "nnweave.platform", "nnweave.selectors"),
        "nnweave.stand_ins",
    ],
    "What plugins offer": [
        *("nnweave_builtin.kernels", "nnweave_builtin.observers", "nnweave_cli.console"),
        *("nnweave_cli.files", "nnweave_cli.inputs", "nnweave_cli.options", "nnweave_cli.page"),
        *("nnweave_cli.profiling", "nnweave_cpu.export", "nnweave_onnx", "nnweave_quantize"),
        *("nnweave_tflite", "nnweave_tflite.write"),
    ],
}


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    escaped = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in escaped)


def listed(names):
    return textwrap.fill(", ".join(sorted(names)) + ".", 100, break_long_words=False)


def hooks():
    blocks = [inspect.getdoc(hookspecs).partition("\n\n")[2]]
    for name, hook in vars(hookspecs).items():
        if name.startswith("nnweave_"):
            returns = hook.__annotations__["return"]
            blocks += [f"### `{name}`", f"Returns `{returns}`.", inspect.getdoc(hook)]
    return "\n\n".join(blocks)


def commands():
    """Each command with its own options; those that `run` and `bench` both have are shared."""
    loaded = {name: offer.load() for name, offer in all_commands().items()}
    for name in [name for name, command in loaded.items() if isinstance(command, click.Group)]:
        loaded |= {f"{name} {word}": each for word, each in loaded.pop(name).commands.items()}
    shared = option_rows(loaded["run"]).items() & option_rows(loaded["bench"]).items()
    rows = [row for row in option_rows(loaded["run"]).items() if row in shared]
    blocks = ["### Shared options", table(["Option", "Meaning"], rows)]
    for name, command in sorted(loaded.items()):
        usage = " ".join(command.collect_usage_pieces(click.Context(command)))
        blocks += [f"### `nnweave {name} {usage}`", inspect.cleandoc(command.help)]
        if own := [row for row in option_rows(command).items() if row not in shared]:
            blocks.append(table(["Option", "Meaning"], own))
    return "\n\n".join(blocks)


def option_rows(command):
    options = [each for each in command.params if isinstance(each, click.Option)]
    records = filter(None, (option.get_help_record(click.Context(command)) for option in options))
    return {f"`{flags}`": re.sub(r" +\[x>=\d\]", "", text) for flags, text in records}


def sections(titles, groups):
    return "\n\n".join(
        f"### {title} ({len(groups[key])})\n\n{listed(groups[key])}"
        for key, title in titles.items()
        if groups[key]
    )


def tflite_operators():
    groups = dict(nnweave_tflite.supported_operators())
    groups["circle"] = set(groups["circle"]) - set(groups["tflite"])
    return sections({"tflite": "Builtin", "circle": "Circle only", "custom": "Custom"}, groups)


def onnx_operators():
    groups = defaultdict(list)
    for name, route in nnweave_onnx.supported_operators().items():
        groups[route].append(name)
    titles = {
        "native": "Mapped into the IR",
        "function": "Expanded from their ONNX function",
        "reference": "Run by `onnx.reference`",
    }
    return sections(titles, groups)


def summary(item):
    return " ".join((item.__doc__ or "").strip().partition("\n\n")[0].split())


def api():
    """Classes and functions get their docstring's first paragraph; the rest are only listed."""
    blocks = []
    for title, names in PUBLIC_MODULES.items():
        blocks.append(f"## {title}")
        for module in map(import_module, names):
            items = {f"`{name}`": getattr(module, name) for name in sorted(module.__all__)}
            rows = {name: summary(item) for name, item in items.items() if is_described(item)}
            blocks += [f"### `{module.__name__}`", summary(module)]
            if rows:
                blocks.append(table(["Name", "Meaning"], rows.items()))
            if rest := items.keys() - rows.keys():
                blocks.append(listed(rest))
    return "\n\n".join(blocks)


def is_described(item):
    """Operators have a table of their own, and a record's made-up docstring is its signature."""
    is_operator = inspect.isclass(item) and issubclass(item, Operator)
    is_ours = str(getattr(item, "__module__", "")).startswith("nnweave")
    has_text = bool(item.__doc__) and not re.match(r"\w+\(", item.__doc__)
    is_definition = inspect.isclass(item) or inspect.isfunction(item)
    return is_definition and is_ours and has_text and not is_operator


def ir_operators():
    kinds = [kind for kind in (vars(ops) | vars(composites)).values() if inspect.isclass(kind)]
    kinds = [kind for kind in kinds if issubclass(kind, Operator)]
    bases = {base for kind in kinds for base in kind.__mro__[1:]}
    rows = [
        [kind.__name__, " ".join(inspect.getdoc(kind).partition("\n\n")[0].split())]
        for kind in kinds
        if kind not in bases
    ]
    return table(["Operator", "Meaning"], sorted(rows))


PARTS = {
    "api": api,
    "hooks": hooks,
    "commands": commands,
    "tflite operators": tflite_operators,
    "onnx operators": onnx_operators,
    "ir operators": ir_operators,
}


def part(what):
    if what in PARTS:
        return PARTS[what]()
    return f"```py\n{(DOCS.parent / what).read_text('utf-8')}```"


def refreshed(text):
    return PART.sub(lambda match: f"{match[1]}\n{part(match[2])}\n\n{match[3]}", text)


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        if (text := refreshed(old := page.read_text("utf-8"))) != old:
            page.write_text(text, "utf-8")
            print(f"rewrote {page}")
