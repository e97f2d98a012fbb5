"""The limits that Linux's control groups put on this process's CPU time."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

_QUOTA_FILES = {"cgroup2": ("cpu.max",), "cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def cpu_quotas(process: Path = Path("/proc/self")) -> Iterator[int]:
    """In cores, from the process's group and each visible one above it, of either version."""
    groups = {}
    for line in _lines(process / "cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(group)
    for version, root, mount_point in _cpu_hierarchies(process):
        # A container may see only its own part of a hierarchy, under the host's name for it.
        own = groups.get(version, root)
        below = own.relative_to(root) if own.is_relative_to(root) else Path()
        for level in (below, *below.parents):
            files = (mount_point / level / name for name in _QUOTA_FILES[version])
            match [word for file in files for line in _lines(file) for word in line.split()]:
                case [quota, period] if quota.isdigit():  # "max" and "-1" mean none
                    yield math.ceil(int(quota) / int(period))


def _cpu_hierarchies(process: Path) -> Iterator[tuple[str, Path, Path]]:
    """Each mount's version, the group at its top, and its place. See proc_pid_mountinfo(5)."""
    for line in _lines(process / "mountinfo"):
        if " - cgroup" in line:
            _, _, _, root, mount_point, *_, version, _, options = line.split(" ")
            if version == "cgroup2" or (version == "cgroup" and "cpu" in options.split(",")):
                yield version, Path(root), Path(mount_point)


def _lines(path: Path) -> list[str]:
    try:
        return [os.fsdecode(line) for line in path.read_bytes().splitlines()]
    except OSError:
        return []
