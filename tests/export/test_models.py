"""Exported models give the session's answers."""

from itertools import chain

import numpy as np
import pytest

from nnweave_cpu.export import export
from tests.support.boards import M4
from tests.support.corpus import corpus_file, model_names, sample_inputs
from tests.support.exports import export_model, fixed_session
from tests.support.toolchains import ARM64, HOST, PORTABLE, X86, Job

KWS, RESNET = "kws_dscnn_int8.tflite", "ic_resnet8_f32.tflite"
WITH_STATE = ["dtln_lstm_int8.tflite", "mnist_lstm_f32.tflite"]
DETECTOR = "ssd_mobilenetv1_uint8.tflite"
"""Its session decodes boxes with NumPy's exponential."""
TOLERANCE = 1e-3
"""Of an output's range. Another machine sums in another order, and may not fuse multiply-adds."""


def check(names, machine, folder, runs=2, optimize=None):
    machine.require()
    jobs, expected = [], []
    for name in names:
        feeds = [sample_inputs(name, turn) for turn in range(runs)]
        session = fixed_session(name)
        expected.append([list(session.run(*feed).values()) for feed in feeds])
        exported = export_model(name, target=machine.triple, cpu=machine.cpu, optimize=optimize)
        feeds = [feed[: len(exported.interface.inputs)] for feed in feeds]
        jobs.append(Job.of(exported, feeds))
    for found, wanted in zip(machine.run(jobs, folder, fences=["end"]), expected, strict=True):
        for actual, desired in zip(chain(*found), chain(*wanted), strict=True):
            if desired.dtype.kind == "f" and (machine is not HOST or optimize or DETECTOR in names):
                limit = TOLERANCE * max(np.abs(desired).max(), 1)
                np.testing.assert_allclose(actual, desired, 0, limit, strict=True)
            else:
                np.testing.assert_array_equal(actual, desired, strict=True)


@pytest.mark.parametrize("machine", [HOST, *ARM64[1:], *PORTABLE, *X86[:2], *X86[3:]], ids=str)
def test_an_integer_and_a_float_model_in_one_program(machine, tmp_path):
    check([KWS, RESNET], machine, tmp_path, runs=1)


@pytest.mark.parametrize("machine", [HOST, ARM64[0], M4], ids=str)
def test_state_lasts_from_run_to_run(machine, tmp_path):
    check(WITH_STATE, machine, tmp_path, runs=3)


@pytest.mark.slow
@pytest.mark.parametrize("machine", [HOST, *ARM64], ids=str)
@pytest.mark.parametrize("name", model_names())
def test_the_corpus(name, machine, tmp_path):
    check([name], machine, tmp_path, runs=2 if name in WITH_STATE else 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", model_names())
def test_the_corpus_optimised_for_size(name, tmp_path):
    check([name], HOST, tmp_path, runs=2 if name in WITH_STATE else 1, optimize="size")


@pytest.mark.parametrize("machine", ARM64, ids=str)
def test_keyword_spotting_fits_a_small_device(machine, tmp_path):
    exported = export(corpus_file(KWS), target=machine.triple, cpu=machine.cpu)
    assert sum(path.stat().st_size for path in exported.save(tmp_path)) < 100_000
    assert exported.interface.arena_bytes < 32 * 1024
