"""The cache, temporary files and outputs on a disk that is truly full.

Each test runs again in a process with a tmpfs of its own, which no other process sees.
"""

import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import nnweave
from nnweave_cli.main import main
from tests.core.fuzz import DIGITS
from tests.onnx.models import Const, assert_same, noise, peer, single
from tests.support.corpus import REPOSITORY

SAMPLES = DIGITS.with_name("held_out.npz")
WRITERS = {
    "out.npz": ["run", DIGITS, "-o"],
    "out.csv": ["run", DIGITS, "-o"],
    "out.onnx": ["convert", DIGITS, "-o"],
    "out.tflite": ["quantize", DIGITS, SAMPLES, "-o"],
    "out.html": ["profile", DIGITS, "--html"],
    "minmax.bin": ["calibrate", DIGITS, SAMPLES, "-o"],
    "code": ["export", DIGITS, "-o"],
    "shipped": ["compile", DIGITS, "--cache-dir"],
}


def on_a_small_disk(action, size, folder):
    (disk := folder / "disk").mkdir()
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount += ['mount -t tmpfs -o "size=$1,mode=700" none "$2" && shift 2 && exec "$@"']
    mount += ["sh", size, disk]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], check=False).returncode:
        pytest.skip("this process may not mount a tmpfs of its own")
    code = "import pathlib, sys, tests.stress.test_full_disk as tests; "
    code += f"tests.{action.__name__}(pathlib.Path(sys.argv[1]))"
    places = dict.fromkeys(("TMPDIR", "NNWEAVE_CACHE_DIR"), str(disk))
    command = [*mount, sys.executable, "-W", "error::RuntimeWarning", "-c", code, disk]
    subprocess.run(command, cwd=REPOSITORY, env=os.environ | places, check=True, timeout=600)


def leave_free(disk, room):
    (filler := disk / "filler").unlink(missing_ok=True)
    filler.write_bytes(bytes(max(shutil.disk_usage(disk).free - room, 0)))


def assert_no_drafts(disk):
    assert not [path for path in disk.rglob(".nnweave-*") if path.stat().st_size]


def load_with_ever_more_room(disk):
    """The model is large enough for a private copy, and for weights in a file of their own."""
    rng = np.random.default_rng(0)
    model, feeds = single("MatMul", noise(rng, 2, 1024), Const(noise(rng, 1024, 2304) / 32))
    onnx.save(model, path := disk.with_name("model.onnx"))
    expected = peer(model, feeds)
    for room in (0, 4 << 10, 64 << 10, 4 << 20, 10 << 20, 19 << 20, 0):
        leave_free(disk, room)
        for _ in ("cold", "as warm as it could get"):
            assert_same(list(nnweave.load(path).run(feeds).values()), expected)
        assert_no_drafts(disk)
    nnweave.load(path, progress=lambda _: pytest.fail("a full disk's cache must still be read"))


def write_with_no_room(disk):
    for name, command in WRITERS.items():
        target = disk / name
        if replaces := target.suffix not in ("", ".bin"):  # `calibrate` sets an old file aside
            leave_free(disk, 4096)
            target.write_bytes(b"old")
        leave_free(disk, 0)
        result = CliRunner().invoke(main, [*map(str, command), str(target)], catch_exceptions=False)
        assert result.exit_code == 1, result.output
        assert "No space left" in result.stderr and name in result.stderr, result.stderr
        assert not replaces or target.read_bytes() == b"old", name
        assert_no_drafts(disk)


def test_a_load_needs_no_room(tmp_path):
    on_a_small_disk(load_with_ever_more_room, "40m", tmp_path)


@pytest.mark.slow
def test_commands_name_the_cause_and_keep_the_old_file(tmp_path):
    on_a_small_disk(write_with_no_room, "1m", tmp_path)
