from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from nnweave import cache
from nnweave.cache import DiskCache
from nnweave.compiler import aligned_bytes
from nnweave_cpu.isa import ISAS, Target
from nnweave_cpu.platform.processor import host_target
from nnweave_cpu.runtime import library as library_module
from nnweave_cpu.runtime.codegen import compile_object
from nnweave_cpu.runtime.entries import write_entries
from tests.support.native_kernels import SOURCES, X, Y, executable, execute, load_library, step


def compiles(folder, target=None):
    """Whether loading a kernel wrote it anew. It must work either way."""
    written = []
    sources = {"add": lambda: written.append(True) or SOURCES["add"]()}
    library = load_library(target or host_target(), sources, folder)
    runnable = executable(library, [step("add", X, Y, 5, 3)], (3,))
    assert execute(runnable, np.arange(3)).tolist() == [5, 6, 7]
    return bool(written)


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_cached_kernel_is_not_written_again(tmp_path):
    assert [compiles(tmp_path / "new" / "é x") for _ in range(2)] == [True, False]
    assert [compiles(None) for _ in range(2)] == [True, True]


def test_another_target_or_source_has_its_own_entries(tmp_path, monkeypatch):
    host = host_target()
    assert compiles(tmp_path)
    assert compiles(tmp_path, replace(host, isa=replace(host.isa, name="other")))
    assert compiles(tmp_path, replace(host, features=frozenset()))
    monkeypatch.setattr(library_module, "source_fingerprint", lambda *_: "another release")
    assert compiles(tmp_path)


def test_a_damaged_entry_is_a_miss(tmp_path):
    disk, payload = DiskCache(tmp_path), bytes(range(200))
    disk.put("key", payload)
    (path,) = entries(tmp_path)
    good = path.read_bytes()
    flipped = [good[:i] + bytes([good[i] ^ 1 << i % 8]) + good[i + 1 :] for i in range(len(good))]
    for damaged in (*flipped, *(good[:i] for i in range(len(good))), good + b"\0"):
        path.write_bytes(damaged)
        assert disk.get("key") is None
    path.write_bytes(good)
    assert bytes(disk.get("key")) == payload


def test_a_damaged_kernel_is_compiled_again_and_replaced(tmp_path):
    compiles(tmp_path)
    for path in entries(tmp_path):
        path.write_bytes(path.read_bytes()[:-40])
    assert [compiles(tmp_path) for _ in range(2)] == [True, False]


def test_an_entry_under_another_name_is_a_miss(tmp_path):
    disk = DiskCache(tmp_path)
    disk.put("a", b"first")
    disk.put("b", b"second")
    one, other = entries(tmp_path)
    other.write_bytes(one.read_bytes())
    assert (disk.get("a") is None) != (disk.get("b") is None)


@pytest.mark.parametrize("level", ["", "cpu"])
def test_a_folder_that_others_can_write_to_is_not_used(tmp_path, level):
    compiles(tmp_path / "cpu")
    (tmp_path / level).chmod(0o777)
    with pytest.warns(UserWarning, match="other users can write"):
        assert compiles(tmp_path / "cpu")


def test_a_folder_that_cannot_be_made_or_a_full_disk_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert compiles(tmp_path / "file" / "cpu")

    def disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(cache, "write_atomically", disk_full)
    assert [compiles(tmp_path) for _ in range(2)] == [True, True]


def test_threads_may_load_at_once(tmp_path):
    with ThreadPoolExecutor(6) as threads:
        assert any(list(threads.map(compiles, [tmp_path] * 24)))
    assert not compiles(tmp_path)


@pytest.mark.parametrize(
    ("triple", "magic"),
    [("aarch64-unknown-linux-gnu", b"\x7fELF"), ("arm64-apple-darwin", b"\xcf\xfa\xed\xfe")],
)
def test_the_runtime_compiles_for_other_systems(triple, magic):
    target = Target(triple, "generic", ISAS["neon"].features, ISAS["neon"])
    assert compile_object(target, write_entries(target)).startswith(magic)


@pytest.mark.parametrize("size", [0, 1, 1000, (3 << 20) + 1])
def test_aligned_bytes(size):
    memory = aligned_bytes(size)
    assert memory.shape == (size,) and memory.flags.writeable and not memory.any()
    assert not size or memory.ctypes.data % 64 == 0
