"""`OrtValue` and `IOBinding`, over NumPy arrays in host memory."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnweave.ir import Array, DType
from nnweave_onnx.elements import CODES, element_of, stored_as
from nnweave_onnx.names import type_string
from nnweave_onnx.ort import errors


class OrtValue:
    """A tensor, or the list or `None` that stands for a sequence or an empty optional."""

    def __init__(self, contents: Any) -> None:
        self.contents = contents

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        _require_host(device_type)
        return cls(np.asarray(numpy_obj, order="C"))  # as `data_ptr` promises

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        return cls(data.view(_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls(np.from_dlpack(data))

    def numpy(self) -> Array:
        if not self.is_tensor():
            raise errors.InvalidArgument("only an OrtValue that holds a tensor has an array")
        array: Array = self.contents
        return array

    def update_inplace(self, data: Array | OrtValue) -> None:
        _copy(self.numpy(), np.asarray(data), "the OrtValue")

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        if self.is_tensor_sequence():
            return f"seq({type_string(self.contents[0].dtype.name)})"
        return type_string(self.numpy().dtype.name)

    def element_type(self) -> int:
        return CODES[self.numpy().dtype.name]

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self.contents is not None

    def is_tensor(self) -> bool:
        return isinstance(self.contents, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self.contents, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.numpy().__dlpack_device__()


class IOBinding:
    """The inputs and outputs of runs. Bound memory stays the caller's, and is read in each run."""

    def __init__(self, session: object) -> None:
        self.inputs: dict[str, Any] = {}
        self.buffers: dict[str, Array | None] = {}
        """`None` for an output that each run allocates."""
        self._results: list[Any] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.inputs[name] = ortvalue.contents

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _require_host(device_type)
        self.inputs[name] = _at_address(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self.buffers[name] = ortvalue.numpy()

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_host(device_type)
        if buffer_ptr is None:
            self.buffers[name] = None
        elif element_type is None or shape is None:
            raise ValueError("a buffer_ptr needs an element_type and a shape")
        else:
            self.buffers[name] = _at_address(buffer_ptr, element_type, shape)

    def deliver(self, results: Sequence[Any]) -> None:
        """Take a run's results. They are copied, since a buffer may be bound as an input too."""
        self._results = []
        for (name, buffer), result in zip(self.buffers.items(), results, strict=True):
            if buffer is not None:
                _copy(buffer, result, f'the buffer for the output "{name}"')
            self._results.append(result if buffer is None else buffer)

    def get_outputs(self) -> list[OrtValue]:
        return list(map(OrtValue, self._results))

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [result.copy() for result in self._results]

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.buffers.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """Host memory needs no waiting for."""

    synchronize_outputs = synchronize_inputs


def _require_host(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise errors.NotImplemented(f'the device must be "cpu", but is {device_type!r}')


def _dtype(element_type: Any) -> DType:
    """From one of ONNX's codes, or of NumPy's types."""
    is_code = isinstance(element_type, int)
    return stored_as(element_of(element_type)) if is_code else np.dtype(element_type)


def _at_address(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    dtype = _dtype(element_type)
    size = math.prod(shape) * dtype.itemsize
    if size and not address:
        raise errors.InvalidArgument("buffer_ptr is null")
    memory = (ctypes.c_char * size).from_address(address) if size else b""
    return np.ndarray(shape, dtype, memoryview(memory))


def _copy(target: Array, source: Array, subject: str) -> None:
    if (target.dtype, target.shape) != (source.dtype, source.shape):
        raise RuntimeError(
            f"{subject} must be {source.dtype}{list(source.shape)}, "
            f"but is {target.dtype}{list(target.shape)}"
        )
    target[...] = source
