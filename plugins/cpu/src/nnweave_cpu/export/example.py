"""The example program, main.c."""

import zlib

from nnweave_cpu.export.header import Interface, Port

_SEAL = "/* An example from nnweave ({:08x}). Once edited, it is never replaced. */\n"
_EXAMPLE = """\
/* Runs {name} once, and prints the start of each output.
 *
 *     cc main.c {name}.o -o {name}
 *     ./{name} {usage}
 *
 * Each file holds a tensor's bytes. An input without a file is all zeros.
 */
#include <stdio.h>
#include <stdlib.h>

#include "{name}.h"

static _Alignas({macro}_ARENA_ALIGNMENT) unsigned char arena[{macro}_ARENA_BYTES];
{tensors}
static void transfer(const char *path, const char *mode, void *tensor, size_t bytes) {{
    FILE *file = fopen(path, mode);
    if (!file) {{
        perror(path);
        exit(1);
    }}
    int whole = *mode == 'r' ? fread(tensor, 1, bytes, file) == bytes && fgetc(file) == EOF
                             : fwrite(tensor, 1, bytes, file) == bytes;
    if (fclose(file) != 0 || !whole) {{
        fprintf(stderr, "%s: expected exactly %zu bytes\\n", path, bytes);
        exit(1);
    }}
}}

int main(int argc, char **argv) {{
{before}    if ({name}_run({arguments}) != 0) {{
        fputs("an index in the data is out of range\\n", stderr);
        return 1;
    }}
{after}    return 0;
}}
"""
_TRANSFER = '    if (argc > {n}) transfer(argv[{n}], "{mode}", {variable}, {macro}_BYTES);\n'
_PRINT = """\
    printf("{variable}:");
    for (int i = 0; i < {macro}_ELEMENTS && i < 16; i++) printf(" %g", (double){variable}[i]);
    printf("\\n");
"""


def example(interface: Interface) -> bytes:
    name, ports = interface.name, interface.ports
    before, after = "", ""
    for n, port in enumerate(ports, 1):
        names = {"n": n, "variable": port.variable, "macro": port.macro}
        if port.role == "input":
            before += _TRANSFER.format(mode="rb", **names)
        else:
            after += _TRANSFER.format(mode="wb", **names) + _PRINT.format(**names)
    if interface.has_state:
        before += f"    {name}_reset(arena);\n"
    text = _EXAMPLE.format(
        name=name,
        macro=name.upper(),
        usage=" ".join(f"[{port.variable}.bin]" for port in ports),
        tensors="".join(map(_declaration, ports)),
        before=before,
        arguments=", ".join(["arena", *(port.variable for port in ports)]),
        after=after,
    )
    return _sealed(text.encode())


def is_unedited(source: bytes) -> bool:
    """Whether this is an example as it was written, for any model."""
    return source == _sealed(source.partition(b"\n")[2])


def _sealed(source: bytes) -> bytes:
    """Under a first line with its checksum."""
    return _SEAL.format(zlib.crc32(source)).encode() + source


def _declaration(port: Port) -> str:
    length = 1 if 0 in port.spec.shape else f"{port.macro}_ELEMENTS"  # C has no empty arrays
    return f"static {port.macro}_TYPE {port.variable}[{length}];\n"
