"""The operators that choose among detected boxes."""

from functools import partial

import numpy as np

from nnweave import compose, integer, ops
from nnweave.ir import TensorType, Value, float32, int32, require
from nnweave.ops import require_shape
from nnweave_tflite.read import suppression_loops
from nnweave_tflite.read.call import OperatorCall, Reader, fixed, require_rank
from nnweave_tflite.read.custom import typed_options
from nnweave_tflite.suppression import Options, PostProcess, soft_suppress


def _options(call: OperatorCall) -> Options:
    options = typed_options(call, Options)
    require(
        options.max_detections >= 0
        and min(options.max_classes_per_detection, options.detections_per_class) > 0
        and 0 < options.nms_iou_threshold <= 1,
        f"an option is out of range: {options}",
    )
    return options


def detection_postprocess(
    call: OperatorCall, codes: Value, scores: Value, anchors: Value
) -> list[Value]:
    b = call.b
    options = _options(call)
    require_rank(codes, 3, "the box encodings")
    require_rank(scores, 3, "the scores")
    count = codes.shape[1]
    columns = fixed(scores.shape[2])
    require_shape(codes.shape, (1, count, max(fixed(codes.shape[2]), 4)), "the box encodings")
    require_shape(scores.shape[:2], (1, count), "the scores")
    require_shape(anchors.shape, (count, 4), "the anchors")
    require(
        options.num_classes > 0 and columns - options.num_classes in (0, 1),
        f"{options.num_classes} classes do not fit the scores {scores}",
    )
    for x in (codes, scores, anchors):
        require(x.dtype == float32 or (x.quant and x.quant.axis is None), f"it cannot take {x}")
    foreground = compose.narrow(b, scores, 2, columns - options.num_classes, options.num_classes)
    best = compose.reduce(b, ops.ReduceMax, foreground, [2], keepdims=False)
    if anchors.quant and anchors.data is not None:
        anchors = b.constant(integer.dequantize(anchors.data, anchors.type))
    slots = options.max_detections * options.max_classes_per_detection
    shapes = (1, slots, 4), (1, slots), (1, slots), (1,)
    with np.errstate(over="ignore"):
        divisors = np.array([getattr(options, f"{axis}_scale") for axis in "yxhw"], float32)
    op = ops.Custom(
        call.operation.origin.kind,
        PostProcess(options, (codes.type, scores.type), divisors),
        results=tuple(TensorType(float32, shape) for shape in shapes),
        decompose=partial(suppression_loops.post_process, options, divisors),
    )
    return list(b.add_all(op, codes, scores, call.real(anchors), best))


def soft_suppression(
    call: OperatorCall,
    boxes: Value,
    scores: Value,
    limit: Value,
    overlap: Value,
    threshold: Value,
    sigma: Value,
) -> list[Value]:
    require_rank(scores, 1, "the scores")
    require_shape(boxes.shape, (scores.shape[0], 4), "the boxes")
    numbers = [compose.reshape(call.b, x, ()) for x in (limit, overlap, threshold, sigma)]
    for x in (boxes, scores, *numbers[1:]):
        require(x.dtype == float32, f"{x} must be float32")
    slots = call.b.dims(numbers[0])
    results = TensorType(int32, slots), TensorType(float32, slots), TensorType(int32, ())
    op = ops.Custom(
        call.operation.origin.kind,
        soft_suppress,
        results=results,
        decompose=suppression_loops.soft_suppress,
    )
    return list(call.b.add_all(op, boxes, scores, *numbers))


def suppression(
    call: OperatorCall, boxes: Value, scores: Value, limit: Value, overlap: Value, threshold: Value
) -> list[Value]:
    sigma = call.b.constant(0, float32)
    indices, _, count = soft_suppression(call, boxes, scores, limit, overlap, threshold, sigma)
    return [indices, count]


READERS: dict[str, Reader] = {
    "NON_MAX_SUPPRESSION_V4": suppression,
    "NON_MAX_SUPPRESSION_V5": soft_suppression,
}
