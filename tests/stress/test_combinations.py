"""Seeded combinations of a model, a way to load it, and things that happen between its calls."""

import multiprocessing
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from click.testing import CliRunner

import nnweave
from nnweave.cache import CacheMissWarning
from nnweave.errors import ExecutionError
from nnweave_builtin.observers import Profiler
from nnweave_cli.main import main
from tests.core.test_executors import PATIENCE
from tests.core.test_interruptions import interrupted
from tests.opencl.conftest import why_unavailable
from tests.stress.subjects import CALLS, SUBJECTS
from tests.tflite import harness

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]

BACKENDS = ["cpu", "builtin", "acl_sim,cpu", "cpu", "trix,cpu", "opencl", "opencl,acl_sim,cpu"]
"""Their number and that of the subjects share no factor, so consecutive seeds meet each pair."""
FAST_TOLERANCE = 5e-3
"""Of an output's largest value, for a few products in int16 or float16."""


def bits_of(outputs):
    return [np.asarray(y).tobytes() for y in outputs.values()]


class Walk:
    """Makes a subject's calls in order. Each `by_` method is one way to make the present call."""

    def __init__(self, subject, session, rng):
        self.subject, self.session, self.rng = subject, session, rng
        self.is_fast = session.config.precision == "fast"
        self.turn, self.first_bits = 0, {}

    def walk(self):
        ways = [getattr(self, name) for name in dir(self) if name.startswith("by_")]
        while self.turn < len(self.subject.calls):
            way = self.rng.choice([*ways, self.by_a_plain_call])
            print(self.turn, way.__name__, [x.shape for x in self.call])
            way()
            self.turn += 1
        if not self.subject.has_state:
            self.all_at_once()

    def all_at_once(self):
        """Threads bring all the shapes again, and each gets the very bits that it got before."""
        turns = [*self.first_bits] * 3
        with ThreadPoolExecutor(3) as pool:
            results = pool.map(lambda turn: self.session.run(*self.subject.calls[turn]), turns)
            assert [*map(bits_of, results)] == [*map(self.first_bits.get, turns)]

    @property
    def call(self):
        return self.subject.calls[self.turn]

    def check(self, outputs):
        tolerance = max(self.subject.tolerance, FAST_TOLERANCE * self.is_fast)
        for found, wanted in zip(outputs.values(), self.subject.answers[self.turn], strict=True):
            allowed = tolerance * np.abs(wanted.astype(float)).max(initial=1)
            assert found.dtype == wanted.dtype
            np.testing.assert_allclose(
                np.asarray(found, float), wanted.astype(float), 0, allowed, strict=True
            )
        self.first_bits.setdefault(self.turn, bits_of(outputs))

    def by_a_plain_call(self):
        self.check(self.session.run(*self.call))

    def by_name(self):
        names = (spec.name for spec in self.session.inputs)
        self.check(self.session.run(dict(zip(names, self.call, strict=True))))

    def by_a_future(self):
        self.check(self.session.run_async(*self.call).result(PATIENCE))

    def by_keeping_outputs_on_the_device(self):
        self.check(self.session.run(*self.call, on_device=True))

    def by_giving_buffers(self):
        answers = zip(self.session.outputs, self.subject.answers[self.turn], strict=True)
        buffers = {spec.name: np.zeros_like(y) for spec, y in answers}
        self.session.run(*self.call, into=buffers)
        self.check(buffers)

    def by_a_timeout(self):
        """A run that is stopped must leave the state as it was."""
        try:
            self.check(self.session.run(*self.call, timeout=10 ** self.rng.uniform(-6, -2)))
        except ExecutionError as error:
            assert "timeout" in str(error)
            self.check(self.session.run(*self.call, timeout=PATIENCE))

    def by_ctrl_c(self):
        """The run either counts or does not. If it does, the next call shows that it is whole."""
        moment = int(10 ** self.rng.uniform(0, 4))
        if not interrupted(lambda: self.check(self.session.run(*self.call)), moment):
            return
        if self.subject.has_state:
            with suppress(AssertionError):
                self.check(self.session.clone().run(*self.call))
                self.session.run(*self.call)
        else:
            self.by_a_plain_call()

    def by_a_pickle(self):
        self.session, self.first_bits = pickle.loads(pickle.dumps(self.session)), {}
        self.by_a_plain_call()

    def by_an_observer(self):
        self.session.add_observer(profiler := Profiler())
        self.by_a_plain_call()
        self.session.remove_observer(profiler)

    def by_taking_a_call_back(self):
        if self.subject.only_appends:
            length = self.session.state_length
            self.session.run(*self.subject.calls[self.rng.integers(CALLS)])
            self.session.truncate_state(length)
        self.by_a_plain_call()

    def by_threads(self):
        copy = self.session.clone if self.subject.has_state else lambda: self.session
        sessions = [copy(), copy(), self.session]
        with ThreadPoolExecutor(len(sessions)) as pool:
            list(pool.map(lambda session: self.check(session.run(*self.call)), sessions))

    def by_a_fork(self):
        def in_child():
            try:
                self.by_a_plain_call()
            except nnweave.Error as error:  # a driver does not survive it
                assert "opencl" in self.session.config.backends and "fork" in str(error)

        child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
        child.start()
        self.by_a_plain_call()
        child.join(PATIENCE)
        assert child.exitcode == 0


def ship(subject, options):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += (f"--state={past}={present}" for past, present in subject.states.items())
    for shape in dict.fromkeys(x.shape for (x,) in subject.calls):
        flags += [f"--shape={','.join(map(str, shape))}"] * (not subject.states)
    result = CliRunner().invoke(
        main, ["compile", str(subject.path), *flags], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output


def combine(seed, folder):
    rng, backends = np.random.default_rng(seed), BACKENDS[seed % len(BACKENDS)]
    if "opencl" in backends and (reason := why_unavailable()):
        pytest.skip(reason)
    harness.reseed(seed)
    subject = SUBJECTS[seed % len(SUBJECTS)](rng, folder)
    options = {
        "backends": backends,
        "precision": str(rng.choice(["full", "fast"])),
        "executor": str(rng.choice(["linear", "linear", "dataflow", "parallel"])),
        "threads": int(rng.choice([1, 2, 3])),
    }
    cache = rng.choice(
        ["off", "warm", "warm" if "acl_sim" in backends else "shipped"]
    )  # it has no cache
    print(subject.path.name, options, cache)
    with warnings.catch_warnings(action="error", category=CacheMissWarning):
        if cache == "shipped":
            ship(subject, options := options | {"cache_dir": folder / "shipped"})
        options |= {"backends": backends.split(","), "cache": cache != "off"}
        for _ in range(1 + (cache == "warm")):
            session = nnweave.load(subject.path, states=subject.states, **options)
            Walk(subject, session, rng).walk()


def name_of(seed):
    return f"{seed}-{SUBJECTS[seed % len(SUBJECTS)].__name__}-{BACKENDS[seed % len(BACKENDS)]}"


QUICK = [0, 3, 4, 5, 9, 18, 21, 37, 42, 56]
"""Each subject once, and each backend."""


@pytest.mark.parametrize("seed", QUICK, ids=name_of)
def test_a_few_combinations(seed, tmp_path):
    combine(seed, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", sorted({*range(350)} - {*QUICK}), ids=name_of)
def test_many_combinations(seed, tmp_path):
    combine(seed, tmp_path)
