"""Tree ensembles. Each of the three operators gives `_Branches` and `_Votes` in its own way."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from nnweave import compose, ops
from nnweave.errors import ModelError
from nnweave.ir import Array, DType, Value, float32, float64, int64, require
from nnweave_onnx.context import Converter, NodeContext, Results
from nnweave_onnx.operators.classical import scores

_T = TypeVar("_T")

# In the order of `TreeEnsemble`'s codes.
_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, _MEMBER, _LEAF = range(8)
_MODES = {f"BRANCH_{test}": n for n, test in enumerate(("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"))}
_AGGREGATES: dict[str, tuple[ops.Aggregate, np.ufunc, float]] = {
    "AVERAGE": ("sum", np.add, -0.0),
    "SUM": ("sum", np.add, -0.0),
    "MIN": ("min", np.minimum, np.inf),
    "MAX": ("max", np.maximum, -np.inf),
}


class _Branches(NamedTuple):
    """Numbered as in a `Forest`."""

    roots: Array
    modes: Array
    features: Array
    thresholds: Array
    takes_missing: Array
    """Whether NaN passes the test."""
    children: Array
    leaf_count: int
    describe: Callable[[int], str]
    sets: Sequence[Array] = ()
    """One for each test of membership."""


class _Votes(NamedTuple):
    """Each is one leaf's weight for one target."""

    leaves: Array
    targets: Array
    weights: Array


def _bounds(modes: Array, thresholds: Array, takes_missing: Array, dtype: DType) -> Array:
    """The numbers of `dtype` that pass each test, or for `LEQ`, `LT` and `NEQ` those that fail."""
    with np.errstate(all="ignore"):
        nearest = thresholds.astype(dtype)
        following = np.where(nearest == np.inf, np.nan, np.nextafter(nearest, np.inf))
    is_strict, is_inverted = (modes == _LEQ) | (modes == _GT), modes <= _LT
    suffices = np.where(is_strict, nearest > thresholds, nearest >= thresholds)
    low = np.where(suffices, nearest, following)
    low[is_inverted & np.isnan(thresholds)] = -np.inf
    high = np.where(takes_missing != is_inverted, np.nan, np.inf)
    points = np.where(nearest == thresholds, nearest, -np.inf)  # no number equals the others
    return np.stack([low, np.where(modes >= _EQ, points, high)], 1, dtype=dtype)


def _tests(branches: _Branches, dtype: DType) -> tuple[Array, Array, Array]:
    """Features, bounds and children. A test for several values becomes a chain of branches."""
    modes, missing = branches.modes, branches.takes_missing
    bounds = _bounds(modes, branches.thresholds, missing, dtype)
    is_inverted = (modes <= _LT) | (modes == _NEQ)
    children = np.where(is_inverted[:, None], branches.children[:, ::-1], branches.children)
    sets = dict(zip(np.flatnonzero(modes == _MEMBER).tolist(), branches.sets, strict=True))
    owners: list[int] = []
    values: list[float] = []
    links: list[tuple[int, int]] = []
    for n in sorted({*sets, *np.flatnonzero((modes == _EQ) & missing).tolist()}):
        if n in sets:
            bounds[n] = np.inf, -np.inf
        for value in [*sets.get(n, ()), *[np.nan][: int(missing[n])]]:
            links.append(tuple(children[n]))
            children[n, 0] = len(modes) + len(owners)
            owners.append(n)
            values.append(value)
    points = np.array(values, dtype)
    return (
        np.concatenate([branches.features, branches.features[owners]]),
        np.concatenate([bounds, np.stack([points, points], 1)]),
        np.concatenate([children, np.array(links, int64).reshape(-1, 2)]),
    )


def _scores(
    c: NodeContext, x: Value, branches: _Branches, votes: _Votes, count: int, aggregate: str
) -> Value:
    """In a sum, -0 marks the targets that no leaf voted for."""
    kind, combine, identity = _AGGREGATES[aggregate]
    x = scores.as_real(c, scores.as_rows(c, x))
    _require_below(votes.targets, count, "target")
    first, last = np.full(branches.leaf_count, count), np.full(branches.leaf_count, -1)
    np.minimum.at(first, votes.leaves, votes.targets)
    np.maximum.at(last, votes.leaves, votes.targets)
    width = int((last - first).max(initial=0)) + 1
    first = np.minimum(first, count - width)
    size = max(len(first) * width, count) * x.dtype.itemsize
    c.scope.limits.check("tensor_bytes", size, "its leaves")
    weights = np.full(len(first) * width, identity, x.dtype)
    with np.errstate(all="ignore"):
        cells = votes.leaves * width + votes.targets - first[votes.leaves]
        combine.at(weights, cells, votes.weights.astype(x.dtype) + 0)  # never -0
    features, bounds, children = _tests(branches, x.dtype)
    x, features = _used_columns(c, x, features)
    forest = ops.Forest(
        roots=branches.roots,
        features=features,
        bounds=bounds,
        children=children,
        weights=weights.reshape(-1, width),
        first_targets=first,
        targets=count,
        describe=branches.describe,
    )
    y = c.b.add(ops.TreeEnsemble(forest, kind), x)
    if kind != "sum":
        return c.where(c.apply(ops.Equal(), y, identity), 0, y)
    return c.div(y, len(branches.roots)) if aggregate == "AVERAGE" else y


