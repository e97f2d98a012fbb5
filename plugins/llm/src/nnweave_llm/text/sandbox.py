"""Jinja's sandbox, with limits on time and size, since a template comes with the model's file.

Every value that a template makes or writes is charged to a budget, and every step of a loop checks
the clock. One operation may not make much more than it is given: those that could are either
left out or charged beforehand.
"""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, Sized, ValuesView
from contextvars import ContextVar, copy_context
from functools import wraps
from types import GeneratorType
from typing import Any, ClassVar

from jinja2 import nodes, pass_context
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from nnweave.errors import Error, LimitError, ModelError

MAX_SECONDS = 5.0
MAX_SOURCE = 1 << 18
BASE_BUDGET, BUDGET_PER_CHARACTER = 1 << 25, 256
"""In characters: for any conversation, and for each character of it."""
_ITEM_COST = 8
_MAX_INTEGER_BITS = 256

_FILTERS = """
    abs capitalize count d default dictsort e escape first float format indent int items join last
    length list lower map max min reject rejectattr replace reverse safe select selectattr sort
    string title trim unique upper
""".split()  # noqa: SIM905
_GROWING_METHODS = {"center", "expandtabs", "format_map", "ljust", "rjust", "to_bytes", "translate"}
_GROWING_METHODS |= {"zfill", "fromkeys", "encode"}
_SEARCHES = "lstrip", "rfind", "rindex", "rpartition", "rsplit", "rstrip", "strip", "trim"
"""Their time can be the product of the lengths of the text and the pattern."""
_LONG_PATTERN = 64


class _Budget:
    def __init__(self, characters: int) -> None:
        self.left = characters
        self._deadline = time.thread_time() + MAX_SECONDS

    def spend(self, characters: int) -> None:
        self.left -= max(characters, 0)
        if self.left < 0:
            raise LimitError("the model's chat template makes too much text")
        if time.thread_time() > self._deadline:
            raise LimitError(f"the model's chat template runs for over {MAX_SECONDS:g} s")

    def charge(self, value: Any) -> int:
        """Spend about the length of a value's text, and give that."""
        before, pending = self.left, [value]
        while pending:
            item = pending.pop()
            if isinstance(item, Namespace):
                item = item._Namespace__attrs
            if isinstance(item, str):
                self.spend(len(item) + 1)
            elif isinstance(item, int) and item.bit_length() > _MAX_INTEGER_BITS:
                raise LimitError("the model's chat template makes too large a number")
            elif isinstance(item, dict | list | tuple | Set | range | ValuesView):
                self.spend(_ITEM_COST * len(item))
                pending += [*item, *item.values()] if isinstance(item, dict) else item
            else:
                self.spend(1)
        return before - self.left


_budget: ContextVar[_Budget] = ContextVar("budget")


