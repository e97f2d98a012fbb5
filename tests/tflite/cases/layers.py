"""Convolutions, products, pools, resizing and detection."""

import itertools
from functools import partial

import numpy as np
from numpy import float32, int8, int16, int32, int64, uint8

from nnweave.ir import Quantization
from tests.tflite.harness import Case, Operand, const, floats, integers, ints, like, out, quantized

PADDINGS = ("SAME", "VALID")
# LiteRT rounds a dynamic-range operator's input to 8 bits, which we may do and need not.
DYNAMIC_RANGE = 3e-2


def forms(x_shape, w_shape, axis=0, dynamic=True):
    """Input, weights, bias and output in each precision, and how to compare them."""
    channels = w_shape[axis]
    yield [floats(*x_shape), const(floats(*w_shape)), const(floats(channels))], None, {}
    for dtype, along in ((int8, axis), (int8, None), (uint8, None), (int16, axis)):
        x = quantized(dtype, *x_shape)
        kind = uint8 if dtype is uint8 else int8
        w = quantized(kind, *w_shape, scale=0.004, zero_point=131 * (kind is uint8), axis=along)
        bias = integers(channels, low=-9000, high=9000, dtype=int64 if dtype is int16 else int32)
        bias = Operand(bias, Quantization.of(x.quant.scale * np.array(w.quant.scales), 0, 0))
        yield [x, const(w), const(bias)], like(x, 2.5, 6), {}
    if dynamic:
        w = quantized(int8, *w_shape, zero_point=0, axis=axis)
        inputs = [floats(*x_shape), const(w), const(floats(channels))]
        yield inputs, None, {"tolerance": DYNAMIC_RANGE}


def convolutions():
    """SAME padding with dilation is where peers go wrong."""
    steps = [(1, 1, 1, 1), (2, 3, 1, 1), (1, 1, 2, 3), (2, 2, 3, 2)]
    names = ("stride_h", "stride_w", "dilation_h", "dilation_w")
    for padding, values in itertools.product(PADDINGS, steps):
        options = dict(zip(names, values, strict=True), padding=padding)
        options["activation"] = "RELU6" if values[0] == 2 else "NONE"
        for inputs, y, more in forms((2, 9, 8, 3), (4, 3, 2, 3)):
            yield Case("CONV_2D", inputs, y, **options, **more)
        for inputs, y, more in forms((2, 9, 8, 3), (1, 3, 2, 3 * values[0]), axis=3):
            yield Case(
                "DEPTHWISE_CONV_2D", inputs, y, depth_multiplier=values[0], **options, **more
            )
    for inputs, y, more in list(forms((1, 5, 5, 6), (4, 3, 3, 3)))[:2]:
        yield Case("CONV_2D", inputs, y, stride_h=1, stride_w=1, **more)
    yield Case(
        "CONV_2D", [floats(1, 4, 4, 2), floats(3, 2, 2, 2), floats(3)], stride_h=1, stride_w=1
    )
    for padding, stride, dilation in itertools.product(PADDINGS, (1, 2), (1, 2)):
        options = {"padding": padding, "stride_d": stride, "stride_h": 1, "stride_w": 2}
        w, bias = const(floats(2, 3, 2, 2, 3)), const(floats(3))
        yield Case("CONV_3D", [floats(2, 5, 5, 4, 2), w, bias], dilation_d=dilation, **options)
        size = [2, 3 * stride, 4, 4, 2]
        if padding == "VALID":
            size[1:3] = 2 * stride + dilation + 1, 6
        inputs = [ints(size), w, floats(2, 3, 4, 2, 3), const(floats(2))]
        yield Case("CONV_3D_TRANSPOSE", inputs, out(float32), dilation_d=dilation, **options)


def transposed_convolutions():
    for padding, stride, taps, odd in itertools.product(PADDINGS, (1, 2, 3), (2, 3), (0, 1)):
        odd = min(odd, stride - 1)
        size = 4 * stride - odd if padding == "SAME" else 3 * stride + taps + odd
        variants = list(forms((1, 4, 4, 3), (2, taps, taps, 3), dynamic=False))
        for (x, w, bias), y, _ in variants if stride == 2 else variants[:1]:
            inputs = [ints([1, size, size, 2]), w, x, bias][: 4 - odd]
            options = {"padding": padding, "stride_h": stride, "stride_w": stride}
            yield Case("TRANSPOSE_CONV", inputs, y or out(float32), activation="RELU", **options)


