"""ONNX's own operator tests, through `nnweave_onnx.backend`.

    python -m tests.onnx.node_suite [--backends cpu] [--write] [WORD ...]

prints each case that needs the reference fallback or fails even with it, and both counts.
"""

import argparse
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import nnweave
from nnweave_onnx import backend
from tests.onnx.models import RUNTIME

SHORTFALLS = Path(__file__).with_name("node_suite_shortfalls.txt")
LISTED_VERSION = "1.24"
NATIVE, REFERENCE, REFUSED, DIFFERS = "native", "reference", "refused", "differs"


@cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the suite overflows on purpose as it makes its data
        return {case.name: case for case in load_model_tests(kind="node")}


def listed():
    """The cases that do not pass natively, each with how it fares."""
    return dict(map(str.split, SHORTFALLS.read_text().splitlines()))


def plain(item):
    if isinstance(item, onnx.TensorProto):
        return onnx.numpy_helper.to_array(item)
    return np.asarray(item) if isinstance(item, np.generic) else item


def _compare(got, want, case):
    """The suite's own comparison, but for sequences, of which it overlooks missing items."""
    if isinstance(want, list | tuple):
        assert isinstance(got, list), "the result is no sequence"
        assert len(got) == len(want), f"{len(got)} items in place of {len(want)}"
        for pair in zip(got, want, strict=True):
            _compare(*pair, case)
    else:
        Runner.assert_similar_outputs([plain(want)], [got], case.rtol, case.atol)


def _complaint(case, backends, fallback):
    """How and why the case fails. Any exception but ours or a mismatch is a bug, and escapes."""
    options = {"onnx": {"reference_fallback": fallback}}
    try:
        model = backend.prepare(
            case.model, runtime=RUNTIME, backends=backends, format_options=options
        )
        for inputs, expected in case.data_sets:
            outputs = model.run(list(map(plain, inputs)))
            _compare(list(outputs), expected, case)
    except (nnweave.Error, AssertionError) as error:
        how = REFUSED if isinstance(error, nnweave.Error) else DIFFERS
        return how, f"{type(error).__name__}: {' '.join(str(error).split())}"
    return None


def outcome(case, backends):
    """How the case fares, and why not better."""
    if (native := _complaint(case, backends, fallback=False)) is None:
        return NATIVE, ""
    if native[0] == DIFFERS:
        return native
    return _complaint(case, backends, fallback=True) or (REFERENCE, native[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases whose names hold one of these")
    parser.add_argument("--backends", default="builtin")
    parser.add_argument("--write", action="store_true", help=f"rewrite {SHORTFALLS.name}")
    args = parser.parse_args()
    if args.write and args.words:
        parser.error("--write needs the whole suite")
    results = {}
    for name, case in sorted(cases().items()):
        if any(word in name for word in args.words or [""]):
            results[name], why = outcome(case, args.backends.split(","))
            if why:
                print(f"{results[name]:9} {name}: {why[:300]}", flush=True)
    counts = Counter(results.values())
    print(
        f"of {len(results)} cases, {counts[NATIVE]} pass without the reference fallback "
        f"and {counts[NATIVE] + counts[REFERENCE]} with it"
    )
    if args.write:
        SHORTFALLS.write_text("".join(f"{n} {r}\n" for n, r in results.items() if r != NATIVE))


if __name__ == "__main__":
    main()
