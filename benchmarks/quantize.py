"""Measures the quantizer: `python -m benchmarks.quantize [PART ...]`.

accuracy   labelled accuracy before and after, run by nnweave and by LiteRT
imagenet   ONNX to float and int8 .tflite, against ONNX Runtime's static quantizer
hard       networks that plain int8 ruins, against ONNX Runtime's quantizer and ai-edge-quantizer
methods    output SQNR under each way of choosing ranges, and without bias correction
speed      calibration against ONNX Runtime's calibrator, each in a new process
recording  a run's time with the min/max recorder, over its time without

`hard` needs `pip install ai-edge-quantizer`, and the models of benchmarks/hard_models.py.
"""

import argparse
import io
import logging
import os
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from itertools import chain
from pathlib import Path
from unittest.mock import patch

import numpy as np

import nnweave
import nnweave_quantize as nq
from benchmarks import hard_models
from benchmarks.timing import in_new_process
from nnweave_builtin.observers.minmax import MinMaxRecorder
from nnweave_quantize.statistics import METHODS
from tests.quantize.samples import accuracy, crops, first_outputs, keywords, sqnr
from tests.support import corpus, peers

IMAGENET = "mobilenetv2_f32.onnx", "resnet18_f32.onnx"
OTHER_IMAGE_MODELS = (
    *("ic_resnet8_f32.tflite", "vww_mobilenetv1_f32.tflite", "ppocr_cls_f32.onnx"),
    *("face_detection_short_f16.tflite", "face_landmark_f16.tflite"),
    *("hand_landmark_lite_f16.tflite", "selfie_segmentation_f16.tflite"),
)
KEYWORDS, DIGITS = "kws_dscnn_dynrange.tflite", corpus.REPOSITORY / "examples/digits"
CALIBRATION, HELD_OUT = 100, 64
EDGES = "INPUT", "OUTPUT"


def row(*cells):
    print(
        "|",
        " | ".join(f"{c:.2f}" if isinstance(c, float) else str(c) for c in cells),
        "|",
        flush=True,
    )


def header(*titles):
    print()
    row(*titles)
    row(*["---"] * len(titles))


def present(models):
    return [(model, path) for model in models if (path := corpus.find(model))]


def measure_accuracy(folder):
    digits = np.load(DIGITS / "held_out.npz")
    sets = [(DIGITS / "digits.tflite", digits["image"], digits["label"])]
    sets += [(path, *keywords()) for _, path in present([KEYWORDS])]
    header("model", "scheme", "nnweave before", "after", "LiteRT before", "after")
    for path, x, y in sets:
        for scheme in ("int8", "uint8", "int16"):
            nq.quantize(path, x[:CALIBRATION], scheme=scheme).save(target := folder / "q.tflite")
            scores = [
                accuracy(start(file), x[CALIBRATION:], y[CALIBRATION:])
                for start in (peers.start_nnweave, peers.start_litert)
                for file in (path, target)
            ]
            row(path.name, scheme, *scores)


class _Reader:
    def __init__(self, samples, names=("input",)):
        tuples = (each if isinstance(each, tuple) else (each,) for each in samples)
        self._feeds = (dict(zip(names, each, strict=True)) for each in tuples)

    def get_next(self):
        return next(self._feeds, None)


def quantized_by_onnxruntime(path, samples, folder, per_channel, names=("input",)):
    """As its guide has it: prepared first, then QDQ with int8 weights."""
    from onnxruntime.quantization import QuantType, quant_pre_process, quantize_static

    logging.disable(logging.WARNING)
    quant_pre_process(path, prepared := folder / "prepared.onnx", skip_symbolic_shape=True)
    target = folder / f"{per_channel}.onnx"
    quantize_static(
        prepared,
        target,
        _Reader(samples, names),
        per_channel=per_channel,
        activation_type=QuantType.QUInt8,
    )
    return target


