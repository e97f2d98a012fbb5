"""`torch.compile(module, backend="nnweave")`."""

import logging
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.utils import get_static_address_type

import nnweave
from nnweave.errors import InputError, ModelError, UnsupportedError
from nnweave_torch.exporting import ExportedGraph
from nnweave_torch.weights import fingerprint

logger = logging.getLogger("nnweave.torch")

MAX_WASTED = 3
MIN_USEFUL_RUNS = 2
"""Weights that keep changing before this many runs are not worth compiling."""
MAX_SESSIONS = 256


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
        self._exported: dict[Hashable, _Prepared] = {}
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
                if not self._exported:  # a bad option
                    raise
                # PyTorch meets the same fault, such as a bad index, and raises its own error.
        return self._graph(*arguments)

    def _session(self, arguments: Sequence[Any]) -> nnweave.Session:
        weights = [arguments[at] for at in self._weights]
        key = *map(id, weights), *self._export.fixed(arguments)
        contents, prepared = fingerprint(weights), self._exported.get(key)
        if prepared is None or prepared.contents != contents:
            self._wasted += bool(prepared and prepared.runs < MIN_USEFUL_RUNS)
            if self._wasted > MAX_WASTED or len(self._exported) >= MAX_SESSIONS:
                raise UnsupportedError("its weights or fixed sizes keep changing")
            options = {"threads": torch.get_num_threads()} | self._options
            session = nnweave.load(self._export.to_onnx(arguments), **options)
            key = *map(id, weights), *self._export.fixed(arguments)  # exporting may fix more
            prepared = self._exported[key] = _Prepared(session, fingerprint(weights))
            for weight in weights[:1]:
                weakref.finalize(weight, self._exported.pop, key, None).atexit = False
        prepared.runs += 1
        return prepared.session

    def _decline(self, reason: Exception) -> None:
        logger.warning("a graph stays in PyTorch: %s", reason)
        self._is_declined = True
        self._exported.clear()


class _Prepared:
    def __init__(self, session: nnweave.Session, contents: object) -> None:
        self.session, self.contents, self.runs = session, contents, 0


def _is_weight(x: object) -> bool:
    is_buffer = isinstance(x, torch.Tensor) and get_static_address_type(x) is not None
    return is_buffer or isinstance(x, torch.nn.Parameter)
