"""What a test class says of its backend, and what all the kit's tests need of that."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pytest
from numpy.typing import DTypeLike

from nnweave.ir import Operator
from nnweave.testing.draft import Element, Flavour, Sample
from nnweave.testing.recipes import RECIPES
from nnweave.testing.rig import Rig
from nnweave.testing.samples import long_graph, operator_sample


class BackendUnderTest:
    backend: ClassVar[str]
    """The backend's id."""
    must_accept: ClassVar[Mapping[type[Operator], Collection[DTypeLike]]]
    """Operators and types that it promises to run in their ordinary form. Types of 8 and 16 bits
    mean quantized tensors, for the operators that take those."""
    plugins: ClassVar[Sequence[object]] = ()
    """Plugins to register, for a backend that is not installed."""
    options: ClassVar[Mapping[str, Any]] = {}
    """More options for `Runtime.load`, such as `backend_options`."""
    operators: ClassVar[Collection[type[Operator]]] = tuple(RECIPES)
    dtypes: ClassVar[Collection[DTypeLike] | None] = None
    """With `operators`, narrows a run that would take too long."""
    rounds: ClassVar[int] = 1
    """How many samples of each flavour to draw for each operator and type."""
    networks: ClassVar[int] = 6
    """How many random networks to run for each type that `must_accept` names."""
    patience: ClassVar[float] = 120
    """The seconds after which a forked child counts as hung."""

    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls, request: pytest.FixtureRequest) -> Iterator[Rig]:
        rig = Rig(cls.backend, cls.plugins, cls.options)
        yield rig
        request.config.pluginmanager.register(_Summary(rig.coverage()))

    def _require(self, rig: Rig, capability: str) -> None:
        if not getattr(rig.runtime.backends[rig.id].capabilities, capability):
            pytest.skip(f"it does not claim {capability}")

    def _elements(self, kind: type[Operator]) -> list[Element]:
        """Those of the operator that `dtypes` allows."""
        wanted = self.dtypes
        elements = RECIPES[kind].elements
        return [e for e in elements if wanted is None or any(e.dtype == dtype for dtype in wanted)]

    def _promises(self) -> Iterator[tuple[type[Operator], Element]]:
        for kind, dtypes in self.must_accept.items():
            for dtype in dtypes:
                elements = [element for element in RECIPES[kind].elements if element.dtype == dtype]
                assert elements, f"the kit has no sample of {kind.__name__} in {np.dtype(dtype)}"
                yield kind, elements[0]

    def _promised(self, rig: Rig, flavour: Flavour = "plain", turns: int = 1) -> Iterator[Sample]:
        for kind, element in self._promises():
            for turn in range(turns):
                yield operator_sample(kind, element, rig.runtime.evaluate, flavour, turn)

    def _ordinary(self, rig: Rig) -> Sample:
        return next(self._promised(rig))

    def _network_dtypes(self) -> list[str]:
        promised = {element.dtype.name for _, element in self._promises()}
        return sorted(promised & {"float32", "int8", "uint8", "int16"})

    def _long(self, rig: Rig, length: int) -> Sample:
        """Of the operators that it promises in the first type that it names."""
        promises = list(self._promises())
        kinds = [kind for kind, element in promises if element == promises[0][1]]
        return long_graph(kinds, promises[0][1], rig.runtime.evaluate, length)


class _Summary:
    def __init__(self, text: str) -> None:
        self._text = text

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.write_line(self._text)
