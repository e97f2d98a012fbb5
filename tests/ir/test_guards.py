import itertools
import random

from nnweave.ir import Bindings, Guard, symbol
from nnweave.shape_signatures import without_implied


def test_dropping_implied_guards_keeps_the_first_that_fails():
    rng, n, m, dropped = random.Random(0), symbol("n"), symbol("m"), 0

    def random_guard():
        left = rng.choice([-2, -1, 1, 3]) * rng.choice([n, n // 2, n - m]) + rng.randint(-3, 20)
        return Guard(left, rng.randint(0, 4), rng.random() < 0.05, "")

    for _ in range(100):
        guards = dict.fromkeys(random_guard() for _ in range(6))
        kept = without_implied(guards)
        dropped += len(guards) - len(kept)
        for values in itertools.product(range(1, 14), (1, 6)):
            sizes = Bindings(dict(zip("nm", values, strict=True)))
            first, found = (
                next((g for g in x if not g.holds(sizes)), None) for x in (guards, kept)
            )
            assert found == first
    assert dropped > 50
