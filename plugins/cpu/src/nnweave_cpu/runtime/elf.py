"""Linking x86-64 ELF objects without LLVM, whose import takes longer than a cached model's load.

Our objects hold only code and constants that refer to each other by distance, so this is short.
"""

import struct
from collections.abc import Iterable

from nnweave.compiler import round_up
from nnweave_cpu.platform.code_memory import find_function

_X86_64 = 62
_HEADER = struct.Struct("<18xH20xQ12xH")  # machine, place and number of the section headers
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")  # kind, flags, start, size, link, info, alignment
_SYMBOL = struct.Struct("<I2xHQ8x")  # name, section, offset
_RELOCATION = struct.Struct("<QIIq")  # offset, kind, symbol, addend
_SYMBOLS, _RELOCATIONS = 2, 4
_WRITTEN, _LOADED = 1, 2
_DISTANCE, _CALL = 2, 4  # R_X86_64_PC32 and R_X86_64_PLT32
_JUMP = b"\xff\x25\0\0\0\0"  # to the address in the next eight bytes


class NeedsLinker(Exception):
    """The objects use something that only a full linker handles."""


def link(objects: Iterable[bytes]) -> tuple[bytes, dict[str, int]]:
    """One image that runs at any address in this process, and each symbol's offset in it."""
    image, offsets = bytearray(1), dict[str, int]()
    for code in objects:
        offsets |= _append(image, code)
    return bytes(image), offsets


def _append(image: bytearray, code: bytes) -> dict[str, int]:
    machine, headers, count = _HEADER.unpack_from(code)
    if not code.startswith(b"\x7fELF") or machine != _X86_64:
        raise NeedsLinker
    sections = list(_SECTION.iter_unpack(code[headers : headers + count * _SECTION.size]))
    contents = [code[start : start + size] for _, _, start, size, *_ in sections]

    bases = {}
    for index, (_, flags, *_, alignment) in enumerate(sections):
        if flags & _WRITTEN:
            raise NeedsLinker
        if flags & _LOADED:
            bases[index] = round_up(len(image), alignment or 1)
            image += bytes(bases[index] - len(image)) + contents[index]

    table = next(index for index, section in enumerate(sections) if section[0] == _SYMBOLS)
    strings, places, defined = contents[sections[table][4]], [], {}
    for start, section, offset in _SYMBOL.iter_unpack(contents[table]):
        name = strings[start : strings.index(0, start)].decode()
        if name and not section:
            if (function := find_function(name)) is None:
                raise NeedsLinker
            places.append(len(image))
            image += _JUMP + function.to_bytes(8, "little")
        else:
            places.append(bases.get(section, 0) + offset)
            defined[name] = places[-1]

    for (section_kind, *_, patched, _), content in zip(sections, contents, strict=True):
        if section_kind == _RELOCATIONS:
            for offset, kind, symbol, addend in _RELOCATION.iter_unpack(content):
                if kind not in (_DISTANCE, _CALL) or patched not in bases:
                    raise NeedsLinker
                place = bases[patched] + offset
                struct.pack_into("<i", image, place, places[symbol] + addend - place)
    return defined
