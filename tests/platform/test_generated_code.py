"""What generated code asks of the system: threads, a clock, a stack and executable memory."""

import ctypes
import sys
import time

import numpy as np
import pytest

from nnweave.ir.types import int64
from nnweave_cpu.isa import ISAS, Target
from nnweave_cpu.llvm.function import LlvmFunction
from nnweave_cpu.platform.processor import host_target
from nnweave_cpu.platform.system_calls import nanoseconds
from nnweave_cpu.runtime.codegen import assembly, compile_object
from nnweave_cpu.runtime.entries import write_entries
from nnweave_cpu.runtime.library import Library
from tests.core.fuzz import DIGITS
from tests.support.native_kernels import HEAVY, X, Y, executable, execute, load_kernels, step


def called(k, *arguments):
    library = Library([compile_object(k.target, k)], [k.name], None)
    signature = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + len(arguments)))
    return signature(library.address(k.name))(*arguments)


def test_a_worker_starts_sleeps_and_wakes(monkeypatch):
    monkeypatch.setattr("nnweave_cpu.runtime.table_maker.allowed_cpus", lambda: 2)
    marking = executable(load_kernels(), [step("mark_thread", X, Y, 200_000, 64, HEAVY)], (64,), 2)
    for _ in ("started", "woken"):
        assert any(len(set(execute(marking, np.arange(64)).tolist())) == 2 for _ in range(1000))
        time.sleep(0.05)


def test_its_clock_is_pythons():
    k = LlvmFunction("now", [], int64, host_target())
    k.ret(nanoseconds(k))
    before, now, after = time.perf_counter_ns(), called(k), time.perf_counter_ns()
    assert before <= now <= after


def test_a_large_frame_can_be_used_from_its_far_end():
    """Windows grows a stack only page by page."""
    k = LlvmFunction("deep", [int64, int64], int64, host_target())
    frame = k.stack_array(int64, 32_000)
    frame[k.arguments[0]] = 7
    k.ret(frame[k.arguments[1]])
    assert called(k, 0, 0) == 7


@pytest.mark.parametrize(
    ("triple", "calls", "absent"),
    [
        ("arm64-apple-darwin24.1.0", ["_thread_switch", "_pthread_create", "isb"], "x18"),
        ("x86_64-apple-darwin24.1.0", ["_thread_switch", "_clock_gettime"], "sched_yield"),
        ("aarch64-unknown-linux-gnu", ["sched_yield", "pthread_cond_wait"], "thread_switch"),
        ("x86_64-pc-windows-elf", ["CreateThread", "__chkstk"], "pthread"),
    ],
)
def test_the_runtime_compiles_for_each_system(triple, calls, absent):
    target = Target(triple, "generic", frozenset(), ISAS["portable"])
    text = assembly(target, write_entries(target))
    assert all(call in text for call in calls) and absent not in text


LOCKED_DOWN = """
import ctypes, errno, os, sys, tempfile, numpy, nnweave
PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
def refuse(*_):
    raise PermissionError(errno.EPERM, "no such files")
for name in sys.argv[2:]:
    exec(f"{name} = refuse")
if ctypes.CDLL(None).prctl(PR_SET_MDWE, REFUSE_EXEC_GAIN, 0, 0, 0):
    sys.exit(77)
session = nnweave.load(sys.argv[1], threads=2)
images = numpy.load(os.path.dirname(sys.argv[1]) + "/held_out.npz")["image"]
print(session.backends[0], *session.run(images[:4])["digit"].argmax(axis=1))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="MemoryDenyWriteExecute is Linux's")
@pytest.mark.parametrize(
    "refused", [[], ["os.memfd_create"], ["os.memfd_create", "tempfile.TemporaryFile"]]
)
def test_a_host_that_lets_no_memory_become_code_gets_its_answer(python, refused):
    done = python("-c", LOCKED_DOWN, DIGITS, *refused, text=True)
    if done.returncode == 77:
        pytest.skip("this kernel lacks PR_SET_MDWE")
    backend, *digits = done.stdout.split()
    assert digits == ["6", "6", "6", "2"]
    if len(refused) < 2 and host_target().architecture == "x86_64":
        assert (backend, done.stderr) == ("cpu", "")
    else:
        assert backend == "builtin" and "MemoryDenyWriteExecute" in done.stderr
