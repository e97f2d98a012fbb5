"""A stand-in for `onnxruntime.InferenceSession`."""

from collections.abc import Mapping, Sequence
from typing import Any

import nnweave
from nnweave.errors import InputError
from nnweave.formats import Location, TensorSpec
from nnweave.lazy import dataclass
from nnweave_onnx.declarations import unnamed_size

_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as ONNX Runtime has it. An unnamed dynamic dimension is `None`."""

    name: str
    type: str
    shape: list[int | str | None]


class InferenceSession:
    """Takes ONNX Runtime's arguments, and as keywords any of `nnweave.load`'s.

    Of `sess_options` only `intra_op_num_threads` counts. The providers are ignored, since
    `backends` chooses where the model runs.
    """

    def __init__(
        self,
        path_or_bytes: Location,
        sess_options: Any = None,
        providers: object = None,
        provider_options: object = None,
        **options: Any,
    ) -> None:
        if threads := getattr(sess_options, "intra_op_num_threads", 0):
            options.setdefault("threads", threads)
        self.session = nnweave.load(path_or_bytes, **options)

    def get_inputs(self) -> list[NodeArg]:
        return self._describe(self.session.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return self._describe(self.session.outputs)

    def get_providers(self) -> list[str]:
        return ["CPUExecutionProvider"]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """The outputs with these names, or all of them."""
        outputs = self.session.run(dict(input_feed))
        try:
            return [outputs[name] for name in output_names or outputs]
        except KeyError as error:
            raise InputError(f"the model has no output {error}; it has {list(outputs)}") from None

    def _describe(self, specs: Sequence[TensorSpec]) -> list[NodeArg]:
        edges = (*self.session.inputs, *self.session.outputs)
        unnamed = {unnamed_size(s.name, axis) for s in edges for axis in range(len(s.shape))}
        return [
            NodeArg(
                spec.name,
                f"tensor({_TYPE_NAMES.get(spec.dtype.name, spec.dtype.name)})",
                [None if size in unnamed else size for size in spec.shape],
            )
            for spec in specs
        ]
