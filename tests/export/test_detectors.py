"""Detectors export whole: their post-processing becomes a loop of fixed length."""

from itertools import chain

import numpy as np
import onnx
import pytest

import nnweave
from nnweave.errors import UnsupportedError
from nnweave_cpu.export import export
from tests.onnx.models import peer
from tests.support.boards import M4, M55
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


def onnx_detector(last_step=""):
    """Gathers the chosen boxes, classes and scores into rows, as exporters of YOLO do."""
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        detector (float[1, 40, 4] boxes, float[1, 3, 40] scores) => (float[n, m] found) {{
            limit = Constant<value_ints = [5]>()
            overlap = Constant<value_floats = [0.3]>()
            least = Constant<value_floats = [0.8]>()
            chosen = NonMaxSuppression(boxes, scores, limit, overlap, least)
            box_axes = Constant<value_ints = [0, 2]>()
            places = Gather<axis = 1>(chosen, box_axes)
            corners = GatherND(boxes, places)
            score = GatherND(scores, chosen)
            one = Constant<value_ints = [1]>()
            column = Unsqueeze(score, one)
            label = Gather<axis = 1>(chosen, one)
            number = Cast<to = 1>(label)
            rows = Concat<axis = 1>(corners, number, column)
            found = {last_step or "Identity"}(rows)
        }}""")


@pytest.mark.parametrize("machine", [HOST, M4], ids=str)
def test_rows_that_the_data_counts_get_their_largest_size(machine, tmp_path):
    model, numbers = onnx_detector(), np.random.default_rng(0)
    exported = export(model, target=machine.triple, cpu=machine.cpu)
    assert [spec.shape for spec in exported.interface.outputs] == [(15, 6), ()]
    boxes, scores = (numbers.random(shape, np.float32) for shape in ((1, 40, 4), (1, 3, 40)))
    feeds = [[boxes, scores * np.float32(scale)] for scale in (2, 0.85, 0.5)]
    (results,) = machine.run([Job.of(exported, feeds)], tmp_path)
    for (rows, count), (boxes, scores) in zip(results, feeds, strict=True):
        (expected,) = peer(model, {"boxes": boxes, "scores": scores})
        np.testing.assert_array_equal(rows[:count], expected, strict=True)
    assert len({int(count) for _, count in results}) == 3


@pytest.mark.parametrize("step", ["Softmax<axis = 0>", "ReduceMax<axes = [0]>"])
def test_spare_rows_never_reach_real_ones(step):
    with pytest.raises(UnsupportedError, match="depends on the data"):
        export(onnx_detector(step))
