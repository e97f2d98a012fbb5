"""What becomes of the runs of `run_async` when a program ends, with and without Ctrl-C."""

import random
import subprocess
import sys

import pytest

from tests.support.corpus import REPOSITORY

PATIENCE = 120
PROLOGUE = """
import _thread, os, signal, sys, threading, time
import numpy as np
import nnweave
from nnweave import compose, ops
from tests.support.mocks import Model

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may start us with it ignored

def endless(b, x):
    def body(inner, carried):
        turned = inner.add(ops.Sin(), carried[0])
        return compose.apply(inner, ops.Less(), turned, 2), [turned], []
    return compose.while_(b, compose.apply(b, ops.Less(), x, 2), body, [x])[0]

def counter(b, x):
    def report(total):
        time.sleep(0.01)
        print(int(total), flush=True)
        return [total]
    total = b.add(ops.Add(), b.state("total", np.zeros((), np.float32)), x)
    b.update_state("total", total)
    return b.add(ops.Custom("Report", report, results=(x.type,)), total)

def queue(model, count, **options):
    with nnweave.load(Model(model, x=()), **options) as session:
        futures = [session.run_async(1.0) for _ in range(count)]
    while not (futures[0].running() or futures[0].done()):
        time.sleep(0.001)
    return futures

def interrupt_the_exit():
    session = nnweave.load(Model(lambda b, x: b.add(ops.Neg(), x), x=()), backends=["builtin"])
    try:
        while True:
            session.run_async(1.0)
            time.sleep(0.01)
    except nnweave.Error:
        _thread.interrupt_main()
"""
ENDINGS = {
    "unhandled": "signal.raise_signal(signal.SIGINT)",
    "turned into another error": (
        "try: signal.raise_signal(signal.SIGINT)\nfinally: raise RuntimeError('while cleaning up')"
    ),
    "during the exit": "threading.Thread(target=interrupt_the_exit, daemon=True).start()",
    "caught in a wait": (
        "try:\n"
        "    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()\n"
        "    futures[-1].result()\n"
        "except KeyboardInterrupt: print('KeyboardInterrupt', file=sys.stderr)"
    ),
}


def run(script, *flags, typed=""):
    command = [sys.executable, "-X", "faulthandler", *flags, "-c", PROLOGUE + script]
    done = subprocess.run(
        command, cwd=REPOSITORY, input=typed, capture_output=True, text=True, timeout=PATIENCE
    )
    assert "Fatal" not in done.stderr
    return done


@pytest.mark.parametrize("ending", ENDINGS)
def test_ctrl_c_ends_a_program_with_endless_runs(ending):
    if ending == "caught in a wait" and sys.platform == "win32":
        pytest.skip("there os.kill ends the process")
    rng = random.Random(ending)
    sessions = [
        f"futures = queue(endless, {rng.randint(1, 30)}, backends=[{backend!r}], "
        f"executor={rng.choice(['linear', 'parallel'])!r})"
        for backend in ("cpu", "builtin")
    ]
    assert "KeyboardInterrupt" in run("\n".join([*sessions, ENDINGS[ending]])).stderr


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("sys.exit(3)", 3), ("1 / 0", 1)])
def test_any_other_end_finishes_the_queued_runs_in_order(ending, status):
    done = run(f"queue(counter, 20, backends=['builtin'])\n{ending}")
    assert (done.returncode, done.stdout.split()) == (status, [str(n + 1) for n in range(20)])


def test_ctrl_c_at_a_prompt_abandons_only_earlier_runs():
    earlier = "queue(endless, 9, backends=['builtin'])\nsignal.raise_signal(signal.SIGINT)"
    done = run(earlier, "-i", typed="later = queue(counter, 20, backends=['builtin'])\n")
    assert done.stdout.split() == [str(n + 1) for n in range(20)]
