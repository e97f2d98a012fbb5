"""A model as the tools see it: a simplified graph whose tensors all have names."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

import nnweave
from nnweave import ImportedGraph, integer, ops
from nnweave.errors import LimitError, UnsupportedError
from nnweave.formats import IModel, Location, ModelSource, TensorSpec, open_source
from nnweave.importing import declared_shapes, naming, trace
from nnweave.ir import (
    Array,
    Builder,
    Graph,
    Label,
    NeedsSpecialization,
    Node,
    Value,
    apply_rules,
    rewrite,
)
from nnweave.lazy import cached_property
from nnweave.passes import simplify
from nnweave_cli.files import check_target, model_files


class Model:
    """A model file with the options of `nnweave.load`, read once for all that is done to it."""

    def __init__(
        self,
        source: Location | ModelSource,
        *,
        shapes: Mapping[str, Sequence[int | str]] | None = None,
        signature: str | None = None,
        runtime: nnweave.Runtime | None = None,
        **options: Any,
    ) -> None:
        self.source = source if isinstance(source, ModelSource) else open_source(source)
        self.runtime = runtime or nnweave.Runtime()
        self.options, self.shapes, self.signature = options, shapes, signature
        self._form: dict[str, Any] = {"shapes": shapes, "signature": signature}

    @staticmethod
    def of(model: AnyModel) -> Model:
        return model if isinstance(model, Model) else Model(model)

    @property
    def name(self) -> str:
        return self.source.name

    @cached_property
    def parsed(self) -> IModel:
        return self.runtime.open(self.source, signature=self.signature)

    @property
    def inputs(self) -> list[TensorSpec]:
        specs = self.parsed.inputs
        shapes = declared_shapes(specs, self.shapes)
        return [replace(spec, shape=shape) for spec, shape in zip(specs, shapes, strict=True)]

    def load(self, **options: Any) -> nnweave.Session:
        """A session of the file as it is."""
        return self.runtime.load(self.source, **self._form, **self.options | options)

    def imported(self, simplified: bool = True, standalone: bool = False) -> ImportedGraph:
        return self.runtime.import_graph(
            self.source, **self._form, simplified=simplified, standalone=standalone
        )

    def specialized(self, arrays: Sequence[Array]) -> tuple[ImportedGraph, dict[int, Array]]:
        """Simplified for these inputs' sizes, and for the values of those that decide its form."""
        runtime, parsed = self.runtime, self.parsed
        limits = runtime.config.limits
        shapes = [array.shape for array in arrays]
        pinned: dict[int, Array] = {}
        with naming(self.name):
            while True:
                try:
                    imported = trace(parsed, shapes, runtime.evaluate, limits, pinned=pinned)
                except NeedsSpecialization as need:
                    pinned |= {n: arrays[n].astype(parsed.inputs[n].dtype) for n in need.inputs}
                else:
                    simplify(imported.graph, runtime.evaluate)
                    return imported, pinned

    @cached_property
    def in_float(self) -> ImportedGraph:
        """Simplified and named, with float weights in float layers. Shared, so copy it to edit."""
        return self.to_float(self.imported(simplified=False, standalone=not self.others))

    def to_float(self, imported: ImportedGraph) -> ImportedGraph:
        evaluate = self.runtime.evaluate
        apply_rules(imported.graph, [_dequantize_weights], evaluate)
        simplify(imported.graph, evaluate)
        name_tensors(imported.graph)
        return imported

    @cached_property
    def others(self) -> list[ImportedGraph]:
        """The graphs of the file's other signatures, with the types that they have.

        A signature that was asked for by name is left alone if the others cannot be read, or if
        they set its variables, which would then have to stay in float.
        """
        try:
            with self._advising_signature(), naming(self.name):
                others = [self.runtime.import_graph(model) for model in self.parsed.other_graphs()]
        except UnsupportedError:
            if self.signature is None:
                raise
            return []
        is_chosen = bool(others) and self.signature is not None
        return [] if is_chosen and set_elsewhere(self.imported().graph, others) else others

    def start(self, imported: ImportedGraph, **options: Any) -> nnweave.Session:
        """A session of a graph made from this model, under the model's options."""
        model = nnweave.GraphModel(imported.graph, imported.input_names, imported.output_names)
        model.inputs = _described(model.inputs, self.parsed.inputs)
        model.outputs = _described(model.outputs, self.parsed.outputs)
        try:
            return self.runtime.load(model, **self.options | options)
        except nnweave.Error as error:
            cause = str(error).removeprefix(f"{type(model).__name__}: ")
            raise type(error)(f"{self.name}: {cause}") from error

    def check_writable(self, path: str | os.PathLike[str]) -> None:
        """Find out, before any long work, what the path's format cannot express."""
        writer, imported = self.runtime.writer_for(path), self.in_float
        # The float model may be too large for one file, and the result not.
        with self._advising_shapes(), naming(os.fspath(path)), suppress(LimitError):
            writer.write(imported.graph, imported.input_names, imported.output_names)
        others = self.others
        with self._advising_signature(), naming(os.fspath(path)):
            for other in others:
                writer.write(other.graph, other.input_names, other.output_names)

    def save(
        self,
        imported: ImportedGraph,
        others: Sequence[ImportedGraph],
        path: str | os.PathLike[str],
        inputs: Iterable[Path] = (),
    ) -> None:
        self.check_target(path, inputs)
        with self._advising_signature() if others else nullcontext(), self._advising_shapes():
            self.runtime.save(imported, path, others)

    def check_target(
        self,
        path: str | os.PathLike[str],
        others: Iterable[Path] = (),
        suffixes: Sequence[str] = (),
    ) -> None:
        """Refuse to write over any file of the model, or over one of the other inputs."""
        check_target(Path(path), chain(others, model_files(self.source, self.runtime)), suffixes)

    @contextmanager
    def _advising_shapes(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            free = [str(s) for s in self.inputs if any(isinstance(size, str) for size in s.shape)]
            if not free or not re.search(r"\bsize\b", str(error)):
                raise
            raise UnsupportedError(
                f"{error}\nThe sizes of {', '.join(free)} are not all set; "
                "give them with --shape, or in Python with Model(..., shapes=...)"
            ) from error

    @contextmanager
    def _advising_signature(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            if len(self.parsed.signatures) < 2:
                raise
            raise UnsupportedError(
                f"{error}\nAll of the signatures {', '.join(self.parsed.signatures)} are written; "
                "`convert --signature NAME` writes one alone"
            ) from error


AnyModel: TypeAlias = Model | Location


def set_elsewhere(graph: Graph, others: Iterable[ImportedGraph]) -> list[Value]:
    """The graph's states that another signature assigns."""
    assigned = {
        name for other in others for name, old, new in _states(other.graph) if old is not new
    }
    return [value for name, value, _ in _states(graph) if name in assigned]


def _states(graph: Graph) -> list[tuple[str, Value, Value]]:
    """Each state's name, and its values before and after a run."""
    backwards = zip(graph.states[::-1], graph.inputs[::-1], graph.outputs[::-1], strict=False)
    return [(state.name, old, new) for state, old, new in backwards]


def _described(specs: Sequence[TensorSpec], originals: Sequence[TensorSpec]) -> list[TensorSpec]:
    """With what the file's metadata says of the tensors of the same names."""
    known = {spec.name: spec for spec in originals}
    return [
        replace(known.get(s.name, s), dtype=s.dtype, shape=s.shape, quantization=s.quantization)
        for s in specs
    ]


def with_outputs(imported: ImportedGraph, graph: Graph, outputs: Sequence[Value]) -> ImportedGraph:
    """`graph`, a copy of the imported one, giving these values in place of the model's outputs."""
    graph.set_outputs([*outputs, *graph.outputs[len(imported.output_names) :]])
    return replace(imported, graph=graph, output_names=tuple(map(str, range(len(outputs)))))


def activations(graph: Graph) -> list[Value]:
    return [value for value in graph.values() if value.data is None]


def name_tensors(graph: Graph) -> None:
    """Give every computed tensor a name of its own, which is the same in any process."""
    uses: Counter[str] = Counter()
    taken = {value.name for value in activations(graph)}
    for value in activations(graph):
        name = base = value.name or _made_up_name(value.producer)
        while uses[name] or (name != value.name and name in taken):
            uses[base] += 1
            name = f"{base}_{uses[base]}"
        uses[name] += 1
        if name != value.name:
            value.labels.insert(0, Label(name))


def _made_up_name(node: Node | None) -> str:
    if node is None:
        return "state"
    owner = next((origin.name or f"{origin.kind}_{origin.index}" for origin in node.origins), "")
    return f"{owner}/{node.op.kind}"


@rewrite(ops.Weighted, ops.MatMul)
def _dequantize_weights(b: Builder, node: Node) -> Value | None:
    x, w, *bias = node.inputs
    if x.quant or not w.quant or w.data is None:
        return None
    return b.add(node.op, x, b.constant(integer.dequantize(w.data, w.type)), *bias)
