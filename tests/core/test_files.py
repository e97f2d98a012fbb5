"""Reading models, keeping them, and the cache of prepared ones."""

import os
import pickle
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import nnweave
from nnweave import compose, ops, platform
from nnweave.errors import ModelError
from nnweave.execution.program import Program
from nnweave.files import write_atomically
from nnweave.formats import ILoader
from nnweave.source import open_source
from tests.support.mocks import Model

PLUGIN = """
from nnweave import hookimpl
from tests.core.test_files import Offsets

@hookimpl
def nnweave_loaders():
    return [Offsets()]
"""


class Offsets(ILoader):
    """A file is "OFFS" and floats to add to the input, or "LINK" and the name of such a file."""

    name, suffixes, parses = "offsets", (".offs",), 0

    def recognizes(self, source):
        return source.data.startswith((b"OFFS", b"LINK"))

    def load(self, source, options):
        Offsets.parses += 1
        if not self.recognizes(source):
            raise ModelError("it lacks the signature")
        data = source.read(source.data[4:].decode()) if source.data[:4] == b"LINK" else source.data
        offsets = np.frombuffer(data, np.float32, offset=4)

        def build(b, x):
            return b.add(ops.Add(), x, b.constant(offsets[:2]))

        return Model(build if len(offsets) == 2 else with_ballast(build, offsets), x=(1, 2))


def with_ballast(build, offsets):
    """Large weights that are in the traced graph, but not in the simplified one."""

    def model(b, x):
        table = b.add(ops.Concat(0), b.add(ops.Reshape((x.type.size,)), x), b.constant(offsets))
        return build(b, b.add(ops.Reshape(x.shape), compose.narrow(b, table, 0, 0, x.type.size)))

    return model


