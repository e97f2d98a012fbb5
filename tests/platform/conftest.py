"""The quick tests that run on each system and Python. They need no peer and no other program."""

import subprocess
import sys

import pytest

from tests.support.corpus import REPOSITORY


@pytest.fixture
def python():
    """Runs Python in the checkout, and gives the finished process."""

    def run(*arguments, **options):
        command = [sys.executable, *map(str, arguments)]
        defaults = {"cwd": REPOSITORY, "stdin": subprocess.DEVNULL, "timeout": 120}
        return subprocess.run(command, capture_output=True, **defaults | options)

    return run
