"""The tensors of a GGUF model, which may be split over several files."""

import math
import re
from pathlib import PurePath
from typing import NamedTuple

import gguf
import numpy as np

from nnweave.composites import GGML_FORMATS, DecodeBlocks, Widen
from nnweave.errors import ModelError, UnsupportedError
from nnweave.formats import Limits, ModelSource
from nnweave.ir import NARROW_TYPES, Array, Builder, Value, float32, require
from nnweave_llm.gguf.header import Header, TensorInfo

_NARROW = {"F16": NARROW_TYPES["float16"].dtype, "BF16": NARROW_TYPES["bfloat16"].dtype}
_FIRST_PART = re.compile(r"(.*)-00001-of-\d{5}\.gguf")


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: gguf.GGMLQuantizationType
    data: Array
    """A view of the file, with the bytes of each row on the last axis."""
    limits: Limits

    def constant(self, b: Builder) -> Value:
        """A matrix that stays as the file stores it, if the IR knows its format."""
        name = self.kind.name
        if name in GGML_FORMATS:
            op = DecodeBlocks(GGML_FORMATS[name], int8_activations=True)  # as llama.cpp rounds them
            return b.add(op, b.constant(self.data))
        if name in _NARROW:
            return b.add(Widen(), b.constant(self.data.view(_NARROW[name])))
        return b.constant(self.floats())

    def floats(self) -> Array:
        self.limits.check("tensor_bytes", 4 * math.prod(self.shape), f"the tensor {self.name!r}")
        try:
            with np.errstate(all="ignore"):
                return np.asarray(gguf.dequantize(self.data, self.kind), float32)
        except NotImplementedError:
            cause = f"the tensor {self.name!r} has the type {self.kind.name}"
            raise UnsupportedError(f"{cause}, which is not supported") from None


def read_file(source: ModelSource, limits: Limits) -> tuple[Header, dict[str, Tensor]]:
    header, tensors = _read_part(source.view(), limits)
    if (count := header.get("split.count", int, 1)) > 1:
        require(header.get("split.no", int) == 0, "it is a later part of a model; load the first")
        if not (found := _FIRST_PART.fullmatch(PurePath(source.name).name)):
            raise ModelError(f"the first of {count} parts must be NAME-00001-of-{count:05}.gguf")
        for number in range(1, count):
            name = f"{found[1]}-{number + 1:05}-of-{count:05}.gguf"
            view = source.view(name)
            try:
                part, more = _read_part(view, limits)
                require(part.get("split.no", int) == number, f"it is not part {number + 1}")
                require(tensors.keys().isdisjoint(more), "it repeats tensors of an earlier part")
            except ModelError as error:
                raise type(error)(f"{name}: {error}") from error
            tensors |= more
    return header, tensors


def _read_part(view: Array, limits: Limits) -> tuple[Header, dict[str, Tensor]]:
    header = Header(lambda size: view.data[:size])
    infos = header.read_tensors()
    tensors = {name: _tensor(name, info, view, limits) for name, info in infos.items()}
    # Otherwise a small file could have any amount of weights packed.
    total = sum(tensor.data.size for tensor in tensors.values())
    require(total <= view.size, f"its tensors overlap: they have {total:,} of {view.size:,} bytes")
    return header, tensors


def _tensor(name: str, info: TensorInfo, view: Array, limits: Limits) -> Tensor:
    try:
        kind = gguf.GGMLQuantizationType(info.type_id)
    except ValueError:
        raise UnsupportedError(f"the tensor {name!r} has the unknown type {info.type_id}") from None
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    fits = info.shape and all(info.shape) and info.shape[-1] % block == 0
    require(fits, f"the tensor {name!r} of {kind.name} cannot be {list(info.shape)}")
    end = info.offset + math.prod(info.shape) // block * block_bytes
    require(
        end <= view.size,
        f"the tensor {name!r} ends at byte {end:,}, but the file has {view.size:,}; "
        "it is damaged or cut short",
    )
    data = view[info.offset : end].reshape(*info.shape[:-1], -1)
    return Tensor(name, info.shape, kind, data, limits)
