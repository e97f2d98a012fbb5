"""Variables in nested loops and branches, against the same seeded program run in Python."""

import ctypes
import random

import pytest

from nnweave.ir.types import int64
from nnweave_cpu.llvm.function import LlvmFunction
from nnweave_cpu.platform.processor import host_target
from tests.support.native_kernels import load_library

VARIABLES, MODULUS = 4, 1009


def random_body(rng, depth):
    """Statements of a kind, two variables and an inner body."""
    kinds = ["mix", "copy", "return"] + ["if", "for", "while"] * (depth > 0)
    return [
        (rng.choice(kinds), *rng.sample(range(VARIABLES), 2), depth and random_body(rng, depth - 1))
        for _ in range(rng.randint(1, 4))
    ]


def interpret(body, values):
    """The value of a `return`, if one is taken."""
    for kind, a, b, inner in body:
        if kind == "mix":
            values[a] = (values[a] * 3 + values[b] + 1) % MODULUS
        elif kind == "copy":
            values[a] = values[b]
        elif kind == "return":
            if values[a] % 16 == 0:
                return -1 - values[b]
        else:
            for _ in range(values[a] < values[b] if kind == "if" else values[a] % 3):
                if result := interpret(inner, values):
                    return result
    return None


def emit(k, body, variables):
    for kind, a, b, inner in body:
        x, y = variables[a], variables[b]
        if kind == "mix":
            x.value = (x.value * 3 + y.value + 1) % MODULUS
        elif kind == "copy":
            x.value = y.value
        elif kind == "return":
            with k.when((x.value % 16).equals(0)):
                k.ret(-1 - y.value)
        elif kind == "if":
            with k.when(x.value < y.value):
                emit(k, inner, variables)
        elif kind == "for":
            with k.loop(x.value % 3):
                emit(k, inner, variables)
        else:
            left = k.variable(x.value % 3)
            with k.loop_while(lambda left=left: left.value > 0):
                emit(k, inner, variables)
                left.value -= 1


def checksum(values):
    return sum(value * MODULUS**n for n, value in enumerate(values))


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program(seed):
    rng = random.Random(seed)
    body = random_body(rng, depth=4)
    k = LlvmFunction("program", [int64] * VARIABLES, int64, host_target())
    variables = [k.variable(argument) for argument in k.arguments]
    emit(k, body, variables)
    k.ret(checksum([variable.value for variable in variables]))
    library = load_library(k.target, {"program": lambda: k}, None)
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * VARIABLES)
    compiled = signature(library.address("program"))
    for _ in range(50):
        values = [rng.randrange(MODULUS) for _ in range(VARIABLES)]
        found = compiled(*values)
        assert found == (interpret(body, values) or checksum(values))
