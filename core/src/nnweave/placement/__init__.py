"""Decides where each node runs, and turns a graph into a program.

`programs` takes these steps in order:

1. `assignment` gives each node to one of the `backends`. `composites` has asked them, during
   tracing, which composite operators stay whole.
2. The cost scheduler may move nodes, or else a device gives up its small islands.
3. `placer` cuts the graph into partitions, and has each backend prepare its own.
4. `wiring` makes the jobs and the transfers between them.

The algorithms of steps 2 and 3, and the record of where each operator went, are in
`nnweave.partitioning`.
"""
