"""The kernel language: scalars, vectors, pointers and structured control flow, embedded in Python.

Running a kernel's Python code writes it through an `Emitter`, which each backend supplies.
"""

from nnweave.compiler.dsl import mathlib, numeric, trigonometry
from nnweave.compiler.dsl.emitter import Emitter, Handle, Typed
from nnweave.compiler.dsl.pointers import Pointer
from nnweave.compiler.dsl.registers import Function, Index, Register, Truth, Variable, may_hold

__all__ = [
    "Emitter",
    "Function",
    "Handle",
    "Index",
    "Pointer",
    "Register",
    "Truth",
    "Typed",
    "Variable",
    "mathlib",
    "may_hold",
    "numeric",
    "trigonometry",
]
