"""What a folder's genai_config.json or config.json says of its decoder."""

import json
from functools import reduce
from pathlib import PurePath
from typing import Any, NamedTuple

from nnweave.errors import ModelError, UnsupportedError
from nnweave.formats import ModelSource
from nnweave_llm.settings import Settings

GENAI_CONFIG, OPTIMUM_CONFIG = "genai_config.json", "config.json"

_OPTIMUM_FILES = tuple(
    f"{folder}{stem}{ending}.onnx"
    for ending in ("", "_quantized")
    for folder in ("", "onnx/")
    for stem in ("model", "decoder_model_merged")
)
_LAYERS = "num_hidden_layers", "n_layer", "num_layers", "n_layers"
_CONTEXT = "max_position_embeddings", "n_positions", "max_seq_len", "seq_length"


class DecoderConfig(NamedTuple):
    files: tuple[str, ...]
    """Where the ONNX file may be, in order of preference."""
    layers: int
    context_length: int
    head_width: int
    """Or 0. GenAI's files leave it open."""
    end_tokens: Any
    """As the file has them: an id, a list or nothing."""
    names: dict[str, str]
    """The file's own names for inputs and outputs, by GenAI's words for them."""


def read_config(source: ModelSource) -> DecoderConfig:
    config = parse_json(source.data, PurePath(source.name).name)
    if source.name.endswith(GENAI_CONFIG):
        decoder = config.under("model.decoder")
        names = decoder.get("inputs", dict, {}) | decoder.get("outputs", dict, {})
        return DecoderConfig(
            (decoder.get("filename", str),),
            decoder.count("num_hidden_layers"),
            config.count("model.context_length"),
            decoder.count("head_size"),
            config.find("model.eos_token_id"),
            {role: name for role, name in names.items() if isinstance(name, str)},
        )
    if config.find("is_encoder_decoder"):
        raise UnsupportedError("expected a decoder alone, but the model has an encoder too")
    layers, context_length = (
        config.count(next((key for key in keys if config.find(key) is not None), keys[0]))
        for keys in (_LAYERS, _CONTEXT)
    )
    return DecoderConfig(_OPTIMUM_FILES, layers, context_length, 0, config.find("eos_token_id"), {})


def find_decoder(source: ModelSource, config: DecoderConfig) -> str:
    """The first of the possible ONNX files that the folder has."""
    errors = []
    for name in config.files:
        try:
            ModelSource(
                source.name, b"", source.path, companions=dict(source.companions)
            ).companion(name)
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
