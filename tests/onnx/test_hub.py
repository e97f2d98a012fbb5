"""Models with external data in huggingface_hub's cache. The tests fill it, and fetch nothing."""

import hashlib
import itertools
import os

import numpy as np
import onnx
import pytest

import nnweave
from nnweave.errors import ModelError

constants = pytest.importorskip("huggingface_hub.constants")

COMMIT, LATER_COMMIT = "1" * 40, "2" * 40
X = np.ones(4, np.float32)


class Repository:
    def __init__(self, cache, folder="models--owner--repo"):
        self.cache, self.path = cache, cache / folder

    def point(self, ref, commit):
        place(self.path / "refs" / ref).write_text(commit, "ascii")

    def add(self, name, data, storage, commit=COMMIT):
        """As a download stores it: a `copy` where links do not work, a `blob`, or with `xet`."""
        file, digest = self.path / "snapshots" / commit / name, hashlib.sha256(data).hexdigest()
        blob, shared = self.path / "blobs" / digest, self.cache / "blobs" / digest[:2] / digest
        chain = {"copy": [file], "blob": [file, blob], "xet": [file, blob, shared]}[storage]
        place(chain[-1]).write_bytes(data)
        for link, target in itertools.pairwise(chain):
            link_to(link, target)
        return file

    def add_model(self, folder, weights, storages, commit=COMMIT):
        model = onnx.parser.parse_model(
            '<ir_version: 9, opset_import: ["": 19]>'
            "g (float[4] x) => (float[4] y) { y = Mul(x, w) }"
        )
        tensor = model.graph.initializer.add(name="w", dims=[4], data_type=1, data_location=1)
        tensor.external_data.add(key="location", value="data/w")
        self.add(f"{folder}data/w", np.float32(weights).tobytes(), storages[1], commit)
        return self.add(f"{folder}m.onnx", model.SerializeToString(), storages[0], commit)


def place(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def link_to(link, target):
    place(link).unlink(missing_ok=True)
    link.symlink_to(os.path.relpath(target, link.parent))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


def answer(model):
    return nnweave.load(model, backends=["builtin"]).run(X)["y"].tolist()


@pytest.mark.parametrize("storages", [*itertools.product(["copy", "blob", "xet"], repeat=2)])
def test_external_data_loads_however_each_file_is_stored(cache, storages):
    rng = np.random.default_rng([*"".join(storages).encode()])
    folder, weights = rng.choice(["", "onnx/", "a/b/"]), rng.integers(99, size=4).tolist()
    (repository := Repository(cache)).point("main", COMMIT)
    path = repository.add_model(folder, weights, storages)
    assert answer(path) == answer(f"hf://owner/repo/{folder}m.onnx") == weights


def test_links_into_a_snapshot_work(cache, tmp_path):
    path = Repository(cache).add_model("", range(4), ("xet", "xet"))
    link_to(tmp_path / "folder", path.parent)
    for name in ("m.onnx", "data/w"):
        link_to(tmp_path / "files" / name, path.parent / name)
    assert answer(tmp_path / "folder/m.onnx") == answer(tmp_path / "files/m.onnx") == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("address", "kind", "ref"),
    [
        ("owner/repo@v2", "models", "v2"),
        (f"owner/repo@{COMMIT}", "models", "unused"),
        ("owner/repo@refs/pr/3", "models", "refs/pr/3"),
        ("owner/repo@topic%2Fnew", "models", "topic/new"),
        ("models/owner/repo", "models", "main"),
        ("datasets/owner/repo", "datasets", "main"),
    ],
)
def test_addresses(cache, address, kind, ref):
    (repository := Repository(cache, f"{kind}--owner--repo")).point(ref, COMMIT)
    repository.add_model("onnx/", range(4), ("blob", "xet"))
    assert answer(f"hf://{address}/onnx/m.onnx") == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "address", ["", "owner", "owner/repo", "o/r@/m.onnx", "buckets/o/b/m.onnx"]
)
def test_an_address_that_names_no_file_of_a_repository_is_refused(cache, address):
    with pytest.raises(ModelError, match="expected hf://owner/repo/file"):
        nnweave.load(f"hf://{address}")


def test_data_comes_from_the_commit_of_the_model(cache):
    (repository := Repository(cache)).point("main", COMMIT)
    repository.add_model("", range(4), ("blob", "xet"))
    source = nnweave.source.open_source("hf://owner/repo/m.onnx")
    repository.add("m.onnx", b"a later model, which has no data file", "blob", LATER_COMMIT)
    repository.point("main", LATER_COMMIT)
    assert answer(source) == [0, 1, 2, 3]


@pytest.mark.parametrize("hop", range(3))
@pytest.mark.parametrize(
    "outside", ["token", "hub/token", "hub/models--other--repo/blobs/etag", "blobs/ab/abcd"]
)
def test_no_link_of_the_chain_may_lead_elsewhere(cache, tmp_path, outside, hop):
    path = Repository(cache).add_model("", range(4), ("xet", "xet"))
    place(tmp_path / outside).write_bytes(X.tobytes())
    link = path.parent / "data/w"
    for _ in range(hop):
        link = link.parent / link.readlink()
    link_to(link.parent.resolve() / link.name, tmp_path / outside)
    with pytest.raises(ModelError, match="outside the model's folder"):
        nnweave.load(path)
