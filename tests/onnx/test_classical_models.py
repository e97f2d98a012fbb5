"""The operators of `ai.onnx.ml`, with seeded attributes, against ONNX Runtime."""

import itertools
import operator as op
import pickle
import zlib
from functools import partial

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array

from nnweave.errors import ExecutionError, InputError, ModelError
from tests.onnx.models import TOLERANCE, assert_same, ints, load, noise, ours, parse, peer, single

CPU = {"backends": ["cpu", "builtin"]}
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
TESTS = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]
PROBIT_TOLERANCE = 5e-3
"""ONNX Runtime approximates the inverse of erf, to 2e-3 of its value."""


def ml(kind, *operands, version=3, **options):
    model, feeds = single(kind, *operands, domain="ai.onnx.ml", **options)
    model.opset_import.add(domain="ai.onnx.ml", version=version)
    return model, feeds


def agree(kind, *operands, **options):
    model = ml(kind, *operands, **options)
    tolerance = PROBIT_TOLERANCE if options.get("post_transform") == "PROBIT" else TOLERANCE
    assert_same(ours(*model), want := peer(*model), tolerance)
    if not zlib.crc32(model[0].SerializeToString()) % 4:  # compiling them all would take long
        assert_same(ours(*model, **CPU), want, tolerance)


def labels(rng, count, numbers="classlabels_ints"):
    if rng.integers(2):
        return {"classlabels_strings": list("edcba"[:count])}
    return {numbers: [7, 3, 9, 4, 5][:count]}


def samples(rng, dtype=np.float32):
    """Whole numbers, so that many equal a threshold, and some are missing."""
    x = rng.integers(-2, 3, (40, 3)).astype(dtype)
    if x.dtype.kind == "f":
        x[rng.random(x.shape) < 0.1] = np.nan
    return x


def forest(rng, prefix, targets, low=-1.0, trees=4):
    """Full trees of depth 2, whose sum for each of `targets` lies between `low` and 1."""
    count = 7 * trees
    votes = list(itertools.product(range(trees), range(3, 7), targets))
    return {
        "nodes_treeids": np.repeat(range(trees), 7).tolist(),
        "nodes_nodeids": [*range(7)] * trees,
        "nodes_modes": [
            "LEAF" if i % 7 > 2 else f"BRANCH_{rng.choice(TESTS)}" for i in range(count)
        ],
        "nodes_featureids": rng.integers(0, 3, count).tolist(),
        "nodes_values": rng.integers(-1, 2, count).astype(float).tolist(),
        "nodes_truenodeids": [1, 3, 5, 0, 0, 0, 0] * trees,
        "nodes_falsenodeids": [2, 4, 6, 0, 0, 0, 0] * trees,
        "nodes_missing_value_tracks_true": rng.integers(0, 2, count).tolist(),
        "nodes_hitrates": [1.0] * count,
        f"{prefix}_treeids": [tree for tree, _, _ in votes],
        f"{prefix}_nodeids": [leaf for _, leaf, _ in votes],
        f"{prefix}_ids": [target for _, _, target in votes],
        f"{prefix}_weights": (rng.uniform(low, 1, len(votes)) / trees).tolist(),
    }


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("low", "transform"), [(0, "NONE"), (-1, "NONE"), (-1, "LOGISTIC")])
def test_binary_trees_have_one_score(low, transform, seed):
    """As forests are exported, and as boosted trees are, with and without their link."""
    rng = np.random.default_rng(seed)
    attributes = forest(rng, "class", [int(seed == 2)], low) | labels(rng, 2, "classlabels_int64s")
    attributes |= {"base_values": [0.05] if seed % 2 else None, "post_transform": transform}
    agree("TreeEnsembleClassifier", samples(rng), outputs=2, **attributes)


def test_binary_trees_with_positive_margins_still_get_their_link():
    """ONNX Runtime takes weights that happen to be positive for probabilities."""
    rng = np.random.default_rng(0)
    attributes = forest(rng, "class", [0], low=0) | {"classlabels_int64s": [0, 1], "outputs": 2}
    x = samples(rng)
    _, raw = peer(*ml("TreeEnsembleClassifier", x, **attributes))
    label, scores = ours(*ml("TreeEnsembleClassifier", x, post_transform="LOGISTIC", **attributes))
    assert label.all()
    assert_same([scores[:, 1], scores.sum(1)], [1 / (1 + np.exp(-raw[:, 1])), np.ones(len(x), "f")])