def measure_imagenet(folder):
    header(
        *("model", "float: LiteRT against us", "int8: LiteRT against us"),
        *("int8 on nnweave", "int8 on LiteRT", "ONNX Runtime by channel", "by tensor"),
    )
    for model, path in present(IMAGENET):
        samples, held_out = crops(model, CALIBRATION, 0), crops(model, HELD_OUT, 1)
        nq.convert(path, plain := folder / "f.tflite")
        nq.quantize(path, samples).save(small := folder / "q.tflite")
        rivals = [quantized_by_onnxruntime(path, samples, folder, each) for each in (True, False)]
        truth, converted, converted_there, ours, ours_there, *theirs = (
            first_outputs(start(file), held_out)
            for start, file in (
                (peers.start_onnxruntime, path),
                *(
                    (s, f)
                    for f in (plain, small)
                    for s in (peers.start_nnweave, peers.start_litert)
                ),
                *((peers.start_onnxruntime, file) for file in rivals),
            )
        )
        agreement = sqnr(converted, converted_there), sqnr(ours, ours_there)
        row(model, *agreement, *(sqnr(truth, found) for found in (ours, ours_there, *theirs)))


def _rivals(model, plain, samples, folder):
    """Each way that the peers have to 8 bits: its name, runtime, float file and result."""
    import onnx.version_converter
    from ai_edge_quantizer import quantizer, recipe
    from onnxruntime.quantization import quantize_dynamic

    names = [spec.name for spec in model.inputs]
    feeds = {"serving_default": [dict(zip(names, each, strict=True)) for each in samples]}
    for name in "static_wi8_ai8", "dynamic_wi8_afp32", "weight_only_wi8_afp32":
        with redirect_stdout(None), redirect_stderr(io.StringIO()):
            tool = quantizer.Quantizer(str(plain), _with_float_edges(getattr(recipe, name)()))
            ranges = tool.calibrate(feeds, num_threads=1) if tool.need_calibration else None
            (target := folder / "rival.tflite").write_bytes(tool.quantize(ranges).quantized_model)
        yield f"ai-edge-quantizer {name}", peers.start_litert, plain, target
    source = folder / "f.onnx"
    if model.name.endswith(".onnx"):
        graph = onnx.load(corpus.find(Path(model.name).name))
        is_old = graph.opset_import[0].version < 13  # which has no scales by channel
        onnx.save(onnx.version_converter.convert_version(graph, 13) if is_old else graph, source)
    else:
        nq.convert(model, source)
    static = quantized_by_onnxruntime(source, samples, folder, True, names)
    source = folder / "prepared.onnx"  # in which float16 weights have become float32
    yield "ONNX Runtime static", peers.start_onnxruntime, source, static
    quantize_dynamic(source, target := folder / "rival.onnx", per_channel=True)
    yield "ONNX Runtime dynamic", peers.start_onnxruntime, source, target


def _with_float_edges(rules):
    edges = ({"regex": ".*", "operation": op, "algorithm_key": "no_quantize"} for op in EDGES)
    return [*rules, *edges]


def _cpu_seconds(run, arrays):
    run(arrays)
    start = time.thread_time()
    run(arrays)
    return time.thread_time() - start


def measure_hard(folder):
    """Sizes and times are shares of the float32 file's, in the same runtime."""
    header("model", "quantizer", "SQNR", "size", "time", "int8 multiply-adds", "seconds")
    for name, path in present(hard_models.MODELS):
        samples, held_out = (
            hard_models.samples(name, *n) for n in ((CALIBRATION, 0), (HELD_OUT, 1))
        )
        names = [spec.name for spec in nq.Model(path).inputs]
        shapes = {key: array.shape for key, array in zip(names, samples[0], strict=True)}
        start = time.process_time()
        result = nq.quantize(model := nq.Model(path, shapes=shapes, threads=1), samples)
        result.save(ours := folder / "q.tflite")
        more = result.multiply_adds.get("int8", 0.0), time.process_time() - start
        model.save(model.in_float, [], plain := folder / "f.tflite")
        results = chain(
            [("nnweave", peers.start_litert, plain, ours)], _rivals(model, plain, samples, folder)
        )
        reference = peers.start_litert(plain)
        truth = [reference(each)[0] for each in held_out]
        for title, start_peer, before, after in results:
            runs = start_peer(before), start_peer(after)
            found = sqnr(truth, [runs[1](each)[0] for each in held_out])
            seconds = np.min([[_cpu_seconds(run, x) for run in runs] for x in held_out], axis=0)
            size = after.stat().st_size / before.stat().st_size
            row(name, title, found, size, seconds[1] / seconds[0], *more)
            more = "", ""


