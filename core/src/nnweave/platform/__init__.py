"""All that differs between Linux, macOS and Windows in the core. Each offers the same names."""

# ruff: noqa: F403
import sys

if sys.platform == "win32":
    from nnweave.platform.windows import *
else:
    from nnweave.platform.posix import *
