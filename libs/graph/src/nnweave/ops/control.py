"""Operators that hold graphs or Python functions."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import field

from nnweave.ir.dims import Dim, Expr, symbols_of
from nnweave.ir.graph import Graph, Value
from nnweave.ir.guards import require, require_at_least
from nnweave.ir.operator import Operator, operator
from nnweave.ir.types import Array, TensorType, bool_
from nnweave.ops.checks import require_shape


def _require_flag(x: TensorType, subject: str) -> None:
    require(x.dtype == bool_ and x.size == 1, f"{subject} must be one boolean, but is {x}")


def _types(values: Sequence[Value]) -> list[TensorType]:
    return [value.type for value in values]


def _require_fit(
    found: Sequence[TensorType],
    expected: Sequence[TensorType],
    free: Collection[Expr],
    subject: str,
) -> None:
    """Demand the expected types, except on axes whose size is one of the `free` symbols."""
    require(len(found) == len(expected), f"{subject} must be {len(expected)}, but are {len(found)}")
    free = set(free)
    for x, want in zip(found, expected, strict=True):
        require(
            (x.dtype, x.quant, x.rank) == (want.dtype, want.quant, want.rank),
            f"one of {subject} must be {want}, but is {x}",
        )
        pairs = zip(x.shape, want.shape, strict=True)
        shape = (own if wanted in free else wanted for own, wanted in pairs)
        require_shape(x.shape, tuple(shape), f"one of {subject}")


def keeps_sizes(body: Graph) -> bool:
    """Whether the sizes of its outputs are all known before it runs."""
    bound = symbols_of(dim for node in body.nodes for dim in node.op.binds)
    return bound.isdisjoint(symbols_of(dim for value in body.outputs for dim in value.shape))


@operator
class Opaque(Operator):
    """Declares its `results`. Each of the `free` symbols is the whole size of an axis there."""

    folds = False
    pure = False
    results: tuple[TensorType, ...] = field(kw_only=True, repr=False)
    free: tuple[Expr, ...] = field(default=(), kw_only=True)

    @property
    def binds(self) -> tuple[Expr, ...]:
        return self.free


@operator
class If(Opaque):
    """Run one of two graphs, which both take the inputs that follow the condition."""

    then: Graph
    otherwise: Graph

    def infer(self, condition: TensorType, *operands: TensorType) -> tuple[TensorType, ...]:
        _require_flag(condition, "the condition")
        for branch in (self.then, self.otherwise):
            _require_fit(operands, _types(branch.inputs), (), "a branch's inputs")
            _require_fit(_types(branch.outputs), self.results, self.free, "a branch's outputs")
        return self.results


@operator
class While(Opaque):
    """Inputs are a condition, the carried tensors, and tensors that stay the same.

    While the condition holds, `body` maps the carried and unchanging tensors to a new condition,
    new carried tensors and `stacked` more. The results are the last carried tensors, then each of
    the others stacked on a new first axis. A carried axis that changes size is a `free` symbol,
    which in the body is its size on entering that iteration.
    """

    body: Graph
    stacked: int = 0

    def infer(self, condition: TensorType, *operands: TensorType) -> tuple[TensorType, ...]:
        count = len(self.results) - self.stacked
        inputs, outputs = _types(self.body.inputs), _types(self.body.outputs)
        require(0 <= count <= len(self.results) == len(outputs) - 1, "the loop has wrong outputs")
        _require_flag(condition, "the condition")
        _require_flag(outputs[0], "the body's condition")
        _require_fit(operands, inputs, self.free, "the loop's inputs")
        _require_fit(inputs[:count], self.results[:count], (), "the carried tensors")
        rows = [x.with_shape(x.shape[1:]) for x in self.results[count:]]
        _require_fit(outputs[1:], [*inputs[:count], *rows], self.free, "the body's outputs")
        return self.results


@operator
class Scan(Operator):
    """A loop of known length whose shapes never change, as in a recurrent layer.

    Inputs are `carried` tensors, `scanned` tensors whose first axis has `steps` rows, and tensors
    that stay the same. `body` takes the same, with one row of each scanned tensor, and gives the
    new carried tensors and any rows of output. The results are the last carried tensors and the
    stacked rows. With `reverse`, rows are read and written from the last to the first.
    """

    folds = False
    pure = False
    body: Graph
    steps: Dim
    carried: int
    scanned: int
    reverse: bool = False

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        inputs, outputs = _types(self.body.inputs), _types(self.body.outputs)
        scanned = range(self.carried, self.carried + self.scanned)
        require(0 <= self.carried <= scanned.stop <= len(inputs), "the scan has too few inputs")
        require_at_least(self.steps, 0, "the number of steps")
        require(keeps_sizes(self.body), "the data of one step must not decide a scan's sizes")

        def stack(row: TensorType) -> TensorType:
            return row.with_shape((self.steps, *row.shape))

        expected = [stack(x) if i in scanned else x for i, x in enumerate(inputs)]
        _require_fit(operands, expected, (), "the scan's inputs")
        _require_fit(outputs[: self.carried], inputs[: self.carried], (), "the carried tensors")
        return (*inputs[: self.carried], *map(stack, outputs[self.carried :]))


@operator
class Custom(Opaque):
    """A Python function from input arrays to output arrays, which are checked against `results`."""

    name: str
    function: Callable[..., Sequence[Array]] = field(repr=False)
    presents: bool = field(default=False, repr=False, kw_only=True)
    """It turns any one array into a new one of objects, so a run may call it without checks."""
    decompose: Callable[..., Sequence[Value]] | None = field(
        default=None, repr=False, compare=False, kw_only=True
    )
    """From a `Builder` and a node of fixed shapes, the same results where there is no Python."""

    def __getstate__(self) -> dict[str, object]:
        """A cached model needs only `function`, and so imports nothing for `decompose`."""
        return vars(self) | {"decompose": None}

    @property
    def kind(self) -> str:
        return f"Custom:{self.name}"

    def infer(self, *_: TensorType) -> tuple[TensorType, ...]:
        return self.results
