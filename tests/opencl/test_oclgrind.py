"""Oclgrind interprets the kernels, and reports races and stray or misaligned accesses."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.corpus import REPOSITORY

LIBRARY = Path("/usr/lib/oclgrind/liboclgrind-rt-icd.so")

pytestmark = pytest.mark.skipif(not LIBRARY.exists(), reason="Oclgrind is not installed")

WITHOUT_BARRIERS = """
from nnweave_opencl.kernels.writer import Writer
Writer.barrier = lambda k: None
"""


def grind(folder, *arguments, prelude=""):
    """Run some tests with Oclgrind as the only driver. Gives their outcome and its reports."""
    (folder / "oclgrind.icd").write_text(str(LIBRARY), "utf-8")
    log = folder / "log"
    settings = {"OCL_ICD_VENDORS": folder, "OCLGRIND_LOG": log, "OCLGRIND_MAX_ERRORS": 5}
    settings |= {"OCLGRIND_DATA_RACES": 1, "OCLGRIND_UNIFORM_WRITES": 1, "OCLGRIND_NUM_THREADS": 1}
    program = f"{prelude}\nimport pytest\nraise SystemExit(pytest.main())"
    outcome = subprocess.run(
        [sys.executable, "-c", program, "-q", "-m", "", "-p", "no:cacheprovider", *arguments],
        env=os.environ | {name: str(value) for name, value in settings.items()},
        cwd=REPOSITORY,
        capture_output=True,
        encoding="utf-8",
    )
    return outcome, log.read_text("utf-8")


def test_every_kernel_is_right_and_clean(tmp_path):
    binaries = "tests/opencl/test_sessions.py::test_binaries_are_cached"
    outcome, reports = grind(tmp_path, "tests/opencl/test_kernels.py", binaries)
    assert reports == ""
    assert outcome.returncode == 0 and "skipped" not in outcome.stdout, outcome.stdout


def test_a_race_would_be_reported(tmp_path):
    tests = "tests/opencl/test_kernels.py::test_folds[33]"
    _, reports = grind(tmp_path, tests, prelude=WITHOUT_BARRIERS)
    assert "data race" in reports
