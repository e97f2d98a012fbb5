"""Times single ONNX layers in nnweave, ONNX Runtime and OpenVINO, and prints a Markdown table.

The ratio is the fastest peer's time over ours. Each layer takes and gives NumPy arrays in the
file's layout. A peer that lacks a layer is left out of its row.
"""

import contextlib
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks import timing
from benchmarks.layer_cases import LAYERS
from tests.support import peers

PEERS = [name for name in ("onnxruntime", "openvino") if find_spec(name)]
TOLERANCE = 2e-3
"""Of the largest result. It catches a wrong layer; the tests hold the last digits."""


def seconds_per_run(name, threads, rounds):
    model, feeds = LAYERS[name]()
    arrays = list(feeds.values())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "layer.onnx")
        path.write_bytes(model.SerializeToString())
        runs = {"nnweave": peers.start_nnweave(path, threads=threads)}
        for peer in PEERS:
            with contextlib.suppress(Exception):  # each has errors of its own for what it lacks
                run = peers.STARTERS[peer](path, threads=threads)
                run(arrays)
                runs[peer] = run
    if "onnxruntime" in runs:
        steps = name.startswith("QLinear")  # where rounding a float32 may go either way
        for ours, theirs in zip(runs["nnweave"](arrays), runs["onnxruntime"](arrays), strict=True):
            error = TOLERANCE * float(np.abs(theirs).max()) if ours.dtype.kind == "f" else steps
            np.testing.assert_allclose(ours, theirs, atol=error, rtol=0, err_msg=name)
    return timing.best_rounds(runs, [arrays], rounds, timing.SETTLE_SECONDS * (threads > 1))


def main():
    parser = timing.argument_parser(__doc__)
    parser.add_argument("--worst", type=float, default=0, help="fail if a ratio is below this")
    options = parser.parse_args()
    names = [n for n in LAYERS if not options.words or any(word in n for word in options.words)]
    if not names:
        parser.error("no such layer")
    columns = ["nnweave", *PEERS]
    print(timing.conditions(options.threads, columns), end="\n\n")
    print(timing.markdown_table(["µs a run", *map(timing.TITLES.get, columns), "Ratio"], []))
    behind = []
    for name in names:
        seconds = seconds_per_run(name, options.threads, options.rounds)
        ratio = timing.ratio(seconds)
        row = name, *timing.cells(seconds, columns, 1e6), f"{ratio:.2f}"
        print(f"| {' | '.join(row)} |", flush=True)
        if ratio < options.worst:
            behind.append(name)
    if behind:
        sys.exit(f"Below {options.worst}: {', '.join(behind)}")


if __name__ == "__main__":
    main()
