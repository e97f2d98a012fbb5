"""Rules for operators that move or select elements: each with a match and a near miss."""

import numpy as np
import pytest

from nnweave import compose, ops
from nnweave.ir import Origin, Quantization
from tests.support.rewriting import kinds, simplified

SAME = compose.Window((1, 1), (1, 1), ((1, 1), (1, 1)))


def cast(s, x, *dtypes):
    for dtype in dtypes:
        x = s(ops.Cast(np.dtype(dtype)), x)
    return x


def padded(s, pads=((0, 0), (1, 2), (0, 1), (0, 0)), **options):
    return compose.pad(s, s.floats(1, 4, 4, 2), pads, **options)


def conv(s, x):
    return s(ops.Conv2D(), x, s.weights(3, 2, 2, x.shape[3]), s.weights(3))


def stored(s, zero_point):
    return s.given(np.arange(-128, 128, dtype=np.int8), Quantization.of(0.02, zero_point))


def picked(s, *indices):
    return s(ops.Gather(0), s.floats(6, 2), s.constant(indices))


def part_of_joined(s, start):
    return compose.narrow(s, s(ops.Concat(0), s.floats(2), s.floats(3)), 0, start, 3)


def twice(s, first, second):
    x = s.floats(3)
    return s(ops.Sub(), s(first, x), s(second, x))


def rotated(s, start):
    x = s.floats(3, 4)
    halves = s(ops.Neg(), compose.narrow(s, x, 1, start, 2)), compose.narrow(s, x, 1, 0, 2)
    across = s(ops.Mul(), s(ops.Concat(1), *halves), s.weights(3, 4))
    return s(ops.Add(), across, s(ops.Mul(), x, s.weights(4)))


def overwritten(s, order):
    x = s.floats("n3", "n3")
    count, shape = s.add(ops.Iota(x.shape[0], np.dtype("int64"))), (*x.shape, 1)
    lines = [compose.reshape_to(s, count, (x.shape[0], *[1] * (2 - axis))) for axis in order]
    coordinates = s(ops.Concat(2), *(s(ops.Broadcast(shape), line) for line in lines))
    return s(ops.ScatterND(), x, coordinates, s(ops.Neg(), x))