def _used_columns(c: NodeContext, x: Value, features: Array) -> tuple[Value, Array]:
    """Trees over a large vocabulary read few of its words."""
    if isinstance(x.shape[1], int):
        _require_below(features, x.shape[1], "feature")
    used = np.unique(features)
    if not used.size or used[0] < 0 or used[-1] < 16 * len(used):
        return x, features
    return c.b.add(ops.Gather(1), x, c.b.constant(used)), np.searchsorted(used, features)


def _require_below(numbers: Array, count: int, subject: str) -> None:
    if (bad := numbers[(numbers < 0) | (numbers >= count)]).size:
        raise ModelError(f"it names the {subject} {bad[0]}, but there are {count}")


def _numbers(c: NodeContext, name: str) -> Array:
    """A list of float32, or the tensor that may take its place."""
    listed, exact = c.array(name, float32), c.tensor(f"{name}_as_tensor", None)
    return listed if exact is None else _real_vector(exact)


def _real_vector(tensor: Array) -> Array:
    require(tensor.dtype.kind == "f", f"its tensors must hold floats, not {tensor.dtype}")
    return tensor.ravel().astype(float64)


def _table(c: NodeContext, prefix: str, like: Array, *names: str) -> list[Array]:
    """Lists of integers with one entry for each of `like`."""
    columns = [c.array(f"{prefix}_{name}", int64) for name in names]
    for name, column in zip(names, columns, strict=True):
        complaint = f"{prefix}_{name} must have {len(like)} entries, but has {len(column)}"
        require(len(column) == len(like), complaint)
    return columns


def _takes_missing(c: NodeContext, count: int) -> Array:
    c.ignore("nodes_hitrates", "nodes_hitrates_as_tensor")
    flags = c.array("nodes_missing_value_tracks_true", int64)[:count] != 0
    return np.pad(flags, (0, count - len(flags)))


def _by_ids(c: NodeContext, prefix: str) -> tuple[_Branches, _Votes]:
    """The two older operators name a node by its tree and its id there."""
    thresholds = _numbers(c, "nodes_values")
    modes = c.codes("nodes_modes", _MODES | {"LEAF": _LEAF})
    require(len(modes) == len(thresholds) > 0, "each node needs a mode and a value")
    names = "treeids", "nodeids", "featureids", "falsenodeids", "truenodeids"
    trees, ids, features, *sides = _table(c, "nodes", modes, *names)
    is_branch = modes != _LEAF
    branches = np.flatnonzero(is_branch)
    numbers = np.where(is_branch, is_branch.cumsum() - 1, -(~is_branch).cumsum())
    order = np.argsort(keys := (trees << 32) + ids, kind="stable")
    keys = keys[order]
    require(np.all(keys[1:] != keys[:-1]), "two nodes of a tree have the same id")

    def numbered(in_trees: Array, wanted: Array) -> Array:
        found = order.take(np.searchsorted(keys, (in_trees << 32) + wanted), mode="clip")
        if (bad := np.flatnonzero((trees[found] != in_trees) | (ids[found] != wanted))).size:
            raise ModelError(f"tree {in_trees[bad[0]]} has no node {wanted[bad[0]]}")
        return np.asarray(numbers[found])

    weights = _numbers(c, f"{prefix}_weights")
    *voters, targets = _table(c, prefix, weights, "treeids", "nodeids", "ids")
    leaves = ~numbered(*voters)
    counts = leaves >= 0  # old exporters give branches weights too
    return _Branches(
        roots=numbers[np.sort(np.unique(trees, return_index=True)[1])],
        modes=modes[branches],
        features=features[branches],
        thresholds=thresholds[branches],
        takes_missing=_takes_missing(c, len(modes))[branches],
        children=np.stack([numbered(trees[branches], side[branches]) for side in sides], 1),
        leaf_count=len(modes) - len(branches),
        describe=lambda n: f"node {ids[branches[n]]} of tree {trees[branches[n]]}",
    ), _Votes(leaves[counts], targets[counts], weights[counts])


