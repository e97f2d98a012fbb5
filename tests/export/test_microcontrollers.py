"""MLPerf Tiny on emulated microcontrollers: the session's bits, in little flash and RAM."""

from functools import cache

import numpy as np
import pytest

from nnweave.errors import ConfigError
from nnweave_cpu.export import export
from nnweave_cpu.export.footprint import HELPER_BYTES
from nnweave_cpu.export.targets import find_target
from tests.export.test_command import DIGITS, run
from tests.support.boards import M0, M4, M7, M55, OTHER_ABIS, RV32, stack_depths
from tests.support.corpus import corpus_file, sample_inputs
from tests.support.exports import MLPERF_TINY, export_model, fixed_session
from tests.support.toolchains import Job, call

TFLITE_MICRO_ARENAS = dict(zip(MLPERF_TINY, (24_000, 104_000, 56_000), strict=False))
DRIVER_FRAME = 16


@cache
def answer(model):
    return list(fixed_session(model).run(*sample_inputs(model)).values())


def check(board, models, folder):
    exports = [export_model(model, target=board.triple, cpu=board.cpu) for model in models]
    jobs = [Job.of(e, [sample_inputs(model)]) for e, model in zip(exports, models, strict=True)]
    for model, (found,) in zip(models, board.run(jobs, folder), strict=True):
        np.testing.assert_array_equal(found[0], answer(model)[0], strict=True)
    for exported, used in zip(exports, stack_depths(folder), strict=True):
        assert used - DRIVER_FRAME <= exported.footprint.stack_bytes <= used + HELPER_BYTES + 64
    return exports


@pytest.mark.parametrize("board", [M4, M55], ids=str)
def test_mlperf_tiny(board, tmp_path):
    for model, exported in zip(MLPERF_TINY, check(board, MLPERF_TINY, tmp_path), strict=True):
        it, flash = exported.interface, exported.footprint.flash_bytes
        listed = call("arm-none-eabi-size", tmp_path / f"{it.name}.o").split()
        assert [flash, 0, 0] == list(map(int, listed[6:9]))
        assert flash <= corpus_file(model).stat().st_size + 20_000
        if model in TFLITE_MICRO_ARENAS:  # which hold the input and the output too
            edges = sum(x.nbytes for x in (*sample_inputs(model), *answer(model)))
            assert it.arena_bytes + edges <= 0.7 * TFLITE_MICRO_ARENAS[model]


@pytest.mark.parametrize("board", [M7, M0, RV32], ids=str)
def test_other_cores(board, tmp_path):
    check(board, MLPERF_TINY[:1], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("board", [M7, M0, RV32, *OTHER_ABIS], ids=str)
def test_all_models_on_other_cores(board, tmp_path):
    check(board, MLPERF_TINY, tmp_path)


def test_the_command_reports_all_memory(tmp_path):
    output = run(corpus_file("hello_world_int8.tflite"), "--cpu", "cortex-m55", "-o", tmp_path)
    assert "thumbv8.1m.main-unknown-none-eabihf" in output
    assert all(f"  {part}: " in output for part in ("arena", "flash", "stack"))


def test_a_triple_without_hf_uses_no_floating_point_unit():
    assert find_target("thumbv7em-none-eabi", "cortex-m4").features == {"dsp"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpu": "cortex-m4", "optimize": "speed"}, "only the kernels for size"),
        ({"optimize": "small"}, '"speed" or "size"'),
        ({"cpu": "cortex-m0+"}, "give --cpu alone: cortex-m0, cortex-m0plus"),
        ({"target": "arm-none-eabi", "cpu": "cortex-m4"}, "give --cpu alone"),
        ({"target": "thumbv6m-none-eabihf"}, "is for none-eabi"),
        ({"target": "thumbv7em-none-eabihf", "cpu": "cortex-m55"}, "it has cortex-m4, cortex-m7"),
    ],
)
def test_options_that_do_not_fit(options, message):
    with pytest.raises(ConfigError, match=message):
        export(DIGITS, **options)
