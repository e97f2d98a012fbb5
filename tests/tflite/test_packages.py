"""nnpackages, as folders and as zip archives."""

import codecs
import json
import pickle
import unicodedata

import numpy as np
import pytest

from nnweave.errors import LimitError, ModelError
from tests.support.corpus import onert_sample
from tests.tflite import programs
from tests.tflite.harness import RUNTIME, Case, assert_close, const, litert, ours, quantized
from tests.tflite.samples import CHAIN, X, package_files, unzipped, zipped


@pytest.fixture(params=["folder", "zip", "zip of a folder"])
def package(request, tmp_path):
    def make(members):
        if request.param != "folder":
            return zipped(members, "net/" * (request.param != "zip"))
        return unzipped(members, tmp_path / "net")

    return make


def test_connected_models(package):
    assert_close(ours(package(package_files()))(X, 2 * X), [-3 * X, -X])


def test_a_session_pickles_with_its_files(package):
    session = pickle.loads(
        pickle.dumps(RUNTIME.load(package(package_files()), backends=["builtin"]))
    )
    assert_close(list(session.run(X, X).values()), [-2 * X, -X])


def test_a_manifest_saved_on_windows(package):
    text = json.dumps({"models": ["./neg.tflite"]}, indent=1).replace("\n", "\r\n")
    assert_close(ours(package(package_files(codecs.BOM_UTF8 + text.encode())))(X), [-X])


def test_members_need_no_extension_and_may_be_listed_with_backslashes(package):
    members = package_files(CHAIN | {"models": ["NEG.TFLITE", "sub dir\\sub"]})
    members["NEG.TFLITE"] = members.pop("neg.tflite")
    members["sub dir/sub"] = members.pop("sub dir/sub.circle")
    assert_close(ours(package(members))(X, 2 * X), [-3 * X, -X])


def _zipped_with_name(raw_name, members):
    """Name the model by these bytes, in an archive that does not state their encoding."""
    stand_in = "?" * len(raw_name)
    files = package_files({"models": ["café.tflite"]})
    files[stand_in] = files.pop("neg.tflite")
    return zipped(members(files), stored=True).replace(stand_in.encode(), raw_name)


def test_a_package_zipped_by_macos():
    def with_resource_forks(files):
        forks = {"__MACOSX/net/metadata/._MANIFEST": b"\0\5\26\7", "net/.DS_Store": b"\0"}
        return {"net/": b"", **{f"net/{name}": data for name, data in files.items()}, **forks}

    name = unicodedata.normalize("NFD", "café.tflite").encode()
    assert_close(ours(_zipped_with_name(name, with_resource_forks))(X), [-X])


def test_a_package_zipped_by_windows():
    def with_backslashes(files):
        return {f"net/{name}".replace("/", "\\"): data for name, data in files.items()}

    name = "café.tflite".encode("cp437")
    assert_close(ours(_zipped_with_name(name, with_backslashes))(X), [-X])


@pytest.mark.parametrize("link", ["neg.tflite", "sub dir", "metadata"])
@pytest.mark.parametrize("target", ["outside", "net/inside"])
def test_links_are_followed_only_within_the_package(tmp_path, link, target):
    folder = unzipped(package_files(), tmp_path / "net")
    (folder / link).symlink_to((folder / link).rename(tmp_path / target))
    if target == "outside":
        with pytest.raises(ModelError, match="outside the model's folder"):
            ours(folder)
    else:
        assert_close(ours(folder)(X, 2 * X), [-3 * X, -X])


def test_a_link_to_itself_is_refused(tmp_path):
    folder = unzipped(package_files({"models": ["loop"]}), tmp_path)
    (folder / "loop").symlink_to("loop")
    with pytest.raises(ModelError, match="loop"):
        ours(folder)


@pytest.mark.parametrize("prefix", [b"", b"stub"])
def test_packages_do_not_nest(package, prefix):
    members = package_files({"models": ["in.nnpkg"]})
    members["in.nnpkg"] = prefix + zipped(package_files())
    with pytest.raises(ModelError, match=r"within a package|expected a zip"):
        ours(package(members))


def test_an_edge_converts_between_types():
    x = quantized(np.int8, 4)
    members = package_files() | {"neg.tflite": Case("RELU", [x]).model()}
    real = np.maximum(x.data.astype(np.float32) - x.quant.zero_point, 0) * np.float32(x.quant.scale)
    assert_close(ours(zipped(members))(x.data, X)[:1], [real - X])


def test_onerts_package():
    run = ours(onert_sample("two-model-package"))
    assert_close(run(np.float32([[-4, -1, 0, 2]])), [np.float32([[2, 8, 18, 32]])])


@pytest.mark.parametrize(
    ("manifest", "complaint"),
    [
        (b"{", "must be JSON"),
        ([], '"models" must be a list'),
        ({"models": []}, "lists no models"),
        ({"models": ["absent.tflite"]}, "absent.tflite"),
        ({"models": ["../neg.tflite"]}, "leaves the"),
        ({"models": ["..\\neg.tflite"]}, "leaves the"),
        ({"models": ["/neg.tflite"]}, "leaves the"),
        pytest.param(b" " * 2**20 + b"{}", "under 1 MiB", id="long"),
        (CHAIN | {"pkg-inputs": ["0:0:0"]}, "input 1:0:1 must have one source, not 0"),
        (CHAIN | {"pkg-outputs": ["2:0:0"]}, "not among the models' outputs"),
        (CHAIN | {"pkg-outputs": ["1:1:0"]}, "must have the form"),
        (
            CHAIN
            | {
                "pkg-inputs": ["0:0:0"],
                "model-connect": [{"from": "1:0:0", "to": ["1:0:0", "1:0:1"]}],
            },
            "cycle",
        ),
    ],
)
def test_bad_manifests(package, manifest, complaint):
    with pytest.raises(ModelError, match=complaint):
        ours(package(package_files(manifest)))


def test_the_unpacked_size_is_limited(package):
    members = package_files()
    members["neg.tflite"] += bytes(1 << 20)
    with pytest.raises(LimitError, match="package_bytes"):
        ours(package(members), limits={"package_bytes": 1 << 19})


def test_the_weights_of_all_models_count_toward_one_limit():
    zeros = np.zeros(1 << 16, np.float32)
    model = Case("GATHER", [const(zeros), np.int32([0])]).model()

    def run(count):
        ports = [f"{index}:0:0" for index in range(count)]
        manifest = {"models": ["big.tflite"] * count, "pkg-inputs": ports, "pkg-outputs": ports}
        archive = zipped(package_files(manifest) | {"big.tflite": model})
        return ours(archive, limits={"memory_bytes": 3 * zeros.nbytes})(*[np.int32([5])] * count)

    assert_close(run(2), [zeros[:1]] * 2)
    with pytest.raises(LimitError, match="weights of all the models"):
        run(4)


def test_models_whose_variables_have_one_name_do_not_share_them():
    model, x = programs.variables().model(), X[:3]
    manifest = {
        "models": ["sum.tflite"] * 2,
        "pkg-inputs": ["0:0:0", "1:0:0"],
        "pkg-outputs": ["0:0:0", "1:0:0"],
    }
    run = ours(zipped(package_files(manifest) | {"sum.tflite": model}))
    first, second = litert(model), litert(model)
    for _ in range(3):
        assert_close(run(x, 2 * x), first(x) + second(2 * x))
