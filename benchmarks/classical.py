"""Exports of scikit-learn, XGBoost and LightGBM, against ONNX Runtime on 1 row and on 1,000.

python -m benchmarks.classical FOLDER [WORD...]

Models that FOLDER lacks are trained first, which needs skl2onnx, onnxmltools, xgboost and lightgbm.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import onnxruntime

import nnweave
from benchmarks.timing import best_rounds, conditions, markdown_table

FEATURES, ROWS = 30, (1, 1000)
TOLERANCE = 2e-4
"""Of the largest score: float32 sums over thousands of support vectors, in another order."""


def samples(seed, rows):
    """Features of unlike scales. The last is a category."""
    x = np.random.default_rng(seed).standard_normal((rows, FEATURES)) * np.linspace(1, 3, FEATURES)
    x[:, -1] = np.floor(abs(x[:, -1]))
    return x.astype(np.float32)


def export(folder):
    import lightgbm
    import onnxmltools
    import skl2onnx
    import xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType
    from sklearn import ensemble, impute, linear_model, preprocessing, svm, tree
    from sklearn.pipeline import make_pipeline

    x = samples(0, 3000)
    value = np.sin(x[:, 0]) * x[:, 1] + x[:, 2:12].sum(1) / 4 + x[:, -1] % 2
    binary, several = (value > 0.5).astype(int), np.digitize(value, [-1, 0, 1, 2])
    names = np.array(list("abcde"))[several]
    scaler, quiet = preprocessing.StandardScaler, {"verbose": -1, "n_jobs": 1}
    polynomial = preprocessing.PolynomialFeatures(), linear_model.Ridge()
    models = {
        "decision-tree": (tree.DecisionTreeClassifier(), several),
        "random-forest": (ensemble.RandomForestClassifier(), several),
        "random-forest-zipmap": (ensemble.RandomForestClassifier(), names),
        "random-forest-regressor": (ensemble.RandomForestRegressor(max_features=5), value),
        "gradient-boosting": (ensemble.GradientBoostingClassifier(max_features=5), binary),
        "xgboost-binary": (xgboost.XGBClassifier(n_jobs=1), binary),
        "xgboost-classes": (xgboost.XGBClassifier(n_jobs=1), several),
        "xgboost-regressor": (xgboost.XGBRegressor(n_jobs=1), value),
        "lightgbm-binary": (lightgbm.LGBMClassifier(**quiet), binary),
        "lightgbm-zipmap": (lightgbm.LGBMClassifier(**quiet), several),
        "lightgbm-categories": (lightgbm.LGBMRegressor(**quiet), value),
        "logistic": (make_pipeline(scaler(), linear_model.LogisticRegression()), several),
        "logistic-zipmap": (linear_model.LogisticRegression(), binary),
        "imputer-ridge": (make_pipeline(impute.SimpleImputer(), linear_model.Ridge()), value),
        "polynomial-ridge": (make_pipeline(scaler(), *polynomial), value),
        "svc": (svm.SVC(), binary),
        "svc-probabilities": (svm.SVC(probability=True), several),
        "svr": (svm.SVR(), value),
    }
    folder.mkdir(parents=True, exist_ok=True)
    inputs = [("x", FloatTensorType([None, FEATURES]))]
    for name, (model, y) in models.items():
        model.fit(x, y, **({"categorical_feature": [FEATURES - 1]} if "categories" in name else {}))
        zipmap = {"zipmap": "zipmap" in name}
        if name.startswith("xgboost"):
            proto = onnxmltools.convert_xgboost(model, initial_types=inputs)
        elif name.startswith("lightgbm"):
            proto = onnxmltools.convert_lightgbm(model, initial_types=inputs, **zipmap)
        else:
            options = {id(model): zipmap} if hasattr(model, "classes_") else None
            proto = skl2onnx.to_onnx(model, x[:1], options=options, target_opset=18)
        (folder / f"{name}.onnx").write_bytes(proto.SerializeToString())


def check(ours, theirs):
    for got, want in zip(ours, theirs, strict=True):
        if isinstance(want, list):
            assert [row.keys() for row in got] == [row.keys() for row in want]
            got, want = (np.array([[r[key] for key in want[0]] for r in y]) for y in (got, want))
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=0, atol=TOLERANCE * max(abs(want).max(), 1))
        else:
            np.testing.assert_array_equal(got, want)


def race(path, threads, rounds):
    """Our seconds and the peer's: for a first load, and for a run on each number of rows."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    start = time.perf_counter()
    session = nnweave.load(path, threads=threads, cache=False)
    loaded = time.perf_counter()
    peer = onnxruntime.InferenceSession(path, options)
    figures = [(loaded - start, time.perf_counter() - loaded)]
    runs = {"ours": lambda feeds: session.run(feeds), "peer": lambda feeds: peer.run(None, feeds)}
    for rows in ROWS:
        # Enough different rows that no branch predictor learns the way through the trees.
        feeds = [{session.inputs[0].name: samples(n + 1, rows)} for n in range(2 + 200 // rows)]
        check(runs["ours"](feeds[0]).values(), runs["peer"](feeds[0]))
        figures.append(tuple(best_rounds(runs, feeds, rounds).values()))
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs="*", help="only models whose name holds one of these")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5, help="the best round counts")
    arguments = parser.parse_args()
    if not any(arguments.folder.glob("*.onnx")):
        export(arguments.folder)
    rows, ratios = [], []
    for path in sorted(arguments.folder.glob("*.onnx")):
        if any(word in path.stem for word in arguments.words or [""]):
            load, *runs = race(path, arguments.threads, arguments.rounds)
            ratios.append([peer / ours for ours, peer in runs])
            cells = [f"{ours * 1e6:,.1f} | {peer / ours:.2f}" for ours, peer in runs]
            rows.append([path.stem, *cells, *(f"{seconds * 1e3:,.0f}" for seconds in load)])
    means = [f" | {statistics.geometric_mean(column):.2f}" for column in zip(*ratios, strict=True)]
    header = ["Model", "1 row, µs", "Speed-up", "1,000 rows, µs", "Speed-up", "Load, ms", "Peer's"]
    print(markdown_table(header, [*rows, ["Geometric mean", *means, "", ""]]))
    print(conditions(arguments.threads, ["nnweave", "onnxruntime"]))


if __name__ == "__main__":
    main()
