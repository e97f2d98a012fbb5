"""Kernels: descriptions of loops that write themselves as code. They know nothing of graphs.

Start with `kernel`, then `formula` and `map`, the simplest. `gemm`, `winograd` and `window` do most
of a model's work, on the shared parts `tile`, `epilogue` and `fold`.
"""
