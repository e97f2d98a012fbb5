"""Detectors export whole: their post-processing becomes a loop of fixed length."""

from itertools import chain

import numpy as np
import pytest

import nnweave
from nnweave_cpu.export import export
from tests.support.boards import M55
from tests.support.toolchains import HOST, Job
from tests.tflite.cases.layers import detection

CASES = list(detection())


@pytest.mark.parametrize("machine", [HOST, pytest.param(M55, marks=pytest.mark.slow)], ids=str)
def test_suppression(machine, tmp_path):
    """The session's results are checked against LiteRT's in tests/tflite."""
    jobs, expected = [], []
    for number, case in enumerate(CASES):
        model = case.model()
        exported = export(model, name=f"m{number}", target=machine.triple, cpu=machine.cpu)
        session = nnweave.load(model, backends=["builtin"])
        # Coarse numbers make ties, and small ones leave slots empty.
        feeds = [
            [np.asarray(np.round(x * 8) / scale, x.dtype) for x in case.arrays] for scale in (8, 34)
        ]
        jobs.append(Job.of(exported, [case.arrays, *feeds]))
        expected.append([list(session.run(*feed).values()) for feed in jobs[-1].feeds])
    for found, wanted in zip(machine.run(jobs, tmp_path), expected, strict=True):
        for actual, desired in zip(chain(*found), chain(*wanted), strict=True):
            # The exponential is within 8 units in the last place.
            np.testing.assert_allclose(actual, desired, 1e-5, 1e-6, strict=True)
