"""Pairs of an input and an output that are bound as state, as a decoder's past and present are."""

from collections.abc import Mapping, Sequence

import numpy as np

from nnweave.errors import ConfigError
from nnweave.hints import unknown
from nnweave.ir import Builder, Dim, Value
from nnweave.ir.guards import presume_at_least
from nnweave.model import ANY_RANK, IModel, TensorSpec

__all__ = ["NEXT_STATE", "PairedModel"]

NEXT_STATE = "{}.next"
"""The name of a state's output, where a writer must make an input and an output of it."""
LENGTH_INPUT = TensorSpec("(length of the state)", np.dtype(np.uint8), ("state_length_plus_1",))
"""The last input of a model with growing states, which the session supplies. Only its size counts.

As a dimension, the length is guarded and specialized like any other. None is ever 0, hence the 1.
"""


class PairedModel(IModel):
    """A model without the inputs and outputs that `pairs` names, and with a state for each pair.

    A state starts as its input's default, or else as zeros. Its dynamic dimensions follow those of
    the same name in the other inputs. If none has the name, it grows along that axis from 0.
    """

    def __init__(
        self, model: IModel, pairs: Mapping[str, str], shapes: Mapping[str, Sequence[int | str]]
    ) -> None:
        self._defaults = {n: model.default_of(n) for n in pairs if n in model.optional_inputs}
        model = model.with_inputs(list(self._defaults)) if self._defaults else model
        self._model, self._pairs, self._shapes = model, pairs, shapes
        _check_names(pairs, model)
        self._given = [spec for spec in model.inputs if spec.name not in pairs]
        named = {dim for spec in self._given for dim in (*spec.shape, *self._shape(spec))}
        bound = (spec for spec in model.inputs if spec.name in pairs)
        self._axes = {spec.name: _growing_axis(spec, self._shape(spec), named) for spec in bound}
        grows = any(axis is not None for axis in self._axes.values())
        self.inputs = [*self._given, *[LENGTH_INPUT] * grows]
        self.outputs = [spec for spec in model.outputs if spec.name not in pairs.values()]
        self.signatures = model.signatures

    def build(self, b: Builder, inputs: Sequence[Value]) -> Mapping[str, Value]:
        values = {spec.name: value for spec, value in zip(self.inputs, inputs, strict=True)}
        dims: dict[int | str, Dim] = {}
        for spec in self._given:
            for shape in (spec.shape, self._shape(spec)):
                named = zip(shape, values[spec.name].shape, strict=False)
                dims |= {name: dim for name, dim in named if isinstance(name, str)}
        for spec in (spec for spec in self._model.inputs if spec.name in self._pairs):
            if spec.name in self._defaults:
                values[spec.name] = b.state(spec.name, self._defaults[spec.name])
                continue
            axis = self._axes[spec.name]
            shape_ = tuple(
                inputs[-1].shape[0] - 1 if at == axis else dims.get(dim, dim)
                for at, dim in enumerate(self._shape(spec))
            )
            zero = spec.quantization.zero_point if spec.quantization else 0
            initial = np.array(zero, spec.dtype)
            values[spec.name] = b.state(spec.name, initial, spec.quantization, shape_, axis)  # type: ignore[arg-type]
        results = dict(self._model.build(b, [values[spec.name] for spec in self._model.inputs]))
        for past, present in self._pairs.items():
            b.update_state(past, results[present])
            if (axis := self._axes[past]) is not None and all(0 not in x.shape for x in inputs):
                with b.guarding():
                    _check_growth(past, axis, values[past], results[present])
        return {name: y for name, y in results.items() if name not in self._pairs.values()}

    def _shape(self, spec: TensorSpec) -> Sequence[int | str]:
        if spec.name in self._defaults:
            return tuple(self._defaults[spec.name].shape)
        return self._shapes.get(spec.name, spec.shape)


def _check_names(pairs: Mapping[str, str], model: IModel) -> None:
    sides = ("input", pairs.keys(), model.inputs), ("output", pairs.values(), model.outputs)
    for kind, names, specs in sides:
        known = dict.fromkeys(spec.name for spec in specs)
        for name in names:
            if name not in known:
                raise ConfigError(f"states: {unknown(kind, name, known)}")


def _check_growth(name: str, axis: int, past: Value, present: Value) -> None:
    """A batch axis that the file leaves unnamed looks like a cache's, and would broadcast to 0."""
    length = past.shape[axis]
    if present.shape[axis] == length and not presume_at_least(length, 1, f'the state "{name}"'):
        raise ConfigError(
            f'states: no other input gives axis {axis} of "{name}", so it starts empty, but it '
            "never grows; in `shapes`, give that axis a size, or the name of another input's axis"
        )


def _growing_axis(
    spec: TensorSpec, shape: Sequence[int | str], named: set[int | str]
) -> int | None:
    if shape == ANY_RANK or spec.dtype.hasobject:
        raise ConfigError(f"states: {spec} must be a tensor of numbers, of a known rank")
    axes = [axis for axis, dim in enumerate(shape) if isinstance(dim, str) and dim not in named]
    if len(axes) > 1:
        names = " and ".join(f'"{shape[axis]}"' for axis in axes)
        raise ConfigError(
            f'states: "{spec.name}" can grow along one axis, but no other input gives {names}; '
            "fix all but one of them with `shapes`"
        )
    return axes[0] if axes else None
