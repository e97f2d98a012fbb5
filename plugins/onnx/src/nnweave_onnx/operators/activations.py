"""Activations that other operators name in an attribute."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from nnweave import compose, ops
from nnweave.compose import Activation
from nnweave.errors import UnsupportedError
from nnweave.ir import Builder, Value


def _affine(b: Builder, x: Value, alpha: float, beta: float) -> Value:
    return compose.apply(b, ops.Add(), compose.apply(b, ops.Mul(), x, alpha), beta)


def _hard_sigmoid(b: Builder, x: Value, alpha: float, beta: float) -> Value:
    return b.add(ops.Clip(0, 1), _affine(b, x, alpha, beta))


def _scaled_tanh(b: Builder, x: Value, alpha: float, beta: float) -> Value:
    curve = b.add(ops.Tanh(), compose.apply(b, ops.Mul(), x, beta))
    return compose.apply(b, ops.Mul(), curve, alpha)


def _selu(b: Builder, x: Value, alpha: float, gamma: float) -> Value:
    return compose.apply(b, ops.Mul(), b.add(ops.Elu(alpha), x), gamma)


def _softsign(b: Builder, x: Value) -> Value:
    return b.add(ops.Div(), x, compose.apply(b, ops.Add(), b.add(ops.Abs(), x), 1))


def _thresholded(b: Builder, x: Value, alpha: float) -> Value:
    return b.add(ops.Where(), compose.apply(b, ops.Less(), alpha, x), x, compose.scalar(b, 0, x))


def _single(kind: Callable[..., ops.Elementwise]) -> Callable[..., Value]:
    return lambda b, x, **parameters: b.add(kind(*parameters.values()), x)


# Each function with its parameters in order, under the names and defaults of its own operator.
ACTIVATIONS: dict[str, tuple[Callable[..., Value], dict[str, float]]] = {
    "Affine": (_affine, {"alpha": 1.0, "beta": 0.0}),
    "Clip": (_single(ops.Clip), {"min": -math.inf, "max": math.inf}),
    "Elu": (_single(ops.Elu), {"alpha": 1.0}),
    "HardSigmoid": (_hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": (_single(ops.HardSwish), {}),
    "LeakyRelu": (_single(ops.LeakyRelu), {"alpha": 0.01}),
    "Relu": (_single(partial(ops.Clip, 0)), {}),
    "ScaledTanh": (_scaled_tanh, {"alpha": 1.0, "beta": 1.0}),
    "Selu": (_selu, {"alpha": 1.6732631921768188, "gamma": 1.0507010221481323}),
    "Sigmoid": (_single(ops.Sigmoid), {}),
    "Softplus": (_single(ops.Softplus), {}),
    "Softsign": (_softsign, {}),
    "Tanh": (_single(ops.Tanh), {}),
    "ThresholdedRelu": (_thresholded, {"alpha": 1.0}),
}


def find_activation(name: str) -> tuple[Callable[..., Value], dict[str, float]]:
    """Exporters differ in how they capitalise these names."""
    for known, entry in ACTIVATIONS.items():
        if known.lower() == name.lower():
            return entry
    raise UnsupportedError(f"the activation {name!r} is not one of {', '.join(ACTIVATIONS)}")


def named_activation(name: str, parameters: Sequence[float]) -> Activation:
    function, defaults = find_activation(name)
    return partial(function, **defaults | dict(zip(defaults, parameters, strict=False)))
