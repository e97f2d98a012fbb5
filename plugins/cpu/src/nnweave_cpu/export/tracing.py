"""Traces a model with all that a session would learn at its first run fixed beforehand."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from nnweave import ImportedGraph, Runtime, ops
from nnweave.errors import InputError, UnsupportedError
from nnweave.formats import ANY_RANK, IModel, TensorSpec
from nnweave.importing import declared_shapes, symbolic, trace
from nnweave.ir import Array, Builder, NeedsSpecialization, Node, Value, apply_rules, rewrite
from nnweave.passes import simplify
from nnweave_cpu.export.checks import is_exportable
from nnweave_cpu.export.selections import with_fixed_rows

BATCH = "batch"


def trace_fixed(
    model: IModel,
    runtime: Runtime,
    shapes: Mapping[str, Sequence[int]] | None,
    outputs: Sequence[str] | None,
    float_io: bool,
) -> ImportedGraph:
    pattern = [symbolic(shape) for shape in _fixed_shapes(model.inputs, shapes)]
    limits, evaluate = runtime.config.limits, runtime.evaluate
    try:
        imported = trace(
            model,
            pattern,
            evaluate,
            limits,
            outputs=outputs,
            float_io=float_io,
            keeps_whole=is_exportable,
        )
    except NeedsSpecialization as need:
        options = " ".join(
            f"--constant '{model.inputs[i].name}=VALUE'" for i in sorted(need.inputs)
        )
        raise UnsupportedError(
            f"the form of its graph depends on the values of its inputs: fix them with {options}"
        ) from need
    apply_rules(imported.graph, [_decompose_custom], evaluate)
    simplify(imported.graph, evaluate)
    return with_fixed_rows(imported, evaluate)


@rewrite(ops.Custom)
def _decompose_custom(b: Builder, node: Node) -> Sequence[Value] | None:
    assert isinstance(node.op, ops.Custom)
    is_fixed = all(x.type.is_static and x.type.size for x in (*node.inputs, *node.outputs))
    return node.op.decompose(b, node) if node.op.decompose and is_fixed else None


def _fixed_shapes(
    inputs: Sequence[TensorSpec], given: Mapping[str, Sequence[int]] | None
) -> list[tuple[int | str, ...]]:
    """A first axis that the model calls its batch is one, unless it is given."""
    shapes = []
    dynamic = ""
    for spec, declared in zip(inputs, declared_shapes(inputs, given), strict=True):
        shape = (1, *declared[1:]) if declared[:1] == (BATCH,) else declared
        shapes.append(shape)
        if any(isinstance(size, str) for size in shape):
            sizes = ",".join("N" if isinstance(size, str) else str(size) for size in shape)
            hint = "SIZES" if shape == ANY_RANK else sizes
            dynamic += f"\n  the input {spec}: fix it with --shape '{spec.name}={hint}'"
    if dynamic:
        raise UnsupportedError(f"exported code needs fixed shapes, but these are dynamic:{dynamic}")
    return shapes


def fit_constant(given: ArrayLike, spec: TensorSpec) -> Array:
    try:
        array = np.asarray(given)
        with np.errstate(invalid="ignore"):
            fitted = array.astype(spec.dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"the constant for {spec} must be numbers, but is {given!r}") from error
    shape_fits = spec.shape == ANY_RANK or (
        array.ndim == len(spec.shape)
        and all(isinstance(d, str) or d == n for d, n in zip(spec.shape, array.shape, strict=True))
    )
    if not shape_fits or (spec.dtype.kind != "f" and not np.array_equal(array, fitted)):
        raise InputError(f"the constant for {spec} must fit that type and shape, but is {given!r}")
    return fitted
