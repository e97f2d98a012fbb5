"""What `load` needs of a GGUF file. It lies at the header's start, before the vocabulary."""

from typing import TYPE_CHECKING

from nnweave.formats import ModelSource
from nnweave_llm.decoder import MAX_LAYERS, DecoderFiles
from nnweave_llm.gguf.architectures import find_architecture
from nnweave_llm.gguf.header import Header

if TYPE_CHECKING:
    from nnweave_llm.text.tokenizer import Tokenizer


def find_gguf(source: ModelSource) -> DecoderFiles:
    def read_tokenizer() -> "Tokenizer":
        from nnweave_llm.gguf import vocabulary

        return vocabulary.read_tokenizer(Header(source.read_start))

    _, settings = find_architecture(Header(source.read_start))
    layers = settings.count("block_count", most=MAX_LAYERS)
    return DecoderFiles(source, layers, settings.count("context_length"), read_tokenizer)