def test_binary_trees_with_two_scores_take_the_greater():
    """ONNX Runtime looks only at the second's sign, and gives 0 or 1 in place of the label."""
    rng = np.random.default_rng(0)
    attributes = forest(rng, "class", [0, 1]) | {"classlabels_int64s": [7, 3]}
    model = ml("TreeEnsembleClassifier", samples(rng), outputs=2, **attributes)
    scores = peer(*model)[1]
    assert_same(ours(*model), [np.int64([7, 3])[scores.argmax(1)], scores])


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_trees_of_many_classes(transform, dtype):
    rng = np.random.default_rng([len(transform), len(dtype)])
    low = 0 if transform == "PROBIT" else -1
    attributes = forest(rng, "class", [0, 1, 3], low) | labels(rng, 4, "classlabels_int64s")
    if transform == "PROBIT" or rng.integers(2):
        attributes["base_values"] = [0.01, 0.02, 0.03, 0.04]
    x = samples(rng, dtype)
    agree("TreeEnsembleClassifier", x, outputs=2, post_transform=transform, **attributes)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize(("targets", "transform"), [(1, "NONE"), *((3, t) for t in TRANSFORMS)])
def test_regression_trees(targets, transform, aggregate):
    rng = np.random.default_rng([targets, len(transform), ord(aggregate[1])])
    attributes = forest(rng, "target", range(targets), 0 if transform == "PROBIT" else -1)
    attributes |= {"aggregate_function": aggregate, "post_transform": transform}
    attributes["base_values"] = [0.01] * targets if rng.integers(2) else None
    agree("TreeEnsembleRegressor", samples(rng), n_targets=targets, **attributes)


def test_a_lone_score_is_transformed_too():
    """ONNX Runtime skips `post_transform` for it."""
    rng = np.random.default_rng(0)
    trees = forest(rng, "target", [0]) | {"n_targets": 1}
    line, x = {"coefficients": [1.0, 2.0, -1.0]}, noise(rng, 9, 3)
    machine = line | {"rho": [0.5], "n_supports": 0, "kernel_params": [0.0] * 3}
    for kind, options in (("TreeEnsemble", trees), ("Linear", line), ("SVM", machine)):
        (raw,) = peer(*ml(f"{kind}Regressor", x, **options))
        got = ours(*ml(f"{kind}Regressor", x, post_transform="LOGISTIC", **options))
        assert_same(got, [1 / (1 + np.exp(-raw))])


def test_thresholds_in_tensors_keep_their_digits():
    rng = np.random.default_rng(0)
    attributes = forest(rng, "target", [0]) | {"base_values": [0.5]}
    for name in ("nodes_values", "target_weights", "base_values", "nodes_hitrates"):
        attributes[f"{name}_as_tensor"] = from_array(np.array(attributes.pop(name)) - 1e-12)
    agree("TreeEnsembleRegressor", samples(rng, np.float64), n_targets=1, **attributes)


def newer_forest(rng, dtype):
    """Four trees of three branches each, whose nodes are listed from the last to the first."""
    modes = rng.integers(0, 7, 12).astype(np.uint8)
    sets = [[*rng.choice(np.arange(-2, 3), 2, replace=False), np.nan] for _ in modes[modes == 6]]
    lists = {"nodes_featureids": rng.integers(0, 3, 12), "leaf_targetids": rng.integers(0, 2, 16)}
    lists |= {"nodes_missing_value_tracks_true": rng.integers(0, 2, 12) * (modes != 6)}
    lists |= dict.fromkeys(("nodes_trueleafs", "nodes_falseleafs"), np.array([1, 1, 0] * 4))
    for offset, side in enumerate(("true", "false")):
        children = [[4 * t + offset, 4 * t + 2 + offset, 3 * t + offset] for t in range(4)]
        lists[f"nodes_{side}nodeids"] = np.ravel(children)
    tensors = {"nodes_splits": rng.integers(-1, 2, 12), "leaf_weights": rng.uniform(0.01, 0.2, 16)}
    tensors |= {"membership_values": np.ravel(sets)} if sets else {}
    attributes = {name: from_array(array.astype(dtype)) for name, array in tensors.items()}
    attributes |= {name: array.tolist() for name, array in lists.items()}
    return attributes | {"nodes_modes": from_array(modes), "tree_roots": [2, 5, 8, 11]}