def _charge_ahead(name: str, arguments: Iterable[Any]) -> None:
    """For the operations whose cost can be the product of their arguments."""
    budget, arguments = _budget.get(), list(arguments)
    texts = [x for x in arguments if isinstance(x, str)]
    numbers = [x for x in arguments if isinstance(x, int)]
    sizes = [budget.charge(x) for x in arguments]
    if name == "*" and len(numbers) == 1:
        budget.spend(max(sizes) * numbers[0])
    elif name == "replace":
        text, old, new = map(str, arguments[:3])
        budget.spend(text.count(old) * len(new))
    elif name in _SEARCHES and len(texts) > 1:
        budget.spend(len(texts[0]) * (len(texts[1]) // _LONG_PATTERN))
    elif name == "join":
        budget.spend(len(arguments[0]) * sum(sizes[1:]))
    elif name in ("indent", "tojson"):
        budget.spend(sizes[0] * max([0, *numbers, *sizes[1:]]))
    elif name in ("%", "format") and texts:
        if re.search(
            r"%(\(.*?\))?[^a-zA-Z%]*(\d{3}|\*)|\{[^}]*:[^}]*(\d{3}|\{)", str(arguments[0])
        ):
            raise LimitError("the model's chat template formats too wide a field")
        budget.spend(sum(map(str(arguments[0]).count, "%{")) * sum(sizes[1:]))


@pass_context
def _charged(_context: Context, value: Any) -> Any:
    _budget.get().charge(value)
    return value


@pass_context
def _timed(_context: Context | None, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _budget.get().spend(_ITEM_COST)
        yield item


class _Metering(NodeTransformer):
    _MAKERS = nodes.BinExpr, nodes.Call, nodes.Compare, nodes.Concat, nodes.Dict, nodes.List

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("_timed", node.iter)
        elif isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_through("_charged", child) for child in node.nodes]
        elif isinstance(node, nodes.CallBlock):
            node.call = node.call.node  # type: ignore[assignment]  # it must stay a bare call
        is_tuple = isinstance(node, nodes.Tuple) and node.ctx == "load"
        is_maker = isinstance(node, self._MAKERS) and not isinstance(node, nodes.And | nodes.Or)
        is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        return _through("_charged", node) if is_maker or is_tuple or is_slice else node


def _through(name: str, node: Any) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _GenerationTag(Extension):
    """Marks the assistant's part for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class Sandbox(ImmutableSandboxedEnvironment):
    """With the settings of `transformers`, for which templates are written."""

    intercepted_binops: ClassVar[frozenset[str]] = frozenset({"*", "**", "%"})  # type: ignore[misc]

    def __init__(self, **filters: Callable[..., Any]) -> None:
        extensions = "jinja2.ext.loopcontrols", _GenerationTag
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=extensions
        )
        allowed = {name: self.filters[name] for name in _FILTERS} | filters
        self.filters = {name: _metered(name, function) for name, function in allowed.items()}
        tests: dict[str, Any] = self.tests
        self.tests = {name: _metered(name, function) for name, function in tests.items()}
        self.filters |= {"_charged": _charged, "_timed": _timed}
        del self.globals["lipsum"]

    def compile_limited(self, source: str) -> Callable[[Mapping[str, Any], int], str]:
        """A function of the template's variables, and of how many characters they have."""
        if len(source) > MAX_SOURCE:
            raise LimitError(f"the model's chat template has over {MAX_SOURCE:,} characters")

        def compile_() -> Any:
            return self.from_string(_Metering().visit(self.parse(source)).set_environment(self))

        template = _limited(compile_, 0)
        return lambda variables, size: str(_limited(lambda: template.render(variables), size))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_growing = callable(value) and attr in _GROWING_METHODS
        return not is_growing and super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `str.format`
        if isinstance(text := getattr(method, "__self__", None), str):
            args = tuple(map(_listed, args))
            given = [*args, *(x for name, x in kwargs.items() if not name.startswith("_"))]
            if method.__name__ == "join":
                _charge_ahead("join", [*given, text])
            elif method.__name__ in ("replace", "format", *_SEARCHES):
                _charge_ahead(method.__name__, [text, *given])
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and abs(right) > _MAX_INTEGER_BITS:
            raise OverflowError("the exponent is too large")
        _charge_ahead(operator, [left, right])
        return super().call_binop(context, operator, left, right)


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, Sized) else value


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`map` and `select` call filters and tests too, so each one charges for itself."""
    skipped = int(hasattr(function, "jinja_pass_arg"))

    @wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        if name in ("format", "indent", "join", "replace", "tojson", "trim"):
            args = tuple(map(_listed, args))
            named = [kwargs[key] for key in sorted(kwargs, key=lambda key: key != "old")]
            _charge_ahead(name, [*args[skipped:], *named])
        result = function(*args, **kwargs)
        _budget.get().charge(result)
        return _timed(None, result) if isinstance(result, GeneratorType) else result

    return metered


def _limited(action: Callable[[], Any], size: int) -> Any:
    context = copy_context()
    context.run(_budget.set, _Budget(BASE_BUDGET + BUDGET_PER_CHARACTER * size))
    try:
        return context.run(action)
    except Error:
        raise
    except Exception as error:  # a template's expressions can raise anything
        cause = f"{type(error).__name__}: {error!s:.300}"
        raise ModelError(f"the model's chat template fails with {cause}") from error
