"""The single layers that `benchmarks.layers` times, at sizes from published models."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx import helper, numpy_helper

from tests.onnx.models import MICROSOFT, Const, assemble, floats, ints, noise, single


@dataclass(frozen=True)
class Noise:
    """An operand, which is drawn only if its layer is timed."""

    shape: tuple
    low: float | None = None
    high: float | None = None
    dtype: str = "float32"
    is_stored: bool = False

    def draw(self, rng):
        if self.low is None:
            array = rng.standard_normal(self.shape, np.float32)
        else:
            array = rng.uniform(self.low, self.high, self.shape).astype(self.dtype)
        return Const(array) if self.is_stored else array


def x(*shape, **options):
    return Noise(shape, **options)


w = partial(x, is_stored=True)
positive = partial(x, low=0.1, high=4)
unit = partial(x, low=-1, high=1)


def below(limit, *shape, dtype="int64"):
    return Noise(shape, 0, limit, dtype)


LAYERS = {}
"""By name, a function that gives the model and its feeds."""


def layer(kind, *operands, note="", inner=False, **options):
    """An `inner` layer is timed in the layout that convolutions around it bring about."""

    def build():
        rng = np.random.default_rng(0)
        drawn = (each.draw(rng) if isinstance(each, Noise) else each for each in operands)
        model, feeds = single(kind, *drawn, **options)
        return _between_convolutions(model, feeds, rng) if inner else (model, feeds)

    note += " between convolutions" * inner
    name = " ".join(filter(None, (kind, "x".join(map(str, operands[0].shape)), note.strip())))
    assert name not in LAYERS, name
    LAYERS[name] = build


def _between_convolutions(model, feeds, rng):
    """Both are 1x1, from and to only 8 channels, so that the layer is most of the work."""
    batch, channels, *sizes = feeds.pop("x0").shape
    shapes = {"widen": (channels, 8), "narrow": (8, channels)}
    constants = {name: noise(rng, *shape, *[1] * len(sizes)) for name, shape in shapes.items()}
    constants |= {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    first = helper.make_node("Conv", ["image", "widen"], ["x0"])
    last = helper.make_node("Conv", ["y0", "narrow"], ["result"])
    feeds = {"image": noise(rng, batch, 8, *sizes)} | feeds
    return assemble([first, *model.graph.node, last], feeds, constants, ["result"]), feeds


def scalar(number, dtype="int64"):
    return Const(np.array(number, dtype))


TOKENS, LOGITS, SCORES = (1, 128, 768), (1, 32000), (12, 128, 128)
EARLY, LATE = (1, 64, 112, 112), (1, 512, 14, 14)

# Element-wise
for kind in [
    "Relu",
    "Sigmoid",
    "Tanh",
    "Gelu",
    "Erf",
    "Exp",
    "Softplus",
    "Mish",
    "HardSwish",
    "Elu",
    "Sin",
    "Round",
]:
    layer(kind, x(*TOKENS))
for kind in ["Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Atanh"]:
    layer(kind, unit(*TOKENS))
for kind in ("Log", "Sqrt", "Reciprocal"):
    layer(kind, positive(*TOKENS))
layer("Acosh", x(*TOKENS, low=1, high=9))
layer("Pow", positive(*TOKENS), scalar(0.3, "float32"))
layer("Pow", x(*TOKENS), scalar(3, "float32"), note="cube")
layer("Mod", x(*TOKENS), scalar(0.7, "float32"), fmod=1)
layer("Add", x(*EARLY), x(*EARLY))
layer("Mul", x(*LATE), x(1, 512, 1, 1), note="by channel")
layer("Div", x(*TOKENS), positive(1, 128, 1), note="by row")
layer("PRelu", x(*EARLY), w(64, 1, 1))
layer("Where", np.tri(128, dtype=bool), x(*SCORES), x(1))
layer("Cast", x(*TOKENS), to=7, note="to int64")
layer("Less", x(*TOKENS), x(768))

# Quantization
for shape in (TOKENS, (1, 128, 20000)):
    layer("DynamicQuantizeLinear", x(*shape), outputs=3)
layer("QuantizeLinear", x(*TOKENS), scalar(0.02, "float32"), scalar(3, "int8"))
layer("DequantizeLinear", below(255, *TOKENS, dtype="uint8"), scalar(0.02, "float32"))

# Along an axis
for shape, axis in (
    (LOGITS, 1),
    (SCORES, 2),
    ((8400, 80), 1),
    ((1, 21, 128, 128), 1),
    ((4096, 4), 1),
):
    for kind in ("Softmax", "LogSoftmax", "ArgMax"):
        layer(kind, x(*shape), axis=axis, note=f"axis {axis}")
for shape, axis in ((TOKENS, 2), (TOKENS, 1), ((1, 48000), 1), ((1, 24000, 9), 1)):
    layer("CumSum", x(*shape), scalar(axis), note=f"axis {axis}")
layer("CumSum", below(2, 8, 512), scalar(1), note="int64")
for shape, axis, count in (
    (LOGITS, 1, 1),
    (LOGITS, 1, 50),
    ((1, 1000), 1, 5),
    ((1, 24000), 1, 300),
    ((1, 20000), 1, 2000),
    ((1, 4096), 1, 4096),
    ((512, 64), 1, 8),
    ((512, 8), 1, 2),
    ((1024, 1024), 1, 20),
    ((1, 80, 8400), 1, 1),
    ((1, 80, 2100), 1, 3),
):
    layer("TopK", x(*shape), ints(count), axis=axis, outputs=2, note=f"k {count}")
for kind in ("ReduceSum", "ReduceMean", "ReduceMax"):
    for shape, axes in (
        (TOKENS, [2]),
        (TOKENS, [1]),
        (EARLY, [1]),
        (EARLY, [0, 1, 2, 3]),
        ((8400, 4), [1]),
    ):
        layer(kind, x(*shape), ints(*axes), note=f"axes {axes}")
for kind in ("ReduceL2", "ReduceLogSumExp", "ReduceProd"):
    layer(kind, unit(*TOKENS), ints(2))

# Normalisation
for shape in (TOKENS, (3136, 96)):
    layer("LayerNormalization", x(*shape), w(shape[-1]), w(shape[-1]))
layer("RMSNormalization", x(*TOKENS), w(768), opset=23)
layer("SkipLayerNormalization", x(*TOKENS), x(*TOKENS), w(768), w(768), domain=MICROSOFT)
layer("LpNormalization", x(*TOKENS))
for shape in (EARLY, LATE, (1, 128, 4000)):
    gain, bias = w(shape[1]), w(shape[1])
    layer("InstanceNormalization", x(*shape), gain, bias)
    layer("GroupNormalization", x(*shape), gain, bias, num_groups=32)
layer("BatchNormalization", x(*LATE), w(512), w(512), w(512), positive(512, is_stored=True))
layer("LRN", x(1, 96, 55, 55), size=5)

# Pools
for kind in ("MaxPool", "AveragePool"):
    for shape, taps, stride, pad in (
        (EARLY, 3, 2, 1),
        (EARLY, 2, 2, 0),
        (LATE, 2, 2, 0),
        ((1, 256, 28, 28), 3, 1, 1),
        ((1, 256, 20, 20), 5, 1, 2),
        ((1, 3, 224, 224), 2, 2, 0),
        ((1, 128, 4000), 3, 3, 0),
        ((1, 32, 16, 28, 28), 2, 2, 0),
    ):
        rank = len(shape) - 2
        window = {
            "kernel_shape": [taps] * rank,
            "strides": [stride] * rank,
            "pads": [pad] * 2 * rank,
        }
        layer(kind, x(*shape), note=f"{taps} by {stride}", **window)
for shape in (EARLY, (1, 2048, 7, 7)):
    layer("GlobalAveragePool", x(*shape))
    layer("GlobalMaxPool", x(*shape))

# Resampling
for shape, size, mode, antialias in (
    ((1, 128, 40, 40), 80, "nearest", 0),
    ((1, 128, 40, 40), 80, "linear", 0),
    ((1, 21, 64, 64), 256, "linear", 0),
    ((1, 3, 480, 640), 224, "linear", 0),
    ((1, 384, 37, 37), 16, "cubic", 0),
    ((1, 3, 480, 640), 224, "linear", 1),
    ((1, 3, 480, 640), 224, "cubic", 1),
    ((1, 384, 37, 37), 16, "cubic", 1),
):
    note = f"{mode} to {size}" + " antialiased" * antialias
    sizes = ints(*shape[:2], size, size)
    layer("Resize", x(*shape), None, None, sizes, mode=mode, antialias=antialias, note=note)
layer("Resize", x(1, 64, 2000), None, floats(1, 1, 4), mode="linear", note="linear by 4")
for shape, grid in (
    ((1, 3, 256, 256), (256, 256)),
    ((1, 64, 64, 64), (64, 64)),
    ((8, 32, 40, 40), (300, 4)),
):
    layer("GridSample", x(*shape), unit(shape[0], *grid, 2))
layer("GridSample", x(1, 3, 256, 256), unit(1, 256, 256, 2), mode="nearest", note="nearest")
for samples in (2, 0):
    corners = x(100, 4, low=(0, 0, 25, 25), high=(25, 25, 50, 50))
    bins = {"output_height": 7, "output_width": 7, "sampling_ratio": samples}
    layer("RoiAlign", x(1, 256, 50, 50), corners, below(1, 100), note=f"{samples} samples", **bins)

# Movement
layer("Transpose", x(*EARLY), perm=[0, 2, 3, 1])
layer("Transpose", x(1, 128, 12, 64), perm=[0, 2, 1, 3])
layer("Transpose", x(1, 224, 224, 3), perm=[0, 3, 1, 2])
layer("Concat", x(*LATE), x(*LATE), axis=1)
layer("Concat", x(8400, 2), x(8400, 2), axis=1)
layer("Split", x(1, 128, 2304), axis=2, num_outputs=3, outputs=3)
layer("Slice", x(1, 3, 320, 320), ints(0, 1), ints(320, 320), ints(2, 3), ints(2, 2))
for mode in ("constant", "reflect"):
    layer("Pad", x(1, 64, 56, 56), ints(0, 0, 1, 1, 0, 0, 1, 1), mode=mode, note=mode)
layer("Tile", x(1, 128, 64), ints(4, 1, 2))
layer("DepthToSpace", x(1, 48, 64, 64), blocksize=4, mode="CRD")
layer("SpaceToDepth", x(1, 16, 128, 128), blocksize=2)
layer("Trilu", x(512, 512))

# Indexing and selection
layer("Gather", w(8000, 768), below(8000, 1, 128))
layer("Gather", x(*TOKENS), below(768, 256), axis=2)
layer("GatherElements", x(*TOKENS), below(768, 1, 128, 256), axis=2)
layer("GatherND", x(64, 64, 32), below(64, 2000, 2))
layer("ScatterND", x(1024, 768), np.arange(0, 1024, 2)[:, None], x(512, 768))
layer("ScatterND", x(64, 64), below(64, 5000, 2), x(5000), reduction="add")
layer(
    "ScatterElements", x(*TOKENS), below(768, 1, 128, 256), x(1, 128, 256), axis=2, reduction="add"
)
layer("ScatterElements", x(1000, 64), below(1000, 4000, 64), x(4000, 64), reduction="add")
layer("OneHot", below(100, 512), scalar(100), floats(0, 1))
layer("NonZero", below(2, 256, 256, dtype="int32"))
boxes = x(1, 2000, 4, low=(0, 0, 100, 100), high=(100, 100, 200, 200))
layer("NonMaxSuppression", boxes, unit(1, 4, 2000), ints(100), floats(0.5), floats(0.25))

# Signals
for shape in ((100, 512, 1), (100, 400, 1), (1, 16384, 2), (64, 127, 2)):
    layer("DFT", x(*shape))
for size, hop in ((400, 160), (1024, 256), (20, 5)):
    layer("STFT", x(1, 48000, 1), scalar(hop), w(size), note=f"by {size}")

# Products
layer("MatMul", x(*TOKENS), w(768, 768))
layer("MatMul", x(1, 768), w(768, 3072))
layer("MatMul", x(12, 128, 64), x(12, 64, 128))
layer("Conv", x(1, 64, 56, 56), w(64, 64, 3, 3), pads=[1] * 4, note="3x3")
layer("Conv", x(*LATE), w(256, 512, 1, 1), note="1x1")
layer("Conv", x(1, 96, 56, 56), w(96, 1, 7, 7), pads=[3] * 4, group=96, note="depthwise 7x7")
layer("Conv", x(1, 128, 2000), w(128, 128, 7), pads=[3, 3])
layer("ConvTranspose", x(1, 128, 28, 28), w(128, 64, 2, 2), strides=[2, 2])
for kind, gates in (("LSTM", 4), ("GRU", 3)):
    weights = x(1, gates * 128, 128, low=-0.1, high=0.1, is_stored=True)
    layer(kind, x(50, 1, 128), weights, weights, hidden_size=128)
layer("Einsum", x(12, 128, 64), x(12, 128, 64), equation="hqd,hkd->hqk")
layer("Attention", *[x(1, 12, 128, 64)] * 3, opset=23)
layer("RotaryEmbedding", x(1, 12, 128, 64), w(1, 128, 32), w(1, 128, 32), opset=23)
layer("DeformConv", x(1, 64, 28, 28), w(64, 64, 3, 3), x(1, 18, 28, 28), pads=[1] * 4)
layer("Conv", x(1, 16, 16, 28, 28), w(32, 16, 3, 3, 3), pads=[1] * 6)
layer("Conv", x(1, 128, 28, 28), w(128, 4, 3, 3), pads=[1] * 4, group=32, note="32 groups")
layer("Conv", x(1, 256, 500), w(256, 1, 31), pads=[15, 15], group=256, note="depthwise 31")
layer("ConvTranspose", x(1, 256, 200), w(256, 128, 16), strides=[8], pads=[4, 4])

# Integers
octets = partial(x, low=0, high=255, dtype="uint8")
signed = partial(x, low=-60, high=60, dtype="int8", is_stored=True)
LEVELS = scalar(0.02, "float32"), scalar(128, "uint8")
layer("MatMulInteger", octets(*TOKENS), signed(768, 768))
layer("QLinearAdd", octets(*LATE), *LEVELS, octets(*LATE), *LEVELS, *LEVELS, domain=MICROSOFT)
layer("QLinearGlobalAveragePool", octets(1, 1280, 7, 7), *LEVELS, *LEVELS, domain=MICROSOFT)
layer("MaxPool", octets(*EARLY), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, note="uint8")
layer("Resize", octets(1, 3, 480, 640), None, None, ints(1, 3, 224, 224), note="uint8")
layer("TopK", below(10**6, 1, 20000), ints(300), outputs=2, note="int64")
layer("ArgMax", below(49408, 8, 77), axis=1, note="int64")

# Rarer
layer("Hardmax", x(*SCORES))
layer("Expand", x(1, 128, 1), ints(*TOKENS))
layer("Compress", x(8400, 84), np.arange(8400) % 7 == 0, axis=0)
layer("MaxPool", x(1, 64, 56, 56), kernel_shape=[2, 2], strides=[2, 2], outputs=2, note="indices")
layer("LpPool", x(1, 64, 56, 56), kernel_shape=[2, 2], strides=[2, 2])
layer("Col2Im", x(1, 32 * 9, 28 * 28), ints(28, 28), ints(3, 3), pads=[1] * 4)
layer("Resize", x(1, 8, 16, 32, 32), None, floats(1, 1, 2, 2, 2), mode="linear")
layer("MeanVarianceNormalization", x(*LATE))
layer("ReverseSequence", x(50, 8, 256), np.arange(8) * 6 + 5)

# Inside a convolutional network
for shape in ((1, 128, 64, 64), (1, 320, 32, 32), (1, 128, 4000)):
    gain, bias = w(shape[1]), w(shape[1])
    layer("InstanceNormalization", x(*shape), gain, bias, inner=True)
    layer("GroupNormalization", x(*shape), gain, bias, num_groups=32, inner=True)
    layer("GroupNormalization", x(*shape), gain, bias, num_groups=1, inner=True, note="one group")
for kind in ("MaxPool", "AveragePool"):
    layer(kind, x(1, 64, 56, 56), kernel_shape=[3, 3], pads=[1] * 4, inner=True)
    layer(kind, x(1, 256, 20, 20), kernel_shape=[13, 13], pads=[6] * 4, inner=True)
for mode in ("nearest", "linear", "cubic"):
    layer("Resize", x(1, 128, 40, 40), None, floats(1, 1, 2, 2), mode=mode, note=mode, inner=True)
layer("GridSample", x(1, 64, 64, 64), unit(1, 64, 64, 2), inner=True)
layer("Pad", x(1, 64, 56, 56), ints(0, 0, 1, 1, 0, 0, 1, 1), mode="reflect", inner=True)
layer("Softmax", x(1, 64, 56, 56), axis=1, inner=True)
layer("LRN", x(1, 96, 55, 55), size=5, inner=True)
