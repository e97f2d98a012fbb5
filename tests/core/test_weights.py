"""Weights exist once, in memory and in the cache, whatever happens to the files that hold them."""

import contextlib
import errno
import json
import os
import subprocess
import sys
import tempfile

import numpy as np
import onnx
import pytest
from onnx import helper

import nnweave
from nnweave import platform
from nnweave.platform.file_systems import stamp_shows_writes
from tests.core.test_files import overwrite

MIB = 1 << 20
TOLERANCE = 1e-4
"""float32 sums of a few thousand terms, in another order, through layers that keep their scale."""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def layers(count, width, seed):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        yield (rng.random((width, width), np.float32) - 0.5) * np.float32((12 / width) ** 0.5)


def save(path, count=3, width=1024, seed=0, files=1, branch=False):
    """An embedding and a stack of products, with its weights in so many files beside it."""
    tensors, nodes = [], [helper.make_node("Gather", ["w0", "ids"], ["x0"])]
    for number, weight in enumerate(layers(count, width, seed)):
        tensor = onnx.TensorProto(name=f"w{number}", dims=weight.shape, data_type=1)
        if files:
            with path.with_name(name := f"{path.stem}.{number % files}").open("ab") as file:
                place = {"location": name, "offset": file.tell(), "length": file.write(weight.data)}
            tensor.data_location = tensor.EXTERNAL
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
        else:
            tensor.raw_data = weight.tobytes()
        tensors.append(tensor)
        if number:
            nodes.append(
                helper.make_node("MatMul", [f"x{number - 1}", tensor.name], [f"x{number}"])
            )
    # The branches differ in rank, so the model is compiled for each shape.
    text = f"""<ir_version: 10, opset_import: ["": 21]> g (int64[n] ids) => (float[n, m] y) {{
        n = Shape(ids)
        many = Constant<value_ints = [99]>()
        is_many = Greater(n, many)
        y = If(is_many) <
            then_branch = a () => (p) {{ p = ReduceSum<keepdims = 0>(x{count - 1}) }},
            else_branch = b () => (q) {{ q = Identity(x{count - 1}) }}>
    }}"""
    model = onnx.parser.parse_model(text)
    last = model.graph.node if branch else [helper.make_node("Identity", [f"x{count - 1}"], ["y"])]
    graph = helper.make_graph([*nodes, *last], "g", model.graph.input, model.graph.output, tensors)
    model.graph.CopyFrom(graph)
    path.write_bytes(model.SerializeToString())
    return path


def expected(rows, count=3, width=1024, seed=0):
    weights = layers(count, width, seed)
    x = next(weights)[:rows]
    for weight in weights:
        x = x @ weight
    return x


def check(session, rows=1, **model):
    (y,) = session.run(np.arange(rows)).values()
    np.testing.assert_allclose(y, expected(rows, **model), atol=TOLERANCE * np.abs(y).max())


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def cache(kernels):
    """Empty but for the kernels, which take most of a load."""
    for file in (*kernels.glob("models/*"), *kernels.glob("weights/*")):
        file.unlink()
    return kernels


@pytest.fixture
def load(cache):
    """`load.compiled` counts the specializations that did not come from the cache."""

    def progress(_):
        load.compiled += 1
        return contextlib.nullcontext()

    def load(path, **options):
        return nnweave.load(path, **{"cache_dir": cache, "progress": progress} | options)

    load.compiled = 0
    return load


@pytest.fixture(params=["copied", "mapped", "remote"])
def each_way(request, monkeypatch):
    if request.param != "copied":
        monkeypatch.setattr("nnweave.weights.MAP_ABOVE_BYTES", 0)
        monkeypatch.setattr("nnweave.weights.may_be_remote", lambda _: request.param == "remote")


MEASURE = """
import json, pathlib, re, sys, numpy, nnweave, nnweave.weights

def memory(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.search(field + r":\\s*(\\d+)", status)[1])

def use(path, rows=(1,), **more):
    session = nnweave.load(path, **options, **more)
    return session, [session.run(numpy.arange(n))["y"] for n in rows]

small, path, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
nnweave.weights.MAP_ABOVE_BYTES = options.pop("map_above", nnweave.weights.MAP_ABOVE_BYTES)
start = 0
if small:  # so that imports and the compiler's own memory do not count
    use(small, (1, 2))
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    start = memory("VmRSS")
first, (y,) = use(path)
peak = memory("VmHWM") - start
others = [use(path, (1, 2), threads=threads) for threads in (1, 3)]
print(json.dumps([peak, memory("VmRSS") - start, y.tolist()]))
"""


