"""For each operator with attributes or optional inputs: operands, and values for its attributes.

A list holds the values to try, and leaving the attribute out is tried too. `fixed` attributes are
always given. An operand in `maybe` is also left out. A case runs at each version of the operator
in `opsets`, without the attributes that the version lacks.
"""

from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto, numpy_helper

from tests.onnx.models import Const, floats, ints, noise

RNG = np.random.default_rng(0)
MS = "com.microsoft."


@dataclass(frozen=True)
class Case:
    name: str
    operands: tuple
    varied: dict
    fixed: dict = field(default_factory=dict)
    outputs: object = 1
    opsets: range = range(1, 100)
    tolerance: float | None = None
    steps: int = 0


@dataclass(frozen=True)
class maybe:
    operand: object


CASES = []


def case(
    names, *operands, fixed=None, outputs=1, since=1, until=100, tolerance=None, steps=0, **kw
):
    for name in names.split():
        opsets = range(since, until)
        CASES.append(Case(name, operands, kw, fixed or {}, outputs, opsets, tolerance, steps))


def real(*shape, scale=1.0):
    return noise(RNG, *shape) * np.float32(scale)


def weight(*shape, scale=1.0):
    return Const(real(*shape, scale=scale))


def whole(low, high, *shape, dtype=np.int64):
    return RNG.integers(low, high, shape).astype(dtype)


def octets(*shape, high=256):
    return whole(0, high, *shape, dtype=np.uint8)


def scalar(value, dtype=np.float32):
    return Const(np.array(value, dtype))


def steps_of(scale, zero):
    return scalar(scale), scalar(zero, np.uint8)


def optional_zero(scale, zero):
    return scalar(scale), maybe(scalar(zero, np.uint8))


ON = [1]
X, IMAGE, TIES = real(2, 3, 4), real(2, 4, 8, 7), whole(0, 3, 2, 3, 4, dtype=np.float32)
AXIS = [0, 1, -1, -2]
AUTO_PAD = ["VALID", "SAME_UPPER", "SAME_LOWER"]
GEOMETRY = {"strides": [[2, 1], [2, 3]], "pads": [[1, 0, 2, 1]], "dilations": [[2, 1]]}
CONV = GEOMETRY | {"auto_pad": AUTO_PAD, "kernel_shape": [[3, 3]]}
POOL = GEOMETRY | {"auto_pad": AUTO_PAD, "ceil_mode": ON}
TAPS = {"kernel_shape": [3, 3]}

# Element-wise
case("Celu Elu LeakyRelu ThresholdedRelu Swish", X, alpha=[0.3, 2.0])
case(MS + "QuickGelu", X, alpha=[0.3])
case("HardSigmoid", X, alpha=[0.7], beta=[0.1])
case("Selu", X, alpha=[0.7], gamma=[2.0], since=6)
case("Shrink", X, bias=[0.2], lambd=[1.0])
case("Gelu", X * 2, approximate=["tanh"])
case(MS + "FastGelu", X, maybe(weight(4)))
case("Clip", X, min=[-0.5], max=[0.3], until=11)
case("Clip", X, maybe(scalar(-0.5)), maybe(scalar(0.3)), since=11)
case("IsInf", np.float32([np.inf, -np.inf, np.nan, 1]), detect_negative=[0], detect_positive=[0])
case("Mod", whole(-9, 9, 12), np.int64([4, -4, 3] * 4), fmod=ON)
case("Div Pow", whole(-9, 9, 12), np.int64([4, 2, 3] * 4))
for direction in ("LEFT", "RIGHT"):
    case("BitShift", octets(6), octets(6, high=7), fixed={"direction": direction})
for to in (TensorProto.INT32, TensorProto.FLOAT16, TensorProto.BOOL):
    case("Cast", X * 9, fixed={"to": to}, saturate=ON, round_mode=["up"], since=6)
