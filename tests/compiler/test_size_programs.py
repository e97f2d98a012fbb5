"""Size programs against `Bindings`, natively and in Python, and the arenas that they lay out."""

import random

import numpy as np
import pytest

from nnweave.compiler import ARENA, SizeProgramBuilder
from nnweave.compiler.arena import stack_arena
from nnweave.compiler.views import Buffer
from nnweave.errors import LimitError
from nnweave.ir import Bindings, symbol
from nnweave.ir.dims import if_negative, maximum, minimum
from nnweave.memory import Block, check_plan, interval_colouring, plan_memory
from nnweave_cpu.runtime.layouts import Header, Row
from tests.support.native_kernels import X, load_kernels, step, table_maker

SIGNED = [symbol(name, -(2**63), 2**63 - 1) for name in "abc"]
OPERATIONS = [
    lambda a, b, c: a + b,
    lambda a, b, c: a - b,
    lambda a, b, c: a * b,
    lambda a, b, c: a // b if b != 0 else a,
    lambda a, b, c: minimum(a, b),
    lambda a, b, c: maximum(a, b),
    if_negative,
]


def random_dims(rng):
    dims = [*SIGNED, -3, 1, 2, 7]
    for _ in range(12):
        dims.append(rng.choice(OPERATIONS)(*rng.choices(dims, k=3)))
    return dims


@pytest.mark.parametrize("seed", range(4))
def test_a_table_holds_the_exact_sizes_or_is_refused(seed):
    rng, library, outcomes = random.Random(seed), load_kernels(), set()
    for _ in range(15):
        dims = random_dims(rng)
        maker = table_maker(library, [step("add", X, X, dim, 1) for dim in dims], (1,))
        for _ in range(20):
            edges = [0, -1, 1, 5, -9, 1000, 2**31, -(2**32), 2**62, 2**63 - 1, -(2**63)]
            sizes = Bindings({name: rng.choice(edges[: rng.choice([6, 11])]) for name in "abc"})
            try:
                expected = [*map(sizes, dims)]
            except LimitError:
                expected = [2**256]
            outcomes.add(fits := all(-(2**63) <= size < 2**63 for size in expected))
            if not fits:
                with pytest.raises(LimitError, match=r"over 2\*\*"):
                    maker.table(sizes)
                continue
            words = np.frombuffer(maker.table(sizes), np.int64)
            rows = words[len(Header) : words[Header.END]].reshape(len(dims), len(Row) + 3)
            assert rows[:, -1].tolist() == expected
    assert outcomes == {True, False}


def test_layers_that_repeat_add_no_instructions():
    def instructions(layers):
        b, n = SizeProgramBuilder(), symbol("n")
        sizes = [256 * n, 64 * n * n, 1024 * n] * layers
        lives = {Buffer(ARENA, size): (at, at + 1) for at, size in enumerate(sizes)}
        stack_arena(b, lives, (), interval_colouring)
        return len(b.finish().code)

    assert instructions(400) == instructions(40)


@pytest.mark.parametrize("seed", range(6))
def test_an_arena_is_valid_for_all_sizes_and_near_the_planners(seed):
    rng, b = random.Random(seed), SizeProgramBuilder()
    batch, n, m = map(symbol, ("batch", "n", "m"))
    kinds = [512 * batch * n, 2048 * batch * n, 32 * batch * n * m, 512 * batch * m, 4 * n, 4096]
    layer = [(rng.choice(kinds), rng.choice([1, 1, 1, 2, 5])) for _ in range(10)]
    lives = {Buffer(ARENA, size): (at, at + span) for at, (size, span) in enumerate(layer * 4)}
    offsets, height = stack_arena(b, lives, {"batch"}, interval_colouring)
    places, program, ratios = b.registers([*offsets, height]), b.finish(), []
    for _ in range(30):
        values = {name: int(2 ** rng.uniform(0, 10)) for name in "nm"}
        sizes = Bindings(values | {"batch": rng.choice([1, 1, 4, 32])})
        registers = program.run(program.initial, sizes.values)
        *found, size = (registers[place] for place in places)
        plan = plan_memory([Block(sizes(x.nbytes), *life) for x, life in lives.items()])
        check_plan(plan.blocks, found)
        assert size == max(at + block.size for at, block in zip(found, plan.blocks, strict=True))
        ratios.append(size / plan.size)
    assert np.mean(ratios) < 1.05  # real models average under 1.03
