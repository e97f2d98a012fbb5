"""Generates text with language models: GGUF files, and ONNX folders from GenAI or optimum.

Every load of any model imports this package as a plugin, so its parts wait until they are used.
"""

from typing import TYPE_CHECKING

from nnweave.lazy import exports

if TYPE_CHECKING:
    from nnweave_llm.generation import Generation, GenerationOptions
    from nnweave_llm.model import LanguageModel, load
    from nnweave_llm.sequence import TokenSequence
    from nnweave_llm.text.tokenizer import Tokenizer

__all__ = ["Generation", "GenerationOptions", "LanguageModel", "TokenSequence", "Tokenizer", "load"]

_MODULES = {
    "generation": ["Generation", "GenerationOptions"],
    "model": ["LanguageModel", "load"],
    "sequence": ["TokenSequence"],
    "text.tokenizer": ["Tokenizer"],
}
__getattr__ = exports(__name__, _MODULES)
