"""Kernels: descriptions of loops that write themselves as code. They know nothing of graphs.

Start with `writer`, then `map`, the simplest. `gemm`, `winograd` and `window` do most of a model's
work, with the help of `tile`, `epilogue` and `fold`.
"""
