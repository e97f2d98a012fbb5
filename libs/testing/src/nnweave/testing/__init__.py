"""The conformance kit for backends, and the seeded graphs that it is made of. It needs pytest."""

from nnweave.testing.comparison import assert_same, tolerance_of
from nnweave.testing.conformance import BackendConformance
from nnweave.testing.draft import Element, Sample
from nnweave.testing.interpreter import interpret
from nnweave.testing.recipes import RECIPES
from nnweave.testing.rig import Rig
from nnweave.testing.samples import operator_sample, operator_samples, random_graph

__all__ = [
    "RECIPES",
    "BackendConformance",
    "Element",
    "Rig",
    "Sample",
    "assert_same",
    "interpret",
    "operator_sample",
    "operator_samples",
    "random_graph",
    "tolerance_of",
]
