"""Puts nnweave in the place of other runtimes' packages, for programs that are not to be edited."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

from nnweave.errors import ConfigError
from nnweave.session import Session

__all__ = ["announce"]

GROUP = "nnweave.stand_ins"
"""Its entry points are named for a package, and give the package that holds its stand-in."""
ANNOUNCE = "ANNOUNCE_NNWEAVE_STAND_INS"


def stand_in(*, quiet: bool = False) -> list[str]:
    """Make imports of other runtimes give nnweave, here and in child processes. Gives their names.

    Unless `quiet`, each model that is taken over is named on standard error.
    """
    from importlib.metadata import entry_points

    homes = {}
    for entry in entry_points(group=GROUP):
        spec = find_spec(entry.module)
        assert spec and spec.origin
        home = homes[entry.name] = Path(spec.origin).parent
        imported = sys.modules.get(entry.name)
        if imported and home not in Path(imported.__file__ or "").parents:
            raise ConfigError(
                f"{entry.name} is already imported, so whatever imported it would go on using it; "
                "call nnweave.stand_in() before all other imports, or use `nnweave exec`"
            )
    folders = list(dict.fromkeys(map(str, homes.values())))
    sys.path[:] = dict.fromkeys([*folders, *sys.path])
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([*folders, *inherited]))
    os.environ[ANNOUNCE] = "" if quiet else "1"
    return sorted(homes)


def announce(session: Session, runtime: str) -> None:
    """For a stand-in to call with each model that it loads."""
    if os.environ.get(ANNOUNCE) and sys.stderr:
        print(f"nnweave runs {session.name!r} in place of {runtime}", file=sys.stderr)
