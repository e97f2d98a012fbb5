"""The driver that applies rewrite rules to a graph."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from nnweave.errors import ModelError
from nnweave.ir.builder import Builder
from nnweave.ir.folding import Evaluator, Folder
from nnweave.ir.graph import Graph, Node, Value
from nnweave.ir.operator import Operator
from nnweave.ir.origins import Origin
from nnweave.ir.verify import verify
from nnweave.lazy import dataclass

Replacement: TypeAlias = Value | Sequence[Value] | None
MAX_SWEEPS = 16
MAX_REWRITES_PER_NODE = 64
MAX_ORIGINS = 64
"""Past this many, a merged node forgets origins, so that long chains merge in linear time."""


@dataclass(frozen=True)
class Rule:
    kinds: tuple[type[Operator], ...]
    function: Callable[[Builder, Node], Replacement]


def rewrite(*kinds: type[Operator]) -> Callable[[Callable[[Builder, Node], Replacement]], Rule]:
    """Declare a rule for nodes of these kinds: it returns new values for the outputs, or `None`.

    What it builds lands just before the node, and meets the rules in its turn. The new nodes
    inherit the origins of the node and of all that dies with it.
    """
    return lambda function: Rule(kinds, function)


def apply_rules(
    graph: Graph, rules: Iterable[Rule], evaluate: Evaluator, *, checked: bool = False
) -> None:
    """Rewrite a graph and its subgraphs in place until no rule matches.

    With `checked`, verify after every match and name the rule that broke the graph.
    """
    rules_for = _RulesByKind(rules)
    folder = Folder(evaluate)
    for current in graph.walk():
        current.prune()
        b = Builder(evaluate, current)
        b.folder = folder
        # Every rewrite leaves a valid graph, so stopping at a limit only costs speed.
        for _ in range(MAX_SWEEPS):
            if not _sweep(b, rules_for, checked):
                break
            current.prune()
        else:
            assert not checked, "the rules do not settle"


class _RulesByKind(dict[type[Operator], list[Rule]]):
    def __init__(self, rules: Iterable[Rule]) -> None:
        self.rules = tuple(rules)

    def __missing__(self, kind: type[Operator]) -> list[Rule]:
        return self.setdefault(kind, [rule for rule in self.rules if issubclass(kind, rule.kinds)])


def _sweep(b: Builder, rules_for: _RulesByKind, checked: bool) -> bool:
    """Offer each node to its rules in order, and say whether any matched."""
    graph = b.graph
    waiting = graph.nodes[::-1]
    graph.nodes = []
    rewrites = 0
    limit = MAX_REWRITES_PER_NODE * len(waiting)
    while waiting:
        node = waiting.pop()
        rules = rules_for[type(node.op)] if rewrites < limit and node.is_used else ()
        for rule in rules:
            if (built := _apply(b, rule, node)) is not None:
                waiting += reversed(built)
                rewrites += 1
                if checked:
                    _verify_after(rule, graph, waiting[::-1])
                break
        else:
            graph.nodes.append(node)
    return rewrites > 0


def _apply(b: Builder, rule: Rule, node: Node) -> list[Node] | None:
    """The nodes that take the place of `node`, if the rule matches."""
    nodes, start = b.graph.nodes, len(b.graph.nodes)
    b.origins = node.origins
    replacement = rule.function(b, node)
    if replacement is None and len(nodes) == start:
        return None
    built = nodes[start:]
    del nodes[start:]
    if replacement is None:
        for abandoned in built:
            abandoned.detach()
        return None
    values = [replacement] if isinstance(replacement, Value) else replacement
    for old, new in zip(node.outputs, values, strict=True):
        assert old.type.may_equal(new.type), f"{rule.function.__name__} turned {old} into {new}"
        b.graph.replace_uses(old, new)
    dead = _release([node, *(unused for unused in built if not unused.is_used)])
    alive = [new for new in built if new.is_used or new.op.binds]
    origins = {kind: _inherited_origins(kind, dead) for kind in {type(heir.op) for heir in alive}}
    for heir in alive:
        heir.origins = origins[type(heir.op)]
    return alive


def _inherited_origins(heir: type[Operator], dead: list[Node]) -> tuple[Origin, ...]:
    """The origins for a new node of this kind, those of its own kind first.

    Rearrangements travel far, so origins pass between them and other nodes only as a last resort.
    """
    kin = [node for node in dead if node.op.rearranges == heir.rearranges]
    ranked = sorted(kin or dead, key=lambda node: type(node.op) is not heir)
    return tuple(dict.fromkeys(origin for node in ranked for origin in node.origins))[:MAX_ORIGINS]


def _release(dead: list[Node]) -> list[Node]:
    """Detach nodes and all that only they needed, so that rules see true numbers of users."""
    seen = set(dead)
    for current in dead:
        current.detach()
        if current.op.rearranges and current.inputs[0].data is None:
            current.inputs[0].labels += current.output.labels
        for node in (value.producer for value in current.inputs):
            if node and not node.is_used and not node.op.binds and node not in seen:
                dead.append(node)
                seen.add(node)
    return dead[::-1]


def _verify_after(rule: Rule, graph: Graph, waiting: list[Node]) -> None:
    alive = [node for node in graph.nodes + waiting if node.is_used or node.op.binds]
    try:
        verify(Graph(inputs=graph.inputs, outputs=graph.outputs, nodes=alive))
    except ModelError as error:
        raise AssertionError(f"{rule.function.__name__} broke the graph: {error}") from error
