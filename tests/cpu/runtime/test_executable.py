import time

import numpy as np
import pytest

from nnweave.compiler import ARENA, CONSTANTS, FIRST_COUNTER, TABLES, LaunchLoop, aligned_bytes
from nnweave.errors import ExecutionError
from tests.support.native_kernels import X, Y, executable, execute, step


@pytest.mark.parametrize(("base", "expected"), [(X, 10), (CONSTANTS, 103), (TABLES, 203)])
def test_calls_see_each_region(library, base, expected):
    steps = [step("add", base, ARENA, 1, 4), step("add", ARENA, Y, 2, 4)]
    assert execute(executable(library, steps, (4,)), np.full(4, 7)).tolist() == [expected] * 4


def test_loops_nest_and_count_from_zero(library):
    outer, inner = FIRST_COUNTER, FIRST_COUNTER + 1
    never = LaunchLoop(0, inner, [step("add", Y, Y, 1000, 1)])
    body = [
        step("add_counter", Y, Y, outer, 1),
        LaunchLoop(2, inner, [step("add_counter", Y, Y, inner, 1)]),
    ]
    steps = [
        step("add", X, Y, 0, 1),
        LaunchLoop(3, outer, [*body, never]),
        LaunchLoop(5, outer, []),
    ]
    expected = 1
    for i in range(3):
        for counter in (i, 0, 1):
            expected = expected * 3 + counter
    assert execute(executable(library, steps, (1,)), np.ones(1, np.int64)) == expected


def test_a_failed_kernel_is_named_and_ends_the_run(library):
    steps = [
        step("add", X, ARENA, 0, 2),
        step("checked_copy", X, Y, 77, 2),
        step("add", X, Y, 1, 2),
    ]
    runnable, y = executable(library, steps, (2,)), np.zeros(2, np.int64)
    with pytest.raises(ExecutionError, match="checked_copy 77: an index"):
        runnable.execute([np.array([-5, 1])], [y], aligned_bytes(runnable.scratch_bytes))
    assert not y.any()
    assert execute(runnable, np.array([5, 1])).tolist() == [6, 2]


def test_buffers_of_the_wrong_size_are_refused(library):
    runnable, x = executable(library, [step("add", X, Y, 0, 4)], (4,)), np.arange(4)
    scratch = aligned_bytes(runnable.scratch_bytes)
    for arguments in (([x[:3]], [x], scratch), ([x], [x], scratch[:-1]), ([x], [x, x], scratch)):
        with pytest.raises(ExecutionError, match="planned"):
            runnable.execute(*arguments)


def test_timings_follow_the_table_on_pythons_clock(library):
    steps = [
        step("add", X, Y, 0, 2),
        step("add", X, Y, 9, 0),
        LaunchLoop(3, FIRST_COUNTER, [step("slow_add", Y, Y, 10, 2)]),
    ]
    runnable, x, y = executable(library, steps, (2,)), np.arange(2), np.arange(2)
    scratch = aligned_bytes(runnable.scratch_bytes)
    before = time.perf_counter_ns()
    first, looped = runnable.profile([x], [y], scratch)
    assert (first.name, looped.name, y.tolist()) == ("add", "slow_add", [30, 31])
    assert before <= first.start_ns <= first.start_ns + first.duration_ns == looped.start_ns
    assert 0 < looped.duration_ns <= time.perf_counter_ns() - looped.start_ns
