"""Writes graphs as ONNX files.

In reading order: `model` drives, `legalize` rewrites a graph into operators and layouts that ONNX
has, and `nodes` writes each, by the `RULES` of its family's module, into a `graph`. `values`
converts between integers and floats.
"""
