import shutil
from pathlib import Path

import numpy as np
import pytest

import nnweave
import nnweave_quantize as nq
from nnweave import ops
from tests.quantize.models import built, noise

MODEL = "digits.tflite"


@pytest.fixture(scope="module")
def echo():
    """Its scores are its input, which has no negative numbers here."""
    return nq.Model(built(lambda b, x: b.add(ops.Abs(), x), (1, 12)), backends=["builtin"])


def test_accuracy_is_that_of_a_stable_sort(echo):
    scores = np.abs(noise(200, 12)).round()  # with many ties, as a quantized softmax has
    labels = np.random.default_rng(0).integers(12, size=200)
    hits = np.argsort(-scores, kind="stable") == labels[:, None]
    result = nq.evaluate(echo, scores, labels)
    assert (result.top1, result.top5) == pytest.approx([hits[:, :k].sum() / 2 for k in (1, 5)])
    assert result.classes[3].top1 == pytest.approx(100 * hits[labels == 3, 0].mean())
    assert nq.evaluate(echo, scores[:3] * np.nan, [0, 0, 0]).top5 == 0


@pytest.mark.parametrize("axis", [1, 3])
def test_pixels_are_classified_in_either_layout(axis):
    scores = np.moveaxis(np.abs(noise(2, 3, 4, 5)), 1, axis)
    model = built(lambda b, x: b.add(ops.Abs(), x), (1, *scores.shape[1:]))
    labels = scores.argmax(axis)
    labels[:, 0] = (labels[:, 0] + 1) % 3
    assert nq.evaluate(nq.Model(model, backends=["builtin"]), scores, labels).top1 == 75


def test_a_first_output_without_scores_points_to_the_others():
    model = built(lambda b, x: [b.add(ops.ReduceSum((1,)), x), b.add(ops.Abs(), x)], (1, 4))
    with pytest.raises(nnweave.Error, match="with --tensor"):
        nq.evaluate(nq.Model(model, backends=["builtin"]), noise(2, 4), [0, 1])


@pytest.mark.parametrize(
    ("labels", "complaint"),
    [
        (None, "say where the labels are"),
        ([0], "only 1 labels"),
        ([0, 1, 2], "3 labels for 2 samples"),
        ([0, 12], "label 1 is 12, .* 0 to 11"),
        ([0, -1], "label 1 is -1"),
        (np.eye(12)[:2], r"label 0 is an array of \[12\]"),
    ],
)
def test_labels_that_do_not_fit_are_refused(echo, labels, complaint):
    with pytest.raises(nnweave.Error, match=complaint):
        nq.evaluate(echo, noise(2, 12), labels)


def class_folders(root, classes):
    for name, index in classes.items():
        (root / name / "deeper").mkdir(parents=True)
        np.save(root / name / "deeper/a.npy", np.eye(12, dtype=np.float32)[index])
    return root


NAMES = [f"n{n:02} kind {n}" for n in range(11, -1, -1)]


@pytest.mark.parametrize(
    ("folders", "names"),
    [
        ({"2": 2, "10": 10}, ()),
        ({"n03": 8, "N00_kind_0": 11}, NAMES),
        ({"11": 0, "0": 11}, [str(n) for n in range(11, -1, -1)]),
    ],
)
def test_a_folder_is_the_class_that_it_names(echo, tmp_path, folders, names):
    assert nq.evaluate(echo, class_folders(tmp_path, folders), classes=names).top1 == 100


def test_other_folders_count_in_order_only_if_all_classes_have_one(echo, tmp_path):
    folder = class_folders(tmp_path, {name: n for n, name in enumerate("abcdefghijkl")})
    with pytest.warns(UserWarning, match="in order of name"):
        assert nq.evaluate(echo, folder).top1 == 100
    with pytest.raises(nnweave.Error, match='class "l"'):
        nq.evaluate(echo, folder, classes="abcdefghijkz")
    shutil.rmtree(folder / "c")
    with pytest.raises(nnweave.Error, match="11 folders for the model's 12 classes"):
        nq.evaluate(echo, folder)


def test_the_command(cli, held_out):
    found = nnweave.load(MODEL).run(held_out["image"])["digit"].argmax(axis=1)
    top1 = np.mean(found == held_out["label"])
    assert cli("eval", MODEL, "held_out.npz").stdout.startswith(f"top-1 {top1:.2%}  top-5 100.00%")
    for picture, folder in ("3.png", "3"), ("7.png", "7"), ("0.png", "7"):
        Path("data", folder).mkdir(parents=True, exist_ok=True)
        shutil.copy(picture, f"data/{folder}")
    command = "eval", MODEL, "data", "--range=0,1"
    assert cli.json(*command, "--tensor=logits")["top1"] == pytest.approx(200 / 3)
    assert cli(*command).stdout.split()[-2:] == ["2", "50.0%"]
    shutil.copy("0.png", "data")
    assert "0.png: it is in no class's folder" in cli(*command, status=1).stderr
