"""Python functions as operators of any format."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from nnweave.errors import ModelError
from nnweave.ir import Array, Builder, Dim, Expr, TensorType, Value, fresh_symbol
from nnweave.lazy import dataclass
from nnweave.model import TensorSpec

TypeRule = Callable[..., TensorType | Sequence[TensorType]]


@dataclass(frozen=True, eq=False)
class CustomOperator:
    """Made by `custom_operator`. Calling it calls the function."""

    name: str
    function: Callable[..., Any]
    infer: TypeRule | None = None

    def __call__(self, *arrays: Array, **attributes: Any) -> Any:
        return self.function(*arrays, **attributes)

    def apply(
        self,
        b: Builder,
        inputs: Sequence[Value],
        attributes: Mapping[str, Any],
        declared: Sequence[TensorSpec | None],
    ) -> tuple[Value, ...]:
        """Add the operator to a graph. `declared` is what the file says of each output."""
        from nnweave.ops import Custom

        types = [value.type for value in inputs]
        free: list[Expr] = []
        if self.infer:
            inferred = self.infer(*types, **attributes)
            results = (inferred,) if isinstance(inferred, TensorType) else tuple(inferred)
        else:
            results = tuple(self._assumed(spec, types, free) for spec in declared)
        if len(results) != len(declared):
            raise ModelError(f"it has {len(declared)} outputs, but `infer` gives {len(results)}")
        function = partial(self._call, attributes)
        op = Custom(self.name, function, results=results, free=tuple(free))
        return b.add_all(op, *inputs)

    def _call(self, attributes: Mapping[str, Any], *arrays: Array) -> Sequence[Array]:
        result = self.function(*arrays, **attributes)
        return result if isinstance(result, tuple | list) else (result,)

    def _assumed(
        self, spec: TensorSpec | None, inputs: Sequence[TensorType], free: list[Expr]
    ) -> TensorType:
        """The declared type, else the first input's, with sizes left for the run to find."""

        def unknown() -> Dim:
            free.append(fresh_symbol())
            return free[-1]

        if spec is None:
            if not inputs:
                raise ModelError(f"the file gives no output type; give {self.name} an `infer`")
            return inputs[0].with_shape(unknown() for _ in inputs[0].shape)
        fixed = all(type_.is_static for type_ in inputs)
        shape = tuple(dim if fixed and isinstance(dim, int) else unknown() for dim in spec.shape)
        return TensorType(spec.dtype, shape, spec.quantization)


def custom_operator(
    name: str, infer: TypeRule | None = None
) -> Callable[[Callable[..., Any]], CustomOperator]:
    """Make `function(*arrays, **attributes)` the meaning of the custom operator `name`.

    It returns an array or a tuple of them. `infer(*types, **attributes)` gives their `TensorType`s;
    without it they are as the file declares, or else of the first input's type and rank. Pass the
    result to `load(custom_operators=[...])`, or offer it from a plugin.
    """
    return lambda function: CustomOperator(name, function, infer)
