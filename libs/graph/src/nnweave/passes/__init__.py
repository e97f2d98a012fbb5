"""Rewrites that keep a graph's results and make it cheaper to run."""

from nnweave import ops
from nnweave.ir import Evaluator, Graph, Rule, apply_rules
from nnweave.passes import (
    activations,
    angles,
    cleanup,
    decoders,
    norms,
    pieces,
    quantized,
    reshapes,
    scalars,
    tables,
    transposes,
    weights,
)
from nnweave.passes.duplicates import merge_duplicates
from nnweave.passes.edges import bodies_before_edges, has_one_signed_channel, sum_meets_edge
from nnweave.passes.layout import layout_rule
from nnweave.passes.matching import is_constant
from nnweave.passes.sizes import size_arithmetic, sparing

__all__ = ["has_one_signed_channel", "simplify", "sum_meets_edge"]

MAX_LAYOUT_ROUNDS = 4

_IN_PLACE = (
    *cleanup.RULES,
    *pieces.RULES,
    *transposes.RULES,
    *quantized.RULES,
    *activations.RULES,
    *angles.RULES,
    *decoders.RULES,
    *norms.RULES,
    *weights.RULES,
    *tables.RULES,
    *scalars.RULES,
)
# These would pull apart the patterns that the rules above look for, so they join later.
_SINKING = (transposes.sink_transpose, *reshapes.RULES)
_EVALUATING = (cleanup.fold_constants, quantized.dequantize_constant)
# These look for edges ahead, but cannot see out of a subgraph.
_MERGING = (
    scalars.merge_affines,
    weights.fold_into_previous,
    weights.fold_into_next,
    weights.scale_before_matmul,
)


def simplify(
    graph: Graph,
    evaluate: Evaluator,
    *,
    checked: bool = False,
    keep_quantized_weights: bool = False,
) -> None:
    """Simplify a graph and its subgraphs in place. `checked` verifies it after every rewrite.

    Quantized constants that float operators read become floats. For a writer,
    `keep_quantized_weights` spares the large ones.
    """

    def settle(*rules: Rule) -> None:
        if bodies := bodies_before_edges(graph):
            rules = tuple(sparing(bodies, rule) if rule in _MERGING else rule for rule in rules)
        if spared := size_arithmetic(graph):
            rules = tuple(rule if rule in _EVALUATING else sparing(spared, rule) for rule in rules)
        apply_rules(graph, rules, evaluate, checked=checked)
        merge_duplicates(graph)

    merge_duplicates(graph)
    settle(*_IN_PLACE)
    for _ in range(MAX_LAYOUT_ROUNDS):
        if not (reorder := layout_rule(graph)):
            break
        settle(reorder, *_IN_PLACE)
    settle(*_IN_PLACE, *_SINKING)
    nodes = graph.all_nodes()
    if any(isinstance(node.op, ops.Dequantize) and is_constant(node.output) for node in nodes):
        expand = quantized.dequantize_constant
        settle(
            quantized.dequantize_small if keep_quantized_weights else expand, *_IN_PLACE, *_SINKING
        )
