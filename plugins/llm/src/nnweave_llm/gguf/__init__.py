"""Reads GGUF files: `header` parses, `model` builds the graph, `vocabulary` the tokenizer."""