@pytest.fixture
def load(tmp_path, monkeypatch):
    """`nnweave.load` with the format installed as a real plugin, and an empty cache."""
    site = tmp_path / "site"
    (info := site / "offsets-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: offsets\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[nnweave.plugins]\noffsets = offsets_plugin\n")
    (site / "offsets_plugin.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("NNWEAVE_CACHE_DIR", str(tmp_path / "cache"))
    yield lambda model, **options: nnweave.load(model, plugins=["builtin", "offsets"], **options)
    sys.modules.pop("offsets_plugin", None)


def parses():
    return sys.modules["tests.core.test_files"].Offsets.parses


def write(path, *offsets):
    path.write_bytes(b"OFFS" + np.float32(offsets).tobytes())
    return path


def answer(session, batch=1):
    return session.run(np.zeros((batch, 2)))["y0"][-1].tolist()


@pytest.mark.parametrize("name", ["m.offs", "M.OFFS", "no suffix, é", "wrong.onnx"])
def test_a_file_is_known_by_its_contents(load, tmp_path, name):
    path = write(tmp_path / name, 1, 2)
    assert (
        answer(load(path)) == answer(load(str(path))) == answer(load(path.read_bytes())) == [1, 2]
    )


@pytest.mark.parametrize(
    ("name", "contents", "complaint"),
    [
        ("m.offs", None, "No such file"),
        ("m.offs", b"", "the file is empty"),
        ("m.offs", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("m.offs", b"junk", "it lacks the signature"),
        ("m.png", b"\x89PNG", r"expected a model \(\.offs\), but found .*PNG"),
        ("m.offs", b"LINKabsent", "cannot read 'absent'"),
        ("m.offs", b"LINK../beside", "leaves the model's folder"),
        ("m.offs", b"LINKlink", "outside the model's folder"),
        ("m.offs", b"LINKloop", "cannot read 'loop'"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(load, tmp_path, name, contents, complaint):
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(write(tmp_path / "beside", 1, 2))
    (folder / "loop").symlink_to("loop")
    if contents is not None:
        (folder / name).write_bytes(contents)
    with pytest.raises(ModelError, match=f"{name}: .*{complaint}"):
        load(folder / name)


def test_a_pickle_carries_the_files(load, tmp_path):
    weights, model = write(tmp_path / "weights", 3, 4), tmp_path / "m.offs"
    model.write_bytes(b"LINKweights")
    cold, warm = pickle.dumps(load(model)), pickle.dumps(load(model))
    weights.unlink(), model.unlink()
    assert answer(pickle.loads(cold)) == answer(pickle.loads(warm), batch=2) == [3, 4]


def test_large_files_are_let_go_yet_deleting_them_does_no_harm(load, tmp_path):
    write(path := tmp_path / "m.offs", 1, 2)
    answer(load(path))  # imports what a load needs
    path.write_bytes(b"OFFS" + np.ones(3 << 20, np.float32).tobytes())
    tracemalloc.start()
    session = load(path, cache=False)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < path.stat().st_size * 1.1, "the backend's copy of the weights, and no other"
    path.unlink()
    assert answer(session, batch=2) == [1, 1]


def overwrite(path, data):
    """In place, with the same size and times, as `rsync --inplace -t` may."""
    before = path.stat()
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


HARMLESS = {
    "touch": lambda path, data: os.utime(path, (1, 1)),
    "chmod": lambda path, data: path.chmod(0o700),
    "rename": lambda path, data: path.rename(path.with_name("moved")),
    "delete": lambda path, data: path.unlink(),
    "replace": write_atomically,
    "write the same bytes": lambda path, data: path.write_bytes(path.read_bytes()),
    "overwrite and undo": lambda path, data: [
        overwrite(path, d) for d in (data, path.read_bytes())
    ],
}
HARMFUL = {"overwrite": overwrite, "truncate": lambda path, data: os.truncate(path, 8)}


@pytest.mark.parametrize("change", [*HARMLESS, *HARMFUL])
@pytest.mark.parametrize("layout", ["one file", "companion"])
def test_a_changed_file_gives_no_session_other_weights(load, tmp_path, monkeypatch, layout, change):
    def save(folder, weights):
        (tmp_path / folder).mkdir()
        data = write(tmp_path / folder / "weights", *weights)
        if layout == "companion":
            data.with_name("m.offs").write_bytes(b"LINKweights")
        return data.with_name("m.offs") if layout == "companion" else data, data

    def answers(session):
        return [answer(session, batch=3), answer(pickle.loads(pickle.dumps(session)))]

    monkeypatch.setattr("nnweave.model_file.SMALL_FILE_BYTES", 0)
    monkeypatch.setattr("nnweave.session.loaded.COLLECT_ABOVE_BYTES", 0)
    monkeypatch.setattr("gc.collect", lambda _: 0)  # it would take most of the test's time
    old, new = (
        np.random.default_rng([*(layout + change).encode()]).permutation(99)[:4].reshape(2, 2)
    )
    model, data = save("live", old)
    sessions = [load(model), load(model), load(model, cache=False)]  # cold, warm and neither
    other_model, other_data = save("new", new)
    (HARMLESS | HARMFUL)[change](data, other_data.read_bytes())
    for session in sessions:
        assert answer(session) == old.tolist()
        if change in HARMLESS or not platform.may_stay_open(0):
            assert answers(session) == [old.tolist()] * 2
        else:
            with pytest.raises(nnweave.Error, match="has changed since it was loaded"):
                answers(session)
    assert answers(load(save("copy", old)[0])) == [old.tolist()] * 2
    assert answers(load(other_model)) == [new.tolist()] * 2


def test_a_companion_replaced_during_a_load_is_cached_as_it_was_read(load, tmp_path, monkeypatch):
    def replace_and_parse(self, source, options):
        write(weights, 7, 8)
        return parse(self, source, options)

    weights, model = write(tmp_path / "weights", 3, 4), tmp_path / "m.offs"
    model.write_bytes(b"LINKweights")
    load(model)
    write(weights, 5, 6)  # the next load reads this to find its entry stale, and then parses
    loader = sys.modules["tests.core.test_files"].Offsets
    parse = loader.load
    with monkeypatch.context() as patch:
        patch.setattr(loader, "load", replace_and_parse)
        load(model)
    write(weights, 5, 6)
    assert answer(load(model)) == [5, 6]


def test_a_bug_in_storing_or_restoring_a_model_is_not_hidden(load, tmp_path, monkeypatch):
    path = write(tmp_path / "m.offs", 1, 2)
    monkeypatch.setattr(Program, "__reduce__", lambda self: self.misspelt)
    with pytest.raises(AttributeError, match="misspelt"):
        load(path)
    monkeypatch.setattr(Program, "__reduce__", lambda self: (divmod, (1, 0)))
    load(path)
    with pytest.raises(ZeroDivisionError):
        load(path)


def test_a_warm_load_skips_the_loader_until_something_changes(load, tmp_path):
    weights, model = write(tmp_path / "weights", 3, 4), tmp_path / "m.offs"
    model.write_bytes(b"LINKweights")
    cold = load(model)
    assert answer(cold) == answer(cold, batch=2) == [3, 4]
    before, warm = parses(), load(model)
    assert answer(warm) == answer(warm, batch=5) == [3, 4]
    assert (parses(), str(warm.explain())) == (before, str(cold.explain()))
    write(weights, 5, 6)
    assert answer(load(model)) == [5, 6]
    assert answer(load(write(model, 7, 8))) == [7, 8]
    before = parses()
    load(model, executor="dataflow"), load(model, outputs=["x"]), load(model, cache=False)
    assert parses() == before + 3


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b[:5], lambda b: b[:-1] + b"\xaa"])
def test_a_damaged_entry_costs_only_a_rebuild(load, tmp_path, damage):
    load(path := write(tmp_path / "m.offs", 1, 2))
    for entry in (tmp_path / "cache/models").iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    before = parses()
    assert (answer(load(path)), answer(load(path)), parses()) == ([1, 2], [1, 2], before + 1)


def test_a_companion_is_read_once_and_may_be_empty(tmp_path):
    (tmp_path / "empty").touch()
    source = open_source(write(tmp_path / "m.offs", 1, 2))
    assert source.read("empty") == b""
    assert source.read("m.offs") is source.read("././m.offs")


def test_a_decoded_source_reports_its_companions_to_the_original(tmp_path):
    """The cache's key would miss them otherwise."""
    weights = write(tmp_path / "weights", 3, 4)
    source = open_source(write(tmp_path / "m.offs", 1, 2))
    decoded = replace(source, data=b"LINKweights")
    assert (decoded.data, decoded.read("weights")) == (b"LINKweights", weights.read_bytes())
    assert list(source.companions) == ["weights"]
    assert replace(source, name="other").data == source.data


def test_a_file_that_cannot_stay_open_is_copied_once_and_let_go(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "may_stay_open", lambda _: False)
    monkeypatch.setattr("nnweave.model_file.MIN_SNAPSHOT_BYTES", 0)
    source = open_source(write(tmp_path / "m.offs", 1, 2))
    data = source.data
    assert source.data is data
    source.release()
    assert source.data is not data
    assert source.data == data


def test_writing_keeps_links_pipes_and_private_permissions(tmp_path):
    (private := tmp_path / ("é" * 125)).touch(0o600)
    (tmp_path / "link").symlink_to(private)
    write_atomically(tmp_path / "link", b"new")
    assert (private.read_bytes(), private.stat().st_mode & 0o777) == (b"new", 0o600)
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        write_atomically(tmp_path / "pipe", b"new")
        assert pipe.read() == b"new"
    with pytest.raises(OSError, match="absent/file'"):
        write_atomically(tmp_path / "absent/file", b"new")
