"""The benchmarks still run and report. Their figures are not judged here."""

import csv
import re
import sys
from xml.etree import ElementTree

import pytest

from tests.support.corpus import REPOSITORY, corpus_file
from tests.support.environments import call


def benchmark(module, model, *options):
    corpus_file(model)
    pytest.importorskip("ai_edge_litert")
    command = sys.executable, "-m", f"benchmarks.{module}", model, "--rounds=1", *options
    return call(*command, cwd=REPOSITORY).stdout


def first_cells(table, title):
    return re.findall(rf"^\| {title} \| (.*?) \|", table, re.M)


def test_side_by_side(tmp_path):
    files = "--chart", tmp_path / "chart.svg", "--data", tmp_path / "data.csv"
    summary = benchmark("side_by_side", "dtln_lstm_int8.tflite", *files)
    (ratio,) = map(float, first_cells(summary, r"All \| 1"))
    rows = csv.DictReader((tmp_path / "data.csv").read_text().splitlines())
    ours, peer = (float(row["run_us"]) for row in rows if row["run_us"])
    assert ratio == pytest.approx(peer / ours, rel=0.05, abs=0.01)  # the cells are rounded
    assert f"{ratio:.2f}" in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()


def test_free_shapes():
    model = "silero_vad_f32.onnx"
    cases = first_cells(benchmark("free_shapes", model), model)
    assert cases == ["batch of 8", "batch of 64"]
