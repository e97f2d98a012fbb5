"""A backend's table of operators. Each has one row: its support, fusion, rewrites and lowering."""

from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from nnweave.compiler.kernels.kernel import Kernel
from nnweave.compiler.lowering.fusion import Fusion, Group
from nnweave.ir import Node, Operator, Rule
from nnweave.lazy import dataclass

_Context = TypeVar("_Context", contravariant=True)


@dataclass(frozen=True)
class Registration(Generic[_Context]):
    """All that the compiler knows of one operator."""

    lower: Callable[[_Context, Group], Kernel | None] | None = None
    """Gives the kernel for a group that starts with it, or launches what is needed and gives None.

    Leave it out if `rules` always replace the operator.
    """
    fusion: Fusion = Fusion()
    rules: Sequence[Rule | Callable[[_Context], Rule]] = ()
    """Tried in order, before fusion. One that needs the target is a function of the context."""
    check: Callable[[Node], str | None] = lambda _: None
    """The reason to decline a node, if there is one."""


class Operators(dict[type[Operator], Registration[_Context]]):
    """An operator without a row of its own takes that of its nearest base class.

    Rules are the exception: those of a base class see all its subclasses.
    """

    def find(self, op: Operator) -> Registration[_Context] | None:
        return next((self[kind] for kind in type(op).__mro__ if kind in self), None)

    def rules(self, c: _Context) -> Iterator[Rule]:
        for kind, registration in self.items():
            for rule in registration.rules:
                yield Rule((kind,), (rule if isinstance(rule, Rule) else rule(c)).function)

    def fusion_of(self, node: Node) -> Fusion:
        registration = self.find(node.op)
        assert registration, f"{node} is not registered"
        return registration.fusion

    def lower(self, c: _Context, group: Group) -> Kernel | None:
        registration = self.find(group.head.op)
        assert registration and registration.lower, f"no rule replaced {group.head}"
        return registration.lower(c, group)
