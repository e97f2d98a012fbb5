"""The cache's trust rules, file locks, and files that are open while they are replaced."""

import ctypes
import os
import pickle
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnweave
from nnweave import compose
from nnweave.cache import DiskCache
from nnweave.files import write_atomically
from nnweave.platform.cgroups import cpu_quotas
from nnweave_builtin.observers.minmax_file import locked
from tests.core.fuzz import DIGITS, IMAGES
from tests.support.mocks import Model

ALL_BYTES = bytes(range(256))
"""Among them the line ends and the Ctrl-Z that text mode changes."""


def open_to_everyone(path):
    if sys.platform != "win32":
        return path.chmod(0o777)
    security, descriptor, dacl_part = ctypes.windll.advapi32, ctypes.c_void_p(), 4
    parse = security.ConvertStringSecurityDescriptorToSecurityDescriptorW
    assert parse("D:P(A;;FA;;;WD)", 1, ctypes.byref(descriptor), None)
    assert security.SetFileSecurityW(str(path), dacl_part, descriptor)
    return None


@pytest.mark.parametrize("level", ["above", "above/cache", "above/cache/kind"])
def test_a_cache_that_others_can_write_to_is_not_read(tmp_path, level):
    DiskCache(folder := tmp_path / "above/cache/kind").put("key", ALL_BYTES)
    assert DiskCache(folder).get("key").tobytes() == ALL_BYTES
    open_to_everyone(tmp_path / level)
    with pytest.warns(UserWarning, match="other users can write"):
        assert DiskCache(folder).get("key") is None


def test_an_entry_that_others_can_write_to_is_made_again(tmp_path):
    (cache := DiskCache(tmp_path / "cache")).put("key", b"code")
    open_to_everyone(next((tmp_path / "cache").iterdir()))
    assert cache.get("key") is None
    cache.put("key", b"code")
    assert cache.get("key").tobytes() == b"code"


def test_a_model_and_its_cache_may_have_any_letters_in_their_paths(tmp_path):
    (folder := tmp_path / "модели 模型 é").mkdir()
    path = shutil.copy(DIGITS, folder)
    cold = nnweave.load(path, cache_dir=folder / "cache").run(IMAGES)
    warm = nnweave.load(path, cache_dir=folder / "cache", progress=pytest.fail).run(IMAGES)
    np.testing.assert_array_equal(warm["digit"], cold["digit"])


def test_a_file_is_replaced_while_a_reader_has_it_for_a_moment(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    closing = threading.Timer(0.05, path.open("rb").close)
    closing.start()
    write_atomically(path, ALL_BYTES)
    closing.join()
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [ALL_BYTES]


@pytest.mark.skipif(sys.platform != "win32", reason="other systems replace open files")
def test_a_file_that_stays_open_is_kept_and_named(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with path.open("rb"), pytest.raises(PermissionError, match=r"open in a program.*file"):
        write_atomically(path, b"new")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_writers_of_a_locked_file_take_turns_and_do_not_stop_readers(tmp_path):
    def append(_):
        with locked(tmp_path / "file") as descriptor:
            size = len((tmp_path / "file").read_bytes())
            os.lseek(descriptor, size, os.SEEK_SET)
            os.write(descriptor, ALL_BYTES[size : size + 1])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append, ALL_BYTES))
    assert (tmp_path / "file").read_bytes() == ALL_BYTES


def test_whoever_holds_the_lock_may_remove_the_file(tmp_path):
    with locked(path := tmp_path / "file"):
        path.unlink()
    assert not path.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="cgroups are Linux's")
@pytest.mark.parametrize(
    ("membership", "mount", "quotas"),
    [
        ("0::/a/b", "/ {} rw - cgroup2 none rw", {"a/cpu.max": "250000 100000"}),
        ("4:cpu,cpuacct:/a/b", "/ {} rw - cgroup cgroup rw,cpu,cpuacct", {"a": 250_000}),
        ("4:cpu:/host/a/b", "/host {} rw master:1 - cgroup cgroup rw,cpu", {"a/b": 300_000}),
        ("4:cpu:/elsewhere", "/host {} rw - cgroup cgroup rw,cpu", {".": 300_000}),
    ],
    ids=["version 2", "version 1", "inside a container", "outside the mount"],
)
def test_the_quota_of_any_enclosing_cgroup_counts(tmp_path, membership, mount, quotas):
    (tmp_path / "cgroup").write_text(f"9:cpuset:/other\n{membership}\n")
    (tmp_path / "mountinfo").write_text(f"36 35 0:30 {mount.format(tmp_path)}\n")
    (tmp_path / "a/b").mkdir(parents=True)
    for level in (".", "a", "a/b"):
        (tmp_path / level / "cpu.max").write_text(quotas.get(f"{level}/cpu.max", "max 100000"))
        (tmp_path / level / "cpu.cfs_quota_us").write_text(f"{quotas.get(level, -1)}\n")
        (tmp_path / level / "cpu.cfs_period_us").write_text("100000\n")
    assert list(cpu_quotas(tmp_path)) == [3]


def test_a_large_model_outlasts_its_file_and_its_cache(tmp_path, monkeypatch):
    def save(seed):
        weights = np.random.default_rng(seed).random((2048, 1024), np.float32)
        model = Model(lambda b, x: compose.fully_connected(b, x, b.constant(weights)), x=(1, 1024))
        runtime.save(runtime.import_graph(model), path)
        return weights[:, 0]

    def first_column(session):
        (y,) = session.run(np.eye(1, 1024, dtype=np.float32)).values()
        return y[0]

    monkeypatch.setattr("nnweave.weights.MAP_ABOVE_BYTES", 0)
    runtime, path, cache = nnweave.Runtime(), tmp_path / "m.tflite", tmp_path / "cache"
    old = save(0)
    sessions = [nnweave.load(path, cache_dir=cache) for _ in ("cold", "warm")]
    assert [file.stat().st_size >> 20 for file in (cache / "weights").iterdir()] == [8]
    new = save(1)
    shutil.rmtree(cache, ignore_errors=True)  # Windows may keep the mapped file
    np.testing.assert_array_equal(first_column(nnweave.load(path, cache_dir=cache)), new)
    for session in (*sessions, pickle.loads(pickle.dumps(sessions[1]))):
        np.testing.assert_array_equal(first_column(session), old)
