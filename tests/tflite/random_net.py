"""Seeded random networks of images."""

import random

import numpy as np

from tests.tflite.harness import const, floats, ints


class RandomNet:
    """Grows a network of images, each operator reading any earlier tensors."""

    def __init__(self, seed, net, layers=12):
        self.random, self.net = random.Random(seed), net
        self.x = floats(self.pick(1, 2), self.pick(5, 8, 9), self.pick(4, 7), self.pick(1, 3, 8))
        self.tensors = [(self.net.input(self.x), self.x.shape)]
        kinds = [self.conv, self.conv, self.pool, self.unary, self.binary, self.binary]
        kinds += [self.pad, self.transpose, self.concat, self.slice, self.reduce, self.resize]
        for _ in range(layers):
            self.tensors.append(self.pick(*kinds)(*self.pick(*self.tensors[-3:])))
        outputs = {self.tensors[-1][0], self.pick(*self.tensors[1:])[0]}
        self.model = self.net.returns(*outputs).model()

    def pick(self, *choices):
        return self.random.choice(choices)

    def window(self, shape, taps):
        stride = self.pick(1, 2)
        padding = self.pick("SAME", "VALID") if min(shape[1:3]) >= taps else "SAME"
        sizes = [-(-(size - (taps - 1) * (padding == "VALID")) // stride) for size in shape[1:3]]
        options = {"padding": padding, "stride_h": stride, "stride_w": stride}
        return (shape[0], *sizes), options | {"activation": self.pick("NONE", "RELU", "RELU6")}

    def conv(self, x, shape):
        taps, depth = self.pick(1, 2, 3), shape[3]
        image, options = self.window(shape, taps)
        if self.pick(False, True):
            kind, channels = "DEPTHWISE_CONV_2D", depth
            w = floats(1, taps, taps, depth) / taps
        else:
            kind, channels = "CONV_2D", self.pick(1, 4, 17)
            w = floats(channels, taps, taps, depth) / (taps * depth**0.5)
        y = self.net.apply(kind, x, const(w), const(floats(channels)), **options)
        return y, (*image, channels)

    def pool(self, x, shape):
        taps, kind = self.pick(2, 3), self.pick("MAX_POOL_2D", "AVERAGE_POOL_2D")
        image, options = self.window(shape, taps)
        y = self.net.apply(kind, x, filter_height=taps, filter_width=taps, **options)
        return y, (*image, shape[3])

    def unary(self, x, shape):
        kind = self.pick("RELU", "RELU_N1_TO_1", "TANH", "LOGISTIC", "HARD_SWISH", "NEG", "ABS")
        return self.net.apply(kind, x), shape

    def binary(self, x, shape):
        alike = self.pick(*(tensor for tensor, other in self.tensors if other == shape))
        other = self.pick(
            alike, const(floats(shape[3])), const(floats()), const(floats(shape[2], 1))
        )
        kind = self.pick("ADD", "SUB", "MUL", "MAXIMUM")
        return self.net.apply(kind, *self.pick((x, other), (other, x))), shape

    def pad(self, x, shape):
        pads = np.array([[0, 0], *([self.pick(0, 1), self.pick(0, 1)] for _ in range(3))])
        return self.net.apply("PAD", x, ints(pads)), tuple((shape + pads.sum(axis=1)).tolist())

    def transpose(self, x, shape):
        perm = [0, *self.random.sample([1, 2, 3], 3)]
        return self.net.apply("TRANSPOSE", x, ints(perm)), tuple(shape[axis] for axis in perm)

    def concat(self, x, shape):
        other, its = self.pick(*(entry for entry in self.tensors if entry[1][:3] == shape[:3]))
        return self.net.apply("CONCATENATION", x, other, axis=3), (*shape[:3], shape[3] + its[3])

    def slice(self, x, shape):
        starts = [self.random.randrange((size + 1) // 2) for size in shape]
        steps = [self.pick(1, 1, 2) for _ in shape]
        y = self.net.apply("STRIDED_SLICE", x, ints(starts), ints(shape), ints(steps))
        return y, tuple(map(len, map(range, starts, shape, steps)))

    def reduce(self, x, shape):
        axes, kind = self.pick([1, 2], [3], [2]), self.pick("MEAN", "REDUCE_MAX")
        y = self.net.apply(kind, x, ints(axes), keep_dims=True)
        return y, tuple(1 if axis in axes else size for axis, size in enumerate(shape))

    def resize(self, x, shape):
        size, kind = [self.pick(3, 8), 6], self.pick("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
        option = self.pick("align_corners", "half_pixel_centers")
        y = self.net.apply(kind, x, ints(size), **{option: self.pick(False, True)})
        return y, (shape[0], *size, shape[3])
