"""Kernels: descriptions of loops that write themselves as code. They know nothing of graphs.

Start with `writer`, then `map`, the simplest. `gemm`, `winograd`, `window` and `attention` do most
of a model's work, on the register tile of `tile` and `epilogue`. The `rounded_` and `crossed_`
modules are faster forms of the float products, and the `panel_` ones read packed weights.
"""
