"""The C header of an exported model."""

from dataclasses import dataclass
from math import prod

from nnweave.formats import TensorSpec
from nnweave.memory import ALIGNMENT
from nnweave_cpu.export.c_text import braces, c_type, comment, float_literal, words
from nnweave_cpu.isa import Target


@dataclass(frozen=True)
class Port:
    """An input or output, with its names in C."""

    spec: TensorSpec
    role: str
    index: int
    library: str

    @property
    def macro(self) -> str:
        return f"{self.library}_{self.role}{self.index}".upper()

    @property
    def variable(self) -> str:
        return f"{self.role}{self.index}"

    @property
    def parameter(self) -> str:
        name = "_".join(filter(None, (self.variable, words(self.spec.name).lower())))
        qualifier = "const " if self.role == "input" else ""
        return f"{qualifier}{c_type(self.spec.dtype)} *{name}"


@dataclass(frozen=True)
class Interface:
    """All that a C program needs to know."""

    name: str
    target: Target
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    arena_bytes: int
    has_state: bool

    @property
    def ports(self) -> list[Port]:
        return [
            Port(spec, role, index, self.name)
            for role, specs in (("input", self.inputs), ("output", self.outputs))
            for index, spec in enumerate(specs)
        ]


_MARK = "a model that nnweave compiled into"
_HEADER = """\
/* {name}: {mark} {name}.o
 * Target: {triple}
 * Processor features: {features}
 */
#ifndef NNWEAVE_{name}_H
#define NNWEAVE_{name}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* The working memory of one run. {arena_note} */
#define {macro}_ARENA_BYTES {arena_bytes}
#define {macro}_ARENA_ALIGNMENT {alignment}

/* Tensors are dense and row-major. Where there is a scale, real = (stored - zero point) * scale. */
#define {macro}_INPUTS {inputs}
#define {macro}_OUTPUTS {outputs}

{tensors}
{reset}/* Runs the model once. Calls with different arenas may run at the same time.
 * No output may overlap an input, another output or the arena.
 * Returns 0, or 1 if an index in the data is out of range; the outputs then mean nothing.
 */
int {name}_run(
    {parameters});

#ifdef __cplusplus
}}
#endif

#endif
"""
_RESET = """\
/* Puts the state at its start. Call it before an arena's first run, and between streams. */
void {name}_reset(void *arena);

"""
_KEPT = "It also holds the model's state, so keep it between runs."
_FREE = "It may hold anything, and is free between runs."


def header(interface: Interface) -> str:
    name, ports = interface.name, interface.ports
    return _HEADER.format(
        name=name,
        mark=_MARK,
        macro=name.upper(),
        triple=comment(interface.target.triple),
        features=", ".join(sorted(interface.target.features)) or "none beyond the architecture's",
        arena_note=_KEPT if interface.has_state else _FREE,
        arena_bytes=interface.arena_bytes,
        alignment=ALIGNMENT,
        inputs=len(interface.inputs),
        outputs=len(interface.outputs),
        tensors="\n".join(map(_tensor, ports)),
        reset=_RESET.format(name=name) if interface.has_state else "",
        parameters=",\n    ".join(["void *arena", *(port.parameter for port in ports)]),
    )


def is_generated(header: bytes) -> bool:
    return _MARK.encode() in header.partition(b"\n")[0]


def _tensor(port: Port) -> str:
    spec = port.spec
    count = prod(map(int, port.spec.shape))
    facts: dict[str, object] = {"TYPE": c_type(spec.dtype), "RANK": len(spec.shape)}
    if spec.shape:
        facts["SHAPE"] = braces(spec.shape)
    facts |= {"ELEMENTS": count, "BYTES": count * spec.dtype.itemsize}
    if quant := spec.quantization:
        facts |= {"SCALE": float_literal(quant.scale), "ZERO_POINT": f"({quant.zero_point})"}
    title = f'/* "{comment(spec.name)}": {spec.dtype}{list(spec.shape)} */\n'
    return title + "".join(f"#define {port.macro}_{key} {fact}\n" for key, fact in facts.items())