def measure(small, path, **options):
    """The peak memory of a load and a run, that of three sessions of two shapes, and the answer."""
    command = [sys.executable, "-c", MEASURE, small, path, json.dumps(options, default=str)]
    return json.loads(subprocess.check_output(command))


@linux_only
@pytest.mark.parametrize(
    ("files", "suffix", "options"),
    [
        (1, ".onnx", {"map_above": 0}),
        (0, ".onnx", {"cache": False}),
        (0, ".tflite", {}),
    ],
)
def test_a_load_takes_little_more_memory_than_the_weights(tmp_path, cache, files, suffix, options):
    count, size = 20, 80 * MIB
    paths = [
        save(tmp_path / f"{n}.onnx", n, seed=n, files=files, branch=bool(files)) for n in (3, count)
    ]
    if suffix == ".tflite":
        runtime = nnweave.Runtime()
        for path in paths:
            runtime.save(runtime.import_graph(path), path.with_suffix(suffix))
    paths = [path.with_suffix(suffix) for path in paths]
    peak, held, y = measure(*paths, cache_dir=cache, **options)
    assert size * 0.9 < held < size * 1.25
    assert peak < size * 1.25
    np.testing.assert_allclose(y, expected(1, count, seed=count), atol=TOLERANCE)


@linux_only
@pytest.mark.slow
def test_a_model_of_gigabytes_is_held_once_and_cached(tmp_path, load, cache):
    model = {"count": 36, "width": 4096}
    path, size = save(tmp_path / "m.onnx", **model), 36 * 64 * MIB
    peak, held, _ = measure("", path, cache_dir=cache)
    assert max(peak, held) < size * 1.25
    assert size <= size_of(cache) < size * 1.01
    check(load(path), **model)
    assert load.compiled == 0


@pytest.mark.parametrize("backend", ["cpu", "builtin"])
def test_more_shapes_and_thread_counts_add_no_weights_to_the_cache(tmp_path, load, cache, backend):
    model = {"count": 16, "width": 384}
    path = save(tmp_path / "m.onnx", branch=True, **model)
    for threads in (1, 2, 5):
        session = load(path, threads=threads, backends=[backend])
        for rows in (1, 3, 20):
            check(session, rows, **model)
    assert load.compiled == 1 + 3, "the try with a dynamic dimension, then one for each shape"
    assert size_of(cache / "weights") == 9 * MIB
    assert size_of(cache / "models") < MIB


def test_a_model_that_is_not_cached_leaves_no_weights_on_disk(tmp_path, load, cache):
    check(load(save(tmp_path / "m.onnx", files=0).read_bytes()))
    assert size_of(cache / "weights") == 0


def flip_a_bit(path):
    with path.open("r+b") as file:
        (byte,) = file.read(MIB + 1)[-1:]
        file.seek(MIB)
        file.write(bytes([byte ^ 1]))


def swap_pages(path):
    data = path.read_bytes()
    overwrite(path, data[4096:8192] + data[:4096])


@pytest.mark.usefixtures("each_way")
@pytest.mark.parametrize("damage", [flip_a_bit, swap_pages, lambda f: os.truncate(f, 9), os.unlink])
def test_a_damaged_weight_costs_one_rebuild(tmp_path, load, cache, damage):
    path = save(tmp_path / "m.onnx", seed=3)
    load(path).close()
    damage(next((cache / "weights").iterdir()))
    for _ in range(2):
        with load(path) as session:
            check(session, seed=3)
    assert load.compiled == 2


def test_no_file_of_a_remote_cache_is_ever_mapped(tmp_path, load, monkeypatch):
    """Another machine that loads the same model may replace it."""
    monkeypatch.setattr("nnweave.weights.MAP_ABOVE_BYTES", 0)
    monkeypatch.setattr("nnweave.weights.may_be_remote", lambda _: True)
    monkeypatch.setattr(platform, "MappedFile", lambda *_: pytest.fail("it is mapped"))
    path = save(tmp_path / "m.onnx", width=600, branch=True)
    for _ in range(2):
        session = load(path)
        for rows in (1, 2):
            check(session, rows, width=600)


