"""Tree ensembles. All three operators describe a `_Forest`, which walks all its trees at once."""

from collections.abc import Callable, Sequence
from dataclasses import field
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np

from nnweave.ir import Array
from nnweave.lazy import dataclass
from nnweave_onnx.fallback.kernels.scores import (
    TRANSFORMS,
    Floats,
    Integers,
    Kernel,
    as_rows,
    both_classes,
    class_labels,
)

# In the order of `TreeEnsemble`'s codes.
_MODES = (*(f"BRANCH_{test}" for test in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")), "LEAF")
_COMPARISONS = (np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal)
_MEMBER, _LEAF = 6, 7
_AGGREGATES: dict[str, tuple[np.ufunc, float]] = {
    "AVERAGE": (np.add, 0),
    "SUM": (np.add, 0),
    "MIN": (np.minimum, np.inf),
    "MAX": (np.maximum, -np.inf),
}

_VOTES_AT_ONCE = 1 << 20
"""Bounds the temporary memory of a large batch."""


@dataclass(frozen=True)
class _Forest:
    """Nodes are numbered across all trees. A leaf casts votes, each a weight for one target."""

    roots: Array
    modes: Array
    features: Array
    thresholds: Array
    takes_missing: Array
    """Whether NaN passes a node's test."""
    children: Array
    """`[2, nodes]`: where a failed test leads, and where a passed one does."""
    vote_leaves: Array
    """In ascending order."""
    vote_targets: Array
    vote_weights: Array
    target_count: int
    members: dict[int, Array] = field(default_factory=dict)

    def check(self, describe: Callable[[int], str]) -> None:
        """The time allowed would end an endless walk too, but in a large forest after hours."""
        branches = np.flatnonzero(self.modes != _LEAF)
        if any(np.any(ids < 0) for ids in (self.features[branches], self.children, self.roots)):
            raise ValueError("a feature or node has a negative number")
        if not np.all((self.vote_targets >= 0) & (self.vote_targets < self.target_count)):
            raise ValueError(f"a leaf names none of the {self.target_count} targets")
        leads_to = zip(branches.tolist(), self.children.T[branches].tolist(), strict=True)
        try:
            TopologicalSorter(dict(leads_to)).prepare()
        except CycleError as error:
            raise ValueError(f"{describe(error.args[1][0])} leads back to itself") from None

    def scores(self, x: Array, aggregate: str) -> tuple[Array, Array]:
        """Each row's score for each target, and whether any leaf voted for it."""
        combine, neutral = _AGGREGATES[aggregate]
        scores = np.full(len(x) * self.target_count, neutral, x.dtype)
        voted = np.zeros(scores.shape, bool)
        step = max(_VOTES_AT_ONCE // max(len(self.roots) * self.target_count, 1), 1)
        for start in range(0, len(x), step):
            rows = np.repeat(np.arange(start, min(start + step, len(x))), len(self.roots))
            leaves = self._walk(x, rows)
            first = np.searchsorted(self.vote_leaves, leaves)
            counts = np.searchsorted(self.vote_leaves, leaves, "right") - first
            votes = np.repeat(first - counts.cumsum() + counts, counts) + np.arange(counts.sum())
            cells = np.repeat(rows, counts) * self.target_count + self.vote_targets[votes]
            combine.at(scores, cells, self.vote_weights[votes].astype(x.dtype))
            voted[cells] = True
        scores[~voted] = 0
        if aggregate == "AVERAGE":
            scores /= len(self.roots)
        return scores.reshape(-1, self.target_count), voted.reshape(-1, self.target_count)

    def _walk(self, x: Array, rows: Array) -> Array:
        """The leaf at which each walk ends. `rows` has each row once for each tree."""
        nodes = np.resize(self.roots, len(rows))
        walking = np.arange(len(rows))
        while (walking := walking[self.modes[nodes[walking]] != _LEAF]).size:
            here = nodes[walking]
            passes = self._passes(here, x[rows[walking], self.features[here]])
            nodes[walking] = self.children[passes.astype(int), here]
        return nodes

    def _passes(self, nodes: Array, values: Array) -> Array:
        passes: Array = np.isnan(values) & self.takes_missing[nodes]
        modes, thresholds = self.modes[nodes], self.thresholds[nodes]
        for mode in np.flatnonzero(np.bincount(modes)[:_MEMBER]):
            passes |= (modes == mode) & _COMPARISONS[mode](values, thresholds)
        for node in np.unique(nodes[modes == _MEMBER]):
            here = nodes == node
            passes[here] |= np.isin(values[here], self.members[node])
        return passes


def _numbers(attributes: dict[str, Any], name: str) -> Array:
    """A list of float32, or the tensor that may take its place."""
    exact = attributes.get(f"{name}_as_tensor")
    return np.array(attributes.get(name, ()), np.float32) if exact is None else exact


def _by_ids(attributes: dict[str, Any], prefix: str, target_count: int) -> _Forest:
    """The forest of the two older operators, which name a node by its tree and its id there."""
    trees = attributes["nodes_treeids"]
    names = list(zip(trees, attributes["nodes_nodeids"], strict=True))
    numbers = {name: number for number, name in enumerate(names)}
    modes = np.array([_MODES.index(mode) for mode in attributes["nodes_modes"]], int)
    if _MEMBER in modes:
        raise ValueError("only TreeEnsemble has the mode BRANCH_MEMBER")
    children = [
        [
            0 if mode == _LEAF else numbers[tree, child]
            for tree, child, mode in zip(trees, attributes[side], modes.tolist(), strict=True)
        ]
        for side in ("nodes_falsenodeids", "nodes_truenodeids")
    ]
    voters = zip(attributes[f"{prefix}_treeids"], attributes[f"{prefix}_nodeids"], strict=True)
    leaves = np.array([numbers.get(name, -1) for name in voters], int)
    order = np.argsort(leaves, kind="stable")
    forest = _Forest(
        roots=np.sort(np.unique(trees, return_index=True)[1]),
        modes=modes,
        features=np.array(attributes["nodes_featureids"], int),
        thresholds=_numbers(attributes, "nodes_values"),
        takes_missing=_flags(attributes.get("nodes_missing_value_tracks_true", ()), len(modes)),
        children=np.array(children, int),
        vote_leaves=leaves[order],
        vote_targets=np.array(attributes[f"{prefix}_ids"], int)[order],
        vote_weights=_numbers(attributes, f"{prefix}_weights")[order],
        target_count=target_count,
    )
    forest.check(lambda number: "node {1} of tree {0}".format(*names[number]))
    return forest


def _flags(given: Integers, count: int) -> Array:
    return np.pad(np.array(given, bool), (0, count - len(given)))


def _base_values(attributes: dict[str, Any], count: int) -> Array:
    base = _numbers(attributes, "base_values")
    if len(base) not in (0, count):
        raise ValueError(f"its leaves give {count} scores, but it has {len(base)} base_values")
    return base if len(base) else np.zeros(count, np.float32)


def regressor(
    n_targets: int, aggregate_function: str = "SUM", post_transform: str = "NONE", **nodes: Any
) -> Kernel:
    forest, transform = _by_ids(nodes, "target", n_targets), TRANSFORMS[post_transform]
    base = _base_values(nodes, n_targets)
    return lambda x: [transform(forest.scores(as_rows(x), aggregate_function)[0] + base)]


def classifier(
    classlabels_int64s: Integers = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **nodes: Any,
) -> Kernel:
    labels = class_labels(classlabels_int64s, classlabels_strings)
    forest, transform = _by_ids(nodes, "class", len(labels)), TRANSFORMS[post_transform]
    has_base = len(_numbers(nodes, "base_values")) > 0
    columns = np.unique(forest.vote_targets)
    is_binary = len(labels) == 2 and len(columns) == 1
    base = _base_values(nodes, 1 if is_binary else len(labels))
    # A forest's leaves hold shares of a probability. Boosted trees' hold margins, of either sign.
    is_chance = post_transform in ("NONE", "PROBIT") and bool(np.all(forest.vote_weights >= 0))

    def binary(x: Array) -> list[Array]:
        """The one score is the second class's. Exporters name the first, to have both filled in."""
        score = forest.scores(as_rows(x), "SUM")[0][:, columns] + base
        winners = score[:, 0] > (0.5 if is_chance else 0)
        both = np.pad(score, [(0, 0), (1, 0)]) if columns[0] else both_classes(score, is_chance)
        return [labels[winners.astype(int)], transform(both)]

    def general(x: Array) -> list[Array]:
        sums, voted = forest.scores(as_rows(x), "SUM")
        winners = np.where(voted | has_base, sums + base, -np.inf).argmax(1)
        return [labels[winners], transform(sums + base)]

    return binary if is_binary else general


def ensemble(
    n_targets: int,
    tree_roots: Integers,
    leaf_targetids: Integers,
    leaf_weights: Array,
    aggregate_function: int = 1,
    post_transform: int = 0,
    membership_values: Floats = (),
    **nodes: Any,
) -> Kernel:
    """It lists branches and leaves apart; here the leaves are numbered after the branches."""
    branches, leaves = len(nodes["nodes_modes"]), len(leaf_weights)
    children = [
        np.add(nodes[f"nodes_{side}nodeids"], np.multiply(nodes[f"nodes_{side}leafs"], branches))
        for side in ("false", "true")
    ]
    *sets, _ = np.split(membership_values, np.flatnonzero(np.isnan(membership_values)) + 1)
    testers = np.flatnonzero(nodes["nodes_modes"] == _MEMBER).tolist()
    forest = _Forest(
        roots=np.array(tree_roots, int),
        modes=np.concatenate([nodes["nodes_modes"], np.full(leaves, _LEAF)]),
        features=np.array(nodes["nodes_featureids"], int),
        thresholds=nodes["nodes_splits"],
        takes_missing=_flags(nodes.get("nodes_missing_value_tracks_true", ()), branches),
        children=np.array(children, int),
        vote_leaves=branches + np.arange(leaves),
        vote_targets=np.array(leaf_targetids, int),
        vote_weights=leaf_weights,
        target_count=n_targets,
        members=dict(zip(testers, sets, strict=True)),
    )
    forest.check("node {}".format)
    aggregate = dict(enumerate(_AGGREGATES))[aggregate_function]
    transform = dict(enumerate(TRANSFORMS.values()))[post_transform]
    return lambda x: [transform(forest.scores(as_rows(x), aggregate)[0]).astype(x.dtype)]