case("CastLike", X * 9, np.int8([1]), saturate=ON, round_mode=["down"])
case("BitCast", X, fixed={"to": TensorProto.INT32})

# Reductions
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
for kind in REDUCTIONS.split():
    x, turn = abs(X) if kind == "LogSum" else X, 13 if kind == "Sum" else 18
    case(f"Reduce{kind}", x, axes=[[1], [0, -1]], keepdims=[0], until=turn)
    case(f"Reduce{kind}", x, maybe(ints(0, -1)), keepdims=[0], noop_with_empty_axes=ON, since=turn)
case("ArgMax ArgMin", TIES, axis=AXIS, keepdims=[0], select_last_index=ON)
case("Softmax LogSoftmax Hardmax", X, axis=AXIS)
case("TopK", X, fixed={"k": 2}, axis=AXIS, outputs=2, until=10)
case("TopK", TIES, ints(2), axis=AXIS, largest=[0], sorted=ON, outputs=2, since=10)
case("CumSum CumProd", X, scalar(-2, np.int64), exclusive=ON, reverse=ON)

# Movement and indexing
for axis in (0, -1):
    case("Concat", X, X + 1, fixed={"axis": axis}, since=4)
case("Flatten", X, axis=[*AXIS, 3])
case("Transpose", X, perm=[[1, 0, 2]])
case("Reshape", real(0, 3), ints(0, 3), allowzero=ON, since=5)
case("Reshape", real(3, 0), ints(0, 0), allowzero=ON, since=5)
case("Shape", X, start=[1, -1, 9], end=[2, -1, -9])
case("Squeeze", real(1, 3, 1), axes=[[0], [-1]], until=13)
case("Squeeze", real(1, 3, 1), maybe(ints(-1)), since=13)
case("Unsqueeze", X, fixed={"axes": [3, 0]}, until=13)
case("Unsqueeze", X, ints(3, -5), since=13)
case("Split", real(4, 4), axis=[1, -1], split=[[1, 3]], outputs=2, since=2, until=13)
case("Split", real(4, 4), maybe(ints(1, 3)), axis=[1, -1], outputs=2, since=13)
case("Split", real(5, 7), fixed={"num_outputs": 3}, axis=[1], outputs=3, since=18)
case("Slice", X, fixed={"starts": [1, -2], "ends": [9, 3]}, axes=[[2, 1]], until=10)
case("Slice", X, ints(-1, 0), ints(-9, 3), maybe(ints(2, -2)), maybe(ints(-2, 2)), since=10)
PADS = [0, 1, 2, 1, -1, 3]
case("Pad", X, fixed={"pads": PADS}, mode=["reflect", "edge"], value=[2.0], since=2, until=11)
case("Pad", X, ints(*PADS), maybe(scalar(2)), mode=["reflect", "edge"], since=11)
case("Pad", X, ints(2, 1, 0, 2), maybe(scalar(2)), ints(-1, 1), mode=["wrap", "edge"], since=19)
case("DepthToSpace SpaceToDepth", real(1, 8, 4, 6), fixed={"blocksize": 2}, mode=["CRD"])
case("Trilu", X, maybe(scalar(-1, np.int64)), upper=[0])
case("Compress", X, np.array([False, True]), axis=AXIS)
case("Gather", X, whole(-2, 2, 2, 2), axis=AXIS)
case("GatherElements", X, whole(-2, 2, 2, 2, 2), axis=AXIS)
case("GatherND", X, whole(0, 2, 2, 3, 1), batch_dims=[1, 2])
SCATTERED = X, np.int64([[[1, 0], [0, 1]], [[0, 1], [1, 0]]]), real(2, 2, 2)
case("Scatter", *SCATTERED, axis=AXIS, until=11)
case("ScatterElements", *SCATTERED, axis=AXIS, reduction=["add", "mul", "min", "max"])
case(
    "ScatterND", X, np.int64([[1, 2], [0, -1]]), real(2, 4), reduction=["add", "mul", "min", "max"]
)
case(
    "TensorScatter", real(2, 4, 4, 3), real(2, 2, 4, 3), maybe(np.int64([1, 2])), fixed={"axis": 1}
)
case("TensorScatter", real(2, 4, 3), real(2, 2, 3), np.int64([3, 1]), fixed={"mode": "circular"})
case("OneHot", whole(0, 5, 2, 3), scalar(4, np.int64), floats(-1, 2), axis=AXIS)
case("ReverseSequence", real(3, 3, 2), np.int64([1, 3, 2]), time_axis=ON, batch_axis=[0])
case("ReverseSequence", X, np.int64([3, 2]), fixed={"time_axis": 1, "batch_axis": 0})
BOXES = np.concatenate([abs(real(1, 12, 2)), 2 + abs(real(1, 12, 2))], -1), real(1, 2, 12)
case(
    "NonMaxSuppression", *BOXES, *map(maybe, [ints(5), floats(0.5), floats(0)]), center_point_box=ON
)
case("EyeLike", real(3, 4), k=[1, -2], dtype=[TensorProto.INT64])
case("ConstantOfShape", np.int64([2, 3]), value=[numpy_helper.from_array(np.int32([7]))])
case("Range", scalar(1), scalar(4), scalar(0.5), stash_type=[TensorProto.FLOAT])
case("Dropout", X, ratio=[0.3], since=7, until=12)
case("Dropout", X, maybe(scalar(0.3)), maybe(scalar(False, bool)), seed=ON, outputs=2, since=12)
case("SplitToSequence", real(2, 4, 4), maybe(scalar(2, np.int64)), axis=AXIS, keepdims=[0])

