"""A stand-in for LiteRT's `Interpreter`, over `nnweave.Session`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NoReturn

import numpy as np

import nnweave
from nnweave.formats import FIRST_GRAPH, open_source
from nnweave.ir import Array
from nnweave.lazy import cached_property
from nnweave.stand_ins import announce
from nnweave_tflite.tensor_table import Details, TensorTable


class OpResolverType(Enum):
    """LiteRT's sets of kernels. All stand for nnweave's one."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


def load_delegate(library: str, options: object = None) -> NoReturn:
    """Raises what LiteRT does for a delegate that is not installed, so programs go on without."""
    raise ValueError(f"Failed to load delegate from {library}: nnweave has backends instead")


class Interpreter:
    """Takes LiteRT's arguments, and as keywords any of `nnweave.load`'s."""

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[object] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: object = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        **options: Any,
    ) -> None:
        if not (location := model_path or model_content) or (model_path and model_content):
            raise ValueError("give either `model_path` or `model_content`")
        if experimental_delegates:
            raise ValueError("nnweave takes no delegates; choose `backends` instead")
        options = {name: x for name, x in options.items() if not name.startswith("experimental_")}
        if num_threads is not None:
            options.setdefault("threads", num_threads)
        try:
            source = open_source(location)
            self._table = TensorTable(source)
            kept = self._table.computed() if experimental_preserve_all_tensors else None
            names = list(kept.values()) if kept else None
            first = FIRST_GRAPH if self._table.signatures else None  # as `nnweave compile` has it
            self.session = nnweave.load(source, signature=first, outputs=names, **options)
        except nnweave.Error as error:
            raise ValueError(*error.args) from error
        self._first = _Subgraph(self._table, 0, self.session, list(kept or ()))
        self._subgraphs = {0: self._first}
        self._is_allocated = False
        announce(self.session, "LiteRT")

    def allocate_tensors(self) -> None:
        """After a resize, it also resets the variables."""
        if not self._is_allocated and self._first.has_run:
            self.reset_all_variables()
        self._first.infer_outputs()
        self._is_allocated = True

    def resize_tensor_input(
        self, input_index: int, tensor_size: Sequence[int], strict: bool = False
    ) -> None:
        if self._first.resize(input_index, tuple(map(int, tensor_size)), strict):
            self._is_allocated = False

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        self._require_allocated(ValueError)
        self._first.write(tensor_index, value)

    def invoke(self) -> None:
        self._require_allocated(RuntimeError)
        self._first.invoke()

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        return self._subgraph(subgraph_index).read(tensor_index).copy()

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that gives the tensor itself. Writing to an input's sets the input."""
        return lambda: self._first.read(tensor_index)

    def reset_all_variables(self) -> None:
        """As in LiteRT, resource variables are left as they are."""
        if self._table.has_variable_tensors:
            if self._table.has_resources:
                raise RuntimeError("nnweave cannot reset variable tensors apart from resources")
            self.session.reset()

    def get_input_details(self) -> list[Details]:
        return [*map(self._first.details, self._first.inputs)]

    def get_output_details(self) -> list[Details]:
        return [*map(self._first.details, self._first.outputs)]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        return [*map(self._subgraph(subgraph_index).details, self._table.indices(subgraph_index))]

    def num_subgraphs(self) -> int:
        return len(self._table.subgraphs)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {"inputs": list(signature.inputs), "outputs": list(signature.outputs)}
            for key, signature in self._table.signatures.items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        keys = list(self._table.signatures)
        if signature_key is None and len(keys) == 1:
            signature_key = keys[0]
        if signature_key is None or signature_key not in keys:
            raise ValueError(f"signature_key must be one of {keys}, but is {signature_key!r}")
        return SignatureRunner(self, signature_key)

    def _subgraph(self, index: int) -> _Subgraph:
        if index not in self._subgraphs:
            if not 0 <= index < self.num_subgraphs():
                raise ValueError(f"the model has no subgraph {index}")
            keys = (key for key, s in self._table.signatures.items() if s.subgraph == index)
            self._subgraphs[index] = _Subgraph(self._table, index, self.session, key=next(keys, ""))
        return self._subgraphs[index]

    def _require_allocated(self, kind: type[Exception]) -> None:
        if not self._is_allocated:
            raise kind("the tensors are unallocated; call allocate_tensors() first")


