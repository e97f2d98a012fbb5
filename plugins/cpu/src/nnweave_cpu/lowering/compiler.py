"""Turns a graph into a program: a list of kernels over views of memory."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from nnweave import ops
from nnweave.compiler import FIRST_TENSOR, Buffer, Encoding, LaunchList, View
from nnweave.compiler.kernels import Kernel, Signature
from nnweave.compiler.lowering import Assets
from nnweave.ir import Evaluator, Graph, Operator, Rule, apply_rules
from nnweave_cpu.isa import Isa, Target
from nnweave_cpu.lowering import indexing_rules, integer_rules, linear_rules, reduction_rules
from nnweave_cpu.lowering.concatenation import assemble
from nnweave_cpu.lowering.context import Context
from nnweave_cpu.lowering.control import lower_if, lower_scan
from nnweave_cpu.lowering.dynamic_range import dynamic_range_rule
from nnweave_cpu.lowering.estimates import Estimate, typical_sizes
from nnweave_cpu.lowering.fusion import Group, fuse
from nnweave_cpu.lowering.linear import lower_convolution, lower_fully_connected, lower_matmul
from nnweave_cpu.lowering.maps import lower_expression
from nnweave_cpu.lowering.pipelines import chains, lower_chain
from nnweave_cpu.lowering.private_ops import PaddedSelection, SizeTable, SumPool2D, WinogradConv
from nnweave_cpu.lowering.reductions import lower_reduction, lower_rows
from nnweave_cpu.lowering.serial import lower_lines, lower_scatter, lower_selection
from nnweave_cpu.lowering.transposed import convolve_by_phase
from nnweave_cpu.lowering.widening import widening_rule
from nnweave_cpu.lowering.windows import lower_depthwise, lower_pool
from nnweave_cpu.lowering.winograd import lower_winograd
from nnweave_cpu.lowering.winograd_rules import winograd_rule

_LOWERINGS: dict[type[Operator], Callable[[Context, Group], Kernel]] = {
    ops.Conv2D: lower_convolution,
    ops.FullyConnected: lower_fully_connected,
    WinogradConv: lower_winograd,
    ops.MatMul: lower_matmul,
    ops.MaxPool2D: lower_pool,
    SumPool2D: lower_pool,
    ops.Reduce: lower_reduction,
    ops.Softmax: lower_rows,
    ops.Normalize: lower_rows,
    ops.AlongAxis: lower_lines,
    ops.ScatterElements: lower_scatter,
    ops.ScatterND: lower_scatter,
    PaddedSelection: lower_selection,
}


def compile_graph(
    graph: Graph, target: Target, evaluate: Evaluator, winograd: bool = True
) -> tuple[LaunchList, dict[str, Signature]]:
    """Rewrites `graph`, whose nodes the backend must have accepted. Gives the kernels too."""
    _unshare_bodies(graph)
    edges = [*graph.inputs, *graph.outputs]
    views = [
        View.dense(Buffer(region, value.type.nbytes), Encoding.of(value.type), value.shape)
        for region, value in enumerate(edges, FIRST_TENSOR)
    ]
    estimate = typical_sizes(graph)
    apply_rules(graph, _rules(target.isa, estimate, winograd), evaluate)
    assets, inputs = Assets(), len(graph.inputs)
    c = Context(graph, views[:inputs], views[inputs:], target, estimate, assets)
    _lower_graph(c)
    types = [value.type for value in edges]
    program = LaunchList(c.steps, types[:inputs], types[inputs:], assets.constants(), assets.tables)
    return program, assets.kernels


def _rules(isa: Isa, estimate: Estimate, winograd: bool) -> list[Rule]:
    """In the order in which a node tries them."""
    return [
        dynamic_range_rule(isa),
        *linear_rules.RULES,
        convolve_by_phase,
        *reduction_rules.RULES,
        *indexing_rules.RULES,
        *integer_rules.RULES,
        winograd_rule(isa, estimate, floats=winograd),
        widening_rule(isa, estimate),
        linear_rules.pad_first,
    ]


def _unshare_bodies(graph: Graph) -> None:
    """The core keeps the graphs inside operators, so only copies may be rewritten."""
    for part in graph.walk():
        for node in part.nodes:
            held = node.op.attributes.items()
            if bodies := {name: body.copy() for name, body in held if isinstance(body, Graph)}:
                node.op = replace(node.op, **bodies)


def _lower_graph(c: Context) -> None:
    for chain in chains(c, fuse(c.graph)):
        c.nodes = [node for group in chain for node in group.nodes]
        if len(chain) > 1:
            c.launch(lower_chain(c, chain, partial(_kernel, c)))
        else:
            _lower_group(c, chain[0])
    for value, view in zip(c.graph.outputs, c.outputs, strict=True):
        c.nodes = [value.producer] if value.producer else []
        c.copy(value, c.view_of(value), view)


def _lower_group(c: Context, group: Group) -> None:
    node, op = group.head, group.head.op
    if all(value.type.size == 0 for value in node.outputs):
        for value in group.results:
            c.destination(value)
    elif isinstance(op, ops.Concat | ops.Pad):
        assemble(c, node)
    elif isinstance(op, ops.Scan):
        lower_scan(c, node, _lower_graph)
    elif isinstance(op, ops.If):
        lower_if(c, node, _lower_graph)
    elif isinstance(op, SizeTable):
        y = node.output
        c.views[y] = View.dense(c.assets.add_table(op.function), Encoding(y.dtype), y.shape)
    else:
        c.launch(_kernel(c, group))


def _kernel(c: Context, group: Group) -> Kernel:
    node = group.head
    if isinstance(node.op, ops.Elementwise):
        return lower_expression(node.output.shape, c.expression(group), c.target.isa, c.estimate)
    if linear_rules.is_depthwise(node):
        return lower_depthwise(c, group)
    lower = next(lower for kind, lower in _LOWERINGS.items() if isinstance(node.op, kind))
    return lower(c, group)
