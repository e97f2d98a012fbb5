"""The runs that a command line asks for: one, or one for each file of a folder."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nnweave.errors import Error, InputError
from nnweave.formats import TensorSpec
from nnweave_cli.console import note
from nnweave_cli.files.matching import split_argument
from nnweave_cli.files.outputs import OUTPUT_SUFFIXES
from nnweave_cli.files.reading import files_in, holds_input
from nnweave_cli.files.writing import Sources, check_suffix, check_target

PLACEHOLDER = "{name}"


@dataclass(frozen=True)
class Run:
    files: Sequence[str]
    """As on the command line: `[NAME=]FILE`."""
    target: Path | None
    member: Path | None = None
    """The folder's file that it is for."""

    def check_target(self, sources: Sources) -> None:
        """The folders of a member's target are made as they are needed."""
        if self.target and self.member and not self.target.parent.exists():
            check_suffix(self.target, OUTPUT_SUFFIXES)
        else:
            check_target(self.target, sources, OUTPUT_SUFFIXES)

    @contextmanager
    def naming(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if not self.member:
                raise
            raise type(error)(f"{self.member}: {error}") from error


def plan_runs(files: Sequence[str], specs: Sequence[TensorSpec], output: Path | None) -> list[Run]:
    arguments = [split_argument(file, specs) for file in files]
    places = [place for place, (_, path) in enumerate(arguments) if os.path.isdir(path)]  # noqa: PTH112
    if not places:
        return [Run(files, output)]
    place, *others = places
    name, folder = arguments[place]
    if others:
        raise InputError("only one input can be a folder; put each run's inputs in an .npz there")
    if output and PLACEHOLDER not in str(output):
        example = output.with_suffix("") / f"{PLACEHOLDER}{output.suffix}"
        raise InputError(f"{output}: each file of {folder} needs its own output, as in {example}")
    runs = []
    for member in _members(folder):
        stem = member.relative_to(folder).with_suffix("")
        # A dot in the name must not pass for the suffix that the pattern leaves out.
        pattern = output and str(output if output.suffix else output.with_suffix(".npz"))
        target = Path(pattern.replace(PLACEHOLDER, str(stem))) if pattern else None
        argument = f"{name}={member}" if name else str(member)
        runs.append(Run([*files[:place], argument, *files[place + 1 :]], target, member))
    ((target, count),) = Counter(run.target for run in runs).most_common(1)
    if target and count > 1:
        sharing = " and ".join(str(run.member) for run in runs if run.target == target)
        raise InputError(f"{target}: it would be the output of {sharing}; rename one")
    return runs


def _members(folder: Path) -> list[Path]:
    found = list(files_in(folder))
    visible = (path for path in found if path.is_file() and not path.name.startswith("."))
    members = list(filter(holds_input, visible))
    if not members:
        raise InputError(f"{folder} holds no array, image or audio")
    if skipped := len(found) - len(members):
        note(f"Skipped {skipped} file(s) that are hidden or no array, image or audio, in {folder}")
    return members
