"""Checks what a caller passes for a model's inputs and outputs: arrays, names and shapes."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeGuard

import numpy as np

from nnweave.errors import ConfigError, InputError
from nnweave.hints import unknown
from nnweave.ir import Array, value_range
from nnweave.limits import Limits
from nnweave.model import TensorSpec


class UnknownInputs(InputError):
    def __init__(self, message: str, names: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.names = names


def to_arrays(
    specs: Sequence[TensorSpec], arguments: Sequence[Any], limits: Limits, resident: Any = None
) -> list[Array]:
    """`arguments` are the inputs in order, or one mapping from their names.

    An instance of the class `resident` stays as it is, if its elements are of the right type.
    """
    if len(arguments) == 1 and type(arguments[0]) is not np.ndarray and _by_name(specs, *arguments):
        arguments = _from_mapping(specs, arguments[0])
    if len(arguments) != len(specs):
        listed = len(arguments) == 1 and isinstance(arguments[0], list | tuple)
        raise InputError(
            f"expected {len(specs)} inputs ({', '.join(map(str, specs))}), "
            f"but got {len(arguments)}" + ("; pass a list as run(*inputs)" if listed else "")
        )
    return [
        x if type(x) is resident and x.dtype == spec.dtype else _convert(spec, x, limits)
        for spec, x in zip(specs, arguments, strict=True)
    ]


def output_buffers(
    names: Sequence[str],
    into: Mapping[str, Array] | None,
    on_device: object,
    inputs: Sequence[Array],
) -> dict[str, Array | None]:
    """The caller's buffers by name, with `None` for each other output that may stay on a device."""
    _check_buffers(names, {} if into is None else into, inputs)
    staying = names if on_device is True else on_device or ()
    if not _is_list(staying):
        raise InputError(f"on_device must be True or a list of outputs, but is {on_device!r}")
    buffers: dict[str, Array | None] = {}
    for name in map(str, staying):
        if name not in names:
            raise InputError(unknown("output", name, names))
        buffers[name] = None
    return buffers | dict(into or {})


def _check_buffers(
    names: Sequence[str], given: Mapping[str, Array], inputs: Sequence[Array]
) -> None:
    """That the caller's buffers for outputs can be written as they are, whatever their shapes."""
    if not isinstance(given, Mapping):
        raise InputError(f"into must map outputs' names to arrays, but is a {type(given).__name__}")
    others = list(inputs)
    for name, buffer in given.items():
        if name not in names:
            raise InputError(unknown("output", name, names))
        subject = f'the buffer for the output "{name}"'
        if not (isinstance(buffer, np.ndarray) and buffer.flags.carray):
            raise InputError(f"{subject} must be a writable, aligned NumPy array in C order")
        if any(np.may_share_memory(buffer, other) for other in others):
            raise InputError(f"{subject} overlaps an input or another output")
        others.append(buffer)


def dense(array: Array) -> Array:
    """The array as host tensors must be, copied only if it is not."""
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else np.array(array, order="C")


def checked_names(outputs: object) -> tuple[str, ...]:
    names = list(outputs) if _is_list(outputs) else [outputs]
    if not names or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"outputs must name at least one tensor, but is {outputs!r}")
    return tuple(map(str, names))


def checked_shape(name: str, shape: object) -> tuple[int | str, ...]:
    """Frameworks write a dynamic dimension as a name, as `None` or as -1."""
    complaint = f'the shape of "{name}" must be sizes and names, but is {shape!r}'

    def checked(axis: int, size: object) -> int | str:
        if isinstance(size, str):
            return size
        if not (size is None or (isinstance(size, Integral) and int(size) >= -1)):
            raise InputError(complaint)
        return f"{name}.{axis}" if size is None or size == -1 else int(size)

    if not _is_list(shape):
        raise InputError(complaint)
    return tuple(checked(axis, size) for axis, size in enumerate(shape))


def checked_pairs(states: object) -> tuple[tuple[str, str], ...]:
    pairs = tuple(states.items()) if isinstance(states, Mapping) else ((states, None),)
    if not all(isinstance(name, str) for pair in pairs for name in pair):
        raise ConfigError(f"states must map inputs' names to outputs' names, but is {states!r}")
    return pairs  # type: ignore[return-value]


def _is_list(value: object) -> TypeGuard[Iterable[object]]:
    return isinstance(value, Iterable) and not isinstance(value, str)


def holds_object(spec: TensorSpec) -> bool:
    """A sequence, map or optional travels in a scalar of dtype object."""
    return spec.dtype.hasobject and not spec.shape


def _by_name(specs: Sequence[TensorSpec], argument: object) -> bool:
    """Whether it maps names to inputs. A mapping may also be the value of a model's one input."""
    takes_one_object = len(specs) == 1 and holds_object(specs[0])
    return isinstance(argument, Mapping) and (not takes_one_object or specs[0].name in argument)


def _from_mapping(specs: Sequence[TensorSpec], given: Mapping[str, Any]) -> list[Any]:
    names = [spec.name for spec in specs]
    if others := [name for name in given if name not in names]:
        raise UnknownInputs(unknown("input", others[0], names), tuple(sorted(map(str, others))))
    if len(given) < len(set(names)):
        missing = ", ".join(str(spec) for spec in specs if spec.name not in given)
        raise InputError(f"these inputs are missing: {missing}")
    return [given[name] for name in names]


def _convert(spec: TensorSpec, value: Any, limits: Limits) -> Array:
    is_exact = type(value) is np.ndarray and value.dtype == spec.dtype
    if not spec.shape and holds_object(spec) and (not is_exact or value.ndim):
        box = np.empty((), object)
        is_text = isinstance(value, np.ndarray) and value.dtype.kind in "SU" and not value.shape
        box[()] = value.item() if is_text else value
        return box
    array = value if is_exact else _as_array(spec, value)
    if (size := array.size * spec.dtype.itemsize) > limits.tensor_bytes:
        limits.check("tensor_bytes", size, f'the input "{spec.name}"')
    if is_exact:
        return dense(array)
    _check_conversion(spec, array)
    with np.errstate(over="ignore"):
        return dense(np.asarray(array, spec.dtype))


def _as_array(spec: TensorSpec, value: Any) -> Array:
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            return np.from_dlpack(value)
        if isinstance(value, bytes) and not spec.dtype.hasobject:
            return np.frombuffer(value, np.uint8)
        return np.asarray(value)
    except (ValueError, TypeError, BufferError, RuntimeError, OverflowError) as error:
        raise InputError(
            f"the input {spec} must be an array in host memory, "
            f"but this {type(value).__name__} is none: {error}"
        ) from error


def _check_conversion(spec: TensorSpec, array: Array) -> None:
    """Allow what keeps the meaning: floats to floats, and integers that fit."""
    want, found = spec.dtype, array.dtype
    complaint = f'the input "{spec.name}" must be {want}, but is {found}'
    if found.newbyteorder("=") == want or want.hasobject:
        return
    if not array.size and found.kind in "fiub":  # an empty list has no type of its own
        return
    if want.kind in "fc" and found.kind in ("f", want.kind):
        return
    if want.kind in "iub" and found.kind in "iub":
        low, high = value_range(want)
        least, most = int(array.min()), int(array.max())
        if low <= least and most <= high:
            return
        raise InputError(f"{complaint} with values from {least} to {most}, which do not fit")
    if spec.quantization and found.kind == "f":
        raise InputError(f"{complaint}; it is quantized, so load with float_io=True to pass floats")
    if want.kind == "f" and found.kind in "iu":
        raise InputError(f"{complaint}; convert it, scaling it as the model was trained")
    raise InputError(complaint)
