"""From a graph to this backend's kernels, on `nnweave.compiler`. Start at `operators`.

It names each operator's rewrite rules, and the function that gives its kernel. `pipelines` joins
several groups into one kernel. `arithmetic`, `tiling` and `packing` choose types, tiles and the
layout of weights, by the cost model in `estimates`; `rounding` and `crossing` decide where a float
product takes a faster form.
"""
