"""Loads and runs damaged files: `python -m tests.fuzz tflite 0 1000`."""

import argparse
import os
import sys
import tempfile

from tests.fuzz.runner import FUZZERS, fuzz

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("fuzzer", choices=FUZZERS)
parser.add_argument("first", type=int, help="the first seed")
parser.add_argument("count", type=int)
parser.add_argument("--backend", default="cpu")
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as cache:
    os.environ.update(NNWEAVE_CACHE_DIR=cache, PYTHONFAULTHANDLER="1")
    seeds = range(arguments.first, arguments.first + arguments.count)
    counts = fuzz(FUZZERS[arguments.fuzzer], seeds, arguments.backend)
print(f"{arguments.fuzzer} on {arguments.backend}: {dict(counts)}")
sys.exit(counts["ran"] + counts["refused"] != arguments.count)
