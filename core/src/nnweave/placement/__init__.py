"""Decides where each node runs, and turns a graph into a program.

`programs` has the steps in order: the `assignment` of nodes to `backends`, perhaps changed by their
`cost` under stored `timings`; the `placer`, which offers backends their `parts`; and the `wiring`
of jobs. The `explanation` keeps the reasons.
"""
