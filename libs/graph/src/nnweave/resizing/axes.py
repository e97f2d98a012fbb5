"""The axes of the inputs that a caller has resized, and what a graph demands of them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from nnweave.errors import InputError
from nnweave.ir import Bindings, Dim, Expr, Graph, Guard, Origin, Shape, symbol
from nnweave.ir.dims import depends_on_data, substitute, symbols_of
from nnweave.model import TensorSpec
from nnweave.resizing import batches, sizes


@dataclass(frozen=True)
class Axis:
    input: TensorSpec
    index: int
    declared: int
    given: Dim

    @property
    def is_batch(self) -> bool:
        """Whether each index along it makes an input of the declared size."""
        return self.index == 0 and self.declared == 1

    @property
    def may_hold_samples(self) -> bool:
        """A size of 1 shows nothing of how a model treats neighbours along that axis."""
        return self.declared == 1 or (self.index == 0 and len(self.input.shape) > 1)

    @property
    def may_lead_outputs(self) -> bool:
        """The first axis, or a batch behind the axis of time."""
        shape = self.input.shape
        is_inner_batch = self.declared == 1 != shape[0] and self.index < len(shape) - 1
        return self.index == 0 or is_inner_batch

    def __str__(self) -> str:
        size = "dynamic" if isinstance(self.given, Expr) else self.given
        subject = f'axis {self.index} of the input "{self.input.name}"'
        return f"{subject} must be {self.declared}, but is {size}"


class Resizing:
    """`shapes` are the given ones, with a symbol for each fixed size that they change."""

    def __init__(self, specs: Sequence[TensorSpec], given: Sequence[Shape]) -> None:
        self.axes: dict[str, Axis] = {}
        """By their symbols. Axes of several inputs that change alike share one."""
        self.ties: dict[Guard, Origin | None] = {}
        """That dynamic axes which share a symbol here are equal."""
        self._specs = specs
        self._has_time_first = False
        self._symbols: dict[object, Expr] = {}
        self.shapes = [
            self._symbolic(spec, shape) for spec, shape in zip(specs, given, strict=True)
        ]
        # A dynamic first axis that is as long as the batch holds the same samples.
        batch = {axis.given: symbol(name) for name, axis in self.axes.items() if axis.is_batch}
        for position, (spec, shape) in enumerate(zip(specs, self.shapes, strict=True)):
            if shape and spec.shape and isinstance(spec.shape[0], str):
                self.shapes[position] = (batch.get(shape[0], shape[0]), *shape[1:])

    def _symbolic(self, spec: TensorSpec, shape: Shape) -> Shape:
        if len(spec.shape) != len(shape):  # no axis corresponds to a declared one
            return shape
        dims, seen = list(shape), Counter[object]()
        for index, (declared, given) in enumerate(zip(spec.shape, shape, strict=True)):
            if isinstance(declared, str) or declared == given:
                continue
            axis = Axis(spec, index, declared, given)
            is_dynamic_batch = isinstance(given, Expr) and axis.may_hold_samples
            change = declared, None if is_dynamic_batch else given
            seen[change] += 1
            if (key := (change, seen[change])) not in self._symbols:
                is_unused = isinstance(given, Expr) and given.name and given.name not in self.axes
                name = str(given) if is_unused else f"{spec.name}[{index}]".replace("?", "_")
                self._symbols[key], self.axes[name] = symbol(name), axis
            dims[index] = self._symbols[key]
            if (shared := self.axes[str(dims[index])].given) != given:
                self.ties[Guard(given, shared, True, f'the batch of "{spec.name}"')] = None
        return tuple(dims)

    def batched_inputs(self) -> list[int]:
        """The positions of the inputs to split into samples; none unless that is beyond doubt."""
        batch = [symbol(name) for name, axis in self.axes.items() if axis.is_batch]
        if len(batch) != 1 or self._has_time_first:
            return []
        batched = []
        for position, (spec, shape) in enumerate(zip(self._specs, self.shapes, strict=True)):
            if batch[0] in shape[1:]:
                return []
            if shape[:1] == (batch[0],) and spec.shape[:1] == (1,):
                batched.append(position)
            elif symbols_of(shape[:1]):  # it may hold the samples, or be shared by them
                return []
        # Beside other inputs, a vector may as well have an entry for each channel.
        only_vectors = all(len(self.shapes[position]) == 1 for position in batched)
        return [] if only_vectors and len(batched) < len(self.shapes) else batched

    def refusal(self, cause: object, names: frozenset[str] | None = None) -> InputError:
        """The error for the axes with these symbols, or for all."""
        axes = (str(axis) for name, axis in self.axes.items() if names is None or name in names)
        return InputError(f"{', and '.join(axes)}: {cause}")

    def guards(self, graph: Graph) -> dict[Guard, Origin | None]:
        """What the given dynamic sizes must satisfy, for the graph that was traced with `shapes`.

        Raises `InputError` if it does not carry the resized axes through.
        """
        declared = {name: axis.declared for name, axis in self.axes.items()}
        # Symbols never stand for 0, and an empty tensor is carried wherever one element is.
        given = {name: axis.given or 1 for name, axis in self.axes.items()}
        guards: dict[Guard, Origin | None] = {}
        for demand, origin in self._demands(graph, declared):
            place = f"{origin}: " if origin else ""
            if isinstance(demand, sizes.Fixed):
                raise self.refusal(place + demand.reason, demand.symbols)
            for values in (given, declared):
                guard = _substituted(demand, values)
                if not guard.symbols:
                    if not guard.holds(Bindings()):
                        cause = guard.complaint() if values is given else sizes.WRITTEN_FOR_ONE_SIZE
                        raise self.refusal(place + cause, demand.symbols)
                elif guard.left != guard.right and not depends_on_data(guard.left - guard.right):
                    guards.setdefault(guard, origin)
        return guards

    def _demands(self, graph: Graph, declared: dict[str, int]) -> Iterator[sizes.Demand]:
        for name, axis in self.axes.items():
            if axis.is_batch and (layer := batches.recurrence_along(graph, symbol(name))):
                self._has_time_first = True
                if not graph.states:  # with a state, a sequence is its steps one by one
                    reason = "it would take the axis for time, though it may be a batch"
                    yield sizes.Fixed(frozenset([name]), reason), layer.origin
        leading = frozenset(name for name, axis in self.axes.items() if axis.may_lead_outputs)
        for demand, origin in sizes.SizeRules(declared, leading).demands(graph):
            if not demand.symbols.isdisjoint(declared):
                yield demand, origin
        for name, axis in self.axes.items():
            node = axis.may_hold_samples and batches.first_mixing(graph, symbol(name))
            may_be_length = self._has_time_first or not axis.is_batch
            if node and not (may_be_length and batches.slides(node)):
                reason = "it does not keep the samples along that axis apart"
                yield sizes.Fixed(frozenset([name]), reason), node.origin


def _substituted(guard: Guard, values: Mapping[str, Dim]) -> Guard:
    left, right = substitute(guard.left, values), substitute(guard.right, values)
    shapes = tuple(tuple(substitute(dim, values) for dim in shape) for shape in guard.shapes)
    return replace(guard, left=left, right=right, shapes=shapes)