# Products, convolutions and pools
GEMM = {"alpha": [0.5], "beta": [2.0, 0.0], "transA": ON, "transB": ON}
case("Gemm", real(3, 3), weight(3, 3), maybe(weight(3)), **GEMM, since=7)
PARAMETERS = {"activation_alpha": 0.3, "activation_beta": 0.4, "activation_gamma": 0.6}
for activation in ("HardSigmoid", "Selu", "LeakyRelu", "ScaledTanh"):
    operands = real(3, 3), weight(3, 3), maybe(weight(3))
    case(MS + "FusedGemm", *operands, fixed={"activation": activation} | PARAMETERS, **GEMM)
TRANSPOSES = dict.fromkeys(("transA", "transB", "transBatchA", "transBatchB"), ON)
case(MS + "FusedMatMul", real(3, 3, 3, 3), real(3, 3, 3, 3), alpha=[0.5], **TRANSPOSES)
case("Einsum", X, real(4, 3), fixed={"equation": "...ij,ji->j..."})
case("Conv", IMAGE, weight(6, 2, 3, 3), maybe(weight(6)), fixed={"group": 2}, **CONV)
CLIP = {"activation": "Clip", "activation_params": [-1.0, 2.0]}
case(
    MS + "FusedConv", IMAGE, weight(4, 2, 3, 3), maybe(weight(4)), fixed=CLIP | {"group": 2}, **CONV
)
case(MS + "FusedConv", IMAGE, weight(4, 4, 1, 1), None, maybe(IMAGE), fixed=CLIP)
SPREAD = IMAGE, weight(4, 3, 3, 3), maybe(weight(6))
case("ConvTranspose", *SPREAD, fixed={"group": 2}, **CONV)
WIDE = {"group": 2, "strides": [2, 2]}
SIZES = {"output_padding": [[1, 0]], "output_shape": [[16, 14], [15, 12]]}
case("ConvTranspose", *SPREAD, fixed=WIDE, auto_pad=AUTO_PAD, **SIZES)
case("AveragePool", IMAGE, fixed=TAPS, count_include_pad=ON, **POOL)
case("LpPool", IMAGE, fixed=TAPS, p=[1, 3], **POOL, since=2)
case("MaxPool", IMAGE, fixed=TAPS, **POOL)
case("MaxPool", IMAGE, fixed=TAPS, storage_order=ON, **POOL, outputs=2, since=8)
case("GlobalLpPool", IMAGE, p=[1, 3], since=2)
UNPOOLED = real(1, 1, 2, 2), np.int64([[[[0, 1], [2, 3]]]]), maybe(ints(1, 1, 7, 7))
case("MaxUnpool", *UNPOOLED, fixed=TAPS, strides=[[2, 3]], pads=[[1, 0, 1, 1]])
for name, value, count in (("strides", [2, 1], 8), ("dilations", [2, 1], 12)):
    case("Col2Im", real(1, 8, count), ints(5, 5), ints(2, 2), fixed={name: value})
