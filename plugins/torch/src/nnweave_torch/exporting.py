"""Exports a graph of TorchDynamo's, whose arguments are weights, inputs and dynamic dimensions."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.export import Dim

from nnweave.errors import UnsupportedError
from nnweave.formats import ModelSource
from nnweave.ir import Array
from nnweave_torch.conversion import first_cause, quietly, to_onnx

_ARITHMETIC = operator.add, operator.sub, operator.mul, operator.truediv

Suits: TypeAlias = Callable[[tuple[int, ...]], bool]
"""Whether an export serves these `sizes`."""


class ExportedGraph:
    """Raises `UnsupportedError` for a graph whose meaning a function of arrays cannot have."""

    def __init__(self, graph: torch.fx.GraphModule, weights: Sequence[int]) -> None:
        self._graph, self._weights = graph, weights
        nodes = graph.graph.find_nodes(op="placeholder")
        given = [*map(_example, nodes)]
        self._results = [*map(_example, graph.graph.output_node().args[0])]
        _check_tensors([x for x in given if isinstance(x, torch.Tensor)], self._results)
        if any("as_strided" in str(node.target) for node in graph.graph.nodes):
            raise UnsupportedError("as_strided depends on how its tensor lies in memory")
        others = [at for at in range(len(given)) if at not in weights]
        self._floats = [at for at in others if _is_fixed_float(nodes[at])]
        others = [at for at in others if at not in self._floats]
        self.inputs = [at for at in others if isinstance(given[at], torch.Tensor)]
        self._dynamic = {
            (at, axis): str(size)
            for at in self.inputs
            for axis, size in enumerate(given[at].shape)
            if isinstance(size, torch.SymInt)
        }
        places = {symbol: place for place, symbol in self._dynamic.items()}
        numbers = [at for at in others if at not in self.inputs]
        self._sizes = {at: places[str(given[at])] for at in numbers if str(given[at]) in places}
        """The arguments that are some input's size, each with that input and axis."""
        self._numbers = [at for at in numbers if at not in self._sizes]

    def fixed(self, arguments: Sequence[Any]) -> list[Any]:
        """All but the weights that an export for these arguments takes as constant."""
        floats = [arguments[at].item() for at in self._floats]
        return [*(arguments[at] for at in self._numbers), *floats]

    def sizes(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        return tuple([arguments[at].shape[axis] for at, axis in self._dynamic])

    def to_onnx(self, arguments: Sequence[Any]) -> tuple[ModelSource, Suits]:
        inputs = tuple(arguments[at].detach().contiguous().clone() for at in self.inputs)
        dynamic = tuple(
            {axis: Dim.AUTO for axis in range(x.ndim) if (at, axis) in self._dynamic}
            for at, x in zip(self.inputs, inputs, strict=True)
        )
        # The graph calls `item` on these, which on a tensor would be traced.
        arguments = [
            np.float64(x.item()) if at in self._floats else x for at, x in enumerate(arguments)
        ]
        module = _Bound(self._graph, arguments, self._weights, self.inputs, self._sizes)
        try:
            with quietly(), torch.no_grad():
                program = torch.export.export(module, inputs, dynamic_shapes=(dynamic,))
        except Exception as error:  # its errors share no base
            raise UnsupportedError(f"PyTorch cannot export it: {first_cause(error)}") from error
        seen = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
        sizes = self.sizes(dict(zip(self.inputs[::-1], seen[::-1], strict=False)))  # type: ignore[arg-type]
        source = to_onnx(program, "<torch.compile>", allow_random=False)
        return source, _assumptions(sizes)

    def results(self, outputs: Mapping[str, Array]) -> list[Any]:
        pairs = zip(outputs.values(), self._results, strict=True)
        return [
            torch.from_numpy(y) if isinstance(like, torch.Tensor) else y.item() for y, like in pairs
        ]


class _Bound(torch.nn.Module):
    """The graph with its weights as buffers, and its sizes read from its inputs."""

    def __init__(
        self,
        graph: torch.fx.GraphModule,
        arguments: Sequence[Any],
        weights: Sequence[int],
        inputs: Sequence[int],
        sizes: Mapping[int, tuple[int, int]],
    ) -> None:
        super().__init__()
        self.captured, self.weights, self.inputs, self.sizes = graph, weights, inputs, sizes
        self.numbers = [None if isinstance(x, torch.Tensor) else x for x in arguments]
        for at in weights:
            # A copy, or the exporter's NumPy view would have it checksummed in every call.
            self.register_buffer(f"weight{at}", arguments[at].detach().clone())

    def forward(self, *inputs: torch.Tensor) -> Any:
        given: dict[int, Any] = dict(zip(self.inputs, inputs, strict=True))
        given |= {at: given[source].shape[axis] for at, (source, axis) in self.sizes.items()}
        given |= {at: getattr(self, f"weight{at}") for at in self.weights}
        return self.captured(*(given.get(at, x) for at, x in enumerate(self.numbers)))


def _assumptions(sizes: Sequence[Any]) -> Suits:
    """Both exporters may assume more than TorchDynamo has, such as that a size divides evenly."""
    symbols = [size for size in sizes if isinstance(size, torch.SymInt)]
    if not symbols:
        return tuple(sizes).__eq__
    environment = symbols[0].node.shape_env
    guards = environment.produce_guards_expression(sizes, ignore_static=False) or "True"
    code = compile(guards, "<guards>", "eval")
    return lru_cache(1024)(lambda given: environment.evaluate_guards_expression(code, given))


def _is_fixed_float(node: torch.fx.Node) -> bool:
    """TorchDynamo passes a float as a tensor. Exporters need its value for, say, an epsilon."""
    x = _example(node)
    is_float = isinstance(x, torch.Tensor) and x.dtype == torch.float64
    is_number = is_float and all(user.target == "item" for user in node.users)
    return is_number and not all(map(_is_only_operand, node.users))


def _is_only_operand(number: torch.fx.Node) -> bool:
    return all(
        user.target in _ARITHMETIC
        and (isinstance(_example(user), torch.Tensor) or _is_only_operand(user))
        for user in number.users
    )


def _example(node: Any) -> Any:
    return node.meta["example_value"] if isinstance(node, torch.fx.Node) else node


def _check_tensors(given: Sequence[torch.Tensor], results: Sequence[Any]) -> None:
    computed = [y for y in results if isinstance(y, torch.Tensor)]
    if any(y.requires_grad for y in computed):
        raise UnsupportedError("it needs gradients; for inference call it under torch.no_grad()")
    for x in (*given, *computed):
        if x.device.type != "cpu" or x.layout != torch.strided or x.dtype == torch.bfloat16:
            raise UnsupportedError(f"NumPy cannot view its tensors of {x.dtype} on {x.device}")
        if x.is_complex():
            raise UnsupportedError("ONNX has its complex numbers as pairs of real ones")
    if torch.is_autocast_enabled("cpu"):
        raise UnsupportedError("autocast is on")
    storages = {y.untyped_storage() for y in computed}
    if not computed or any(x.untyped_storage() in storages for x in given):
        raise UnsupportedError("it only changes or views its inputs")
    if len(storages) < len(computed):
        raise UnsupportedError("some of its results are views of others")
