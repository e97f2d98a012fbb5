"""Names, types and numbers as C source. Nothing that a model file says can become code."""

import re
from collections.abc import Iterable

import numpy as np

from nnweave.errors import ConfigError
from nnweave.ir import DType

MAX_NAME_LENGTH = 64
_IDENTIFIER = re.compile(rf"[A-Za-z][A-Za-z0-9_]{{0,{MAX_NAME_LENGTH - 1}}}")
_C_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t"}
# NAME.o and NAME.h must not take the place of the example's object, or of a header that it needs.
_TAKEN = ("main", "stdint", "stdio", "stdlib", "stddef", "stdarg", "features", "string", "math")


def library_name(given: str | None, stem: str) -> str:
    """The name that the user gave, if it is usable, or else one made from the file's."""
    if given is None:
        name = words(stem)
        return name if _is_usable(name) else words(f"model_{name}")
    if not _is_usable(given):
        raise ConfigError(
            f"the name must be a letter followed by up to {MAX_NAME_LENGTH - 1} letters, digits "
            f"and underscores, and none of {', '.join(_TAKEN)}; but it is {given!r}"
        )
    return given


def words(text: str) -> str:
    """The text's ASCII letters and digits, with one underscore for whatever lies between."""
    return "_".join(re.findall("[A-Za-z0-9]+", text))[:MAX_NAME_LENGTH].rstrip("_")


def comment(text: str) -> str:
    """Without what could end a comment, continue its line, or form a trigraph."""
    return re.sub(r"[^A-Za-z0-9 _.,:;/()\[\]<>=+#@'-]", "_", text)[: 2 * MAX_NAME_LENGTH]


def c_type(dtype: DType) -> str:
    return _C_TYPES.get(str(dtype), f"{dtype}_t")


def float_literal(number: float) -> str:
    """The shortest that reads back as the same float32."""
    return f"{np.float32(number)!s}f"


def braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _is_usable(name: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(name)) and name.lower() not in _TAKEN
