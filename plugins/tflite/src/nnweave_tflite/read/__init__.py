"""Reads files into the IR.

In reading order: `file` and `tensors` resolve what the file declares, `model` offers it as a model,
and `tracing` hands each operator as a `call` to its reader in `operators`. `package` joins models.
"""
