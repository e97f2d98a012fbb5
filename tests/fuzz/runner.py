"""Runs a fuzzer's cases in a child process, so that a signal or a hang is counted and survived."""

import faulthandler
import importlib
import multiprocessing
import resource
import traceback
from collections import Counter

FUZZERS = {
    "tflite": "tests.tflite.fuzz",
    "onnx": "tests.onnx.fuzz",
    "newer-onnx": "tests.fuzz.newer_onnx",
    "blockwise": "tests.fuzz.blockwise",
    "gguf": "tests.llm.fuzz",
    "trix": "tests.trix.fuzz",
    "minmax": "tests.quantize.fuzz",
    "cache": "tests.core.fuzz",
}
"""Each has `attempt(seed, backend)`: whether the damaged file ran, rather than being refused."""

SECONDS_PER_CASE = 60
MEMORY_BYTES = 4 << 30


def _serve(module, seeds, backend, seconds, outcomes):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    attempt = importlib.import_module(module).attempt
    for seed in seeds:
        # This watchdog needs no GIL, so it also ends a case that hangs in native code.
        faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            outcomes.send("ran" if attempt(seed, backend) else "refused")
        except Exception as error:
            traceback.print_exc(limit=-4)
            outcomes.send(type(error).__name__)
    faulthandler.cancel_dump_traceback_later()


def _outcomes(module, seeds, backend, seconds):
    """The outcome of each seed in turn, up to and including one that ends the child."""
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(module, seeds, backend, seconds, writer))
    child.start()
    writer.close()
    try:
        for _ in seeds:
            yield reader.recv()
    except EOFError:
        child.join()
        yield f"signal {-child.exitcode}" if child.exitcode < 0 else "hang or exit"
    finally:
        child.kill()
        child.join()


def fuzz(module, seeds, backend, seconds=SECONDS_PER_CASE):
    """Counts the outcomes. Any but "ran" and "refused" is a fault, and its seed is printed."""
    counts = Counter()
    while remaining := seeds[counts.total() :]:
        for index, outcome in enumerate(_outcomes(module, remaining, backend, seconds)):
            counts[outcome] += 1
            if outcome not in ("ran", "refused"):
                print(f"seed {remaining[index]}: {outcome}", flush=True)
    return counts