CASES = {
    "rotary embedding": (lambda s: rotated(s, 2), "Reshape Slice Mul Mul Add Reshape"),
    "rotary embedding of other halves": (
        lambda s: rotated(s, 1),
        "Slice Neg Slice Concat Mul Mul Add",
    ),
    "scatter to every place": (lambda s: overwritten(s, (0, 1)), "Neg"),
    "scatter that transposes": (
        lambda s: overwritten(s, (1, 0)),
        "Iota Reshape Reshape Broadcast Broadcast Concat Neg ScatterND",
    ),
    "idle reshapes": (lambda s: s(ops.Reshape((6,)), s(ops.Reshape((2, 3)), s.floats(6))), ""),
    "reshapes": (lambda s: s(ops.Reshape((3, 2)), s(ops.Reshape((2, 3)), s.floats(6))), "Reshape"),
    "unit axes moved": (lambda s: s(ops.Transpose((1, 0, 2)), s.floats(1, 3, 2)), "Reshape"),
    "real axes moved": (lambda s: s(ops.Transpose((1, 0, 2)), s.floats("n1", 3, 2)), "Transpose"),
    "lossless cast": (lambda s: cast(s, s.floats(9), "float64", "float32"), ""),
    "cast through half": (lambda s: cast(s, s.floats(9), "float16", "float32"), "Cast Cast"),
    "cast that saturates": (lambda s: cast(s, s.given([2**40]), "float64", "int32"), "Cast Cast"),
    "clips": (lambda s: s(ops.Clip(0.5, 2), s(ops.Clip(-1, 0), s.floats(9))), "Clip"),
    "clip at the type's end": (lambda s: s(ops.Clip(0), stored(s, -128)), ""),
    "clip inside the range": (lambda s: s(ops.Clip(0), stored(s, -127)), "Clip"),
    "scalar bound": (lambda s: s(ops.Maximum(), 0.5, s.floats(9)), "Clip"),
    "NaN bound": (lambda s: s(ops.Maximum(), np.nan, s.floats(9)), "Maximum"),
    "settled choice": (lambda s: s(ops.Where(), s.constant([True, True]), s.floats(2), 0), ""),
    "mixed choice": (lambda s: s(ops.Where(), s.constant([True, False]), s.floats(2), 0), "Where"),
    "needless broadcast": (
        lambda s: s(ops.Add(), s(ops.Broadcast((2, 3)), s.floats(3)), s.floats(2, 1)),
        "Add",
    ),
    "needed broadcast": (
        lambda s: s(ops.Add(), s(ops.Broadcast((2, 3)), s.floats(3)), s.floats(3)),
        "Add Broadcast",
    ),
    "greatest copy": (
        lambda s: s(ops.ReduceMax((0,)), s(ops.Broadcast((2, 3)), s.floats(3))),
        "Reshape",
    ),
    "greatest of no copies": (
        lambda s: s(ops.ReduceMax((0,)), s(ops.Broadcast((0, 3)), s.floats(3))),
        "Broadcast ReduceMax",
    ),
    "mean of one": (lambda s: s(ops.ReduceMean((0,)), s.floats(1, 3)), ""),
    "one that may be NaN": (
        lambda s: s(ops.ReduceMax((0,), skip_nan=True), s.floats(1)),
        "ReduceMax",
    ),
    "global pool": (lambda s: s(ops.AveragePool2D((3, 2)), s.floats(1, 3, 2, 4)), "ReduceMean"),
    "padded pool": (
        lambda s: s(
            ops.AveragePool2D((3, 3), pads=SAME.pads, strides=(3, 3)), s.floats(1, 3, 3, 4)
        ),
        "AveragePool2D",
    ),
    "slices": (
        lambda s: compose.strided_slice(s, compose.flip(s, s.floats("n9"), [0]), {0: (1, None, 2)}),
        "Slice",
    ),
    "slice of one part": (lambda s: part_of_joined(s, 2), ""),
    "slice across parts": (lambda s: part_of_joined(s, 1), "Concat Slice"),
    "empty part": (lambda s: s(ops.Concat(0), s.floats(0), s.floats(3)), ""),
    "regular indices": (lambda s: picked(s, -1, -3, -5), "Slice"),
    "indices that wrap": (lambda s: picked(s, -1, 0, 1), "Gather"),
    "zero pad": (lambda s: conv(s, padded(s)), "Conv2D"),
    "channels-first pad": (
        lambda s: conv(s, compose.channels_last(s, padded(s, [(0, 0), (0, 0), (0, 1), (0, 1)]))),
        "Transpose Conv2D",
    ),
    "other pad": (lambda s: conv(s, padded(s, value=1)), "Pad Conv2D"),
    "mirror pad": (lambda s: conv(s, padded(s, mode="reflect")), "Pad Conv2D"),
    "channel pad": (lambda s: conv(s, padded(s, [(0, 0), (1, 1), (0, 0), (0, 1)])), "Pad Conv2D"),
    "pad before a pool": (lambda s: s(ops.MaxPool2D((2, 2)), padded(s)), "Pad MaxPool2D"),
    "idle resize": (lambda s: s(ops.Resize2D((3, 3), "linear"), s.floats(1, 3, 3, 1)), ""),
    "resize that shifts": (
        lambda s: s(ops.Resize2D((3, 3), "linear", scales=(1.2, 1.2)), s.floats(1, 3, 3, 1)),
        "Resize2D",
    ),
    "repeated work": (lambda s: twice(s, ops.Elu(alpha=2), ops.Elu(alpha=2)), "Elu Sub"),
    "other attributes": (lambda s: twice(s, ops.Elu(alpha=2), ops.Elu(alpha=3)), "Elu Elu Sub"),
    "reshape in the way": (
        lambda s: s(
            ops.Add(), s(ops.Reshape((2, 3, 4)), s(ops.Tanh(), s.floats(6, 4))), s.floats(4)
        ),
        "Tanh Reshape Add Reshape",
    ),
    "reshape that splits the operand's axis": (
        lambda s: s(
            ops.Add(), s(ops.Reshape((2, 3, 4)), s(ops.Tanh(), s.floats(2, 12))), s.floats(4)
        ),
        "Tanh Reshape Add",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_rule(case):
    build, expected = CASES[case]
    assert kinds(simplified(build)) == expected


def channels_first_conv(s, x):
    count, depth = x.rank - 2, x.shape[1]
    w = s.weights(depth, *[3] * count, depth, spread=0.2)
    y = compose.conv(s, compose.channels_last(s, x), w, None, SAME[:count])
    return compose.channels_first(s, y)


@pytest.mark.parametrize("sizes", [(5, 6), ("h5", "w6"), (7,)])
def test_a_channels_first_network_keeps_only_the_transposes_at_its_edges(sizes):
    def build(s):
        x = s.floats("n2", 4, *sizes)
        for _ in range(3):
            y = s(ops.Clip(0), channels_first_conv(s, x))
            gate = channels_first_conv(s, compose.reduce(s, ops.ReduceMean, y, range(2, x.rank)))
            y = s(ops.Mul(), y, s(ops.Sigmoid(), gate))
            halves = compose.split(s, s(ops.Softmax(1), y), 1, 2)
            x = s(ops.Add(), x, compose.concat(s, halves[::-1], 1))
        return x

    assert kinds(simplified(build)).count("Transpose") == 2


def test_a_channel_shuffle_is_one_transpose():
    def build(s):
        x = channels_first_conv(s, s.floats(1, 6, 4, 5))
        x = compose.transpose(s, compose.reshape(s, x, (1, 2, 3, 4, 5)), (0, 2, 1, 3, 4))
        return channels_first_conv(s, compose.reshape(s, x, (1, 6, 4, 5)))

    assert kinds(simplified(build)) == "Transpose Conv2D Reshape Transpose Reshape Conv2D Transpose"


def test_shuffle_blocks_transpose_only_to_shuffle():
    def build(s):
        x = channels_first_conv(s, s.floats("n1", 6, 4, 5))
        for _ in range(3):
            kept, changed = compose.split(s, x, 1, 2)
            x = compose.concat(s, [kept, s(ops.Clip(0), channels_first_conv(s, changed))], 1)
            x = compose.transpose(s, compose.reshape(s, x, (-1, 2, 3, 4, 5)), (0, 2, 1, 3, 4))
            x = compose.reshape(s, x, (-1, 6, 4, 5))
        return channels_first_conv(s, x)

    assert kinds(simplified(build)).count("Transpose") == 2 + 3


def test_nodes_keep_their_own_origins_and_names_while_transposes_pass_them():
    def build(s):
        x = s.floats(1, 4, 5, 5)
        steps = {
            "Conv": lambda x: channels_first_conv(s, x),
            "BatchNorm": lambda x: s(ops.Mul(), x, s.weights(4, 1, 1)),
            "Relu": lambda x: s(ops.Clip(0), x),
        }
        for index, (kind, step) in enumerate(steps.items()):
            with s.source(Origin(index, kind)):
                x = s.label(step(x), kind.lower())
        return x

    nodes = simplified(build).nodes
    assert [node.output.name for node in nodes] == ["", "batchnorm", "", "relu"]
    origins = {node.op.kind: [origin.kind for origin in node.origins] for node in nodes}
    assert (origins["Conv2D"], origins["Clip"]) == (["Conv", "BatchNorm"], ["Relu"])


def test_scales_pass_only_short_runs_of_moves():
    def build(s):
        x = s(ops.Tanh(), s.floats(4, 8))
        for _ in range(30):
            x = s(ops.Reshape((4, 8)), s(ops.Transpose((1, 0)), s(ops.Mul(), x, 1.01)))
        return x

    assert kinds(simplified(build)).startswith("Tanh Mul Mul Mul Transpose")
