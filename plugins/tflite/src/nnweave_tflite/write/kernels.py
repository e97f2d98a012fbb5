"""The element types that LiteRT's kernels take, and the operator version that each needs."""

from collections.abc import Mapping

from nnweave.ir import TensorType

# `f` is float32, `b` bool, `i8` a plain int8 and `q8` a quantized one; `u8` and `qu8` likewise.
# A number after a colon is the version, which is otherwise 1.
_MOVED = "f i32 i64 u8 qu8"
_ANY = f"{_MOVED} b i8 q8 i16 q16"
_COMPARED = "f i32 i64"
_TYPES = {
    "ABS": "f q8:2 q16:3 i32:5",
    "ADD": "f qu8 q8:2 q16:3 i32 i64:4",
    "ARG_MAX ARG_MIN": "f i32 u8 qu8 i8:2 q8:2",
    "ATAN2 CEIL COS FLOOR ROUND SIN SQRT RANDOM_UNIFORM RANDOM_STANDARD_NORMAL": "f",
    "AVERAGE_POOL_2D MAX_POOL_2D": "f qu8 q8:2 q16:3",
    "BATCH_MATMUL": "f q8:2 q16:3",
    "BITCAST": f"{_MOVED} i8 q8 i16 q16 u16 u32 u64",
    "BITWISE_XOR RIGHT_SHIFT": "i8 u8 i16 u16 i32 u32",
    "BROADCAST_TO": "f:2 b:2 i32:2 i64:2 u8:2 qu8:2 i8:3 q8:3 i16:3 q16:3",
    "CAST": "f b i32 i64 u8 i16 u32:2 i8:3 u16:4 f16:5 f64:5",
    "CONCATENATION": f"{_MOVED} b i8:2 q8:2 i16:3 q16:3",
    "CONV_2D DEPTHWISE_CONV_2D": "f qu8 q8:3 q16:4",
    "CUMSUM": "f i32 i64",
    "DEQUANTIZE": "qu8 q8:2 q16:3",
    "DIV": "f i32",
    "DYNAMIC_UPDATE_SLICE": "f b i8 q8 i32 i64",
    "ELU": "f q8",
    "EQUAL NOT_EQUAL": f"{_COMPARED} b",
    "EXP": "f q8:2",
    "FLOOR_DIV": "f:2 i32",
    "FLOOR_MOD": "f i32 i64",
    "FULLY_CONNECTED": "f qu8 q8:4 q16:7",
    "GATHER": f"{_MOVED} i8:2 q8:2 b:3 i16:4 q16:4",
    "GATHER_ND": f"{_MOVED} i8 q8 i16:3 q16:3 b:5",
    "GELU": "f qu8:2 q8:2",
    "HARD_SWISH PRELU": "f qu8 q8",
    "LEAKY_RELU": "f qu8 q8 q16:2",
    "LESS LESS_EQUAL": _COMPARED,
    "LOG": "f q8:2",
    "LOGICAL_AND LOGICAL_NOT LOGICAL_OR REDUCE_ALL REDUCE_ANY WHERE IF": "b",
    "LOGISTIC TANH SOFTMAX": "f qu8 q8:2 q16:3",
    "MAXIMUM MINIMUM": f"{_MOVED} i8:2 q8:2 i16:4 q16:4",
    "MEAN": "f qu8 q8:2 q16:3",
    "MIRROR_PAD": f"{_MOVED} i8:2 q8:2 i16:3 q16:3",
    "MUL": "f qu8 q8:3 q16:4 i32 i64:5",
    "NEG": "f i32 i64",
    "PAD PADV2": f"{_MOVED} i8:2 q8:2 i16:3 q16:3",
    "POW": "f i32",
    "QUANTIZE": "f qu8 q8 q16:2",
    "REDUCE_MAX REDUCE_MIN": f"{_MOVED} i8:2 q8:2 i16:3 q16:3",
    "REDUCE_PROD": "f i32 i64",
    "RELU": "f qu8:2 q8:2 q16:3",
    "RELU6": "f qu8 q8:2 q16:3",
    "RELU_0_TO_1 RELU_N1_TO_1": "f",  # not on integers, for TFLite Micro's sake
    "RESHAPE WHILE": f"{_ANY} u16 u32 u64 f16 f64",
    "RESIZE_BILINEAR": "f qu8 q8:2 q16:4",
    "RESIZE_NEAREST_NEIGHBOR": "f u8 qu8 i8:2 q8:2 i16:4 q16:4",
    "RSQRT": "f q8:2 q16:3",
    "SELECT_V2": _ANY,
    "SIGN": "f i32:2",
    "SLICE": f"{_MOVED} b i8:2 q8:2 i16:4 q16:4",
    "SQUARED_DIFFERENCE": "f i32 q8:2",
    "STRIDED_SLICE": f"{_MOVED} i8:2 q8:2 b:3 i16:4 q16:4",
    "SUB": "f qu8 q8:2 q16:5 i32 i64:4",
    "SUM": "f i32 i64 qu8 q8:2 q16:2",
    "TOPK_V2": f"{_MOVED} i8:2 q8:2",
    "TRANSPOSE": f"{_MOVED} i8:2 q8:2 b:3 i16:5 q16:5",
    "TRANSPOSE_CONV": "f:3 qu8:3 q8:3 q16:3",
    "UNSORTED_SEGMENT_SUM UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_MAX": "f i32",
}


def versions(table: Mapping[str, str]) -> dict[tuple[str, str], int]:
    """By operator and `type_code`, from a table like the one above."""
    return {
        (kind, entry.partition(":")[0]): int(entry.partition(":")[2] or 1)
        for kinds, entries in table.items()
        for kind in kinds.split()
        for entry in entries.split()
    }


_VERSIONS = versions(_TYPES)


def is_offset_int16(x: TensorType) -> bool:
    """Whether a 16-bit tensor has a zero point, which kernels refuse or ignore."""
    return bool(x.quant and x.dtype.itemsize == 2 and any(x.quant.zero_points))


def least_version(uses: Mapping[int, bool]) -> int:
    """The version that an operator needs, given whether it uses what each version added."""
    return max((version for version, is_used in uses.items() if is_used), default=1)


def kernel_version(kind: str, x: TensorType) -> int | None:
    """The least version of an operator that takes `x`, or `None` if none does."""
    return None if is_offset_int16(x) else _VERSIONS.get((kind, type_code(x)))


def type_code(x: TensorType) -> str:
    letters: str = x.dtype.kind
    if x.quant:
        letters = "qu" if letters == "u" else "q"
    code = f"{letters}{8 * x.dtype.itemsize}"
    return {"f32": "f", "b8": "b"}.get(code, code)
