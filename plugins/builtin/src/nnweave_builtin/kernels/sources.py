"""Kernels that make a tensor out of their attributes."""

from __future__ import annotations

import numpy as np

from nnweave import ops
from nnweave.ir import Array, Operator, static
from nnweave_builtin.kernels.table import KernelCall, KernelTable

kernels = KernelTable()


def random_generator(op: Operator) -> np.random.Generator | None:
    """A generator at the start of a seeded `Random`'s series; `None` for other operators."""
    if not isinstance(op, ops.Random) or op.seed is None:
        return None
    return np.random.default_rng(op.seed % 2**64)


@kernels.of(ops.Random)
def random(op: ops.Random, call: KernelCall) -> Array:
    # Without a seed, each call takes one from the system: forked children would share a kept one.
    generator = call.generator or random_generator(op) or np.random.default_rng()
    draw = generator.random if op.distribution == "uniform" else generator.standard_normal
    return draw(static(op.shape), np.float32)


@kernels.of(ops.DimValues)
def dim_values(op: ops.DimValues, call: KernelCall) -> Array:
    wrapped = [value % 2**64 for value in static(op.values)]
    return np.array(wrapped, np.uint64).astype(op.dtype).reshape(op.shape)


@kernels.of(ops.Iota)
def iota(op: ops.Iota, call: KernelCall) -> Array:
    return np.arange(*static([op.count])).astype(op.dtype)
