"""Runs samples on one backend, compares them with the oracle and keeps the score."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from nnweave.graph_model import GraphModel
from nnweave.ir import Array, Composite, Operator
from nnweave.runtime import Runtime
from nnweave.session import Session
from nnweave.testing.allocator import CheckingAllocator
from nnweave.testing.comparison import assert_same, tolerance_of
from nnweave.testing.draft import Element, Sample
from nnweave.testing.interpreter import interpret


class Rig:
    """`options` are those of `Runtime.load`."""

    def __init__(
        self, backend: str, plugins: Iterable[object] = (), options: Mapping[str, Any] | None = None
    ) -> None:
        self.runtime = Runtime(plugins=plugins)
        self.id = backend
        self._options = {"backends": [backend], **(options or {})}
        self._tried: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._passed: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def load(self, sample: Sample, **options: Any) -> Session:
        return self.runtime.load(GraphModel(sample.graph), **self._options | options)

    def expected(self, sample: Sample, feed: Sequence[Array]) -> list[Array]:
        return interpret(sample.graph, feed, self.runtime.evaluate)

    def compare(self, sample: Sample, feed: Sequence[Array], found: Mapping[str, Array]) -> None:
        assert_same(found.values(), self.expected(sample, feed), tolerance_of(sample.graph))

    @property
    def keeping_islands(self) -> dict[str, Any]:
        """Options under which the backend gets all that it accepts, whatever the transfers cost."""
        reference = [name for name, b in self.runtime.backends.items() if b.capabilities.reference]
        return {
            "backends": [*dict.fromkeys([*self._options["backends"], *reference])],
            "strict": True,
        }

    def check(self, sample: Sample, **options: Any) -> str | None:
        """Run every feed on one session. Gives the backend's reason if it declined any node."""
        return self._check(sample, options)[0]

    def score(self, kind: type[Operator], element: Element, sample: Sample) -> str | None:
        """As `check`. The sample counts only if the backend itself ran this kind of operator, and
        not another that the core made of it, or nothing at all."""
        refusal, kinds = self._check(sample, {})
        self._tried[kind.__name__][str(element)] += 1
        self._passed[kind.__name__][str(element)] += refusal is None and kind.__name__ in kinds
        return refusal

    def _check(self, sample: Sample, options: dict[str, Any]) -> tuple[str | None, set[str]]:
        """Also gives the kinds of the operators that ran."""
        allocator = CheckingAllocator()
        options.setdefault("allocators", {"host": allocator})
        try:
            with self.load(sample, **options) as session:
                # The first feed comes again, to meet what the others have left in memory.
                originals = [*sample.feeds, sample.feeds[0]]
                feeds = [[array.copy() for array in feed] for feed in originals]
                # Comparing after the last run shows results that share memory with the session.
                results = [session.run(*feed) for feed in feeds]
                kinds = {kind for placed in session.explain().operators for kind in placed.kinds}
                refusal = self.refusal(session) or _decomposed(sample, kinds)
            expected = [self.expected(sample, feed) for feed in sample.feeds]
            for number, (original, feed) in enumerate(zip(originals, feeds, strict=True)):
                for before, after in zip(original, feed, strict=True):
                    np.testing.assert_array_equal(after, before, "the run changed an input")
                wanted = expected[number % len(expected)]
                assert_same(results[number].values(), wanted, tolerance_of(sample.graph))
            assert not allocator.overran, "the run wrote outside its working memory"
        except Exception as error:
            error.add_note(f"on {self.id}, in the sample {sample}")
            raise
        return refusal, kinds

    def refusal(self, session: Session) -> str | None:
        for operator in session.explain().operators:
            if set(operator.backends) - {self.id}:
                return operator.declined.get(self.id, f"{operator.origin} went elsewhere")
        return None

    def coverage(self) -> str:
        """For each operator, how many samples of each type the backend ran, and got right."""
        lines, declined = [], []
        for operator, tried in sorted(self._tried.items()):
            passed = +self._passed[operator]
            shares = ", ".join(f"{kind} {count}/{tried[kind]}" for kind, count in passed.items())
            if passed:
                lines.append(f"  {operator:<18} {shares}")
            else:
                declined.append(operator)
        heading = f"{self.id} runs {len(lines)} of {len(self._tried)} operators"
        return "\n".join([heading, *lines, f"  declined: {', '.join(declined) or 'none'}"])


def _decomposed(sample: Sample, placed: Container[str]) -> str | None:
    """Running a composite's decomposition does not count as accepting the composite."""
    for node in sample.graph.nodes:
        if isinstance(node.op, Composite) and node.op.kind not in placed:
            return f"takes {node.op.kind} only as its decomposition"
    return None
