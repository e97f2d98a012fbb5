"""Times models whose shapes are free: in batches, on large inputs and on ever-changing shapes.

A stream is timed once through, in a process that has seen none of its shapes, after one run at
the usual shape and with nnweave's disk cache warm. Set NNWEAVE_LARGE_MODELS to include MiniLM.
"""

import sys
import time

import numpy as np

from benchmarks import timing
from tests.support import corpus, peers

MINILM, MINILM_INT8 = "minilm_l6_f32.onnx", "minilm_l6_dynint8.onnx"
DETECTOR = "ppocrv4_det_f32.onnx"


def sentences(batch, tokens):
    return [(batch, tokens)] * 3


BATCHED = {
    "kws_dscnn_int8.tflite": lambda n: [(n, 49, 10, 1)],
    "vww_mobilenetv1_int8.tflite": lambda n: [(n, 96, 96, 3)],
    "ic_resnet8_f32.tflite": lambda n: [(n, 32, 32, 3)],
    "ad_autoencoder_f32.tflite": lambda n: [(n, 640)],
    "silero_vad_f32.onnx": lambda n: [(n, 576), (2, n, 128), ()],
    "magika_f32.onnx": lambda n: [(n, 2048)],
    "ppocr_cls_f32.onnx": lambda n: [(n, 3, 48, 192)],
    MINILM: lambda n: sentences(n, 64),
    MINILM_INT8: lambda n: sentences(n, 64),
}
FIXED = [
    *((model, f"batch of {n}", shapes(n)) for model, shapes in BATCHED.items() for n in (8, 64)),
    (DETECTOR, "10 times the pixels", [(1, 3, 1504, 2048)]),
    ("ppocr_cls_f32.onnx", "10 times the pixels", [(1, 3, 48, 1920)]),
    (MINILM, "512 tokens, its most", sentences(1, 512)),
    (MINILM_INT8, "512 tokens, its most", sentences(1, 512)),
]


def streams():
    rng = np.random.default_rng(0)
    lengths = [sentences(1, int(tokens)) for tokens in rng.integers(4, 129, 500)]
    sides = rng.choice([(h, w) for h in range(8, 25) for w in range(8, 31)], 20, replace=False)
    return [
        (MINILM, "500 sentences of 4 to 128 tokens", lengths),
        (MINILM_INT8, "500 sentences of 4 to 128 tokens", lengths),
        (DETECTOR, "20 image sizes", [[(1, 3, 32 * int(h), 32 * int(w))] for h, w in sides]),
    ]


def stream_seconds(runtime, model, stream, threads):
    samples = [corpus.sample_inputs(model, turn, shapes) for turn, shapes in enumerate(stream)]
    run = peers.STARTERS[runtime](corpus.find(model), None, threads)
    run(corpus.sample_inputs(model))
    start = time.perf_counter()
    for arrays in samples:
        run(arrays)
    return time.perf_counter() - start


def measurements(options):
    for model, case, shapes in FIXED:
        if timing.is_selected(model, options.words) and not options.streams_only:
            job = model, shapes, options.threads, options.rounds
            yield model, case, timing.in_new_process(timing.seconds_per_run, *job)
    for model, case, stream in streams():
        if timing.is_selected(model, options.words):
            job = model, stream, options.threads
            timing.in_new_process(stream_seconds, "nnweave", *job)  # warms the disk cache
            rivals = timing.rivals(model)
            yield model, case, {r: timing.in_new_process(stream_seconds, r, *job) for r in rivals}


def main():
    parser = timing.argument_parser(__doc__)
    parser.add_argument("--streams-only", action="store_true")
    parser.set_defaults(rounds=2)
    options = parser.parse_args()
    results = {}
    for model, case, seconds in measurements(options):
        results[model, case] = seconds
        print(f"{model}, {case}: ratio {timing.ratio(seconds):.2f}", file=sys.stderr)
    if not results:
        parser.error("no such model is here; `python -m tests.fetch` gets them")
    names = timing.columns(results.values())
    header = ["Model", "Case", *(f"{timing.TITLES[name]}, ms" for name in names), "Ratio"]
    rows = [
        [*key, *timing.cells(seconds, names, 1e3, 2), f"{timing.ratio(seconds):.2f}"]
        for key, seconds in results.items()
    ]
    print(timing.conditions(options.threads, names), end="\n\n")
    print(timing.markdown_table(header, rows, text_columns=2))


if __name__ == "__main__":
    main()
