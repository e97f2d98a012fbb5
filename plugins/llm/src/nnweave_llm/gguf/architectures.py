"""The architectures that are read, and a model's sizes."""

from typing import NamedTuple

from nnweave.errors import UnsupportedError
from nnweave_llm.decoder import MAX_LAYERS
from nnweave_llm.settings import Settings


class Architecture(NamedTuple):
    """How a family differs from the plain decoder. Any product may have a bias in the file."""

    rotates_neighbours: bool
    """Whether RoPE pairs each element with the next, rather than with the head's other half."""
    normalizes_heads: bool = False
    """Whether each head of the query and the key has an RMS normalisation before RoPE."""


ARCHITECTURES = {
    "llama": Architecture(rotates_neighbours=True),
    "qwen2": Architecture(rotates_neighbours=False),
    "qwen3": Architecture(rotates_neighbours=False, normalizes_heads=True),
}


def find_architecture(header: Settings) -> tuple[Architecture, Settings]:
    """The file's architecture, and the settings under its name."""
    if header.find("general.architecture") is None and header.get("split.no", int, 0):
        raise UnsupportedError("this is a later part of a split model; load the first")
    name = header.get("general.architecture", str)
    if name not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise UnsupportedError(f"the architecture {name!r} is not supported; these are: {known}")
    return ARCHITECTURES[name], header.under(name)


class Sizes(NamedTuple):
    layers: int
    embedding: int
    feed_forward: int
    heads: int
    groups: int
    """The heads of keys and values."""
    head_width: int

    @staticmethod
    def of(settings: Settings) -> "Sizes":
        embedding, heads = map(settings.count, ("embedding_length", "attention.head_count"))
        width = settings.count("attention.key_length", embedding // heads)
        plain = {
            "attention.value_length": width,
            "rope.dimension_count": width,
            "attention.causal": True,
            "expert_count": 0,
        }
        for key, expected in plain.items():
            if (found := settings.get(key, type(expected), expected)) != expected:
                raise UnsupportedError(f"{key} must be {expected}, but is {found}")
        layers = settings.count("block_count", most=MAX_LAYERS)
        feed_forward = settings.count("feed_forward_length")
        groups = settings.count("attention.head_count_kv", heads)
        return Sizes(layers, embedding, feed_forward, heads, groups, width)
