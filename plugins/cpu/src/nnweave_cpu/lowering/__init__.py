"""From a graph to kernels. `compiler` drives these steps, and is the place to start reading.

1. Rewrite: `*_rules`, `dynamic_range` and `widening` leave only operators that have kernels, some
   of them from `private_ops`.
2. Fuse: `fusion` groups the nodes, and `pipelines` chains the groups.
3. Place: `placement` decides where each result is written, and `context` keeps track of it.
4. Lower each group: `linear`, `winograd`, `windows`, `reductions`, `maps`, `serial`,
   `concatenation` and `control`. `formulas` writes their element-wise steps, and `arithmetic`,
   `tiling` and `packing` choose their types, tiles and weights' layout from `estimates`.
"""
