"""Times every corpus model in nnweave and in each peer that runs it, and prints Markdown tables.

The ratio is the fastest peer's time over ours. Models that only onert runs stay out of the mean.
Start-up is imports (but NumPy's), load and first run in a new process; memory is that process's
peak. Both need Linux. Set NNWEAVE_LARGE_MODELS to include the large models.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks import timing
from benchmarks.chart import ratio_chart
from tests.support import corpus

COLD = "nnweave, empty cache"
STARTS = 3  # the best counts


def first_runs(model, threads):
    """{runtime: {"seconds", "peak_bytes"}}, with nnweave's disk cache first empty and then warm."""
    with tempfile.TemporaryDirectory() as folder:
        inputs = Path(folder, "inputs.npz")
        np.savez(inputs, *corpus.sample_inputs(model))

        def once(runtime):
            arguments = map(str, (runtime, corpus.find(model), inputs, threads))
            printed = subprocess.check_output(
                [sys.executable, "-m", "benchmarks.first_run", *arguments],
                env=os.environ | {"NNWEAVE_CACHE_DIR": str(Path(folder, "cache"))},
                cwd=corpus.REPOSITORY,
            )
            return json.loads(printed.splitlines()[-1])

        return {COLD: once("nnweave")} | {
            runtime: min((once(runtime) for _ in range(STARTS)), key=lambda cost: cost["seconds"])
            for runtime in timing.rivals(model)
        }


def summary(ratios):
    groups = {"All": ratios.values()} | {
        title: [ratio for model, ratio in ratios.items() if model.endswith(suffix)]
        for title, suffix in (("TFLite", ".tflite"), ("ONNX", ".onnx"))
    }
    rows = [
        [title, str(len(group)), f"{geometric_mean(group):.2f}", f"{min(group):.2f}"]
        for title, group in groups.items()
        if group
    ]
    return timing.markdown_table(["Models", "Count", "Geometric mean ratio", "Worst ratio"], rows)


def speed_table(times, names):
    rows = [
        [model, *timing.cells(seconds, names, 1e6), f"{timing.ratio(seconds):.2f}"]
        for model, seconds in times.items()
    ]
    return timing.markdown_table(["µs a run", *map(timing.TITLES.get, names), "Ratio"], rows)


def cost_table(title, costs, key, names, **style):
    rows = [
        [model, *timing.cells({name: cost[key] for name, cost in row.items()}, names, **style)]
        for model, row in costs.items()
    ]
    return timing.markdown_table([title, *(timing.TITLES.get(name, name) for name in names)], rows)


def main():
    parser = timing.argument_parser(__doc__)
    parser.add_argument("--chart", type=Path, help="write the ratios to this SVG file")
    parser.add_argument("--speed-only", action="store_true", help="skip start-up and memory")
    options = parser.parse_args()
    models = [model for model in corpus.model_names() if timing.is_selected(model, options.words)]
    if not models:
        parser.error("no such model is here; `python -m tests.fetch` gets them")

    times, costs = {}, {}
    for model in models:
        job = model, None, options.threads, options.rounds
        times[model] = timing.in_new_process(timing.seconds_per_run, *job)
        if not options.speed_only:
            costs[model] = first_runs(model, options.threads)
        print(f"{model}: ratio {timing.ratio(times[model]):.2f}", file=sys.stderr)

    names = timing.columns(times.values())
    ratios = {
        model: timing.ratio(seconds)
        for model, seconds in times.items()
        if seconds.keys() - {"nnweave", "onert"}
    }
    blocks = [timing.conditions(options.threads, names), summary(ratios), speed_table(times, names)]
    if costs:
        blocks += [
            cost_table("Start-up, seconds", costs, "seconds", [COLD, *names], digits=2),
            cost_table("Peak memory, MB", costs, "peak_bytes", names, scale=1e-6, digits=0),
        ]
    print("\n\n".join(blocks))
    if options.chart and ratios:
        title = f"nnweave's speed over the fastest peer's, on {options.threads} thread(s)"
        options.chart.write_text(ratio_chart(ratios, title), "utf-8")


if __name__ == "__main__":
    main()
