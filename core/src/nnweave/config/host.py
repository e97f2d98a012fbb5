"""Defaults that depend on the machine."""

import math
import os
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def default_cache_dir() -> Path:
    if chosen := os.environ.get("NNWEAVE_CACHE_DIR"):
        return absolute(chosen)
    return absolute(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "nnweave"


def absolute(path: str | Path) -> Path:
    """Unlike `Path.expanduser`, it does not raise for a user who has no home."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111


def usable_cores(cgroups: Path = _CGROUPS, membership: Path = Path("/proc/self/cgroup")) -> int:
    """What the affinity mask and the cgroup quotas allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    own = [word.removeprefix("0::/") for word in _words(membership) if word.startswith("0::/")]
    groups = [group for name in own or [""] for group in (Path(name), *Path(name).parents)]
    quotas = [_words(cgroups / group / "cpu.max") for group in groups]
    quotas.append([w for n in ("quota", "period") for w in _words(cgroups / f"cpu/cpu.cfs_{n}_us")])
    allowed = [math.ceil(int(q[0]) / int(q[1])) for q in quotas if len(q) == 2 and q[0].isdigit()]
    return max(1, min([cores or 1, *allowed]))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
