"""Hatchling's build backend, adapted so that no installer looks for our names on an index.

An installer that resolves the source is told where each member is. A file that is built for
keeping must work without the source, so it names each member by version: see `members.py`.
"""

import os
import tempfile
import zipfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hatchling.build
from hatchling.build import *  # noqa: F403 (every other hook is hatchling's own)

Settings = dict[str, Any] | None
_for_keeping = patch.dict(os.environ, BUILDING_NNWEAVE_FOR_KEEPING="1")

build_sdist = _for_keeping(hatchling.build.build_sdist)
build_wheel = _for_keeping(hatchling.build.build_wheel)


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings = None
) -> str:
    """Hatchling hides this hook from pip, which would then resolve the wheel's version pins."""
    with tempfile.TemporaryDirectory() as scratch:
        name = hatchling.build.build_wheel(scratch, config_settings)
        with zipfile.ZipFile(Path(scratch, name)) as wheel:  # it holds only metadata
            wheel.extractall(metadata_directory)
            return wheel.namelist()[0].partition("/")[0]
