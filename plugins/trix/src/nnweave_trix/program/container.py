"""The frame of a program file.

    offset  0  8 bytes   magic
            8  u32       version
           12  u32       size of the header
           16  u32       CRC-32 of the header
           20            header (JSON), code (JSON), weights

Numbers are little-endian. The header holds the sizes and the SHA-256 of the other two parts.
"""

import hashlib
import math
import struct
import zlib
from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nnweave.errors import ModelError, UnsupportedError
from nnweave.ir import Quantization, TensorType, Value, check_type, require
from nnweave_trix import MAGIC
from nnweave_trix.support import MAX_RANK

VERSION = 1
PREAMBLE = struct.Struct("<8sIII")

Int32 = Annotated[int, Field(ge=-(1 << 31), lt=1 << 31)]
Size = Annotated[int, Field(ge=0, lt=1 << 48)]
Shape = Annotated[tuple[Annotated[int, Field(gt=0, lt=1 << 31)], ...], Field(max_length=MAX_RANK)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")


class Port(Record):
    """An input or output, for one sample."""

    name: str
    dtype: Literal["int8", "uint8", "int16"]
    shape: Shape
    layout: Literal["row-major"] = "row-major"
    """Dense, with the axes in the order of `shape`. The instructions take images as NHWC."""
    scale: float
    zero_point: Int32

    @classmethod
    def of(cls, name: str, value: Value) -> Self:
        assert value.quant
        fields = {"name": name, "dtype": value.dtype.name, "shape": value.shape}
        quant = {"scale": value.quant.scale, "zero_point": value.quant.zero_point}
        return cls.model_validate(fields | quant)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> TensorType:
        quant = Quantization.of(self.scale, self.zero_point)
        check_type(type_ := TensorType(np.dtype(self.dtype), self.shape, quant))
        return type_


class Header(Record):
    inputs: tuple[Port, ...]
    outputs: Annotated[tuple[Port, ...], Field(min_length=1)]
    dram_bytes: Size
    """What the model takes of a device's memory."""
    code_bytes: Size
    weight_bytes: Size
    sha256: str


_R = TypeVar("_R", bound=Record)


def parse(record: type[_R], text: bytes, subject: str) -> _R:
    try:
        return record.model_validate_json(text, strict=True)
    except ValidationError as error:
        raise ModelError(f"{subject} is malformed: {complaint(error)}") from error


def complaint(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")


def seal(
    inputs: list[Port], outputs: list[Port], dram_bytes: int, code: bytes, weights: bytes
) -> bytes:
    body = code + weights
    header = Header(
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        dram_bytes=dram_bytes,
        code_bytes=len(code),
        weight_bytes=len(weights),
        sha256=hashlib.sha256(body).hexdigest(),
    )
    text = header.model_dump_json().encode()
    return PREAMBLE.pack(MAGIC, VERSION, len(text), zlib.crc32(text)) + text + body


def read_header(start: bytes) -> Header:
    """From a program, or from as much of it as holds the header."""
    require(
        start.startswith(MAGIC) and len(start) >= PREAMBLE.size,
        f"a trix program has {PREAMBLE.size} bytes or more and starts with {MAGIC!r}, "
        f"but this starts with {start[: PREAMBLE.size]!r}",
    )
    _, version, size, checksum = PREAMBLE.unpack_from(start)
    if version != VERSION:
        raise UnsupportedError(
            f"the program's format has version {version}, but this nnweave-trix reads {VERSION}; "
            "compile the model again"
        )
    text = start[PREAMBLE.size : PREAMBLE.size + size]
    require(len(text) == size, f"the program is cut short within its header of {size} bytes")
    require(zlib.crc32(text) == checksum, "the program's header is damaged: its checksum is wrong")
    return parse(Header, text, "the program's header")


def read_header_from(path: Path) -> Header:
    """Reads nothing but the header."""
    with path.open("rb") as file:
        start = file.read(PREAMBLE.size)
        if start.startswith(MAGIC) and len(start) == PREAMBLE.size:
            start += file.read(min(_header_size(start), path.stat().st_size))
    return read_header(start)


def _header_size(program: bytes) -> int:
    _magic, _version, size, _checksum = PREAMBLE.unpack_from(program)
    return int(size)


def unseal(program: bytes) -> tuple[Header, bytes, memoryview]:
    """The header, the code and the weights."""
    header = read_header(program)
    body = memoryview(program)[PREAMBLE.size + _header_size(program) :]
    expected = header.code_bytes + header.weight_bytes
    require(
        len(body) == expected,
        f"the program must have {expected:,} bytes after its header, but has {len(body):,}",
    )
    intact = hashlib.sha256(body).hexdigest() == header.sha256
    require(intact, "the program is damaged: its checksum is wrong")
    return header, bytes(body[: header.code_bytes]), body[header.code_bytes :]
