"""The option `precision`, on its way to the backends."""

import contextlib
import pickle

import pytest

import nnweave
from tests.core.fuzz import DIGITS


def test_each_precision_has_its_own_entry_in_the_cache(tmp_path):
    builds = []

    def progress(description):
        builds.append(description)
        return contextlib.nullcontext()

    def compiles(**options):
        builds.clear()
        nnweave.load(DIGITS, cache_dir=tmp_path, progress=progress, **options)
        return bool(builds)

    assert compiles() and not compiles(precision="full")
    assert compiles(precision="fast") and not compiles(precision="fast")


def test_a_pickle_keeps_it():
    session = pickle.loads(pickle.dumps(nnweave.load(DIGITS, precision="fast")))
    assert session.config.precision == "fast"


def test_an_unknown_one_is_refused():
    with pytest.raises(nnweave.Error, match="precision: Input should be 'full' or 'fast'"):
        nnweave.load(DIGITS, precision="half")
