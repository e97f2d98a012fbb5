"""Attributes, methods and imports made on first use, with no lock for a fork to leave held."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING
from functools import partial
from importlib import import_module
from operator import attrgetter
from reprlib import recursive_repr
from typing import TYPE_CHECKING, Any

__all__ = ["cached_property", "dataclass", "exports"]


def exports(package: str, names: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """A package's `__getattr__`, which imports each submodule when one of its `names` is used."""

    def find(name: str) -> Any:
        for module, held in names.items():
            if name in held:
                return getattr(import_module(f"{package}.{module}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find


if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property:
        # As that of Python 3.12. The one of 3.11 takes the lock.
        def __init__(self, compute: Callable[[Any], Any]) -> None:
            self._compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, instance: object, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


if TYPE_CHECKING:
    from dataclasses import dataclass
else:

    def dataclass(cls=None, /, **options):
        """As `dataclasses.dataclass`, but it compiles only `__init__`, and that on first use.

        Compiling every method at import would take a quarter of a warm start.
        """
        make = partial(_make_dataclass, **options)
        return make if cls is None else make(cls)


def _make_dataclass(
    cls: Any,
    *,
    init: bool = True,
    repr: bool = True,
    eq: bool = True,
    frozen: bool = False,
    kw_only: bool = False,
    slots: bool = False,
) -> Any:
    own = dict(vars(cls))
    # A frozen base insists on the standard way to freeze, and so does pickling with slots.
    freezes = frozen and (slots or dataclasses.is_dataclass(cls))
    cls.__doc__ = "-"  # or one would be made from the signature
    options = {"frozen": freezes, "kw_only": kw_only, "slots": slots}
    cls = dataclasses.dataclass(init=False, repr=False, eq=False, **options)(cls)
    cls.__doc__, params = own.get("__doc__"), cls.__dataclass_params__
    params.init, params.repr, params.eq, params.frozen = init, repr, eq, frozen
    fields, methods = dataclasses.fields(cls), dict[str, Any]()
    if init:
        methods["__init__"] = _DeferredInit(cls)
    if repr:
        methods["__repr__"] = _repr_of([field.name for field in fields if field.repr])
    if eq:
        compared = _getter([field.name for field in fields if field.compare])
        hashed = _getter([x.name for x in fields if (x.compare if x.hash is None else x.hash)])
        methods["__eq__"] = lambda self, other: (
            compared(self) == compared(other) if type(other) is type(self) else NotImplemented
        )
        methods["__hash__"] = (lambda self: hash(hashed(self))) if frozen else None
    if frozen and not freezes:
        methods |= {name: _refusing(cls, name) for name in ("__setattr__", "__delattr__")}
    for name, method in methods.items():
        if own.get(name) is None:
            setattr(cls, name, method)
    return cls


class _DeferredInit:
    """Replaces itself by the `__init__` that it writes."""

    def __init__(self, cls: Any) -> None:
        self._cls = cls

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        cls, fields = self._cls, dataclasses.fields(self._cls)
        scope: dict[str, Any] = {"_set": object.__setattr__, "_made": _Made()}
        assign = "_set(self, {!r}, {})" if cls.__dataclass_params__.frozen else "self.{} = {}"
        positional, keywords, body = ["self"], list[str](), []
        for field in fields:
            name = parameter = value = field.name
            if field.default_factory is not MISSING:
                scope[f"_{name}_"], parameter = field.default_factory, f"{name}=_made"
                value = (
                    f"_{name}_() if {name} is _made else {name}" if field.init else f"_{name}_()"
                )
            elif field.default is not MISSING and (field.init or "__slots__" in vars(cls)):
                scope[f"_{name}_"], parameter = field.default, f"{name}=_{name}_"
                value = name if field.init else f"_{name}_"
            elif not field.init:
                continue
            body.append(assign.format(name, value))
            if field.init:
                (keywords if field.kw_only else positional).append(parameter)
        body.append("self.__post_init__()" if hasattr(cls, "__post_init__") else "pass")
        parameters = ", ".join([*positional, *(["*", *keywords] if keywords else [])])
        exec(f"def __init__({parameters}): {'; '.join(body)}", scope)
        method = scope["__init__"]
        method.__qualname__, method.__module__ = f"{cls.__qualname__}.__init__", cls.__module__
        method.__annotations__ = {x.name: x.type for x in fields if x.init} | {"return": None}
        cls.__init__ = method
        return method.__get__(instance, owner)


class _Made:
    """Stands for the default that a field's factory makes."""

    def __repr__(self) -> str:
        return "<factory>"


def _getter(names: Sequence[str]) -> Callable[[object], tuple[object, ...]]:
    if len(names) > 1:
        return attrgetter(*names)
    return (lambda self: (getattr(self, names[0]),)) if names else (lambda self: ())


def _repr_of(names: Sequence[str]) -> Callable[[object], str]:
    @recursive_repr()
    def show(self: object) -> str:
        shown = ", ".join([f"{name}={getattr(self, name)!r}" for name in names])
        return f"{type(self).__qualname__}({shown})"

    return show


def _refusing(cls: Any, method: str) -> Callable[..., None]:
    def change(self: Any, name: str, *value: object) -> None:
        if type(self) is cls or name in cls.__dataclass_fields__:
            raise dataclasses.FrozenInstanceError(f"cannot change the field {name!r}")
        getattr(super(cls, self), method)(name, *value)

    return change
