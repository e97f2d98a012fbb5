"""Results that Python must finish, such as names for a classifier's numbers."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from nnweave.ir import Array

Run: TypeAlias = Callable[..., dict[str, Any]]
Presenter: TypeAlias = Callable[[Array], Sequence[Array]]
"""The function of an `ops.Custom` that `presents`."""


class PresentedRun:
    """Stands in for `Session.run`, where `compute` gives all that the presenters need.

    `compute` gives nothing for arguments that it cannot take. Each of the `outputs` has its name,
    the name of its source among those results, and its presenter if it has one.
    """

    def __init__(
        self, compute: Run, outputs: Sequence[tuple[str, str, Presenter | None]], fallback: Run
    ) -> None:
        self._compute, self._outputs, self._fallback = compute, outputs, fallback

    def __call__(self, *inputs: Any, **options: Any) -> dict[str, Any]:
        if options or not (computed := self._compute(*inputs)):
            return self._fallback(*inputs, **options)
        outputs = {}
        for name, source, present in self._outputs:
            y = present(computed[source])[0] if present else computed[source]
            outputs[name] = y[()] if present and not y.ndim else y
        return outputs

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the fallback, since `compute` is machine code."""
        return next, (iter([self._fallback]),)