case("Col2Im", real(1, 8, 25), ints(5, 5), ints(2, 2), fixed={"pads": [1, 0, 0, 1]})
DEFORMED = TAPS | {"group": 2, "offset_group": 2} | {key: v[0] for key, v in GEOMETRY.items()}
OFFSETS = real(2, 36, 4, 6), maybe(weight(6)), maybe(real(2, 18, 4, 6))
case("DeformConv", IMAGE, weight(6, 2, 3, 3), *OFFSETS, fixed=DEFORMED)

# Sampling and signals
GRID = {"padding_mode": ["border", "reflection"], "align_corners": ON}
SAMPLED = IMAGE, real(2, 3, 3, 2)
case(f"GridSample {MS}GridSample", *SAMPLED, mode=["nearest", "bicubic"], **GRID, until=20)
case("GridSample", *SAMPLED, mode=["nearest", "cubic"], **GRID, since=20)
case("AffineGrid", real(2, 2, 3), ints(2, 1, 3, 4), align_corners=ON)
case(
    "RoiAlign",
    *(IMAGE, np.float32([[0.3, 1, 5, 6.5], [2, 2, 2.4, 9]]), np.int64([1, 0])),
    mode=["max"],
    output_height=[2],
    output_width=[3],
    sampling_ratio=[2],
    spatial_scale=[0.5],
    coordinate_transformation_mode=["output_half_pixel"],
)
case("Upsample", IMAGE, fixed={"scales": [1.0, 1, 2, 3]}, mode=["linear"], since=7, until=9)
case("Upsample", IMAGE, floats(1, 1, 2, 3), mode=["linear"], since=9, until=10)
MODES = {"mode": ["linear", "cubic"], "nearest_mode": ["round_prefer_ceil", "floor", "ceil"]}
MODES["coordinate_transformation_mode"] = ["asymmetric", "align_corners", "pytorch_half_pixel"]
CUBIC = {"cubic_coeff_a": [-0.5], "exclude_outside": ON, "antialias": ON}
case("Resize", IMAGE, floats(1, 1, 2, 3), mode=["linear"], until=11)
case("Resize", IMAGE, floats(), floats(1, 1, 0.75, 3), **MODES, since=11)
case("Resize", IMAGE, None, None, ints(2, 4, 5, 9), fixed={"mode": "cubic"}, **CUBIC, since=13)
POLICIES = {"fixed": {"axes": [3, 2]}, "keep_aspect_ratio_policy": ["not_larger", "not_smaller"]}
case("Resize", IMAGE, None, None, ints(21, 8), **POLICIES, since=18)
CROP = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}
CROPPED = IMAGE, floats(0, 0, 0.2, -0.3, 1, 1, 1.4, 0.9), None, ints(2, 4, 5, 6)
case("Resize", *CROPPED, fixed=CROP, extrapolation_value=[9.0], since=13)
for parts in (1, 2):
    signal, options = real(2, 6, 4, parts), {"inverse": [parts - 1], "onesided": ON}
    case("DFT", signal, maybe(scalar(8, np.int64)), axis=[2], **options, until=20)
    lengths = maybe(scalar(4, np.int64)), maybe(scalar(1, np.int64))
    case("DFT", signal, *lengths, **options, since=20)
