"""Brings a model into the all-integer form that TFLite Micro and the Ethos-U run."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace

from nnweave import ImportedGraph, compose, ops
from nnweave.errors import UnsupportedError
from nnweave.ir import (
    Builder,
    DType,
    Graph,
    Label,
    Node,
    Value,
    apply_rules,
    int8,
    int16,
    int32,
    int64,
    rewrite,
)
from nnweave.passes import simplify
from nnweave_quantize.layers import COMPUTING, KEEPING_SCALE, is_real
from nnweave_quantize.models import Model, name_tensors
from nnweave_quantize.statistics import Range
from nnweave_quantize.targets import Target, spelling
from nnweave_quantize.targets.states import gated_cell, state_groups, tie_states
from nnweave_tflite.write import find_lstms, quantize_lstms

MAX_UNROLLED = 20_000
"""Operators. A microcontroller holds a record of each in RAM."""
HEADROOM = 2
"""With no float to fall back on, one of 16 bits is spent on inputs unlike the samples."""
_ONLY_INT8 = ops.Elu, ops.Exp, ops.Gather, ops.PRelu, ops.ReduceExtreme, ops.SquaredDifference


class EmbeddedForm:
    """`imported` is the float model, with loops unrolled and with only operators that have kernels.

    Tensors are known here by name, as the quantizer copies the graph.
    """

    def __init__(self, model: Model, target: Target) -> None:
        self.model, self.target = _with_fixed_shapes(model, target), target
        self._evaluate = evaluate = model.runtime.evaluate
        imported = self.model.in_float
        self._roles: dict[Label, Hashable] = {}
        """Marks the tensors that need 16 bits. The steps of a loop have the same roles."""
        graph = imported.graph.copy()
        self._lstms = list(find_lstms(graph))
        apply_rules(graph, [rewrite(ops.Scan)(self._unroll), *spelling.RULES], evaluate)
        simplify(graph, evaluate)
        apply_rules(graph, [rewrite(ops.Normalize)(self._normalize), *spelling.RULES], evaluate)
        name_tensors(graph)
        self.imported = replace(imported, graph=graph)

        known = {value.name for value in imported.graph.values()}
        self.has_new_tensors = any(y.name not in known for n in graph.nodes for y in n.outputs)
        self._states = state_groups(self.imported)
        self._in_lstms = {y.name for lstm in find_lstms(graph) for y in lstm.tensors()}
        self._alike: dict[Hashable, list[str]] = defaultdict(list)
        for value in graph.values():
            for label in self._roles.keys() & value.labels:
                self._alike[self._roles[label]].append(value.name)
        self._wide = {name for names in self._alike.values() for name in names}
        self._wide |= {y.name for group in self._states for y in gated_cell(graph, group)}
        lacking = {
            node: f"there is no integer {node.op.kind}"
            for node in graph.nodes
            if any(map(is_real, node.outputs)) and not (self.dtypes(node) or self.is_in_lstm(node))
        }
        target.refuse_layers(model, lacking)

    def is_in_lstm(self, node: Node) -> bool:
        """Whether it stays in float until `finish` makes one integer operator of its layer."""
        return node.outputs[0].name in self._in_lstms

    def state_edges(self, graph: Graph) -> list[Value]:
        inputs = [graph.inputs[at] for group in self._states for at in group.inputs]
        return inputs + [graph.outputs[at] for group in self._states for at in group.outputs]

    def dtypes(self, node: Node) -> tuple[DType, ...]:
        """The types of activation that the node may have, cheapest first."""
        op, has_npu = node.op, self.target.has_npu
        if self.is_in_lstm(node):
            return ()
        if not isinstance(op, (*COMPUTING, *KEEPING_SCALE, ops.Rsqrt, ops.Elu)):
            return ()
        if (
            isinstance(op, _ONLY_INT8)
            or (isinstance(op, ops.Pad) and op.mode != "constant")
            or (isinstance(op, ops.Resize2D) and op.mode != "nearest")
            or (isinstance(op, ops.MatMul) and has_npu)
        ):
            return (int8,)
        feeds_rsqrt = any(isinstance(user.op, ops.Rsqrt) for user in node.output.users)
        lacks_int8 = isinstance(op, ops.Rsqrt) or (isinstance(op, ops.Gelu) and not has_npu)
        is_wide = lacks_int8 or feeds_rsqrt or node.output.name in self._wide
        return (int16,) if is_wide else (int8, int16)

    def tied(self, ranges: Mapping[str, Range], dtype: DType) -> dict[str, Range]:
        """One range for all steps of a loop, which can then share their biases.

        A state's input covers its output, though it may have been zero in each sample.
        """
        room = HEADROOM if dtype == int16 else 1
        tied = {name: (room * low, room * high) for name, (low, high) in ranges.items()}

        def widen(names: list[str], sources: list[str]) -> None:
            if spans := [tied[name] for name in (*names, *sources) if name in tied]:
                lows, highs = zip(*spans, strict=True)
                tied.update({name: (min(lows), max(highs)) for name in names if name in tied})

        for names in self._alike.values():
            widen(names, [])
        graph = self.imported.graph
        for inputs, outputs in self._states:
            sources = [_measured(graph.outputs[at], tied).name for at in outputs]
            widen([graph.inputs[at].name for at in inputs], sources)
        return tied

    def finish(self, quantized: ImportedGraph) -> ImportedGraph:
        graph = quantized.graph
        quantize_lstms(graph, self._evaluate)
        simplify(graph, self._evaluate)
        tie_states(Builder(self._evaluate, graph), self._states)
        simplify(graph, self._evaluate)
        apply_rules(graph, [_position_of_stored], self._evaluate)
        b = Builder(self._evaluate, graph)
        graph.set_outputs(
            [compose.cast(b, y, int32) if y.dtype == int64 else y for y in graph.outputs]
        )
        return quantized

    def _mark(self, value: Value, name: str, role: Hashable) -> None:
        if value.data is None:
            value.labels.append(label := Label(f"{name}/{len(self._roles)}"))
            self._roles[label] = role

    def _normalize(self, b: Builder, node: Node) -> Value:
        assert isinstance(node.op, ops.Normalize)
        start = len(b.graph.nodes)
        result = spelling.normalized(b, node.op, *node.inputs)
        result.labels = list(node.output.labels)
        for new in b.graph.nodes[start:]:
            if not new.op.rearranges:
                self._mark(new.output, f"{node.output.name}/{new.op.kind}", new)
        return result

    def _unroll(self, b: Builder, node: Node) -> list[Value] | None:
        op = node.op
        assert isinstance(op, ops.Scan)
        if any(lstm.outputs.producer is node for lstm in self._lstms):
            return None
        if not isinstance(op.steps, int) or not op.steps:
            return None
        if op.steps * len(op.body.nodes) > MAX_UNROLLED:
            raise UnsupportedError(
                f"{node}: its {op.steps} steps would be over {MAX_UNROLLED:,} operators on "
                f"{self.target.name}; give the model fewer steps a run with --shape"
            )
        carried, scanned = node.inputs[: op.carried], node.inputs[op.carried :][: op.scanned]
        fixed = node.inputs[op.carried + op.scanned :]
        values = {v: Value(v.type, v.data) for v in op.body.values() if v.data is not None}
        rows: dict[int, tuple[Value, ...]] = {}
        for step in range(op.steps)[:: -1 if op.reverse else 1]:
            parts = [compose.squeeze(b, compose.narrow(b, x, 0, step, 1), [0]) for x in scanned]
            values.update(zip(op.body.inputs, (*carried, *parts, *fixed), strict=True))
            for inner in op.body.nodes:
                results = b.add_all(inner.op, *(values[x] for x in inner.inputs))
                values.update(zip(inner.outputs, results, strict=True))
                for old, new in zip(inner.outputs, results, strict=True):
                    self._mark(new, f"{node.outputs[0].name}/{inner.op.kind}", old)
            results = tuple(values[y] for y in op.body.outputs)
            carried, rows[step] = results[: op.carried], results[op.carried :]
        columns = zip(*(rows[step] for step in range(op.steps)), strict=True)
        return [*carried, *(compose.stack(b, column, 0) for column in columns)]


def _with_fixed_shapes(model: Model, target: Target) -> Model:
    """A free batch becomes 1."""
    batches = {spec.shape[0] for spec in model.inputs if spec.shape}
    free = {size for spec in model.inputs for size in spec.shape if isinstance(size, str)}
    if not free:
        return model
    if free - batches:
        specs = (str(spec) for spec in model.inputs if (free - batches) & {*spec.shape})
        raise UnsupportedError(
            f"{model.name}: {target.name} needs fixed sizes for {', '.join(specs)}; "
            "give them with --shape, or in Python with Model(..., shapes=...)"
        )
    shapes = {s.name: [1 if size in free else size for size in s.shape] for s in model.inputs}
    options = {"signature": model.signature, "runtime": model.runtime, **model.options}
    return Model(model.source, shapes=shapes, **options)


def _measured(value: Value, ranges: Mapping[str, Range]) -> Value:
    while value.name not in ranges and value.operands:
        value = value.operands[0]
    return value


@rewrite(ops.ArgExtreme)
def _position_of_stored(b: Builder, node: Node) -> Value | None:
    (x,) = node.inputs
    return b.add(node.op, *x.operands) if isinstance(x.op, ops.Dequantize) else None
