"""Memory and instructions of MLPerf Tiny's int8 models on Cortex-M, counted under qemu."""

import argparse
import math
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import nnweave
from benchmarks import timing
from nnweave import ops
from nnweave.ir import Bindings
from tests.support.boards import M4, M55
from tests.support.corpus import corpus_file, sample_inputs
from tests.support.exports import MLPERF_TINY, export_model
from tests.support.toolchains import Job

EXPORTED = re.compile(r"model_run|[a-z]+_[0-9a-f]{20}")
LAYERS = "product", "pixelwindow", "stage"
"""How the symbols of the kernels with weights start. These models have no pools."""


def instructions(board, folder):
    """Executed in each function: qemu logs the instructions of a block, and each entry to one."""
    qemu, *options = board.launcher
    command = qemu, "-d", "op,exec,nochain", "-D", "/dev/stdout", *options
    counts, lengths, length = Counter(), {}, 0
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as run:
        for line in run.stdout:
            if line.startswith(b" ---- "):
                length += 1
            elif line.startswith(b"Trace"):
                _, _, block, _, *function = line.split()
                if length:
                    lengths[block], length = length, 0
                counts[b"".join(function).decode()] += lengths[block]
    return counts


def multiply_adds(model):
    """Of the convolutions and fully connected layers."""
    graph = nnweave.Runtime().import_graph(corpus_file(model)).graph
    layers = (node for node in graph.nodes if isinstance(node.op, ops.Weighted))
    sizes = Bindings({"batch": 1})
    return sum(sizes(n.output.type.size * math.prod(n.inputs[1].shape[1:])) for n in layers)


def measure(model, board):
    exported = export_model(model, name="model", cpu=board.cpu)
    with tempfile.TemporaryDirectory() as folder:
        board.run([Job.of(exported, [sample_inputs(model)])], Path(folder))
        counts = instructions(board, folder)
    ours = {name: n for name, n in counts.items() if EXPORTED.fullmatch(name)}
    layers = sum(n for name, n in ours.items() if name.startswith(LAYERS))
    flash, stack = exported.footprint
    sizes = flash, exported.interface.arena_bytes, stack, sum(ours.values())
    return *(f"{size:,}" for size in sizes), f"{layers / multiply_adds(model):.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the models whose names hold one of these")
    words = parser.parse_args().words
    rows = [
        [model, board.cpu, *measure(model, board)]
        for model in MLPERF_TINY
        if timing.is_selected(model, words)
        for board in (M4, M55)
    ]
    header = "Model", "Core", "Flash", "Arena", "Stack", "Instructions", "Per multiply-add"
    print(timing.markdown_table(header, rows))


if __name__ == "__main__":
    main()
