"""What a folder's genai_config.json or config.json says of its decoder."""

import json
from functools import reduce
from pathlib import PurePath
from typing import Any, NamedTuple

from nnweave.errors import ModelError, UnsupportedError
from nnweave.formats import ModelSource
from nnweave_llm.decoder import MAX_LAYERS
from nnweave_llm.folder import GENAI_CONFIG
from nnweave_llm.settings import Settings

_OPTIMUM_FILES = tuple(
    f"{folder}{stem}{ending}.onnx"
    for ending in ("", "_quantized")
    for folder in ("", "onnx/")
    for stem in ("model", "decoder_model_merged")
)
_LAYERS = "num_hidden_layers", "n_layer", "num_layers", "n_layers"
_CONTEXT = "max_position_embeddings", "n_positions", "max_seq_len", "seq_length"
_SHORT_ROPE = {"phi3": 4096, "phimoe": 4096, "phi3small": 8192}
"""Past the original context, LongRoPE turns keys otherwise, which voids all that is cached."""


class DecoderConfig(NamedTuple):
    files: tuple[str, ...]
    """Where the ONNX file may be, in order of preference."""
    layers: int
    context_length: int
    vocabulary: int
    """0 if not stated. It counts only where the graph cannot be compiled before a run."""
    head_width: int
    """0 if not stated. It is needed because GenAI's ONNX files leave it open."""
    end_tokens: Any
    """As the file has them: an id, a list or nothing."""
    names: dict[str, str]
    """The file's own names for inputs and outputs, by GenAI's words for them."""


def read_config(source: ModelSource) -> DecoderConfig:
    name = PurePath(source.name).name
    config = parse_json(source.data, name)
    return _genai(config.under("model")) if name == GENAI_CONFIG else _optimum(config)


def _genai(model: Settings) -> DecoderConfig:
    decoder = model.under("decoder")
    names = decoder.get("inputs", dict, {}) | decoder.get("outputs", dict, {})
    context_length = model.count("context_length")
    return DecoderConfig(
        (decoder.get("filename", str),),
        decoder.count("num_hidden_layers", most=MAX_LAYERS),
        min(context_length, _SHORT_ROPE.get(model.get("type", str, ""), context_length)),
        model.get("vocab_size", int, 0),
        decoder.count("head_size"),
        model.find("eos_token_id"),
        {role: name for role, name in names.items() if isinstance(name, str)},
    )


def _optimum(config: Settings) -> DecoderConfig:
    if config.find("is_encoder_decoder"):
        raise UnsupportedError("expected a decoder alone, but the model has an encoder too")

    def first_present(keys: tuple[str, ...]) -> str:
        return next((key for key in keys if config.find(key) is not None), keys[0])

    layers = config.count(first_present(_LAYERS), most=MAX_LAYERS)
    context_length = config.count(first_present(_CONTEXT))
    context_length = config.count("original_max_position_embeddings", context_length)
    vocabulary, end_tokens = config.get("vocab_size", int, 0), config.find("eos_token_id")
    return DecoderConfig(_OPTIMUM_FILES, layers, context_length, vocabulary, 0, end_tokens, {})


def find_decoder(source: ModelSource, config: DecoderConfig) -> str:
    """The first of the possible ONNX files that the folder has."""
    errors = []
    for name in config.files:
        try:
            source.companion(name)
        except ModelError as error:
            errors.append(error)
        else:
            return name
    raise ModelError(f"found none of {', '.join(config.files)}: {errors[0]}")


def parse_json(data: bytes, name: str) -> Settings:
    """Keys are paths with dots, and the empty one gives the whole."""
    try:
        tree = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{name} is not valid JSON: {error}") from error

    def child(node: Any, key: str) -> Any:
        return node.get(key) if isinstance(node, dict) else None

    return Settings(lambda path: reduce(child, path.split("."), tree) if path else tree)
