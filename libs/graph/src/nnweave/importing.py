"""Traces a parsed model into a graph for given shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from nnweave.errors import ConfigError, Error, InputError, ModelError, UnsupportedError
from nnweave.hints import unknown
from nnweave.ir import (
    Array,
    Builder,
    Composite,
    Dim,
    Evaluator,
    Graph,
    NeedsSpecialization,
    Node,
    Operator,
    Shape,
    TensorType,
    Value,
    symbol,
)
from nnweave.ir.dims import depends_on_data
from nnweave.ir.types import float32
from nnweave.ir.verify import infer
from nnweave.lazy import dataclass
from nnweave.limits import Limits
from nnweave.model import IModel, TensorSpec

__all__ = ["declared_shapes", "naming", "symbolic", "trace", "trace_declared"]

KeepsWhole: TypeAlias = Callable[[Node], bool]
"""Whether a composite operator stays whole, in place of its decomposition."""


@dataclass(frozen=True, eq=False)
class ImportedGraph:
    """A model in the IR. The graph's states follow the named inputs and outputs."""

    graph: Graph
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    model: IModel | None = None
    """Where it comes from. Its metadata and its other signatures are saved with the graph."""


class _TracingBuilder(Builder):
    """Remembers every tensor of the file, also those that fold away or that no output needs.

    It counts nodes as they come, since a few bytes of a file can ask for any number of them.
    """

    def __init__(
        self,
        evaluate: Evaluator,
        limits: Limits,
        keeps_whole: KeepsWhole | None,
        defers_weights: bool,
        name: str = "",
        parent: Builder | None = None,
    ) -> None:
        super().__init__(evaluate, Graph(name), parent)
        self._limits = limits
        self._keeps_whole, self._defers_weights = keeps_whole, defers_weights
        self._expanded_bytes = 0
        self.named: dict[str, Value] = {}
        self._nonzeros: dict[tuple[Value, ...], tuple[Value, ...]] = {}

    def subgraph(self, name: str = "") -> Builder:
        policy = self._keeps_whole, self._defers_weights
        return _TracingBuilder(self.evaluate, self._limits, *policy, name, self)

    def expect(self, count: int) -> None:
        self._limits.check("nodes", self._root.added + count, "the model")

    def add_all(self, op: Operator, *inputs: Value) -> tuple[Value, ...]:
        if isinstance(op, Composite) and self._decomposes(op, inputs):
            with self.guarding():
                self._count_expansion(op, inputs)
                return (op.decompose(self, *inputs),)
        if op.kind == "NonZero":
            # Exporters repeat it for each use of a mask, and no later pass can merge two symbols.
            if inputs not in self._nonzeros:
                self._nonzeros[inputs] = super().add_all(op, *inputs)
            return self._nonzeros[inputs]
        if self.stretches:
            from nnweave.compose.stretching import stretch_operands

            return super().add_all(op, *stretch_operands(self, op, inputs))
        return super().add_all(op, *inputs)

    def _count_expansion(self, op: Composite, inputs: Sequence[Value]) -> None:
        """Importers count packed weights as they are stored."""
        from nnweave.composites.packed import check_expansion

        root = self._root
        assert isinstance(root, _TracingBuilder)
        root._expanded_bytes = check_expansion(op, inputs, root._expanded_bytes, self._limits)

    def _decomposes(self, op: Composite, inputs: Sequence[Value]) -> bool:
        from nnweave.composites.packed import may_stay_packed

        if self.stretches and any(depends_on_data(dim) for x in inputs for dim in x.shape):
            return True  # only simple operators are stretched
        with self.guarding():
            node = Node(op, inputs, infer(op, [x.type for x in inputs]), self.origins)
        node.detach()
        if self._defers_weights and may_stay_packed(node):
            return False  # its readers decide, once they are known
        return not (self._keeps_whole and self._keeps_whole(node))

    def capture(self, outer: Value) -> Value:
        """A body gets packed weights of its own, as it does constants."""
        from nnweave.composites import PackedWeights

        is_foreign = self._parent and outer not in self._locals
        if is_foreign and isinstance(op := outer.op, PackedWeights):
            return self.add(op, *outer.operands)
        return super().capture(outer)

    def label(self, value: Value, name: str) -> Value:
        self.named.setdefault(name, value)
        return super().label(value, name)

    def update_state(self, name: str, value: Value) -> None:
        self.named[name] = value
        super().update_state(name, value)


def trace(
    model: IModel,
    shapes: Sequence[Shape],
    evaluate: Evaluator,
    limits: Limits,
    *,
    pinned: Mapping[int, Array] | None = None,
    outcomes: Mapping[Dim, bool] | None = None,
    outputs: Sequence[str] | None = None,
    float_io: bool = False,
    stretch: bool = False,
    keeps_whole: KeepsWhole | None = None,
) -> ImportedGraph:
    """A pinned input stays an input of the graph, but the model gets a constant in its place.
    `outcomes` decide the branches on these conditions of sizes, and become guards.

    With `stretch`, a size that depends on data may be 1 and broadcast. A size that the file fixes
    may differ where the graph carries it through. A batch that it does not carry becomes a loop
    over the samples, and any other such size is an `InputError`.

    Composite operators are decomposed, except those for which `keeps_whole` is true.
    """
    options = outputs, float_io, stretch, outcomes or {}, keeps_whole
    convert = partial(_convert, model, evaluate, limits, *options)
    pairs = zip(model.inputs, shapes, strict=True)
    sizes = (pair for spec, shape in pairs for pair in zip(spec.shape, shape, strict=False))
    if all(isinstance(declared, str) or declared == given for declared, given in sizes):
        graph, names = convert(shapes, pinned or {})
    else:
        from nnweave.resizing import trace_resized

        graph, names = trace_resized(convert, model.inputs, shapes, pinned or {}, evaluate)
        limits.check_graph(graph)
    if keeps_whole:
        from nnweave.composites.packed import settle_packed_weights

        settle_packed_weights(graph, keeps_whole, evaluate, limits)
    return ImportedGraph(graph, tuple(spec.name for spec in model.inputs), names)