@pytest.mark.parametrize("aggregate", range(4))
@pytest.mark.parametrize("transform", [0, 3])
def test_the_newer_tree_ensemble(transform, aggregate):
    rng, dtype = np.random.default_rng([transform, aggregate]), "fd"[aggregate % 2]
    attributes = newer_forest(rng, dtype) | {"n_targets": 2, "version": 5}
    attributes |= {"aggregate_function": aggregate, "post_transform": transform}
    agree("TreeEnsemble", samples(rng, dtype), **attributes)


def test_the_newer_tree_ensemble_numbers_its_transforms_as_the_standard_does():
    """ONNX Runtime has these two the other way round."""
    rng = np.random.default_rng(0)
    x, attributes = samples(rng), newer_forest(rng, "f") | {"n_targets": 2, "version": 5}
    powers = np.exp(peer(*ml("TreeEnsemble", x, **attributes))[0])
    for code, want in ((1, powers / powers.sum(1, keepdims=True)), (2, powers / (1 + powers))):
        assert_same(ours(*ml("TreeEnsemble", x, post_transform=code, **attributes)), [want])


def test_a_cycle_in_the_newer_tree_ensemble_is_refused_at_load():
    rng = np.random.default_rng(0)
    attributes = newer_forest(rng, "f") | {"n_targets": 2, "version": 5}
    attributes["nodes_truenodeids"][2] = 2
    with pytest.raises(ModelError, match="node 2 leads back to itself"):
        load(ml("TreeEnsemble", samples(rng), **attributes)[0])


def stumps(tests, thresholds, missing):
    """A tree of one branch for each test, which votes 1 for a target of its own if that passes."""
    count = len(tests)
    return {
        "nodes_treeids": np.repeat(range(count), 3).tolist(),
        "nodes_nodeids": [0, 1, 2] * count,
        "nodes_modes": [mode for test in tests for mode in (f"BRANCH_{test}", "LEAF", "LEAF")],
        "nodes_featureids": [0] * 3 * count,
        "nodes_values_as_tensor": from_array(np.repeat(thresholds, 3)),
        "nodes_truenodeids": [1, 0, 0] * count,
        "nodes_falsenodeids": [2, 0, 0] * count,
        "nodes_missing_value_tracks_true": np.repeat(missing, 3).tolist(),
        "target_treeids": [*range(count)],
        "target_nodeids": [1] * count,
        "target_ids": [*range(count)],
        "target_weights": [1.0] * count,
        "n_targets": count,
    }


@pytest.mark.parametrize("backend", ["builtin", "cpu"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_test_is_exact_at_the_edges(dtype, backend):
    """Also where the threshold lies between two numbers of the input's type, or beyond them all."""
    sizes = [0, 5e-324, 1e-45, 0.1, np.float32(0.1), 1, np.finfo("f").max, 1e300, np.inf, np.nan]
    edges = np.array([*sizes, *np.negative(sizes)])
    with np.errstate(over="ignore"):
        x = edges.astype(dtype)
        x = np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)])[:, None]
    tests, thresholds, missing = zip(*itertools.product(TESTS, edges, (0, 1)), strict=True)
    compare = dict(zip(TESTS, (op.le, op.lt, op.ge, op.gt, op.eq, op.ne), strict=True))
    want = np.hstack([compare[t](x, edge) for t, edge in zip(tests, thresholds, strict=True)])
    model = ml("TreeEnsembleRegressor", x, **stumps(tests, thresholds, missing))
    (got,) = ours(*model, backends=[backend])
    np.testing.assert_array_equal(got, want | (np.isnan(x) & np.array(missing, bool)))


def test_a_row_scores_the_same_in_any_batch():
    rng = np.random.default_rng(0)
    attributes = forest(rng, "target", [0, 1], trees=21) | {"n_targets": 2}
    x = np.vstack([samples(rng) for _ in range(8)])
    model, feeds = ml("TreeEnsembleRegressor", x, symbolic=True, **attributes)
    session = load(model, backends=["cpu"])
    assert_same([whole := session.run(x)["y0"]], peer(model, feeds))
    for rows in (0, 1, 7, 8, 9, 129):
        np.testing.assert_array_equal(session.run(x[:rows])["y0"], whole[:rows])


