"""Generates text with language models: GGUF files, and ONNX folders from GenAI or optimum.

Every load of any model imports this package as a plugin, so its parts wait until they are used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nnweave_llm.generation import Generation, GenerationOptions
    from nnweave_llm.model import LanguageModel, load
    from nnweave_llm.sequence import TokenSequence
    from nnweave_llm.text.tokenizer import Tokenizer

__all__ = ["Generation", "GenerationOptions", "LanguageModel", "TokenSequence", "Tokenizer", "load"]

_HOMES = {
    "Generation": "generation",
    "GenerationOptions": "generation",
    "LanguageModel": "model",
    "TokenSequence": "sequence",
    "Tokenizer": "text.tokenizer",
    "load": "model",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