def trace_declared(
    model: IModel,
    shapes: Mapping[str, Sequence[int | str]],
    evaluate: Evaluator,
    limits: Limits,
    *,
    outputs: Sequence[str] | None = None,
    float_io: bool = False,
    keeps_whole: KeepsWhole | None = None,
) -> ImportedGraph:
    """The one graph for the declared shapes, or for those that `shapes` put in their place."""
    dims = [symbolic(shape) for shape in declared_shapes(model.inputs, shapes)]
    try:
        imported = trace(
            model,
            dims,
            evaluate,
            limits,
            outputs=outputs,
            float_io=float_io,
            keeps_whole=keeps_whole,
        )
    except NeedsSpecialization as need:
        names = ", ".join(f'"{model.inputs[i].name}"' for i in sorted(need.inputs))
        cause = (
            f"the values of {names}; `convert` takes them with --constant"
            if names
            else "the inputs' sizes; give `shapes`"
        )
        raise UnsupportedError(f"the form of its graph depends on {cause}") from need
    return replace(imported, model=model)


def _convert(
    model: IModel,
    evaluate: Evaluator,
    limits: Limits,
    outputs: Sequence[str] | None,
    float_io: bool,
    stretch: bool,
    outcomes: Mapping[Dim, bool],
    keeps_whole: KeepsWhole | None,
    shapes: Sequence[Shape],
    pinned: Mapping[int, Array],
    decomposed: bool = False,
) -> tuple[Graph, tuple[str, ...]]:
    from nnweave import ops

    b = _TracingBuilder(evaluate, limits, None if decomposed else keeps_whole, bool(keeps_whole))
    b.stretches, b.outcomes = stretch, outcomes
    inputs = []
    for position, (spec, shape) in enumerate(zip(model.inputs, shapes, strict=True)):
        quant = None if float_io else spec.quantization
        converts = quant != spec.quantization
        value = b.input(TensorType(float32 if converts else spec.dtype, shape, quant), spec.name)
        if position in pinned:
            value = b.constant(pinned[position], quant=quant)
        if converts and spec.quantization:
            value = b.add(ops.Quantize(spec.dtype, spec.quantization), value)
        inputs.append(value)
        b.named[spec.name] = value
    limits.check_graph(b.graph)
    results = dict(model.build(b, inputs))
    if outputs is not None:
        known = b.named | results
        for name in outputs:
            if name not in known:
                raise ConfigError(unknown("tensor", name, known))
        results = {name: known[name] for name in outputs}
    values = [b.add(ops.Dequantize(), v) if float_io and v.quant else v for v in results.values()]
    graph = b.finish(values)
    limits.check_graph(graph)
    return graph, tuple(results)


def declared_shapes(
    specs: Sequence[TensorSpec], given: Mapping[str, Sequence[int | str]] | None
) -> list[tuple[int | str, ...]]:
    """The file's input shapes, or the user's in their place."""
    names, given = [spec.name for spec in specs], given or {}
    for name in given:
        if name not in names:
            raise InputError(unknown("input", name, names))
    return [tuple(given.get(spec.name, spec.shape)) for spec in specs]


def with_declared_names(inferred: TensorSpec, declared: Sequence[TensorSpec]) -> TensorSpec:
    """With the file's labels, and its names for dynamic dimensions in place of expressions."""
    spec = next((spec for spec in declared if spec.name == inferred.name), inferred)
    shape = inferred.shape
    if len(spec.shape) == len(shape):
        shape = tuple(
            name if isinstance(size, str) and isinstance(name, str) else size
            for size, name in zip(shape, spec.shape, strict=True)
        )
    return replace(inferred, shape=shape, labels=spec.labels, sample_rate=spec.sample_rate)


def symbolic(shape: Sequence[int | str]) -> Shape:
    """Symbols that depend on data start with "?", so the file's names must not."""
    return tuple(symbol(d.replace("?", "_")) if isinstance(d, str) else d for d in shape)


@contextmanager
def naming(model: str) -> Iterator[None]:
    """Put the model's name in front of errors."""
    try:
        yield
    except Error as error:
        raise named(model, error) from error.__cause__
    except RecursionError as error:
        raise ModelError(f"{model}: its subgraphs or functions are nested too deeply") from error
    except MemoryError as error:
        raise ModelError(f"{model}: there is not enough memory to load it") from error


def named(model: str, error: Error) -> Error:
    if not str(error).startswith(f"{model}: "):
        error.args = (f"{model}: {error}",)
    return error