def test_a_tree_may_be_a_long_chain_over_few_of_many_features():
    depth = 3000
    count = 2 * depth + 1
    leaves = [*range(1, count, 2), count - 1]
    attributes = {
        "nodes_treeids": [0] * count,
        "nodes_nodeids": [*range(count)],
        "nodes_modes": ["BRANCH_LT", "LEAF"] * depth + ["LEAF"],
        "nodes_featureids": [70] * count,
        "nodes_values": np.arange(count, dtype=float).tolist(),
        "nodes_truenodeids": [*range(1, count + 1)],
        "nodes_falsenodeids": [*range(2, count + 2)],
        "target_treeids": [0] * len(leaves),
        "target_nodeids": leaves,
        "target_ids": [0] * len(leaves),
        "target_weights": np.negative(leaves, dtype=float).tolist(),
    }
    x = np.random.default_rng(0).uniform(-10, 1.1 * count, (19, 80)).astype("f")
    model = ml("TreeEnsembleRegressor", x, n_targets=1, **attributes)
    assert_same(ours(*model, backends=["cpu"]), peer(*model))


@pytest.mark.parametrize(
    ("name", "entry", "cause"),
    [
        ("nodes_truenodeids", 0, "node 0 of tree 0 leads back to itself"),
        ("nodes_falsenodeids", 7, "tree 0 has no node 7"),
        ("nodes_falsenodeids", 2**32 + 1, "tree 0 has no node 4294967297"),
        ("nodes_nodeids", 1, "two nodes of a tree have the same id"),
        ("nodes_featureids", 3, "the feature 3, but there are 3"),
        ("nodes_featureids", -1, "the feature -1"),
        ("nodes_modes", "BRANCH_MEMBER", "nodes_modes must be"),
        ("nodes_treeids", None, "nodes_treeids must have 28 entries"),
        ("target_ids", 1, "the target 1, but there are 1"),
        ("target_treeids", 9, "tree 9 has no node 3"),
    ],
)
def test_damaged_trees_are_refused_at_load(name, entry, cause):
    rng = np.random.default_rng(0)
    attributes = forest(rng, "target", [0]) | {"n_targets": 1}
    attributes[name][:1] = [] if entry is None else [entry]
    with pytest.raises(ModelError, match=f"TreeEnsembleRegressor.*{cause}"):
        load(ml("TreeEnsembleRegressor", samples(rng), **attributes)[0])


def affine(rng, count, transform):
    """With inputs from 0 to 2, a probit's scores lie between 0 and 1."""
    low, high = (0.01, 0.12) if transform == "PROBIT" else (-1, 1)
    numbers = rng.uniform(low, high, 4 * count).tolist()
    return {
        "coefficients": numbers[count:],
        "intercepts": numbers[:count],
        "post_transform": transform,
    }


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize(
    ("count", "transform"), [(1, "NONE"), *itertools.product([2, 4], TRANSFORMS)]
)
def test_linear_classifiers(count, transform, dtype):
    rng = np.random.default_rng([count, len(transform), len(dtype)])
    attributes = affine(rng, count, transform) | labels(rng, max(count, 2))
    x = rng.uniform(0, 2, (20, 3)).astype(dtype)
    agree("LinearClassifier", x, outputs=2, multi_class=count % 2, **attributes)


@pytest.mark.parametrize("shape", [(20, 3), (3,)])
@pytest.mark.parametrize(("count", "transform"), [(1, "NONE"), *((3, t) for t in TRANSFORMS)])
def test_linear_regressors(count, transform, shape):
    rng = np.random.default_rng([count, len(transform)])
    attributes = affine(rng, count, transform) | ({"intercepts": None} if len(shape) == 1 else {})
    agree("LinearRegressor", rng.uniform(0, 2, shape).astype("f"), targets=count, **attributes)