def products():
    for keep in (False, True):
        for inputs, y, more in forms((2, 3, 16), (5, 16)):
            yield Case("FULLY_CONNECTED", inputs, y, keep_num_dims=keep, activation="RELU", **more)
    yield Case("FULLY_CONNECTED", [floats(2, 3, 4), floats(5, 6), None])
    x, w = quantized(uint8, 4, 32, zero_point=128), quantized(uint8, 8, 32, zero_point=128)
    bias = Operand(integers(8), Quantization.of(x.quant.scale * w.quant.scale))
    outputs = [out(int16, 0.01), out(uint8, x.quant.scale, 128, shape=(4, 32))]
    inputs = [x, const(w), const(bias)]
    yield Case("FULLY_CONNECTED", inputs, outputs, shown=1, weights_format="SHUFFLED4x16INT8")
    symmetric = partial(quantized, zero_point=0)  # LiteRT allows no other with an int32 result
    for make in (symmetric, lambda dtype, *shape: integers(*shape, high=127, dtype=dtype)):
        yield Case("BATCH_MATMUL", [make(int8, 2, 3, 4), make(int8, 2, 4, 5)], out(int32))
    for adj_x, adj_y in itertools.product((False, True), repeat=2):
        options = {"adj_x": adj_x, "adj_y": adj_y}
        a, b = (3, 4)[:: -1 if adj_x else 1], (4, 5)[:: -1 if adj_y else 1]
        yield Case("BATCH_MATMUL", [floats(2, 1, *a), floats(3, *b)], **options)
        for dtype in (int8, int16):
            x = quantized(dtype, 2, *a)
            yield Case("BATCH_MATMUL", [x, quantized(dtype, *b)], like(x, 4, 3), **options)
        w = const(quantized(int8, *b, zero_point=0))
        yield Case("BATCH_MATMUL", [floats(2, *a), w], tolerance=DYNAMIC_RANGE, **options)


def pools():
    """Windows that overhang the image divide by the pixels that they cover."""
    kinds = ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
    for kind, padding, (window, stride) in itertools.product(
        kinds, PADDINGS, ((3, 2), (2, 3), (5, 1))
    ):
        options = {"filter_height": window, "filter_width": 2, "stride_h": stride, "stride_w": 2}
        yield Case(kind, [floats(2, 7, 5, 3, high=0.3)], padding=padding, **options)
        for dtype in (int8, uint8, int16) if kind != "L2_POOL_2D" and window == 3 else ():
            x = quantized(dtype, 1, 7, 5, 3)
            yield Case(kind, [x], padding=padding, activation="RELU_N1_TO_1", **options)


def resizes():
    """Halving, and going from 5 to 9 or 3, put source positions exactly on ties."""
    kinds = ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
    flags = ({}, {"align_corners": True}, {"half_pixel_centers": True})
    for kind, options in itertools.product(kinds, flags):
        for size in ([3, 9], [12, 10], [1, 3], [14, 7], [11, 2]):
            yield Case(kind, [floats(2, 6, 5, 2), ints(size)], **options)
        for dtype in (int8, uint8):
            # LiteRT holds an int8 pixel's position in 10 bits, which costs it a second step.
            yield Case(kind, [quantized(dtype, 1, 6, 5, 2), ints([12, 9])], steps=2, **options)
    yield Case(kinds[0], [floats(1, 3, 3, 1), np.int32([4, 5])])


def detection():
    corners = floats(60, 2, low=0, high=1)
    boxes = np.hstack([corners, corners + floats(60, 2, low=0.2, high=0.5)])
    boxes[::7] = boxes[::7, [2, 3, 0, 1]]
    for limit, threshold in ((5, 0.1), (40, 0.5)):
        inputs = [boxes, floats(60, low=0, high=1), ints(limit), float32(0.3), float32(threshold)]
        yield Case("NON_MAX_SUPPRESSION_V4", inputs, [out(int32), out(int32)])
        for sigma in (0, 0.4):
            outputs = [out(int32), out(float32), out(int32)]
            yield Case("NON_MAX_SUPPRESSION_V5", [*inputs, float32(sigma)], outputs)
    anchors = np.hstack([floats(200, 2, low=0.3, high=0.7), floats(200, 2, low=0.2, high=0.5)])
    for regular, classes, each in ((False, 3, 1), (False, 4, 2), (True, 3, 1), (True, 4, 1)):
        yield Case(
            "TFLite_Detection_PostProcess",
            [floats(1, 200, 4), floats(1, 200, 4, low=0, high=1), const(anchors)],
            [out(float32)] * 4,
            **{f"{axis}_scale": 5.0 + i for i, axis in enumerate("yxhw")},
            max_detections=12,
            max_classes_per_detection=each,
            detections_per_class=4,
            use_regular_nms=regular,
            num_classes=classes,
            nms_score_threshold=0.2,
            nms_iou_threshold=0.3,
        )


def audio():
    for squared in (False, True):
        yield Case(
            "AudioSpectrogram",
            [floats(200, 2)],
            window_size=48,
            stride=20,
            magnitude_squared=squared,
        )
    limits = {"lower_frequency_limit": 20, "upper_frequency_limit": 4000}
    inputs = [floats(1, 3, 257, low=0), ints([16000])]
    yield Case("Mfcc", inputs, filterbank_channel_count=40, dct_coefficient_count=13, **limits)


FAMILIES = [audio, convolutions, transposed_convolutions, products, pools, resizes, detection]
