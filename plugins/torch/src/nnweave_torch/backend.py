"""`torch.compile(module, backend="nnweave")`."""

import logging
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.utils import get_static_address_type

import nnweave
from nnweave.errors import InputError, ModelError, UnsupportedError
from nnweave_torch.exporting import ExportedGraph, Suits
from nnweave_torch.weights import fingerprint

logger = logging.getLogger("nnweave.torch")

MAX_WASTED = 3
MIN_USEFUL_RUNS = 2
"""Weights that keep changing before this many runs are not worth compiling."""
MAX_VARIANTS = 8
"""Exports with one set of weights, for other numbers or sizes. Each takes a second or more."""
MAX_WEIGHT_SETS = 256


class CompiledGraph:
    """One graph that TorchDynamo has captured. `options` are those of `nnweave.load`.

    It takes its weights as arguments, and serves every module of one class. So each set of
    weights gets a session of its own, at its first call.
    """

    def __init__(
        self,
        graph: torch.fx.GraphModule,
        examples: Sequence[Any],
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self._graph, self._options = graph, dict(options or {})
        self._weights = [at for at, x in enumerate(examples) if _is_weight(x)]
        self._exported: dict[Hashable, _Exports] = {}
        self._wasted = 0
        self._is_declined = False
        try:
            self._export = ExportedGraph(graph, self._weights)
        except UnsupportedError as reason:
            self._decline(reason)

    def __call__(self, *arguments: Any) -> Any:
        if not self._is_declined:
            try:
                inputs = [arguments[at].numpy(force=True) for at in self._export.inputs]
                outputs = self._session(arguments).run(*inputs)
                return self._export.results(outputs)
            except (InputError, ModelError) as reason:
                self._decline(reason)
            except nnweave.Error:
                if not any(x.variants for x in self._exported.values()):  # a bad option
                    raise
                # PyTorch meets the same fault, such as a bad index, and raises its own error.
        return self._graph(*arguments)

    def _session(self, arguments: Sequence[Any]) -> nnweave.Session:
        weights = [arguments[at] for at in self._weights]
        key, contents = tuple(map(id, weights)), fingerprint(weights)
        if (exports := self._exported.get(key)) is None or exports.contents != contents:
            self._forget(key)
            if self._wasted > MAX_WASTED or len(self._exported) >= MAX_WEIGHT_SETS:
                raise UnsupportedError("its weights keep changing")
            watchers = [weakref.ref(x, lambda _: self._forget(key)) for x in weights]
            exports = self._exported[key] = _Exports(contents, watchers)
        exports.runs += 1
        fixed, sizes = self._export.fixed(arguments), self._export.sizes(arguments)
        for numbers, suits, session in exports.variants:
            if numbers == fixed and suits(sizes):
                return session
        if len(exports.variants) >= MAX_VARIANTS:
            raise UnsupportedError("numbers or sizes that its export must fix keep changing")
        source, suits = self._export.to_onnx(arguments)
        session = nnweave.load(source, **{"threads": torch.get_num_threads()} | self._options)
        exports.variants.append((fixed, suits, session))
        return session

    def _forget(self, key: Hashable) -> None:
        """One of these weights has changed or is gone."""
        if exports := self._exported.pop(key, None):
            self._wasted += exports.runs < MIN_USEFUL_RUNS

    def _decline(self, reason: Exception) -> None:
        logger.warning("a graph stays in PyTorch: %s", reason)
        self._is_declined = True
        self._exported.clear()


class _Exports:
    """The sessions for one set of weights, each with the numbers and the sizes that it serves."""

    def __init__(self, contents: object, watchers: object) -> None:
        self.contents, self.watchers, self.runs = contents, watchers, 0
        self.variants: list[tuple[list[Any], Suits, nnweave.Session]] = []


def _is_weight(x: object) -> bool:
    is_buffer = isinstance(x, torch.Tensor) and get_static_address_type(x) is not None
    return is_buffer or isinstance(x, torch.nn.Parameter)
