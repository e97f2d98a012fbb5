"""A small vector language over LLVM IR. Only this package touches `llvmlite.ir`."""

from nnweave_cpu.dsl.function import Function
from nnweave_cpu.dsl.memory import Pointer
from nnweave_cpu.dsl.values import Index, Operand, Truth, Value, may_hold
from nnweave_cpu.dsl.variables import Variable

__all__ = ["Function", "Index", "Operand", "Pointer", "Truth", "Value", "Variable", "may_hold"]
