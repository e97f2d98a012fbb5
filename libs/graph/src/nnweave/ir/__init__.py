"""The graph IR that all formats load into and all backends read."""

from nnweave.ir.builder import Builder, NeedsSpecialization
from nnweave.ir.composite import Composite, decomposition
from nnweave.ir.dims import Bindings, Dim, Expr, Shape, fresh_symbol, symbol
from nnweave.ir.elements import NARROW_TYPES, ElementType
from nnweave.ir.folding import Evaluator
from nnweave.ir.graph import Graph, Node, State, Value
from nnweave.ir.guards import Guard, require, require_at_least, require_equal
from nnweave.ir.operator import Operator, operator
from nnweave.ir.origins import Label, Origin
from nnweave.ir.rewrite import Rule, apply_rules, rewrite
from nnweave.ir.types import Array, DType, Quantization, TensorType
from nnweave.ir.verify import verify

__all__ = [
    "NARROW_TYPES",
    "Array",
    "Bindings",
    "Builder",
    "Composite",
    "DType",
    "Dim",
    "ElementType",
    "Evaluator",
    "Expr",
    "Graph",
    "Guard",
    "Label",
    "NeedsSpecialization",
    "Node",
    "Operator",
    "Origin",
    "Quantization",
    "Rule",
    "Shape",
    "State",
    "TensorType",
    "Value",
    "apply_rules",
    "decomposition",
    "fresh_symbol",
    "operator",
    "require",
    "require_at_least",
    "require_equal",
    "rewrite",
    "symbol",
    "verify",
]
