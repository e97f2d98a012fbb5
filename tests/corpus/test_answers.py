"""Every corpus model gives the answers of the runtime that its format belongs to."""

import platform
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest

import nnweave
from tests.support import peers
from tests.support.corpus import corpus_file, manifest, model_names, sample_inputs

BACKENDS = {"default": {}, "builtin": {"backends": ["builtin"]}}
TURNS = range(2)  # the second run shows that state carries over and that memory is reused well

# Tolerances are relative L2 errors. What we reach is the worst of cpu and builtin on x86-64, with
# our kernels and the peers' on AVX2 and on AVX-512 VNNI.
FLOAT = 3e-5
"""Sums differ only in their order. The worst float model reaches 6e-6, so this is five times it."""
REACHED = {
    "ad_autoencoder_int8.tflite": 0,
    "dtln_lstm_int8.tflite": 0.0033,
    "hello_world_int8.tflite": 0,
    "ic_resnet8_int8.tflite": 0,
    "kws_dscnn_dynrange.tflite": 4.2e-5,
    "kws_dscnn_int8.tflite": 0,
    "micro_speech_int8.tflite": 0,
    "mobilenetv2_int8.tflite": 0.021,
    "mobilenetv2_uint8.tflite": 0,
    "ssd_mobilenetv1_uint8.tflite": 0,
    "vww_mobilenetv1_int8.tflite": 0,
}
MARGIN = 1.5
"""Small, because these figures are the same with each instruction set."""
UNMEASURED = 0.05
"""For quantized models on other processors, where the peers' kernels round in other ways."""
DYNAMIC = 0.15
"""One activation that rounds the other way changes later scales, and a long sentence's result by
up to 0.13, also between ONNX Runtime's own optimization levels. Short ones get a strict test."""
IS_X86 = platform.machine() in ("x86_64", "AMD64")


def home_runtime(name):
    return peers.HOME_RUNTIME[manifest()[name]["format"]]


CHECKED = [name for name in model_names() if home_runtime(name) in manifest()[name]["runs_in"]]
ALL_INTEGER = [name for name in model_names() if manifest()[name]["precision"] in ("int8", "uint8")]
DYNAMIC_INT8 = [name for name in CHECKED if manifest()[name]["precision"] == "dynamic int8"]


def together(names):
    """One worker takes all of a model's tests, which share their answers."""
    return [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in names]


def answers(run, name):
    """For each output, its arrays over the turns."""
    turns = [[np.array(output) for output in run(sample_inputs(name, turn))] for turn in TURNS]
    return [np.stack(arrays) for arrays in zip(*turns, strict=True)]


class Ours(NamedTuple):
    outputs: list
    zero_points: list
    operators: list


@cache
def our_answers(name, backends):
    session = nnweave.load(corpus_file(name), **BACKENDS[backends])
    zeros = [spec.quantization.zero_point if spec.quantization else 0 for spec in session.outputs]
    outputs = answers(lambda arrays: session.run(*arrays).values(), name)
    return Ours(outputs, zeros, session.explain().operators)


def start_peer(name):
    return peers.STARTERS[home_runtime(name)](corpus_file(name))


@cache
def peer_answers(name):
    return answers(start_peer(name), name)


def distance(got, want, zero):
    got, want = got.astype(float) - zero, want.astype(float) - zero
    floor = 0.01 * np.sqrt(want.size)  # an output that is all but zero has no relative error
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), floor)


def tolerance(name, dtype):
    if name in DYNAMIC_INT8:
        return DYNAMIC
    if "int8" not in manifest()[name]["precision"]:
        return FLOAT
    if not (IS_X86 and name in REACHED):
        return UNMEASURED
    return max(MARGIN * REACHED[name], FLOAT if dtype.kind == "f" else 0)


def assert_finds(found, wanted):
    """Each sure detection has a match. Faint ones may swap places or drop off the list."""
    for turn in TURNS:
        boxes, labels, scores = (output[turn, 0] for output in found[:3])
        for box, label, score in zip(*(output[turn, 0] for output in wanted[:3]), strict=True):
            near = (abs(boxes - box).max(axis=1) < 0.1) & (abs(scores - score) < 0.1)
            assert score < 0.55 or (near & (labels == label)).any(), (box, label, score)


@pytest.mark.parametrize("backends", BACKENDS)
@pytest.mark.parametrize("name", together(CHECKED))
def test_agrees_with_the_home_runtime(name, backends):
    (got, zeros, _), want = our_answers(name, backends), peer_answers(name)
    assert [(y.dtype, y.shape) for y in got] == [(y.dtype, y.shape) for y in want]
    if manifest()[name].get("detector"):
        assert want[2].max() > 0.55
        assert_finds(got, want)
        assert_finds(want, got)
        if not (IS_X86 and name in REACHED):
            return
    for ours, theirs, zero in zip(got, want, zeros, strict=True):
        assert distance(ours, theirs, zero) <= tolerance(name, ours.dtype)


@pytest.mark.parametrize("backends", BACKENDS)
@pytest.mark.parametrize("name", together(DYNAMIC_INT8))
def test_most_short_sentences_round_as_in_the_home_runtime(name, backends):
    """With few activations, it is rare for one to lie where float rounding decides its integer."""
    shapes = [(1, 4)] * len(manifest()[name]["inputs"])
    runs = start_peer(name), peers.start_nnweave(corpus_file(name), **BACKENDS[backends])
    errors = []
    for turn in range(15):
        (want,), (got,) = (run(sample_inputs(name, turn, shapes)) for run in runs)
        errors.append(distance(got, want, 0))
    assert np.median(errors) <= FLOAT, errors


@pytest.mark.parametrize("name", together(ALL_INTEGER))
def test_cpu_and_builtin_give_the_same_bits(name):
    fast, plain = (our_answers(name, backends).outputs for backends in BACKENDS)
    for got, want in zip(fast, plain, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("name", together(model_names()))
def test_only_detection_post_processing_falls_back(name):
    operators = our_answers(name, "default").operators
    assert any("cpu" in operator.backends for operator in operators)
    fallen = {each.origin.kind: each.declined for each in operators if "builtin" in each.backends}
    assert fallen.keys() <= {"TFLite_Detection_PostProcess"}, fallen
