"""Decides whether a model may take other sizes than those that its file declares fixed.

The model is traced with a symbol for each resized axis. `sizes` finds the constants of that graph
that were written for the declared sizes, and `batches` the operators that mix samples.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeAlias

from nnweave.errors import InputError, LimitError, ModelError
from nnweave.ir import Array, Composite, Evaluator, Graph, NeedsSpecialization, Shape
from nnweave.model import TensorSpec
from nnweave.resizing import batches
from nnweave.resizing.axes import Resizing
from nnweave.resizing.sizes import WRITTEN_FOR_ONE_SIZE

Traced: TypeAlias = tuple[Graph, tuple[str, ...]]
"""A graph and the names of its outputs."""


class Convert(Protocol):
    def __call__(
        self, shapes: Sequence[Shape], pinned: Mapping[int, Array], decomposed: bool = False
    ) -> Traced:
        """Trace the model. With `decomposed`, the graph has no composite operators."""


def trace_resized(
    convert: Convert,
    specs: Sequence[TensorSpec],
    shapes: Sequence[Shape],
    pinned: Mapping[int, Array],
    evaluate: Evaluator,
) -> Traced:
    """The graph for these shapes if it carries them through, else a loop over their samples."""
    resizing = Resizing(specs, shapes)
    try:
        return _trace_carried(convert, resizing, shapes, pinned)
    except InputError as error:
        refusal = error
    batched = resizing.batched_inputs()
    if not batched or not pinned.keys().isdisjoint(batched):
        raise refusal
    one = [(1, *shape[1:]) if at in batched else shape for at, shape in enumerate(shapes)]
    sample, names = _trace_carried(convert, Resizing(specs, one), one, pinned)

    def is_squeezed(position: int) -> bool:
        """As by PyTorch's `squeeze()`, which drops a batch of one along with the other ones."""
        count = shapes[batched[0]][0]
        if not isinstance(count, int):  # it may turn out to be 1
            return False
        try:
            whole, _ = convert(shapes, pinned)
        except (ModelError, NeedsSpecialization):
            return False
        return whole.outputs[position].shape == (count, *sample.outputs[position].shape)

    if obstacle := batches.obstacle_to_looping(sample, names, is_squeezed):
        raise InputError(f"{refusal}; nor can the samples run one by one, as {obstacle}")
    return batches.loop_over_samples(sample, batched, shapes, evaluate), names


def _trace_carried(
    convert: Convert, resizing: Resizing, shapes: Sequence[Shape], pinned: Mapping[int, Array]
) -> Traced:
    if not resizing.axes:
        return convert(shapes, pinned)
    static = {at: x for at, x in pinned.items() if resizing.shapes[at] == x.shape}
    try:
        graph, names = convert(resizing.shapes, static)
    except LimitError:
        raise
    except ModelError as error:
        raise resizing.refusal(error) from error
    except NeedsSpecialization as need:
        if need.inputs:
            raise
        raise resizing.refusal(f"{need.origin or 'the graph'}: {WRITTEN_FOR_ONE_SIZE}") from need
    # The proofs know only simple operators, so their verdict is the same for every backend.
    is_opaque = any(isinstance(node.op, Composite) and node.symbols for node in graph.all_nodes())
    guards = resizing.guards(convert(resizing.shapes, static, True)[0] if is_opaque else graph)
    if resizing.shapes != list(shapes):
        graph, names = convert(shapes, pinned)
    graph.guards = resizing.ties | guards | graph.guards
    return graph, names
