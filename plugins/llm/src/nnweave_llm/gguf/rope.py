"""Rotary position embedding: how fast each pair of a head's elements turns."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnweave.errors import UnsupportedError
from nnweave.ir import Array, require
from nnweave_llm.settings import Settings

_YARN_FAST_TURNS, _YARN_SLOW_TURNS = 32, 1


class Rope(NamedTuple):
    frequencies: Array
    """Radians for each position, one for each pair."""
    magnitude: float = 1.0


def _base(settings: Settings) -> float:
    base = settings.real("rope.freq_base", 10_000.0)
    require(base > 1, f"rope.freq_base must be above 1, but is {base}")
    return base


def _yarn(frequencies: Array, factor: float, settings: Settings) -> Rope:
    """Slows the pairs that turned less than once in the trained context, and keeps fast ones."""
    trained = settings.get("rope.scaling.original_context_length", int, 0)
    trained = max(trained, 0) or settings.count("context_length")
    pairs = len(frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(trained / (times * math.tau)) / math.log(_base(settings))

    first = max(math.floor(pair_that_turns(_YARN_FAST_TURNS)), 0)
    last = min(math.ceil(pair_that_turns(_YARN_SLOW_TURNS)), 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / max(last - first, 1e-3), 0, 1)
    return Rope(frequencies * (1 - slowed + slowed / factor), 1 + 0.1 * math.log(max(factor, 1)))


SCALINGS: dict[str, Callable[[Array, float, Settings], Rope]] = {
    "none": lambda frequencies, _factor, _settings: Rope(frequencies),
    "linear": lambda frequencies, factor, _settings: Rope(frequencies / factor),
    "yarn": _yarn,
}


def read_rope(settings: Settings, width: int, divisors: Array | None) -> Rope:
    """`divisors` are Llama 3's frequency factors, which files hold as a tensor."""
    name = settings.get("rope.scaling.type", str, "linear")
    if name not in SCALINGS:
        known = ", ".join(SCALINGS)
        raise UnsupportedError(f"the RoPE scaling {name!r} is not supported; these are: {known}")
    require(width % 2 == 0, f"RoPE needs heads of an even width, but they have {width}")
    frequencies = _base(settings) ** (np.arange(0, width, 2) / -width)
    if divisors is not None:
        require(bool((divisors > 0).all()), "RoPE's frequency factors must be positive")
        frequencies /= divisors
    factor = settings.real("rope.scaling.factor", settings.real("rope.scale_linear", 0.0))
    rope = SCALINGS[name](frequencies, factor or 1.0, settings)
    return rope._replace(magnitude=rope.magnitude * settings.real("rope.scaling.attn_factor", 1.0))
