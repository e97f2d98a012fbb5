"""From written kernels to a running model: code generation, linking, threads and the entry.

In Python: `executable` joins a `library` of kernels to a `table` of calls, and `binding` makes it
callable. In generated code: `entries`, then `walker`, `sharing`, `workers` and `trials`. `layouts`
has the records that pass between the two, and `object_layout` what generated code knows of arrays.
"""
