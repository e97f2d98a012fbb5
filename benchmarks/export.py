"""Times exported code on this machine against a session on one thread.

The session is called from Python and the library from C, on the same inputs, in turns.
"""

import ctypes
import math
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import timing
from nnweave.compiler import aligned_bytes
from tests.support import corpus, exports

# The loop is in C, since a call through ctypes takes longer than the smallest models.
REPEAT = """#include "model.h"
void repeat(void **p, int runs) {{ while (runs--) model_run({arguments}); }}
"""
ROUND_SECONDS = 0.002
"""Short, so that some rounds escape other work on the machine."""


def library_runner(exported, inputs, folder):
    it = exported.interface
    outputs = [np.empty(spec.shape, spec.dtype) for spec in it.outputs]
    buffers = [aligned_bytes(it.arena_bytes), *inputs[: len(it.inputs)], *outputs]
    exported.save(folder)
    source = REPEAT.format(arguments=", ".join(f"p[{n}]" for n in range(len(buffers))))
    command = "gcc", "-O2", "-shared", "-fPIC", "model.o", "-xc", "-", "-o", "model.so"
    subprocess.run(command, input=source, text=True, cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "model.so"))
    pointers = (ctypes.c_void_p * len(buffers))(*(buffer.ctypes.data for buffer in buffers))
    if it.has_state:
        library.model_reset(ctypes.c_void_p(pointers[0]))
    return lambda runs, _alive=buffers: library.repeat(pointers, runs)


def seconds(run, runs):
    run(1)
    start = time.perf_counter()
    run(runs)
    return (time.perf_counter() - start) / runs


def measure(model, rounds):
    inputs, session = corpus.sample_inputs(model), exports.fixed_session(model)
    exported = exports.export_model(model, name="model")

    def run_session(runs):
        for _ in range(runs):
            session.run(*inputs)

    with tempfile.TemporaryDirectory() as folder:
        runners = run_session, library_runner(exported, inputs, Path(folder))
        runs = math.ceil(ROUND_SECONDS / seconds(run_session, 3))
        times = [[seconds(run, runs) for run in runners] for _ in range(rounds)]
    return *np.min(times, 0), len(exported.code), exported.interface.arena_bytes


def main():
    options = timing.argument_parser(__doc__).parse_args()
    if options.threads != 1:
        raise SystemExit("exported code runs on one thread")
    rows = []
    for model in corpus.model_names():
        if timing.is_selected(model, options.words):
            session, library, code, arena = timing.in_new_process(measure, model, options.rounds)
            times = (f"{spent * 1e6:,.2f}" for spent in (session, library))
            sizes = (f"{count / 1e3:,.0f}" for count in (code, arena))
            rows.append([model, *times, f"{session / library:.2f}", *sizes])
    header = "Model", "Session, µs", "Exported, µs", "Ratio", "Object, kB", "Arena, kB"
    print(timing.conditions(1, ["nnweave"]), timing.markdown_table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
