"""Attributes and methods made on first use, without a lock that a fork could leave held."""

import copy
import dataclasses
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

__all__ = ["cached_property", "dataclass"]

_DEFAULTS = {"init": True, "repr": True, "eq": True, "frozen": False, "kw_only": False}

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
        """As `dataclasses.dataclass`, but each method is compiled when it is first used.

        Compiling them all at import would take a quarter of a warm start.
        """
        if options.keys() - _DEFAULTS.keys():  # such as `slots`, which makes another class
            return dataclasses.dataclass(cls, **options)
        make = partial(_defer_methods, **_DEFAULTS | options)
        return make if cls is None else make(cls)


def _defer_methods(cls: Any, kw_only: bool, **wanted: bool) -> Any:
    own, frozen = dict(vars(cls)), wanted["frozen"]
    must_freeze = frozen and dataclasses.is_dataclass(cls)  # a frozen base insists on it
    cls.__doc__ = "-"  # or one would be made from the signature
    dataclasses.dataclass(init=False, repr=False, eq=False, frozen=must_freeze, kw_only=kw_only)(
        cls
    )
    cls.__doc__ = own.get("__doc__")
    for option, value in wanted.items():
        setattr(cls.__dataclass_params__, option, value)
    for option in ("init", "repr", "eq"):
        if wanted[option] and (name := f"__{option}__") not in own:
            is_frozen = frozen and option == "init"
            setattr(cls, name, _DeferredMethod(cls, name, {option: True, "frozen": is_frozen}))
    if wanted["eq"] and not own.get("__hash__"):
        cls.__hash__ = _DeferredMethod(cls, "__hash__", {"unsafe_hash": True}) if frozen else None
    if frozen and not must_freeze:
        cls.__setattr__, cls.__delattr__ = (
            _refusing(cls, "__setattr__"),
            _refusing(cls, "__delattr__"),
        )
    return cls


class _DeferredMethod:
    """Replaces itself by the method that `dataclasses` writes for a class of the same fields."""

    def __init__(self, cls: type, name: str, options: dict[str, bool]) -> None:
        self._cls, self._name, self._options = cls, name, options

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        cls, options = self._cls, {"init": False, "repr": False, "eq": False} | self._options
        fields = dataclasses.fields(cls)
        members: dict[str, Any] = {field.name: copy.copy(field) for field in fields}
        members["__annotations__"] = {field.name: field.type for field in fields}
        members |= {"__doc__": "-", "__module__": cls.__module__, "__qualname__": cls.__qualname__}
        if hasattr(cls, "__post_init__"):
            members["__post_init__"] = None
        method = vars(dataclasses.dataclass(**options)(type(cls.__name__, (), members)))[self._name]
        setattr(cls, self._name, method)
        return method.__get__(instance, owner)


def _refusing(cls: Any, method: str) -> Callable[..., None]:
    def change(self: Any, name: str, *value: object) -> None:
        if type(self) is cls or name in cls.__dataclass_fields__:
            raise dataclasses.FrozenInstanceError(f"cannot change the field {name!r}")
        getattr(super(cls, self), method)(name, *value)

    return change