def machine(rng, kernel, **sizes):
    attributes = {name: (noise(rng, size) / 2).tolist() for name, size in sizes.items()}
    return attributes | {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0]}


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("form", ["margins", "chances", "linear"])
@pytest.mark.parametrize("count", [2, 3, 5])
def test_support_vector_classifiers(count, form, kernel):
    rng, pairs = np.random.default_rng([count, len(kernel)]), count * (count - 1) // 2
    if form == "linear":
        count += 1  # of two such scores, ONNX Runtime takes the second if either is positive
        attributes = machine(rng, kernel, coefficients=3 * min(count, 5), rho=1)
    else:
        each = rng.integers(1, 4, count).tolist()
        sizes = {"support_vectors": 3 * sum(each), "coefficients": (count - 1) * sum(each)}
        sizes |= {"prob_a": pairs, "prob_b": pairs} if form == "chances" else {}
        attributes = machine(rng, kernel, rho=pairs, **sizes) | {"vectors_per_class": each}
    if count > 2:
        attributes["post_transform"] = rng.choice(TRANSFORMS[:4])
    agree("SVMClassifier", noise(rng, 9, 3), outputs=2, **attributes, **labels(rng, count))


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID", None])
@pytest.mark.parametrize("one_class", [0, 1])
def test_support_vector_regressors(one_class, kernel):
    rng = np.random.default_rng(one_class)
    attributes = machine(rng, "RBF", coefficients=3, rho=1)
    if kernel:
        attributes = machine(rng, kernel, coefficients=4, support_vectors=12, rho=1)
    attributes |= {"n_supports": 4 if kernel else 0, "one_class": one_class}
    agree("SVMRegressor", noise(rng, 9, 3), **attributes)


def test_a_gaussian_kernel_keeps_its_digits_where_vectors_lie_far_apart():
    rng = np.random.default_rng(0)
    vectors = 1000 * noise(rng, 4, 3)
    attributes = machine(rng, "RBF", coefficients=4, rho=1) | {"n_supports": 4}
    x = vectors + noise(rng, 4, 3)
    model = ml("SVMRegressor", x, support_vectors=vectors.ravel().tolist(), **attributes)
    assert_same(ours(*model, **CPU), peer(*model))


def test_a_gaussian_kernel_is_zero_infinitely_far_away():
    rng = np.random.default_rng(0)
    attributes = machine(rng, "RBF", coefficients=4, support_vectors=12, rho=1) | {"n_supports": 4}
    x = np.float32([[np.inf, 0, 1], [1, -np.inf, np.inf], [3e38, -3e38, 3e38], [np.nan, 0, 0]])
    agree("SVMRegressor", x, **attributes)


NUMBERS = np.float32([[1.5, -2, 0], [np.nan, 3, 2], [0, 0, 0]])
WHOLE, WORDS = (
    np.int64([[1, -2, 0], [5, 3, 2]]),
    np.array([["a", "é", ""], ["b", "a", "z"]], object),
)
FINITE = np.nan_to_num(NUMBERS)
KEYS = {"keys_strings": ["a", "é"], "keys_int64s": [0, 3], "keys_floats": [1.5, np.nan]}
VALUES = {"values_strings": ["x", ""], "values_int64s": [4, 0], "values_floats": [0.5, 0.0]}
DEFAULTS = {"default_string": "?", "default_int64": 9, "default_float": 2.5}
SHORTS = {
    "values_tensor": from_array(np.int16([4, 5])),
    "default_tensor": from_array(np.int16([6])),
}
FEATURES = [
    *(
        ("Scaler", [x], {"offset": [0.5, 1.0, 2.0][:count], "scale": [0.3, 2.0, -1.0][:count]})
        for x in (NUMBERS, WHOLE, NUMBERS[0], NUMBERS.astype(float))
        for count in (1, 3)
    ),
    *(
        ("Normalizer", [abs(x) if norm == "MAX" else x], {"norm": norm})
        for x in (FINITE, WHOLE, FINITE[0], FINITE.astype(float))
        for norm in ("MAX", "L1", "L2")
    ),
    *(
        ("Imputer", [x], {"imputed_value_floats": values, "replaced_value_float": replaced})
        for x in (NUMBERS, NUMBERS[1])
        for values, replaced in (([7.0], np.nan), ([7.0, 8, 9], np.nan), ([7.0, 8, 9], 0.0))
    ),
    ("Imputer", [WHOLE], {"imputed_value_int64s": [7, 8, 9], "replaced_value_int64": 3}),
    *(("Binarizer", [FINITE], {"threshold": threshold}) for threshold in (None, 1.5)),
    *(("OneHotEncoder", [x], {"cats_int64s": [3, 1, -2]}) for x in (WHOLE, FINITE, WHOLE[None])),
    ("OneHotEncoder", [WORDS[0]], {"cats_strings": ["", "é", "a"], "zeros": 0}),
    *(
        ("LabelEncoder", [x], {keys: KEYS[keys], values: VALUES[values], "version": 4, **defaults})
        for x, keys in zip((WORDS, WHOLE, NUMBERS), KEYS, strict=True)
        for values in VALUES
        for defaults in ({}, DEFAULTS)
    ),
    ("LabelEncoder", [WHOLE], {"keys_int64s": [0, 3], "values_strings": ["x", "y"], "version": 2}),
    ("LabelEncoder", [WORDS], {"keys_strings": ["a", "b"], **SHORTS, "version": 4}),
    ("LabelEncoder", [WORDS], {"classes_strings": ["b", "a"], "default_int64": 9, "version": 1}),
    ("LabelEncoder", [WHOLE], {"classes_strings": ["b", "a"], "default_string": "?", "version": 1}),
    *(("CategoryMapper", [x], {"cats_strings": ["a"], "cats_int64s": [3]}) for x in (WORDS, WHOLE)),
    *(
        ("ArrayFeatureExtractor", [x, picks], {})
        for x in (FINITE, FINITE[0], WORDS, WHOLE[None])
        for picks in (ints(2, 0), np.int64([[1], [2]]))
    ),
    *(
        ("FeatureVectorizer", [x, x], {"inputdimensions": [2, 4]})
        for x in (FINITE, WHOLE, FINITE[0], WHOLE[None])
    ),
]


