"""From a model to the files of a C library."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from numpy.typing import ArrayLike

from nnweave import ImportedGraph, Model, Runtime
from nnweave.backend import Precision
from nnweave.compiler import LaunchList
from nnweave.compiler.kernels import KernelSignature
from nnweave.errors import ConfigError, Error, LimitError
from nnweave.files import write_atomically
from nnweave.formats import WithConstants, spec_of
from nnweave.importing import naming
from nnweave.ir import Bindings, Graph
from nnweave.memory import interval_colouring
from nnweave_cpu.compact.lowering import compile_compact
from nnweave_cpu.export.c_text import library_name
from nnweave_cpu.export.checks import check_operators
from nnweave_cpu.export.entry import ObjectWriter
from nnweave_cpu.export.example import example, is_unedited
from nnweave_cpu.export.footprint import Footprint
from nnweave_cpu.export.header import Interface, header, is_generated
from nnweave_cpu.export.targets import find_target
from nnweave_cpu.export.tracing import fit_constant, trace_fixed
from nnweave_cpu.isa import Target
from nnweave_cpu.lowering.compiler import compile_graph

MAX_BYTES = 2**31 - 2**26
"""The most for weights and arena together, as code reaches static data by 32-bit offsets."""


@dataclass(frozen=True)
class Export:
    """A compiled model: its object code, and the interface that the header declares."""

    interface: Interface
    code: bytes
    footprint: Footprint | None = None
    """For a microcontroller, its flash and stack."""

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write NAME.o, NAME.h and main.c, unless a main.c is the user's. Gives those written."""
        code = Path(folder, f"{self.interface.name}.o")
        declarations = code.with_suffix(".h")
        main = Path(folder, "main.c")
        files = {code: self.code, declarations: header(self.interface).encode()}
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            if declarations.exists() and not is_generated(declarations.read_bytes()):
                raise Error(
                    f"{declarations}: nnweave did not write this file, and will not replace it; "
                    "choose another folder, or another name with --name"
                )
            if not main.exists() or is_unedited(main.read_bytes()):
                files[main] = example(self.interface)
            # If a write fails, no header may be left that states the arena of other code.
            declarations.unlink(missing_ok=True)
            for path, contents in files.items():
                write_atomically(path, contents)
        except OSError as error:
            raise Error(f"{folder}: cannot write the library there: {error.strerror}") from error
        return list(files)


def export(
    model: Model,
    *,
    target: str | None = None,
    cpu: str | None = None,
    name: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
    float_io: bool = False,
    precision: Precision | None = None,
    winograd: bool = True,
    optimize: Literal["speed", "size"] | None = None,
    runtime: Runtime | None = None,
) -> Export:
    """Compile a model for the triple `target` and the processor `cpu`; by default, this machine.

    `name` starts every name in C. `constants` builds the values of some inputs in. `optimize`
    is "size" for a microcontroller, else "speed". `winograd` is the cpu backend's option, and the
    others are those of `Runtime.load`.
    """
    machine = find_target(target, cpu)
    if optimize not in (None, "speed", "size"):
        raise ConfigError(f'optimize must be "speed" or "size", not {optimize!r}')
    if optimize == "speed" and machine.is_microcontroller:
        raise ConfigError("a microcontroller has only the kernels for size, which are its fastest")
    runtime = runtime or Runtime()
    precision = runtime.config.with_options(precision=precision).precision
    path = Path(model if isinstance(model, str | os.PathLike) else "model")
    name = library_name(name, path.stem)
    parsed = runtime.open(model, signature=signature, standalone=True)
    with naming(path.name):
        fixed = WithConstants(parsed, constants or {}, fit_constant)
        imported = trace_fixed(fixed, runtime, shapes, outputs, float_io)
        check_operators(imported)
        if optimize == "size" or machine.is_microcontroller:
            lower = partial(compile_compact, precision=precision)
        else:
            lower = partial(compile_graph, winograd=winograd, precision=precision)
        return _compile(imported, name, machine, partial(lower, evaluate=runtime.evaluate))


def _compile(
    imported: ImportedGraph,
    name: str,
    target: Target,
    lower: Callable[[Graph, Target], tuple[LaunchList, dict[str, KernelSignature]]],
) -> Export:
    graph = imported.graph
    inputs = tuple(map(spec_of, imported.input_names, graph.inputs))
    outputs = tuple(map(spec_of, imported.output_names, graph.outputs))
    program, kernels = lower(graph, target)
    schedule = program.schedule(Bindings({}), interval_colouring)
    writer = ObjectWriter(name, target, schedule, kernels, graph.states)
    size = schedule.constants.nbytes + schedule.tables.nbytes + writer.arena.size
    if size > MAX_BYTES:
        raise LimitError(
            f"its weights and arena take {size:,} bytes, but a library holds {MAX_BYTES:,}; "
            "give smaller shapes, or quantize it"
        )
    interface = Interface(
        name, target, inputs, outputs, writer.arena.size, has_state=bool(graph.states)
    )
    return Export(interface, *writer.write())
