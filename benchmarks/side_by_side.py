"""Times every corpus model in nnweave and in each peer that runs it, and prints a summary.

The ratio is the fastest peer's time over ours. Models that only onert runs stay out of the means.
Start-up is imports (but NumPy's), load and first run in a new process; memory is that process's
peak. Both need Linux.
"""

import csv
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

COLD = "nnweave with an empty cache"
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
    heavy = {model for model in ratios if corpus.manifest()[model].get("heavy")}
    groups = {"Heavy": heavy, "All": ratios} | {
        title: [model for model in ratios if model.endswith(suffix)]
        for title, suffix in (("TFLite", ".tflite"), ("ONNX", ".onnx"))
    }
    rows = [
        [title, str(len(group)), f"{geometric_mean(group):.2f}", f"{min(group):.2f}"]
        for title, models in groups.items()
        if (group := [ratios[model] for model in models])
    ]
    return timing.markdown_table(["Models", "Count", "Geometric mean ratio", "Worst ratio"], rows)


def write_figures(path, times, costs):
    with path.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["model", "runtime", "run_us", "start_s", "peak_mb"])
        for model, seconds in times.items():
            for runtime in costs.get(model, seconds):
                row = [
                    model,
                    runtime,
                    f"{seconds[runtime] * 1e6:.1f}" if runtime in seconds else "",
                ]
                if cost := costs.get(model, {}).get(runtime):
                    row += [f"{cost['seconds']:.3f}", f"{cost['peak_bytes'] / 1e6:.0f}"]
                table.writerow(row)


def main():
    parser = timing.argument_parser(__doc__)
    parser.add_argument("--chart", type=Path, help="write the ratios to this SVG file")
    parser.add_argument("--data", type=Path, help="write each model's figures to this CSV file")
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
    print(timing.conditions(options.threads, names), summary(ratios), sep="\n\n")
    if options.data:
        write_figures(options.data, times, costs)
    if options.chart and ratios:
        title = f"nnweave's speed over the fastest peer's, on {options.threads} thread(s)"
        options.chart.write_text(ratio_chart(ratios, title), "utf-8")


if __name__ == "__main__":
    main()