FRAMES = scalar(3, np.int64), maybe(weight(8)), maybe(scalar(8, np.int64))
case("STFT", real(2, 20, 1), *FRAMES, onesided=[0])

# Normalisations
EPSILON, STASH = [0.5], [TensorProto.FLOAT]
STATISTICS = weight(4), weight(4), weight(4), Const(1 + abs(real(4)))
case("BatchNormalization", IMAGE, *STATISTICS, epsilon=EPSILON, momentum=[0.5], since=7)
TRAINING = {"fixed": {"training_mode": 1}, "momentum": [0.5], "outputs": 3, "since": 14}
case("BatchNormalization", IMAGE, *STATISTICS, **TRAINING)
EACH = [Const(1 + abs(real(3, 4))) for _ in range(4)]
case("BatchNormalization", X, *EACH, fixed={"spatial": 0}, since=7, until=9)
case("InstanceNormalization", IMAGE, weight(4), weight(4), epsilon=EPSILON, since=6)
GROUPS = {"fixed": {"num_groups": 2}, "epsilon": EPSILON, "stash_type": STASH}
case("GroupNormalization", IMAGE, weight(4), weight(4), **GROUPS, since=21)
LAYER = {"axis": [1, -2], "epsilon": EPSILON, "stash_type": STASH}
case("LayerNormalization", X, weight(4), maybe(weight(4)), **LAYER, outputs=3)
case("RMSNormalization", X, weight(4), **LAYER)
case("SimplifiedLayerNormalization", X, weight(4), **LAYER, outputs=2)
case("LpNormalization", X, axis=AXIS, p=ON)
case("LRN", IMAGE, fixed={"size": 3}, alpha=[0.5], beta=[0.3], bias=[2.0])
SUM = {"outputs": 4, "epsilon": EPSILON}
case(MS + "SkipLayerNormalization", X, X * X, weight(4), maybe(weight(4)), maybe(weight(4)), **SUM)
case(MS + "SkipSimplifiedLayerNormalization", X, X * X, weight(4), maybe(weight(4)), **SUM)
IDS, PREFIXES = whole(0, 2, 2, 3, dtype=np.int32), np.int32([[1, 1, 0], [1, 1, 1]])
for segments, table in ((1 - IDS, weight(2, 8)), (None, None)):
    case(
        MS + "EmbedLayerNormalization",
        *(IDS, segments, weight(5, 8), weight(5, 8), table, weight(8), weight(8)),
        *(maybe(PREFIXES), maybe(IDS + 2)),
        epsilon=EPSILON,
        mask_index_type=[0, 1],
        outputs=3,
    )
case(
    MS + "QEmbedLayerNormalization",
    *(IDS, 1 - IDS, *(Const(octets(*shape)) for shape in [(5, 8)] * 3 + [(8,)] * 2)),
    *(maybe(PREFIXES), *[scalar(0.01)] * 5, *[scalar(100, np.uint8)] * 5),
    epsilon=EPSILON,
    outputs=2,
)

# Recurrent layers
FUNCTIONS = {"RNN": ["LeakyRelu"], "GRU": ["HardSigmoid", "Softsign"]}
FUNCTIONS["LSTM"] = ["HardSigmoid", "Tanh", "ScaledTanh"]
for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
    for count, direction in ((1, "forward"), (1, "reverse"), (2, "bidirectional")):
        weights = [weight(count, gates * 3, depth, scale=0.5) for depth in (2, 3)]
        extras = [weight(count, gates * 6), np.int32([4, 2]), real(count, 2, 3)]
        extras += [real(count, 2, 3), weight(count, 9)] * (name == "LSTM")
        operands = real(4, 2, 2), *weights, *map(maybe, extras)
        layer = {"hidden_size": 3, "direction": direction}
        options = {"outputs": 2 + (name == "LSTM"), "since": 7}
        switches = {"clip": [0.5], "linear_before_reset": ON, "input_forget": ON}
        case(name, *operands, fixed=layer, **switches, **options)
    layer |= {"activations": FUNCTIONS[name] * 2}
    layer |= {"activation_alpha": [0.3, 0.4, 0.5, 0.6], "activation_beta": [0.6, 0.5, 0.4, 0.3]}
    case(name, *operands, fixed=layer, **options)

