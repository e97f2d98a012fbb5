"""From written kernels to a running model: code generation, linking, threads and the entry.

In Python: `table` compiles a launch list to a size program, `table_maker` runs that for a shape,
`executable` runs the table, and `binding` makes the builtins. In generated code: `entries`, with
`admission`, `filler` and `pools`; then `walker`, `sharing`, `workers` and `trials`. `layouts` has
the `records` that pass between the two, and `object_layout` what generated code knows of arrays.
"""