@pytest.mark.usefixtures("each_way")
def test_a_full_disk_costs_only_memory(tmp_path, load, cache, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = save(tmp_path / "m.onnx", seed=1)
    load(path).close()
    for file in (cache / "weights").iterdir():
        overwrite(file, bytes(MIB))
    monkeypatch.setattr(platform, "replace_file", full)
    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    check(load(path), seed=1)


@pytest.mark.parametrize("stays_open", [True, False], ids=["open", "as on Windows"])
@pytest.mark.parametrize("change", ["truncate", "overwrite"])
def test_a_file_may_change_while_it_is_compiled(tmp_path, load, monkeypatch, change, stays_open):
    def progress(_):
        os.truncate(path, 9) if change == "truncate" else overwrite(path, new)
        return contextlib.nullcontext()

    if not stays_open:
        monkeypatch.setattr(platform, "may_stay_open", lambda _: False)
    path = save(tmp_path / "m.onnx", files=0)
    old, new = path.read_bytes(), save(tmp_path / "new.onnx", seed=1, files=0).read_bytes()
    session = load(path, progress=progress)
    check(session)
    for seed, contents in enumerate((old, new)):
        overwrite(path, contents)
        check(load(path), seed=seed)
        check(session)


@pytest.mark.parametrize("is_under_way", [False, True], ids=["new write", "write under way"])
def test_a_file_rewritten_as_it_is_read_is_refused(tmp_path, load, monkeypatch, is_under_way):
    def read_at(descriptor, size, offset):
        if offset == 6 * MIB and pending:
            writer[:] = np.frombuffer(pending.pop(), np.uint8)
        return read(descriptor, size, offset)

    path, read = save(tmp_path / "m.onnx"), platform.read_at
    pending = [save(tmp_path / "new.onnx", seed=1).with_suffix(".0").read_bytes()]
    writer = np.memmap(tmp_path / "m.0", mode="r+")
    if is_under_way:  # later stores to these pages leave the file's times as they are
        writer[:] = writer.copy()
    monkeypatch.setattr(platform, "read_at", read_at)
    with pytest.raises(nnweave.Error, match="has changed"):
        load(path)
    check(load(path), seed=1)


def test_a_warm_load_reads_the_weights_file_only_if_it_may_differ(tmp_path, load, monkeypatch):
    def read_at(descriptor, size, offset):
        counts.append(len(data := read(descriptor, size, offset)))
        return data

    path, counts, read = save(tmp_path / "m.onnx"), [], platform.read_at
    with (weights := tmp_path / "m.0").open("rb") as file:
        if not stamp_shows_writes(file.fileno()):
            pytest.skip("a file's times prove nothing here")
    load(path)
    monkeypatch.setattr(platform, "read_at", read_at)
    check(load(path))
    assert sum(counts) < MIB
    overwrite(weights, save(tmp_path / "new.onnx", seed=1).with_suffix(".0").read_bytes())
    check(load(path), seed=1)


def test_a_writer_that_has_mapped_the_file_is_noticed(tmp_path, load):
    """Only its first store to a page changes the file's times."""
    path = save(tmp_path / "m.onnx")
    mapped = np.memmap(tmp_path / "m.0", np.float32, "r+", shape=(3, 1024, 1024))
    for seed in (1, 2):
        mapped[:] = [*layers(3, 1024, seed)]
        check(load(path), seed=seed)


@linux_only
@pytest.mark.usefixtures("each_way")
def test_many_files_and_weights_need_few_descriptors(tmp_path, load):
    import resource

    model = {"count": 24, "width": 528}
    path = save(tmp_path / "m.onnx", files=24, **model)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    in_use = max(map(int, os.listdir("/proc/self/fd")))  # noqa: PTH208
    resource.setrlimit(resource.RLIMIT_NOFILE, (in_use + 16, limits[1]))
    try:
        sessions = [load(path), load(path)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert load.compiled == 1
    for session in sessions:
        check(session, **model)