class SignatureRunner:
    def __init__(self, interpreter: Interpreter, signature_key: str) -> None:
        self._interpreter, self._signature = (
            interpreter,
            interpreter._table.signatures[signature_key],
        )
        self._subgraph = interpreter._subgraph(self._signature.subgraph)

    def __call__(self, **inputs: Array) -> dict[str, Array]:
        signature, subgraph = self._signature, self._subgraph
        if inputs.keys() != signature.inputs.keys():
            raise ValueError(f"the inputs must be {list(signature.inputs)}, but are {list(inputs)}")
        for name, value in inputs.items():
            subgraph.resize(signature.inputs[name], np.shape(value), strict=False)
            subgraph.write(signature.inputs[name], value)
        self._interpreter._is_allocated |= signature.subgraph == 0
        subgraph.invoke()
        return {name: subgraph.read(index).copy() for name, index in signature.outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {name: self._subgraph.details(at) for name, at in self._signature.inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {name: self._subgraph.details(at) for name, at in self._signature.outputs.items()}


class _Subgraph:
    """The present contents of a subgraph's inputs and results, by their indices in the file."""

    def __init__(
        self,
        table: TensorTable,
        number: int,
        first: nnweave.Session,
        kept: Sequence[int] = (),
        key: str = "",
    ) -> None:
        self._table, self._number, self._first, self._key = table, number, first, key
        self.inputs, self.outputs = (
            table.subgraphs[number][side] for side in ("inputs", "outputs")
        )
        self._computed = kept or self.outputs
        self._given = {at: table.zeros(number, at) for at in self.inputs}
        self._results: dict[int, Array] | None = {}
        """`None` after a resize, when their shapes are unknown."""
        self.has_run = False

    @cached_property
    def _session(self) -> nnweave.Session:
        return self._first.signature(self._key) if self._number else self._first

    def infer_outputs(self) -> None:
        """The file may give its outputs no shapes, or wrong ones, so take those of the session."""
        if self._results is not None and not self.has_run:
            for at, spec in zip(self._computed, self._session.outputs, strict=True):
                if all(isinstance(n, int) for n in spec.shape):
                    self._results[at] = self._table.zeros(self._number, at, spec.shape)

    def resize(self, index: int, shape: tuple[int, ...], strict: bool) -> bool:
        """Says whether the shape is new."""
        if shape == (old := self._input(index)).shape:
            return False
        allowed = self.details(index)["shape_signature"].tolist()
        sizes = zip(allowed, shape, strict=False)
        if strict and (len(shape) != old.ndim or any(fixed not in (-1, n) for fixed, n in sizes)):
            raise RuntimeError(f"a strict resize must keep to {allowed}, but is {list(shape)}")
        self._given[index], self._results = np.zeros(shape, old.dtype), None
        return True

    def write(self, index: int, value: Any) -> None:
        old, array = self._input(index), np.asarray(value)
        if old.dtype.hasobject and array.dtype.kind in "SUO":
            texts = [x.encode() if isinstance(x, str) else x for x in array.ravel().tolist()]
            array = np.array(texts, object).reshape(array.shape)
        if (array.dtype, array.shape) != (old.dtype, old.shape):
            raise ValueError(
                f"Cannot set tensor {index}: expected {old.dtype}{list(old.shape)}, "
                f"but got {array.dtype}{list(array.shape)}"
            )
        old[...] = array

    def invoke(self) -> None:
        self._results, self.has_run = self._run(self._session), True

    def read(self, index: int) -> Array:
        if index in self._given:
            return self._given[index]
        if index not in self._computed:
            return self._table.constant(self._number, index)
        if self._results is None:  # a copy of the state takes the trial run
            self._results = {
                at: np.zeros_like(y) for at, y in self._run(self._session.clone()).items()
            }
        if index not in self._results:
            self._results[index] = self._table.zeros(self._number, index)
        return self._results[index]

    def details(self, index: int) -> Details:
        is_held = index in self._given or index in self._computed
        return self._table.details(self._number, index, self.read(index).shape if is_held else None)

    def _input(self, index: int) -> Array:
        if index not in self._given:
            raise ValueError(f"only the inputs {self.inputs} can be set, but not tensor {index}")
        return self._given[index]

    def _run(self, session: nnweave.Session) -> dict[int, Array]:
        try:
            outputs = session.run(*map(self._given.__getitem__, self.inputs))
        except nnweave.Error as error:
            raise RuntimeError(*error.args) from error
        return dict(zip(self._computed, map(np.asarray, outputs.values()), strict=True))
