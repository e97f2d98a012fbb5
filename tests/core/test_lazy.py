"""Dataclasses whose methods are compiled on first use behave as those of the standard library."""

import dataclasses
import inspect
import itertools
import pickle

import pytest

from nnweave import lazy

OPTIONS = [
    dict(zip(("repr", "eq", "frozen", "kw_only"), values, strict=True))
    for values in itertools.product((False, True), repeat=4)
]


def define(dataclass, options):
    @dataclass(**options)
    class Base:
        a: int
        b: tuple = dataclasses.field(default_factory=tuple, compare=False, repr=False)

        def __post_init__(self):
            vars(self)["double"] = 2 * self.a

    @dataclass(**options)
    class Derived(Base):
        c: str = "c"
        d: list = dataclasses.field(init=False, default_factory=list, hash=False)

        def __hash__(self):
            return 7

    class Plain(Base):
        pass

    return Base, Derived, Plain


def outcome(action, *arguments):
    try:
        return action(*arguments)
    except (TypeError, AttributeError) as error:
        return type(error)


def behaviour(cls):
    x, same, other = cls(a=1), cls(a=1, b=(1,)), cls(a=2)
    return [
        repr(x).partition(" at 0x")[0],
        (x == same, x == other, x.double, dataclasses.replace(x, a=5).double),
        outcome(lambda: hash(x) == hash(same)),
        (str(inspect.signature(cls)), cls.__match_args__, dataclasses.asdict(x)),
        (outcome(cls), outcome(lambda: cls(1).a)),
        (outcome(setattr, x, "a", 3), outcome(setattr, x, "new", 3), outcome(delattr, x, "b")),
    ]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_it_behaves_as_the_standard_one(options):
    ours, theirs = (define(module.dataclass, options) for module in (lazy, dataclasses))
    assert [*map(behaviour, ours)] == [*map(behaviour, theirs)]


@lazy.dataclass(frozen=True)
class Point:
    x: int


@lazy.dataclass(frozen=True, slots=True)
class Slotted:
    x: int
    y: int = dataclasses.field(init=False, default=2)


def test_it_may_have_slots():
    copy = pickle.loads(pickle.dumps(Slotted(1)))
    assert (copy, copy.y, hasattr(copy, "__dict__")) == (Slotted(1), 2, False)


def test_it_pickles_and_may_be_the_base_of_a_standard_one():
    @dataclasses.dataclass(frozen=True)
    class Pair(Point):
        y: int

    assert {pickle.loads(pickle.dumps(Point(1))), Pair(1, 2)} == {Point(1), Pair(1, 2)}
