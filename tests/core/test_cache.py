"""The disk cache, under damage, other users, other processes and upgrades."""

import contextlib
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import nnweave
from nnweave.cache import DiskCache, source_fingerprint
from nnweave_cli.main import main
from tests.core.fuzz import DIGITS, attempt

SCRIPT = """
import os, pathlib, resource, signal, sys, numpy, nnweave
{fault}
session = nnweave.load(sys.argv[1])
sys.stdout.buffer.write(session.run(numpy.ones((2, 16, 16, 1)))["digit"].tobytes())
"""
FULL_DISK = "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
KILLED_WHILE_WRITING = """
rename = nnweave.platform.replace_file
def die(draft, target):
    if draft.parent.name == "models":
        os.truncate(draft, 20)
        os.kill(os.getpid(), signal.SIGKILL)
    rename(draft, target)
nnweave.platform.replace_file = die
"""


def start(cache, fault=""):
    return subprocess.Popen(
        [sys.executable, "-B", "-c", SCRIPT.format(fault=fault), DIGITS],
        env=os.environ | {"NNWEAVE_CACHE_DIR": str(cache)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def outcome(process):
    return *process.communicate(timeout=120), process.returncode


@pytest.fixture(scope="module")
def success():
    return nnweave.load(DIGITS).run(np.ones((2, 16, 16, 1)))["digit"].tobytes(), b"", 0


def test_racing_killed_and_starved_writers_cost_only_a_rebuild(tmp_path, success):
    assert outcome(start(tmp_path, KILLED_WHILE_WRITING))[2] == -signal.SIGKILL
    racers = [start(tmp_path), start(tmp_path), start(tmp_path, FULL_DISK)]
    assert [*map(outcome, racers)] == [success] * 3
    warm = nnweave.load(DIGITS, cache_dir=tmp_path, progress=lambda _: pytest.fail("built again"))
    assert warm.run(np.ones((2, 16, 16, 1)))["digit"].tobytes() == success[0]


def test_a_model_prepared_for_another_processor_is_not_used(tmp_path, monkeypatch):
    from nnweave_cpu.runtime import library

    builds = []

    def progress(description):
        builds.append(description)
        return contextlib.nullcontext()

    for _ in range(2):
        nnweave.load(DIGITS, cache_dir=tmp_path, progress=progress)
    monkeypatch.setattr(library, "code_identity", lambda target: "another processor")
    nnweave.load(DIGITS, cache_dir=tmp_path, progress=progress)
    assert len(builds) == 2


@pytest.mark.parametrize("name", ["0", "a + -b", "n" * 300], ids=["number", "formula", "long"])
def test_a_free_size_may_have_any_name(tmp_path, name):
    """The name "0" must not share a key with the size 0, which is built apart."""
    for _ in ("cold", "warm"):
        options = {"backends": ["builtin"], "cache_dir": tmp_path}
        session = nnweave.load(DIGITS, shapes={"image": (name, 16, 16, 1)}, **options)
        for count in (3, 0):
            assert session.run(np.ones((count, 16, 16, 1)))["digit"].shape == (count, 10)


@pytest.mark.parametrize("backend", ["cpu", "builtin"])
def test_damaged_entries_cost_only_a_rebuild(backend):
    assert all(attempt(seed, backend) for seed in range(12))


def test_listing_does_not_read_a_file_too_large_to_be_an_entry(tmp_path, monkeypatch):
    (tmp_path / "models").mkdir(0o700)
    with (tmp_path / "models" / ("0" * 40)).open("wb") as file:
        file.truncate(1 << 33)
    monkeypatch.setattr("nnweave.cache.aligned_empty", lambda size: pytest.fail(f"read {size}"))
    assert CliRunner().invoke(main, ["cache", "--cache-dir", str(tmp_path)]).exit_code == 0


UPGRADING = """
import pathlib, sys, time, nnweave
from nnweave.cache import source_fingerprint
import package
time.sleep(0.02)  # files are stamped by a coarse clock
print(source_fingerprint(sys.argv[1]) if sys.argv[2] == "early" else "")
pathlib.Path(sys.argv[1], sys.argv[3]).write_text("VERSION = 2")
import package.lazy
print(source_fingerprint(sys.argv[1]))
"""


@pytest.mark.parametrize(("first_use", "file"), [("late", "__init__.py"), ("early", "lazy.py")])
def test_a_process_whose_code_was_upgraded_shares_no_key(tmp_path, first_use, file):
    (package := tmp_path / "package").mkdir()
    (package / "__init__.py").touch(), (package / "lazy.py").touch()
    command = [sys.executable, "-c", UPGRADING, package, first_use, file]
    before, after = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert after not in (before, source_fingerprint(str(package)))


@pytest.mark.parametrize("level", ["above", "above/cache", "above/cache/kind"])
def test_a_folder_that_others_can_write_to_is_not_trusted(tmp_path, level):
    DiskCache(folder := tmp_path / "above/cache/kind").put("key", b"code")
    (tmp_path / "link").symlink_to(folder.parent)
    assert DiskCache(tmp_path / "link/kind").get("key").tobytes() == b"code"
    (tmp_path / level).chmod(0o777)
    with pytest.warns(UserWarning, match=f"{level}: other users can write"):
        assert DiskCache(tmp_path / "link/kind").get("key") is None


def test_an_entry_that_others_can_write_to_is_not_trusted_nor_ever_made(tmp_path):
    umask = os.umask(0)
    try:
        (cache := DiskCache(folder := tmp_path / "above/cache/kind")).put("key", b"code")
        assert cache.get("key").tobytes() == b"code"
        next(folder.iterdir()).chmod(0o666)
        assert cache.get("key") is None
        cache.put("key", b"code")
        assert cache.get("key").tobytes() == b"code"
    finally:
        os.umask(umask)


def test_the_cache_is_bounded_and_deletes_only_its_own_files(tmp_path):
    cache = DiskCache(tmp_path, limit_bytes=200_000)
    (users := tmp_path / "model.onnx").touch()
    (draft := tmp_path / ".nnweave-0123abcd").touch()
    for number in range(100):
        cache.put(str(number), bytes(10_000))
    assert 100_000 < sum(entry.stat().st_size for entry in tmp_path.iterdir()) <= 200_000
    assert (users.exists(), draft.exists()) == (True, False)