def measure_methods(_folder):
    sets = [
        (path, crops(model, CALIBRATION, 0), crops(model, HELD_OUT, 1))
        for model, path in present(IMAGENET + OTHER_IMAGE_MODELS)
    ]
    for _, path in present([KEYWORDS]):
        x = keywords()[0][:, None]
        sets.append((path, list(x[:CALIBRATION]), x[CALIBRATION:]))
    header("model", *METHODS, "default, biases uncorrected")
    table = []
    for path, samples, held_out in sets:
        model = nq.Model(path, threads=1)
        statistics = nq.calibrate(model, samples)
        choices = [*({"method": method} for method in METHODS), {"bias_correction": False}]
        sessions = [model.load(), *(nq.quantize(model, statistics, **c).load() for c in choices)]
        truth, *results = (
            first_outputs(lambda arrays, s=session: s.run(*arrays).values(), held_out)
            for session in sessions
        )
        table.append([sqnr(truth, found) for found in results])
        row(path.name, *table[-1])
    row("mean", *np.mean(table, axis=0))


def seconds_to_calibrate(runtime, model, count, folder):
    """From the file's path to the ranges, imports included, on one thread."""
    samples, path = crops(model, count, 0), corpus.find(model)
    os.environ["NNWEAVE_CACHE_DIR"] = str(folder / "cache")
    start = time.process_time()
    if runtime == "nnweave":
        nq.calibrate(nq.Model(path, threads=1), samples).ranges()
    else:
        from onnxruntime import SessionOptions
        from onnxruntime.quantization import CalibrationMethod, create_calibrator

        options = SessionOptions()
        options.intra_op_num_threads = 1  # its calibrator has no argument for this
        kind = CalibrationMethod[runtime]
        with redirect_stdout(None), patch("onnxruntime.SessionOptions", lambda: options):
            calibrator = create_calibrator(path, None, str(folder / "watched.onnx"), kind)
            step = count if runtime == "MinMax" else 10  # for histograms it holds every tensor
            for first in range(0, count, step):
                calibrator.collect_data(_Reader(samples[first : first + step]))
            calibrator.compute_data()
    return time.process_time() - start


def measure_speed(folder):
    header("model", "samples", "nnweave, first time", "nnweave", "ORT MinMax", "ORT Percentile")
    for model, _ in present(IMAGENET):
        for count, slow in ((100, ["Percentile"]), (300, [])):
            with tempfile.TemporaryDirectory(dir=folder) as own:
                seconds = [
                    in_new_process(seconds_to_calibrate, runtime, model, count, Path(own))
                    for runtime in ("nnweave", "nnweave", "MinMax", *slow)
                ]
            row(model, count, *seconds)


def measure_recording(folder):
    header("model", "plain, ms", "recording to a file, ms", "ratio")
    floats = [name for name in corpus.model_names() if "_f32" in name or "_f16" in name]
    for model, path in present(floats):
        arrays = corpus.sample_inputs(model)
        recorder = MinMaxRecorder(folder / f"{model}.bin")
        sessions = [nnweave.load(path, threads=1, observers=each) for each in ([], [recorder])]
        best = [np.inf, np.inf]
        for _ in range(15):
            for which, session in enumerate(sessions):
                for _ in range(4):
                    start = time.thread_time()
                    session.run(*arrays)
                    best[which] = min(best[which], 1e3 * (time.thread_time() - start))
        row(model, *best, best[1] / best[0])


PARTS = {
    "accuracy": measure_accuracy,
    "imagenet": measure_imagenet,
    "hard": measure_hard,
    "methods": measure_methods,
    "speed": measure_speed,
    "recording": measure_recording,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", choices=[*PARTS, []], metavar="PART")
    with tempfile.TemporaryDirectory() as scratch:
        for part in parser.parse_args().parts or PARTS:
            PARTS[part](Path(scratch))
