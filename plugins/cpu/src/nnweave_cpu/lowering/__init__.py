"""From a graph to this backend's kernels, on `nnweave.compiler`. Start at `operators`.

- Its own rewrite rules: `dynamic_range`, `winograd_rules` and `widening`, with `private_ops`.
- A kernel for each group: `linear`, `winograd`, `windows`, `reductions`, `maps` and `serial`.
  `pipelines` joins several groups into one kernel.
- Types, tiles and the layout of weights: `arithmetic`, `tiling` and `packing`, from `estimates`.
"""