def _with_base(c: NodeContext, y: Value) -> Value:
    base, count = _numbers(c, "base_values"), y.shape[1]
    require(len(base) in (0, count), f"it has {count} scores, but {len(base)} base_values")
    return c.add(y, c.b.constant(base, y.dtype)) if len(base) else y


def regressor(c: NodeContext, x: Value) -> Value:
    aggregate = c.keyword("aggregate_function", "SUM", *_AGGREGATES)
    y = _scores(c, x, *_by_ids(c, "target"), c.integer("n_targets"), aggregate)
    return scores.transformed(c, _with_base(c, y))


def classifier(c: NodeContext, x: Value) -> Results:
    labels, (branches, votes) = scores.class_labels(c, "classlabels_int64s"), _by_ids(c, "class")
    if len(labels) == 2 and np.unique(votes.targets).tolist() in ([0], [1]):
        return _binary_classifier(c, x, labels, branches, votes)
    y = ranked = _with_base(c, sums := _scores(c, x, branches, votes, len(labels), "SUM"))
    if y is sums and votes.weights.min(initial=0) <= 0:  # a class without votes cannot win
        bits = c.b.add(ops.Reinterpret(np.dtype(f"i{y.dtype.itemsize}")), y)
        ranked = c.where(c.apply(ops.Equal(), bits, np.iinfo(bits.dtype).min), -np.inf, y)
    return scores.best_label(c, labels, ranked), scores.transformed(c, y)


def _binary_classifier(
    c: NodeContext, x: Value, labels: Array, branches: _Branches, votes: _Votes
) -> Results:
    """The one score is the second class's. Exporters name the first, to have both filled in."""
    lone = votes._replace(targets=np.zeros_like(votes.targets))
    score = _with_base(c, _scores(c, x, branches, lone, 1, "SUM"))
    # A forest's leaves hold shares of a probability. Boosted trees' hold margins, of either sign.
    is_chance = scores.may_be_chance(c) and bool(np.all(votes.weights >= 0))
    if votes.targets[0]:
        both = compose.pad_axis(c.b, score, 1, 1, 0)
    else:
        both = scores.both_classes(c, score, is_chance)
    label = scores.either_label(c, labels, score, 0.5 if is_chance else 0)
    return label, scores.transformed(c, both)


def _coded(c: NodeContext, name: str, options: Sequence[_T], default: int) -> _T:
    code = c.integer(name, default)
    require(0 <= code < len(options), f"{name} must be 0 to {len(options) - 1}, but is {code}")
    return options[code]


def ensemble(c: NodeContext, x: Value) -> Value:
    """It lists branches and leaves apart."""
    thresholds, weights = (
        _real_vector(c.tensor(name)) for name in ("nodes_splits", "leaf_weights")
    )
    modes = c.tensor("nodes_modes").ravel()
    require(modes.dtype.kind in "iu" and len(modes) == len(thresholds), "each node needs a mode")
    _require_below(modes, _LEAF, "mode")
    names = "featureids", "falsenodeids", "truenodeids", "falseleafs", "trueleafs"
    features, *sides = _table(c, "nodes", modes, *names)
    ids, is_leaf = np.stack(sides[:2], 1), np.stack(sides[2:], 1) != 0
    roots = c.array("tree_roots", int64)
    _require_below(np.concatenate([roots, ids[~is_leaf]]), len(modes), "node")
    _require_below(ids[is_leaf], len(weights), "leaf")
    members = _real_vector(c.tensor("membership_values", np.empty(0)))
    *sets, _ = np.split(members, np.flatnonzero(np.isnan(members)) + 1)
    require(len(sets) == np.sum(modes == _MEMBER), "each test of membership needs one set")
    branches = _Branches(
        *(roots, modes, features, thresholds, _takes_missing(c, len(modes))),
        children=np.where(is_leaf, ~ids, ids),
        leaf_count=len(weights),
        describe="node {}".format,
        sets=[values[:-1] for values in sets],
    )
    (targets,) = _table(c, "leaf", weights, "targetids")
    votes = _Votes(np.arange(len(weights)), targets, weights)
    aggregate = _coded(c, "aggregate_function", list(_AGGREGATES), 1)
    y = _scores(c, x, branches, votes, c.integer("n_targets"), aggregate)
    return _coded(c, "post_transform", list(scores.TRANSFORMS.values()), 0)(c, y)


OPERATORS: dict[str, Converter] = {
    "TreeEnsemble": ensemble,
    "TreeEnsembleClassifier": classifier,
    "TreeEnsembleRegressor": regressor,
}
