"""Non-maximum suppression as a loop of fixed length over plain operators, for exported code.

Each turn takes the best box that is left and lowers the scores of the rest. A box that is out has
a score of minus infinity. `nnweave_tflite.suppression` gives the same results with less work.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from nnweave import compose, ops
from nnweave.ir import Array, Builder, DType, Node, Value, float32, int32
from nnweave_tflite.suppression import Options

_OUT = -math.inf


def _best(b: Builder, scores: Value) -> tuple[Value, Value]:
    """The position of the first of the highest scores, and that score."""
    flat = compose.reshape(b, scores, (-1,))
    index = compose.cast(b, compose.reshape(b, b.add(ops.ArgMax(0), flat), ()), int32)
    return index, b.add(ops.Gather(0), flat, index)


def _overlaps(b: Builder, corners: Sequence[Value], row: Value) -> Value:
    """Intersection over union of one box with all. The corners are `y0, x0, y1, x1`."""
    do = partial(compose.apply, b)
    one = [b.add(ops.Gather(0), corner, row) for corner in corners]
    height, width = (
        do(
            ops.Sub(),
            do(ops.Minimum(), one[a + 2], corners[a + 2]),
            do(ops.Maximum(), one[a], corners[a]),
        )
        for a in (0, 1)
    )
    shared = do(ops.Mul(), do(ops.Maximum(), height, 0), do(ops.Maximum(), width, 0))
    areas = (
        do(ops.Mul(), do(ops.Sub(), y1, y0), do(ops.Sub(), x1, x0))
        for y0, x0, y1, x1 in (one, corners)
    )
    union = do(ops.Sub(), do(ops.Add(), *areas), shared)
    return do(ops.Div(), shared, do(ops.Maximum(), union, float(np.finfo(float32).tiny)))


def _is_at(b: Builder, count: int, index: Value) -> Value:
    return b.add(ops.Equal(), b.constant(np.arange(count), int32), compose.cast(b, index, int32))


def _count(b: Builder, is_found: Value, dtype: DType) -> Value:
    return b.add(ops.ReduceSum((0,)), compose.cast(b, is_found, dtype))


def _real(b: Builder, x: Value) -> Value:
    return b.add(ops.Dequantize(), x) if x.quant else x


def _decode(b: Builder, codes: Value, anchors: Value, divisors: Array) -> list[Value]:
    do = partial(compose.apply, b)
    lows, highs = [], []
    for a in (0, 1):
        shift, growth = (
            do(ops.Div(), _real(b, compose.take(b, codes, 1, n)), float(divisors[n]))
            for n in (a, a + 2)
        )
        middle, size = (compose.take(b, anchors, 1, n) for n in (a, a + 2))
        centre = do(ops.Add(), do(ops.Mul(), shift, size), middle)
        half = do(ops.Mul(), do(ops.Mul(), 0.5, do(ops.Exp(), growth)), size)
        lows.append(do(ops.Sub(), centre, half))
        highs.append(do(ops.Add(), centre, half))
    return lows + highs


def _choose(b: Builder, options: Options, corners: Sequence[Value], scores: Value) -> list[Value]:
    """From scores of `[classes, boxes]`: the class, the box and the score of each detection."""
    classes, count = scores.type.static_shape

    def turn(b: Builder, carried: list[Value], _: list[Value]) -> tuple[list[Value], list[Value]]:
        do, (left, taken) = partial(compose.apply, b), carried
        index, score = _best(b, left)
        label, row = do(ops.Div(), index, count), do(ops.Rem(), index, count)
        is_label = compose.unsqueeze(b, _is_at(b, classes, label), [1])
        taken = do(ops.Add(), taken, compose.cast(b, is_label, int32))
        clashes = do(ops.Less(), options.nms_iou_threshold, _overlaps(b, corners, row))
        is_out = do(ops.And(), is_label, do(ops.Or(), clashes, _is_at(b, count, row)))
        if options.use_regular_nms:
            is_out = do(ops.Or(), is_out, do(ops.LessEqual(), options.detections_per_class, taken))
        return [do(ops.Where(), is_out, _OUT, left), taken], [label, row, score]

    is_candidate = compose.apply(b, ops.LessEqual(), options.nms_score_threshold, scores)
    start = compose.apply(b, ops.Where(), is_candidate, scores, _OUT)
    none = b.constant(np.zeros((classes, 1), int32))
    return compose.scan(b, turn, [start, none], [], steps=options.max_detections)[1]


def post_process(options: Options, divisors: Array, b: Builder, node: Node) -> list[Value]:
    codes, scores, anchors, best = node.inputs
    corners = _decode(b, compose.squeeze(b, codes, [0]), anchors, divisors)
    classes, detections = options.num_classes, options.max_detections
    scores = compose.narrow(
        b, compose.squeeze(b, scores, [0]), 1, scores.shape[2] - classes, classes
    )
    ranked = compose.transpose(b, scores, (1, 0)) if options.use_regular_nms else best
    labels, rows, found = _choose(b, options, corners, _real(b, ranked))
    is_found = compose.apply(b, ops.Less(), _OUT, found)
    if options.use_regular_nms:
        each, slots = 1, 1
        found, labels = (compose.unsqueeze(b, x, [1]) for x in (found, labels))
    else:
        slots = options.max_classes_per_detection
        each = min(slots, classes)
        found, labels = b.add_all(ops.TopK(1, each), _real(b, b.add(ops.Gather(0), scores, rows)))
    boxes = compose.stack(b, [b.add(ops.Gather(0), corner, rows) for corner in corners], 1)
    boxes = b.add(ops.Broadcast((detections, each, 4)), compose.unsqueeze(b, boxes, [1]))

    def laid_out(x: Value) -> Value:
        """With zeros in the slots that are not in use."""
        in_use = compose.unsqueeze(b, is_found, range(1, x.rank))
        x = compose.apply(b, ops.Where(), in_use, compose.cast(b, x, float32), 0)
        x = compose.reshape(b, compose.pad_axis(b, x, 1, 0, slots - each), (1, -1, *x.shape[2:]))
        spare = detections * (options.max_classes_per_detection - slots)
        return compose.pad_axis(b, x, 1, 0, spare)

    return [*map(laid_out, (boxes, labels, found)), _count(b, is_found, float32)]


def soft_suppress(b: Builder, node: Node) -> list[Value]:
    boxes, scores, _, overlap, threshold, sigma = node.inputs
    (count,), given = scores.type.static_shape, compose.unstack(b, boxes, 1)
    sides = (ops.Minimum(), ops.Maximum())
    corners = [b.add(side, given[a], given[a + 2]) for side in sides for a in (0, 1)]

    def candidates(b: Builder, scores: Value) -> Value:
        return compose.apply(b, ops.Where(), b.add(ops.Less(), threshold, scores), scores, _OUT)

    def turn(b: Builder, carried: list[Value], _: list[Value]) -> tuple[list[Value], list[Value]]:
        do, (left,) = partial(compose.apply, b), carried
        row, score = _best(b, left)
        shared = _overlaps(b, corners, row)
        exponent = do(ops.Mul(), do(ops.Mul(), do(ops.Div(), -0.5, sigma), shared), shared)
        lowered = do(ops.Mul(), left, do(ops.Exp(), exponent))
        left = candidates(b, do(ops.Where(), do(ops.Less(), 0, sigma), lowered, left))
        stays = do(ops.And(), do(ops.Less(), shared, overlap), do(ops.Not(), _is_at(b, count, row)))
        return [do(ops.Where(), stays, left, _OUT)], [row, score]

    _, (rows, found) = compose.scan(
        b, turn, [candidates(b, scores)], [], steps=node.outputs[0].shape[0]
    )
    is_found = compose.apply(b, ops.Less(), _OUT, found)
    taken = (
        compose.apply(b, ops.Where(), is_found, x, 0) for x in (compose.cast(b, rows, int32), found)
    )
    return [*taken, compose.reshape(b, _count(b, is_found, int32), ())]
