"""Linking x86-64 and AArch64 ELF objects, so that a cached model needs no LLVM.

Our objects hold only code and constants that refer to each other by distance, so this is short.
"""

import struct
from collections.abc import Iterable

from nnweave.compiler import round_up
from nnweave_cpu.platform.code_memory import find_function

_X86_64, _AARCH64 = 62, 183
_HEADER = struct.Struct("<18xH20xQ12xH")  # machine, place and number of the section headers
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")  # kind, flags, start, size, link, info, alignment
_SYMBOL = struct.Struct("<I2xHQ8x")  # name, section, offset
_RELOCATION = struct.Struct("<QIIq")  # offset, kind, symbol, addend
_SYMBOLS, _RELOCATIONS = 2, 4
_WRITTEN, _LOADED = 1, 2
_JUMPS = {
    _X86_64: bytes.fromhex("ff2500000000"),  # jmp [rip]
    _AARCH64: bytes.fromhex("50000058 00021fd6"),  # ldr x16, .+8; br x16
}
"""To the address in the next eight bytes."""
_WORD = struct.Struct("<I")

# The kinds of relocation. The two architectures number theirs apart.
_DISTANCES = 2, 4, 261  # R_X86_64_PC32, R_X86_64_PLT32 and R_AARCH64_PREL32
_BRANCHES = 282, 283  # R_AARCH64_JUMP26 and R_AARCH64_CALL26
_PAGE = 275  # R_AARCH64_ADR_PREL_PG_HI21
_OFFSET_SHIFTS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}
"""R_AARCH64_ADD_ABS_LO12_NC, and the like for loads and stores of 1 to 16 bytes."""


class NeedsLinker(Exception):
    """The objects use something that only a full linker handles."""


def link(objects: Iterable[bytes]) -> tuple[bytes, dict[str, int]]:
    """One image that runs from the start of any page, and each symbol's offset in it."""
    image, offsets = bytearray(1), dict[str, int]()
    for code in objects:
        offsets |= _append(image, code)
    return bytes(image), offsets


def _append(image: bytearray, code: bytes) -> dict[str, int]:
    machine, headers, count = _HEADER.unpack_from(code)
    if not code.startswith(b"\x7fELF") or machine not in _JUMPS:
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
            image += bytes(-len(image) % 8)
            places.append(len(image))
            image += _JUMPS[machine] + function.to_bytes(8, "little")
        else:
            places.append(bases.get(section, 0) + offset)
            defined[name] = places[-1]

    for (section_kind, *_, patched, _), content in zip(sections, contents, strict=True):
        if section_kind == _RELOCATIONS:
            for offset, kind, symbol, addend in _RELOCATION.iter_unpack(content):
                if patched not in bases:
                    raise NeedsLinker
                place = bases[patched] + offset
                (word,) = _WORD.unpack_from(image, place)
                _WORD.pack_into(image, place, word | _field(kind, places[symbol] + addend, place))
    return defined


def _field(kind: int, target: int, place: int) -> int:
    """The bits that a relocation sets in the word at `place`."""
    if kind in _DISTANCES:
        return (target - place) % 2**32
    if kind in _BRANCHES and abs(target - place) < 2**27:
        return (target - place) // 4 % 2**26
    if kind == _PAGE:
        high, low = divmod(((target >> 12) - (place >> 12)) % 2**21, 4)
        return low << 29 | high << 5
    if kind in _OFFSET_SHIFTS:
        return target % 2**12 >> _OFFSET_SHIFTS[kind] << 10
    raise NeedsLinker
