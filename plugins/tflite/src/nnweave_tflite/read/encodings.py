"""How constants are laid out in their buffers."""

import math
from collections.abc import Sequence

import numpy as np

from nnweave.ir import Array, ElementType, require
from nnweave_tflite.format.flat import Record

_PADDED_TO = 16  # some writers fill a buffer up to a multiple of this many bytes


def elements(raw: Array, element: ElementType, count: int) -> Array:
    """A view of `count` elements as stored; a copy only where the file does not align them."""
    size = -(-count * element.bits // 8)
    _require_bytes(raw, size, f"{count:,} {element.name} elements")
    if element.kind == "b":
        return np.asarray(raw[:count] != 0)
    return np.require(raw[:size].view(element.dtype), requirements="A")


def strings(raw: Array, count: int) -> Array:
    """A count, then the offset of each string and of the end, then the text."""
    _require_bytes(raw, 4 * (count + 2), f"{count:,} strings", exact=False)
    stated, *offsets = raw[: 4 * (count + 2)].view(np.int32).tolist()
    require(
        stated == count and [0, *offsets, raw.size] == sorted([0, *offsets, raw.size]),
        "its table of strings is damaged",
    )
    texts = (raw[offsets[i] : offsets[i + 1]].tobytes() for i in range(count))
    return np.array([text.decode(errors="surrogateescape") for text in texts], object)


def sparse_positions(sparsity: Record, shape: Sequence[int], stored_bytes: int) -> Array:
    """Where each stored element of a sparse tensor belongs, as an index into the flat tensor."""
    order, blocked, levels = (sparsity[k] for k in ("traversal_order", "block_map", "dim_metadata"))
    rank = len(shape)
    require(
        sorted(order) == list(range(rank + len(blocked)))
        and len(levels) == len(order)
        and len(set(blocked) & set(range(rank))) == len(blocked),
        f"its sparse layout does not fit the shape {list(shape)}",
    )
    sizes = list(shape)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for inner, axis in enumerate(blocked, rank):
        block = levels[order.index(inner)]["dense_size"]
        require(block > 0 and shape[axis] % block == 0, f"blocks of {block} do not fit axis {axis}")
        sizes.append(block)
        strides.append(strides[axis])
        sizes[axis] //= block
        strides[axis] *= block
    # Each position that a dense level adds leads to a stored element or to a compressed row.
    row_counts = (len((level["array_segments"] or {}).get("values", ())) for level in levels)
    most = 8 * stored_bytes + sum(row_counts)
    positions = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level["format"] == "DENSE":
            count = max(positions.size, 1) * sizes[axis]
            require(count <= most, f"its sparse layout lists {count:,} elements, but it has fewer")
            positions = np.add.outer(positions, np.arange(sizes[axis]) * strides[axis]).ravel()
        else:
            counts, indices = _compressed_rows(level, positions.size, sizes[axis])
            positions = np.repeat(positions, counts) + indices * strides[axis]
    return positions


def _compressed_rows(level: Record, rows: int, size: int) -> tuple[Array, Array]:
    segments, indices = (
        np.asarray((level[key] or {}).get("values", ()), np.int64)
        for key in ("array_segments", "array_indices")
    )
    counts = np.diff(segments)
    require(
        segments.size == rows + 1
        and (segments[0], segments[-1]) == (0, indices.size)
        and (counts >= 0).all()
        and ((indices >= 0) & (indices < size)).all(),
        "its sparse indices are out of range",
    )
    return counts, indices


def _require_bytes(raw: Array, size: int, subject: str, exact: bool = True) -> None:
    fits = size <= raw.size and (not exact or raw.size < size + _PADDED_TO)
    require(fits, f"{subject} take {size:,} bytes, but its buffer has {raw.size:,}")
