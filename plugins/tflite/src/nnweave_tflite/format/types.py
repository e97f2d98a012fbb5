"""The file's element types as NumPy types."""

import numpy as np

from nnweave.ir import NARROW_TYPES, DType

DTYPES: dict[str, DType] = {
    "STRING": np.dtype(object),
    **{
        name.upper(): np.dtype(name)
        for name in (
            *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
            *("float16", "float32", "float64", "complex64", "complex128"),
        )
    },
}
TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

NARROW = {name.upper(): element for name, element in NARROW_TYPES.items()}

GGML_TYPES = ("GGML_Q4_0", "GGML_Q4_1", "GGML_Q8_0")
"""Circle's types of weights in GGML's blocks."""

COMPUTED_AS: dict[str, DType] = DTYPES | {
    **{name: element.widened for name, element in NARROW.items()},
    **dict.fromkeys(GGML_TYPES, DTYPES["FLOAT32"]),
    "COMPLEX64": DTYPES["FLOAT32"],
    "COMPLEX128": DTYPES["FLOAT64"],
    "RESOURCE": np.dtype(object),
}
"""The type that stands for each in the IR. A complex tensor gains a last axis for its two parts."""
