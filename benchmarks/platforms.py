"""Compares the corpus's answers and times on two systems or Pythons that share a machine.

python -m benchmarks.platforms --save linux.json
.ci/wine -m benchmarks.platforms --save wine.json --against linux.json

A file that exists keeps its better times, so repeat the two in turn to wear down the noise.
Both need the same Pillow, which resizes the inputs.
"""

import hashlib
import json
import statistics
from pathlib import Path

from benchmarks import timing
from tests.support import corpus, peers


def measure(model, threads, rounds):
    samples = [corpus.sample_inputs(model, turn) for turn in range(4)]
    run = peers.start_nnweave(corpus.find(model), threads=threads)
    answers = b"".join(array.tobytes() for arrays in samples for array in run(arrays))
    seconds = timing.best_rounds({model: run}, samples, rounds)[model]
    return {"answers": hashlib.sha256(answers).hexdigest(), "seconds": seconds}


def report(ours, theirs):
    models = [model for model in ours if model in theirs]
    ratios = {model: ours[model]["seconds"] / theirs[model]["seconds"] for model in models}
    same = {model: ours[model]["answers"] == theirs[model]["answers"] for model in models}
    rows = [[model, "yes" if same[model] else "NO", f"{ratios[model]:.2f}"] for model in models]
    print(timing.markdown_table(["Model", "Same bits", "Time over the other's"], rows, 2))
    print(f"Geometric mean {statistics.geometric_mean(ratios.values()):.2f}")


def main():
    parser = timing.argument_parser(__doc__)
    parser.add_argument("--save", type=Path, required=True)
    parser.add_argument("--against", type=Path)
    options = parser.parse_args()
    results = json.loads(options.save.read_bytes()) if options.save.exists() else {}
    for model in corpus.model_names():
        if timing.is_selected(model, options.words):
            result = measure(model, options.threads, options.rounds)
            result["seconds"] = min(result["seconds"], results.get(model, result)["seconds"])
            results[model] = result
    options.save.write_text(json.dumps(results), "utf-8")
    if options.against:
        report(results, json.loads(options.against.read_bytes()))


if __name__ == "__main__":
    main()