# Attention
TOKENS, HEADS = real(2, 3, 16), {"num_heads": 2}
MASKED = {"unidirectional": ON, "scale": [0.2], "mask_filter_value": [-1.0]}
PROJECTION = weight(16, 48, scale=0.25), weight(48)
for mask in (PREFIXES, np.int32([2, 3]), np.int32([3, 2, 1, 0]), whole(0, 2, 2, 3, 3, dtype="i")):
    extras = maybe(mask), None, maybe(real(1, 2, 3, 3))
    case(MS + "Attention", TOKENS, *PROJECTION, *extras, fixed=HEADS, **MASKED)
case(MS + "Attention", TOKENS, *PROJECTION, fixed=HEADS, qkv_hidden_sizes=[[12, 12, 24]])
PAST = real(2, 2, 2, 2, 8)
case(MS + "Attention", TOKENS, *PROJECTION, None, PAST, fixed=HEADS, **MASKED, outputs=2)
QUANTIZED = (
    octets(2, 3, 16),
    Const(octets(16, 48, high=128)),
    weight(48),
    scalar(0.01),
    scalar(0.004),
)
ZEROS = maybe(scalar(128, np.uint8)), maybe(scalar(64, np.uint8))
case(MS + "QAttention", *QUANTIZED, maybe(PREFIXES), *ZEROS, fixed=HEADS, **MASKED)
case(MS + "QAttention", *QUANTIZED, None, *ZEROS, PAST, fixed=HEADS, **MASKED, outputs=2)
for keys in (2, 3, 5):
    parts = TOKENS, real(2, keys, 16), real(2, keys, 16), maybe(weight(48))
    extras = maybe(np.int32([[1] * keys, [1] * (keys - 1) + [0]])), maybe(real(2, 1, 3, keys))
    case(MS + "MultiHeadAttention", *parts, *extras, fixed=HEADS, **MASKED)
    case(MS + "MultiHeadAttention", *parts, None, None, *PAST, fixed=HEADS, **MASKED, outputs=3)
CROSS = TOKENS, real(2, 2, 5, 8), real(2, 2, 5, 8), maybe(weight(48)), maybe(np.int32([4, 5]))
case(MS + "MultiHeadAttention", *CROSS, fixed=HEADS, **MASKED)
ANGLES = real(12, 8)
for x in (real(2, 3, 32), real(2, 2, 3, 16)):
    for places in (whole(0, 12, 2, 3), np.int64([4])):
        for half, fixed in ((8, {}), (4, HEADS | {"rotary_embedding_dim": 8})):
            tables = np.cos(ANGLES[:, :half]), np.sin(ANGLES[:, :half])
            case(
                MS + "RotaryEmbedding", x, places, *tables, fixed=fixed, interleaved=ON, scale=[2.0]
            )
