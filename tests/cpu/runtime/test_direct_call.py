import gc
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nnweave.compiler import ARENA
from nnweave.ir import Guard, symbol
from tests.support.native_kernels import (
    HEAVY,
    X,
    Y,
    direct,
    executable,
    load_kernels,
    step,
    table_maker,
)

GOOD = np.arange(6).reshape(2, 3)


@pytest.fixture
def copying(library):
    return executable(library, [step("checked_copy", X, Y, 0, 6)], (2, 3))


def test_each_run_gives_fresh_arrays(copying):
    run = direct(copying)
    first, second = run(GOOD)["y"], run(GOOD + 1)["y"]
    assert first.flags.owndata and first.dtype == np.int64
    np.testing.assert_array_equal([first, second], [GOOD, GOOD + 1])


def test_an_equal_dtype_and_a_read_only_array_are_accepted(copying):
    for x in (pickle.loads(pickle.dumps(GOOD)), np.broadcast_to(GOOD, (2, 3))):
        np.testing.assert_array_equal(direct(copying)(x)["y"], GOOD)


@pytest.mark.parametrize(
    "x",
    [
        GOOD.astype(np.uint64),
        GOOD.astype(GOOD.dtype.newbyteorder()),
        GOOD.reshape(3, 2),
        GOOD[..., None],
        np.asfortranarray(GOOD),
        np.zeros(49, np.uint8)[1:].view(np.int64).reshape(2, 3),
        np.ma.masked_array(GOOD),
        GOOD.tolist(),
        None,
        {},
        {"other": GOOD},
        {"x": GOOD, "other": GOOD},
        {"x": {"x": GOOD}},
    ],
)
def test_any_other_argument_falls_back(copying, x):
    (passed,), keywords = direct(copying, input_names=("x",))(x)["fallback"]
    assert passed is x and not keywords


def test_other_counts_and_keywords_fall_back(copying):
    run = direct(copying)
    assert run()["fallback"] == ((), {})
    assert run(GOOD, 1)["fallback"][0][1] == 1
    assert run(GOOD, timeout=2)["fallback"][1] == {"timeout": 2}


def test_a_dict_is_taken_by_name(library):
    steps = [step("add", X, X + 2, 0, 1), step("add", X + 1, X + 3, 0, 1)]
    runnable = executable(library, steps, (1,), inputs=2, outputs=2)
    run = direct(runnable, input_names=("a", "b"), output_names=("q", "p"))
    results = run({"b": np.array([2]), "a": np.array([1])})
    assert [(name, *y) for name, y in results.items()] == [("q", 1), ("p", 2)]


def test_a_pinned_argument_must_hold_its_values(copying):
    run = direct(copying, pinned=((0, GOOD),))
    assert "y" in run(GOOD.copy()) and "fallback" in run(GOOD * 2)


def test_runs_with_state_never_interleave_and_a_failed_one_changes_nothing(library):
    old, y, new = X + 1, X + 2, X + 3
    steps = [step("slow_add", old, new, 500, 1, HEAVY), step("checked_copy", X, y, 0, 1)]
    state, lock = np.zeros(1, np.int64), threading.Lock()
    run = direct(executable(library, steps, (1,), inputs=2, outputs=2), states=(state,), lock=lock)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda x: [run(x) for _ in range(200)], np.ones((8, 1), np.int64)))
    assert "fallback" in run(np.array([-1]))
    assert state == 8 * 200 * 500 and not lock.locked()


def test_one_entry_takes_every_shape_within_its_guards(library):
    n = symbol("n")
    steps = [step("add", X, ARENA, 1, n), step("add", ARENA, Y, 1, n)]
    guards, latest = (Guard(n * 3, 6, False, ""),), np.zeros(2, np.int64)
    run = direct(table_maker(library, steps, (n,)), guards=guards, note=(latest, 5))
    for size in (2, 300_000, 1000) * 2:
        np.testing.assert_array_equal(run(np.arange(size))["y"], np.arange(size) + 2)
        assert latest.tolist() == [5, size]
    assert "fallback" in run(np.arange(1)) and "fallback" in run(np.arange(0))


@pytest.mark.parametrize("shape", [(2, 3), (symbol("n"), 3)])
def test_no_path_leaks_a_reference(library, shape):
    copying = table_maker(library, [step("checked_copy", X, Y, 0, 2)], shape)
    name, bad = "".join(["y", "z"]), -GOOD
    run = direct(copying, input_names=("x",), output_names=(name,))

    def footprint():
        for _ in range(500):
            run(GOOD), run({"x": GOOD}), run({"w": GOOD}), run(GOOD, GOOD), run(bad)
            run(GOOD[:1]), run(GOOD[:1, :2]), run(GOOD[:0])
        gc.collect()
        return [sys.getrefcount(x) for x in (GOOD, bad, name, GOOD.dtype)], sys.getallocatedblocks()

    (references, blocks), (later_references, later_blocks) = footprint(), footprint()
    assert references == later_references and later_blocks - blocks < 100


def test_it_keeps_its_code_alive_and_a_cycle_through_it_is_freed():
    class Session:
        def fallback(self):
            raise NotImplementedError

    session, library = Session(), load_kernels()
    steps = [step("add", X, Y, 1, 6)]
    session.run = direct(executable(library, steps, (2, 3)), fallback=session.fallback)
    code = weakref.ref(library)
    del library
    gc.collect()
    np.testing.assert_array_equal(session.run(GOOD)["y"], GOOD + 1)
    del session
    gc.collect()
    assert code() is None