@pytest.mark.parametrize(
    ("kind", "operands", "options"), FEATURES, ids=[row[0] for row in FEATURES]
)
def test_features_are_right_and_have_a_rank(kind, operands, options):
    model, feeds = ml(kind, *operands, symbolic=True, **options)
    model.graph.node.append(onnx.helper.make_node("Shape", ["y0"], ["shape"]))
    model.graph.output.add(name="shape")
    assert_same(ours(model, feeds), peer(model, feeds))


def test_an_unknown_category_fails_the_run_if_asked():
    with pytest.raises(ExecutionError, match="'é' is none of its categories"):
        ours(*ml("OneHotEncoder", WORDS, cats_strings=["a"], zeros=0))
    with pytest.raises(ExecutionError, match=r"OneHotEncoder.*out of range"):
        ours(*ml("OneHotEncoder", WHOLE, cats_int64s=[1, 2], zeros=0), **CPU)


def test_a_missing_number_is_no_category_even_after_a_cast():
    """As in scikit-learn. What ONNX Runtime casts NaN to depends on the processor."""
    model = parse("""g (float[3] x) => (float[3, 2] y) {
        whole = Cast<to = 7>(x)
        y = ai.onnx.ml.OneHotEncoder<cats_int64s = [0, 1]>(whole)
    }""")
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    (y,) = ours(model, {"x": np.float32([np.nan, 0.5, 1])})
    assert y.tolist() == [[0, 0], [1, 0], [0, 1]]


@pytest.mark.parametrize("count", [1, 2, 7, 300])
def test_a_number_finds_its_key_among_any_count(count):
    rng = np.random.default_rng(count)
    keys = 2**60 + rng.permutation(2 * count)[:count]
    options = {"keys_int64s": keys.tolist(), "values_floats": noise(rng, count).tolist()}
    agree("LabelEncoder", 2**60 + np.arange(-1, 2 * count + 1), version=4, **options)


def test_a_dictionary_is_one_row():
    model = parse("""g (map(string, float) x) => (float[1, 3] y) {
        y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["b", "c", "a"]>(x)
    }""")
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    feeds = {"x": {"a": 1.5, "b": 2.0, "unknown": 3.0}}
    assert_same(ours(model, feeds), peer(model, feeds))


def test_a_classifier_as_scikit_learn_exports_it():
    model = parse("""g (float[n, 2] x) => (string[n] label, seq(map(string, float)) chances) {
        label, scores = ai.onnx.ml.LinearClassifier<
            coefficients = [1.0, 2.0, -1.0, 0.5], intercepts = [0.0, 1.0],
            classlabels_strings = ["a", "b"], post_transform = "SOFTMAX"
        >(x)
        chances = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b"]>(scores)
    }""")
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    session = load(model, **CPU)
    runs = [session.run, partial(session.run, timeout=60), pickle.loads(pickle.dumps(session.run))]
    for rows, run in itertools.product((1, 9, 1), runs):
        feeds = {"x": noise(np.random.default_rng(rows), rows, 2)}
        (labels, chances), want = run(feeds).values(), peer(model, feeds)
        assert_same([labels], want[:1])
        assert chances == [pytest.approx(row, abs=1e-6) for row in want[1]]  # float32 probabilities
    assert session.run([[3.0, 4.0]])["label"].tolist() == ["a"]
    with pytest.raises(InputError):
        session.run(np.zeros((1, 3), np.float32))