for batch, length, past, room in ((2, 3, 0, 0), (2, 1, 4, 4), (1, 2, 3, 3), (2, 1, 2, 6)):
    total = past + length
    case(
        MS + "GroupQueryAttention",
        *(real(batch, length, 32 * heads) for heads in (4, 2, 2)),
        *(real(batch, 2, room, 32) * (np.arange(room) < past)[:, None] for _ in range(2)),
        *(np.int32([total - 1] * batch), np.array(total, np.int32), np.cos(ANGLES), np.sin(ANGLES)),
        *(maybe(whole(0, 9, batch, length)), maybe(real(batch, 1, length, total))),
        fixed={"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1},
        outputs=3,
        scale=[0.1],
        softcap=[2.0, -1.0],
        local_window_size=[2],
        rotary_interleaved=ON,
        smooth_softmax=ON,
        qk_norm_epsilon=EPSILON,
        q_norm_epsilon=EPSILON,
        k_norm_epsilon=EPSILON,
    )

# Quantization. A result may round the other way, by one step.
SQUARE, ROWS = real(4, 4), (Const(0.02 + abs(real(4)) / 50), maybe(Const(octets(4))))
BLOCKS = Const(0.02 + abs(real(4, 2)) / 50), maybe(Const(octets(4, 2)))
TYPES = {"saturate": [0], "precision": STASH, "output_dtype": [TensorProto.INT8]}
case(f"QuantizeLinear {MS}QuantizeLinear", SQUARE, *optional_zero(0.02, 99), steps=1)
case(f"DequantizeLinear {MS}DequantizeLinear", octets(4, 4), *optional_zero(0.02, 99))
case("QuantizeLinear", SQUARE, scalar(0.02), **TYPES, steps=1, since=19)
case("DequantizeLinear", octets(4), scalar(0.5), output_dtype=STASH, since=23)
for name, x in (("QuantizeLinear", SQUARE), ("DequantizeLinear", octets(4, 4))):
    case(name, x, *ROWS, axis=[0, -1], steps=1, since=13)
    case(MS + name, x, *ROWS, axis=[0, -1], steps=1)
    case(name, x, *BLOCKS, fixed={"block_size": 2}, steps=1, since=21)
# Weights stay below 128, as ONNX Runtime's sums of byte pairs saturate on some processors.
A, B, PIXELS = octets(4, 4), Const(octets(4, 4, high=128)), octets(2, 4, 8, 7)
FILTER, PAIRS = Const(octets(6, 2, 3, 3, high=128)), {"group": 2}
IN, BY, OUT = steps_of(0.02, 128), steps_of(0.01, 64), steps_of(0.05, 120)
case("MatMulInteger", A, B, *ZEROS)
case("ConvInteger", PIXELS, FILTER, *ZEROS, fixed=PAIRS, **CONV)
BIAS = maybe(Const(whole(-9000, 9000, 6, dtype=np.int32)))
case("QLinearConv", PIXELS, *IN, FILTER, *BY, *OUT, BIAS, fixed=PAIRS, **CONV, steps=1)
case(MS + "MatMulIntegerToFloat", A, B, IN[0], BY[0], *ZEROS, maybe(weight(4)))
case(MS + "DynamicQuantizeMatMul", SQUARE, B, BY[0], ZEROS[1], maybe(weight(4)))
for result in (OUT, ()):
    bias = maybe(Const(whole(-9000, 9000, 4, dtype=np.int32)))
    case(MS + "QGemm", A, *IN, B, *BY, bias, *result, alpha=[0.5], transA=ON, transB=ON, steps=1)
FROM, TO = optional_zero(0.02, 128), optional_zero(0.05, 120)
case(f"{MS}QLinearAdd {MS}QLinearMul", A, *FROM, A.T.copy(), *FROM, *TO, steps=1)
case(MS + "QLinearSigmoid", A, *FROM, *optional_zero(0.01, 9), steps=1)
case(MS + "QLinearLeakyRelu", A, *FROM, *TO, alpha=[0.5], steps=1)
for opset in (11, 13):
    chances = octets(2, 3, 4), *FROM, *steps_of(1 / 256, 0)
    case(MS + "QLinearSoftmax", *chances, fixed={"opset": opset}, axis=AXIS, steps=1)
case(MS + "QLinearConcat", *OUT, A, *IN, A, *BY, fixed={"axis": -1}, steps=1)
case(MS + "QLinearGlobalAveragePool", PIXELS, *IN, *OUT, channels_last=ON, steps=1)
AVERAGE = POOL | {"count_include_pad": ON, "channels_last": ON}
case(MS + "QLinearAveragePool", PIXELS, *FROM, *TO, fixed=TAPS, **AVERAGE, steps=1)
for bits in (2, 4, 8):
    packed = Const(octets(6, 2, 2 * bits)), weight(6, 2, scale=2**-bits)
    points = maybe(Const(octets(6, -(-bits // 4))))
    layout = {"K": 32, "N": 6, "bits": bits, "block_size": 16}
    extras = points, None, maybe(weight(6))
    case(MS + "MatMulNBits", real(3, 32), *packed, *extras, fixed=layout, accuracy_level=ON)
    if bits == 4:  # with g_idx, ONNX Runtime overlooks the zero points
        groups = Const(RNG.permutation(32).astype(np.int32) // 16)
        case(MS + "MatMulNBits", real(3, 32), *packed, None, groups, fixed=layout)
for kind in (0, 1):
    layout = {"K": 16, "N": 16, "block_size": 32, "quant_type": kind}
    packed = Const(octets(128)), Const(abs(real(8)))
    case(MS + "MatMulBnb4", real(3, 16), *packed, fixed=layout, training_mode=ON)
for bits in (4, 8):
    table = Const(octets(5, 4 * bits)), IDS, weight(5, 2), maybe(Const(octets(5, bits // 4)))
    layout = {"bits": bits, "block_size": 16}
    case(MS + "GatherBlockQuantized", *table, fixed=layout, gather_axis=[0], quantize_axis=[-1])
LSTM_WEIGHTS = [Const(octets(1, depth, 12, high=128)) for depth in (2, 3)]
LSTM_EXTRAS = weight(1, 24), np.int32([4, 2]), real(1, 2, 3, scale=0.5), real(1, 2, 3), weight(1, 9)
case(
    MS + "DynamicQuantizeLSTM",
    *(
        real(4, 2, 2),
        *LSTM_WEIGHTS,
        *map(maybe, LSTM_EXTRAS),
        *[floats(0.01), Const(np.uint8([64]))] * 2,
    ),
    fixed={"hidden_size": 3, "activation_alpha": [0.3], "activation_beta": [0.4]},
    direction=["reverse"],
    clip=[0.5],
    input_forget=ON,
    outputs=3,
    activations=[["HardSigmoid", "Tanh", "Tanh"]],
    tolerance=0.02,  # ONNX Runtime rounds the activations to 8 bits, and nnweave does not
)

for keys, past in ((3, 0), (5, 0), (3, 2)):
    cache = [real(2, 2, past, 8) for _ in range(past)]
    parts = (
        real(2, 3, 32),
        real(2, keys, 16),
        real(2, keys, 16),
        maybe(real(3, keys + past)),
        *cache,
    )
    case(
        "Attention",
        *parts,
        fixed={"q_num_heads": 4, "kv_num_heads": 2},
        outputs=4 if past else 1,
        is_causal=ON,
        scale=[0.2],
        softcap=[2.0],
        softmax_precision=STASH,
        qk_matmul_output_mode=[1, 3],
        left_window_size=[0, 1],
        right_window_size=[0, 1],
    )

# Operators that are expanded from the standard's definition
for half, fixed in ((8, {}), (4, {"rotary_embedding_dim": 8})):
    tables = np.cos(ANGLES[:, :half]), np.sin(ANGLES[:, :half]), whole(0, 12, 2, 3)
    case("RotaryEmbedding", real(2, 3, 32), *tables, fixed=HEADS | fixed, interleaved=ON)
WINDOWS = "BlackmanWindow HammingWindow HannWindow"
case(WINDOWS, scalar(9, np.int64), periodic=[0], output_datatype=[TensorProto.DOUBLE])
case("MeanVarianceNormalization", IMAGE, axes=[[1, 2]])
case("CenterCropPad", X, ints(5, 1), fixed={"axes": [-1, 1]})
LOSS = X, whole(0, 3, 2, 4), maybe(abs(real(3)))
LOSSES = "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss"
case(LOSSES, *LOSS, reduction=["none", "sum"], ignore_index=ON)
