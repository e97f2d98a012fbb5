"""Damaged and ill-made programs must end in the reference's result or an `nnweave.Error`."""

import hashlib
import json
import random
import zlib
from contextlib import suppress
from functools import cache

import numpy as np
from pydantic import ValidationError

import nnweave
from nnweave.errors import ModelError, UnsupportedError
from nnweave.limits import Limits
from nnweave.testing import RECIPES, interpret, operator_samples, random_graph
from nnweave_trix import MAGIC
from nnweave_trix.program.code import decode, read_graph
from nnweave_trix.program.container import PREAMBLE, VERSION, unseal
from nnweave_trix.support import INSTRUCTIONS
from nnweave_trix.tiling import dram_bytes
from tests.trix.support import program_of, runtime

LIMITS = Limits(tensor_bytes=1 << 22, memory_bytes=1 << 26)
SECONDS = 10
WORDS = ("int8", "uint8", "int16", "int32", "int64", "wrap", "edge", "reflect", "linear", "nearest")
ODD = [
    *(0, 1, 2, 3, -1, 127, 256, 70_000, 2**31 - 1, 2**31, -(2**31), 2**63, 10**40),
    *(0.0, 0.5, 1e-45, 1e39, 1e308, float("inf"), float("-inf"), float("nan")),
    *(None, True, "", "int8", "float32", "Custom"),
    *([], [1], [1, 1], [[0, 0]], {}),
]


@cache
def originals():
    evaluate, dtypes = runtime().evaluate, ("int8", "uint8", "int16")
    samples = [random_graph(seed, dtypes[seed % 3], evaluate, layers=4) for seed in range(24)]
    for kind in INSTRUCTIONS.values():
        for element in RECIPES[kind].elements:
            if element.quantized and element.dtype in dtypes:
                samples += operator_samples(kind, element, evaluate)
    programs = []
    for sample in samples:
        with suppress(UnsupportedError):
            programs.append(program_of(sample.graph))
    return programs


def opened(program):
    header, code, weights = unseal(program)
    return {"header": header.model_dump(mode="json"), "code": json.loads(code)}, bytes(weights)


def resealed(parts, weights):
    """With right checksums and sizes, so that the checks behind them are reached."""
    code = json.dumps(parts["code"]).encode()
    frame = {"code_bytes": len(code), "weight_bytes": len(weights)}
    frame["sha256"] = hashlib.sha256(code + weights).hexdigest()
    text = json.dumps(parts["header"] | frame).encode()
    return PREAMBLE.pack(MAGIC, VERSION, len(text), zlib.crc32(text)) + text + code + weights


def _places(parent):
    for key, child in parent.items() if isinstance(parent, dict) else enumerate(parent):
        yield parent, key
        if isinstance(child, dict | list):
            yield from _places(child)


def mutant(seed):
    rng = random.Random(seed)
    program = rng.choice(originals())
    if rng.random() < 0.1:
        at = rng.randrange(rng.choice([PREAMBLE.size, len(program)]))
        return program[:at] + rng.choice([b"", rng.randbytes(1) + program[at + 1 :]])
    parts, weights = opened(program)
    if rng.random() < 0.1:
        weights = rng.choice([rng.randbytes(len(weights)), b"\x80" * len(weights)])
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        places = [*_places(parts["header"]), *_places(parts["code"])]
        attributes = [p for at, key in places if key == "attributes" for p in _places([at[key]])]
        _change(*rng.choice(rng.choice([places, attributes or places])), rng)
    return _made_consistent(parts, weights)


def _change(parent, key, rng):
    old, chance = parent[key], rng.random()
    if chance < 0.05:
        del parent[key]
    elif chance > 0.7 or not isinstance(old, int | float | list | str):
        parent[key] = json.loads(json.dumps(rng.choice(ODD)))
    elif isinstance(old, bool):
        parent[key] = not old
    elif isinstance(old, int):
        parent[key] += rng.choice([-2, -1, 1, 1, 2, 7, 1000, 2**30])
    elif isinstance(old, float):
        parent[key] *= rng.choice([-1, 1e-30, 1e-6, 1e-3, 1e3, 1e6, 1e30])
    elif isinstance(old, list):
        parent[key] = json.loads(json.dumps(rng.choice([old[::-1], old + old[-1:], old[1:]])))
    else:
        parent[key] = rng.choice([*INSTRUCTIONS] if key == "kind" else WORDS)


def _made_consistent(parts, weights):
    """A forger would also correct what the header says of the code."""
    with suppress(nnweave.Error):
        graph = read_graph(*unseal(resealed(parts, weights)), LIMITS)
        for port, value in zip(parts["header"]["outputs"], graph.outputs, strict=False):
            port["shape"] = value.shape
        parts["header"]["dram_bytes"] = dram_bytes(graph)
    return resealed(parts, weights)


def attempt(seed, backend):
    """A program runs on the fastest host backend, so `backend` only stands in for trix at times."""
    program, numbers = mutant(seed), np.random.default_rng(seed)
    backends = ["trix" if seed % 8 else backend]
    try:
        with runtime().load(program, backends=backends, threads=1, limits=LIMITS) as session:
            header, graph = decode(program, LIMITS)
            inputs = [
                numbers.integers(-(2**15), 2**15, port.shape).astype(port.dtype)
                for port in header.inputs
            ]
            found = session.run(*inputs, timeout=SECONDS)
    except nnweave.Error as error:
        # The device's context passes on whatever a driver raises, so look behind it too.
        cause = error
        while cause.__cause__:
            error, cause = cause, cause.__cause__
        is_judged = isinstance(error, ModelError) and isinstance(cause, ValidationError | TypeError)
        assert isinstance(cause, nnweave.Error) or is_judged, repr(cause)
        return False
    expected = interpret(graph, inputs, runtime().evaluate)
    for pair in zip(found.values(), expected, strict=True):
        np.testing.assert_array_equal(*pair, strict=True)
    return True
