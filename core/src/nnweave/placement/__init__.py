"""Decides where each node runs, and turns a graph into a program.

`programs` takes these steps in order:

1. `assignment` gives each node to one of the `backends`. `composites` has asked them, during
   tracing, which composite operators stay whole.
2. `cost` may move nodes, by the stored timings.
3. `placer` cuts the graph into `partitions`, and has each backend prepare its own.
4. `wiring` makes the jobs and the transfers between them.

`explanation` records where each operator went, and why.
"""
