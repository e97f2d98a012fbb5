"""The inputs and outputs that every language model is given, whatever its format."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from nnweave.formats import ModelSource, TensorSpec
from nnweave.ir import DType, float32, int64

if TYPE_CHECKING:
    from nnweave_llm.text.tokenizer import Tokenizer

TOKENS = TensorSpec("input_ids", int64, (1, "tokens"))
LOGITS = "logits"
MAX_LAYERS = 1024
FIRST_RUN = "#first"
"""Ends the signature of a merged decoder's graph for an empty cache. Its other takes one token."""


class DecoderFiles(NamedTuple):
    """What `load` must know of a model before the runtime opens it. It is quick to find."""

    source: ModelSource
    layers: int
    context_length: int
    read_tokenizer: Callable[[], "Tokenizer"]
    signature: str | None = None


def cache_names(layers: int) -> dict[str, str]:
    """The output for each input of the KV cache: a key and then a value for each layer."""
    parts = (f"{layer}.{part}" for layer in range(layers) for part in ("key", "value"))
    return {f"past_key_values.{part}": f"present.{part}" for part in parts}


def edge_specs(
    caches: list[tuple[DType, int, int]], vocabulary: int | str
) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """The inputs and outputs, given the type, heads and width of each of `cache_names`."""
    inputs, outputs = [TOKENS], [TensorSpec(LOGITS, float32, (1, 1, vocabulary))]
    names = cache_names(len(caches) // 2).items()
    for (past, present), (dtype, heads, width) in zip(names, caches, strict=True):
        inputs.append(TensorSpec(past, dtype, (1, heads, "past", width)))
        outputs.append(TensorSpec(present, dtype, (1, heads, "total", width)))
    return inputs, outputs
