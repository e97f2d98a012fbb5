"""All that differs between Linux, macOS and Windows in the core. Each offers the same names."""

# ruff: noqa: F403, F405
import sys

from nnweave.platform.darwin import sysctl

if sys.platform == "win32":
    from nnweave.platform.windows import *
else:
    from nnweave.platform.posix import *

__all__ = [
    "MAKE_PRIVATE",
    "MappedFile",
    "allowed_cpus",
    "is_private",
    "keeps_its_children",
    "lock_file",
    "may_stay_open",
    "open_plain_file",
    "open_shared",
    "read_at",
    "register_at_fork",
    "replace_file",
    "sysctl",
    "try_lock_file",
    "unlock_file",
    "usable_cores",
    "user_cache_dir",
]
