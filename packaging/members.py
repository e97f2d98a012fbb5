"""Makes the root distribution depend on every member of the workspace."""

import os
import re
import subprocess
import tomllib
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from hatchling.metadata.plugin.interface import MetadataHookInterface

PIPS_COPY = re.compile(r"/pip-[a-z-]+-\w{8}(/[^/]+)?$")
"""The folder into which pip clones or unpacks a URL, and which it then deletes."""


class Members(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        root = Path(self.root).resolve()
        patterns = _settings(root)["tool"]["uv"]["workspace"]["members"]
        files = (file for each in patterns for file in root.glob(f"{each}/pyproject.toml"))
        projects = {file.parent: _settings(file.parent)["project"] for file in sorted(files)}
        # pip may cache the wheel of its own copy, and later resolves that wheel by itself.
        from_pip = PIPS_COPY.search(root.as_posix())
        commit = _cloned_commit(root) if from_pip else None
        if commit:
            subfolders = (folder.relative_to(root).as_posix() for folder in projects)
            places = [f" @ {commit}#subdirectory={subfolder}" for subfolder in subfolders]
        elif from_pip or not os.environ.get("BUILDING_NNWEAVE_FOR_KEEPING"):
            places = [f" @ {folder.as_uri()}" for folder in projects]
        else:
            places = [f"=={project['version']}" for project in projects.values()]
        members = [p["name"] + place for p, place in zip(projects.values(), places, strict=True)]
        # To an old pip `nnweave-core[hub]` is another project, and it would look for the plain one.
        metadata["dependencies"] = members + projects[root / "core"]["optional-dependencies"]["hub"]


def _cloned_commit(root: Path) -> str | None:
    """An address of this clone's commit that outlives it, if metadata can hold one."""
    if not (root / ".git").exists():
        return None
    origin = urlsplit(_git(root, "config", "remote.origin.url"))
    has_secret = origin.username and origin.scheme != "ssh"
    if has_secret or (os.name == "nt" and not origin.netloc):
        return None
    origin = origin._replace(netloc=origin.netloc or "localhost")  # pip before 24.1 needs a host
    return f"git+{origin.geturl()}@{_git(root, 'rev-parse', 'HEAD')}"


def _git(root: Path, *arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=root, encoding="utf-8").strip()


def _settings(folder: Path) -> dict[str, Any]:
    return tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))
