"""Defaults that depend on the machine."""

import math
import os
from collections.abc import Iterator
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
    return max(1, min([cores or 1, *_quotas(cgroups, membership)]))


def _quotas(cgroups: Path, membership: Path) -> Iterator[int]:
    """In cores, from each enclosing cgroup of version 2 and from version 1."""
    own = (word.removeprefix("0::/") for word in _words(membership) if word.startswith("0::/"))
    group = Path(next(own, ""))
    limits = [_words(cgroups / level / "cpu.max") for level in (group, *group.parents)]
    version_1 = cgroups / "cpu"
    limits.append(_words(version_1 / "cpu.cfs_quota_us") + _words(version_1 / "cpu.cfs_period_us"))
    for limit in limits:
        match limit:
            case [quota, period] if quota.isdigit():  # "max" and "-1" mean none
                yield math.ceil(int(quota) / int(period))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
