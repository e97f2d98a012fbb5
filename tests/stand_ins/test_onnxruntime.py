"""One suite for ONNX Runtime's interface, which the real package and the stand-in must pass."""

import ctypes
import json
import queue
from importlib import import_module

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.onnx.models import parse

SCALING = """g (float[batch, ?, 2] x, float gain) => (float[batch, ?, 2] y, double[1] z)
    <float gain = {2}, double[1] shift = {7}> { y = Mul (x, gain) z = Neg (shift) }"""
LOOKUP = "g (float[3] x, int64[1] at) => (float[1] y) { y = Gather (x, at) }"
X = np.float32([[[1, -2]]])


@pytest.fixture(params=["onnxruntime", "nnweave_onnx.stand_ins.onnxruntime"])
def ort(request):
    return import_module(request.param)


@pytest.fixture
def errors(ort):
    return import_module(f"{ort.__name__}.capi.onnxruntime_pybind11_state")


def load(ort, model, options=None):
    model = parse(model) if isinstance(model, str) else model
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def described(arguments):
    return [(argument.name, argument.type, argument.shape) for argument in arguments]


def test_a_session_describes_its_model(ort, tmp_path):
    model = parse(SCALING)
    model.producer_name, model.domain, model.doc_string, model.model_version = "p", "d", "é", 4
    helper.set_model_props(model, {"character": "a\nb"})
    onnx.save(model, path := tmp_path / "m.onnx")
    session = ort.InferenceSession(path, disabled_optimizers=["ConstantFolding"])
    assert described(session.get_inputs()) == [("x", "tensor(float)", ["batch", None, 2])]
    assert described(session.get_outputs())[1] == ("z", "tensor(double)", [1])
    assert described(session.get_overridable_initializers()) == [("gain", "tensor(float)", [])]
    meta = session.get_modelmeta()
    assert (meta.producer_name, meta.domain, meta.description) == ("p", "d", "é")
    assert (meta.graph_name, meta.version, meta.graph_description) == ("g", 4, "")
    assert meta.custom_metadata_map == {"character": "a\nb"}
    assert session._model_path == str(path)
    assert session.get_provider_options()["CPUExecutionProvider"] == {}
    assert set(session.get_providers()) <= set(ort.get_available_providers())
    assert ort.get_device() == "CPU"


def test_types_that_are_not_tensors(ort):
    session = load(
        ort,
        """g (seq(float[2]) s, optional(int64[1]) o, string[] t)
        => (seq(float[2]) r, bool has, string u)
        { r = Identity (s) has = OptionalHasElement (o) u = Identity (t) }""",
    )
    types = ["seq(tensor(float))", "optional(tensor(int64))", "tensor(string)"]
    assert [argument.type for argument in session.get_inputs()] == types
    feed = {"s": [np.float32([1, 2])], "t": np.array("é", object)}
    sequence, has, text = session.run(None, feed)
    assert (sequence[0].tolist(), has.item(), text.item()) == ([1, 2], False, "é")
    assert session.run(["has"], feed | {"o": np.int64([1])})[0]


@pytest.mark.parametrize("x", [X, X.tolist(), [[[1, -2]]], np.float32([[[1, 0, -2]]])[..., ::2]])
def test_forms_of_an_input(ort, x):
    session = load(ort, SCALING)
    for given in (x, ort.OrtValue.ortvalue_from_numpy(X)):
        z, y = session.run(["z", "y"], {"x": given})
        assert (y.dtype, y.tolist(), z.tolist()) == (np.float32, [[[2, -4]]], [-7])


def test_an_input_with_a_default(ort):
    session = load(ort, SCALING)
    for gain in (None, 3, 5, None) * 3:
        feed = {"x": X} if gain is None else {"gain": np.array(gain, "f"), "x": X}
        assert session.run([], feed)[0].max() == (gain or 2)


def test_errors_have_their_classes(ort, errors, tmp_path):
    session = load(ort, LOOKUP)
    feed = {"x": np.float32([1, 2, 3]), "at": np.int64([0])}
    with pytest.raises(ValueError, match="'at'"):
        session.run(None, {"x": feed["x"]})
    for names, change in [(["w"], {}), (None, {"w": X}), (None, {"at": X}), (None, {"x": X})]:
        with pytest.raises(errors.InvalidArgument):
            session.run(names, feed | change)
    with pytest.raises((errors.InvalidArgument, errors.Fail)):
        session.run(None, feed | {"at": np.int64([3])})
    with pytest.raises(errors.NoSuchFile):
        ort.InferenceSession(tmp_path / "none.onnx")
    with pytest.raises(errors.InvalidProtobuf):
        ort.InferenceSession(b"not a model")


@pytest.mark.parametrize("how", ["add_initializer", "add_external_initializers"])
def test_initializers_are_replaced(ort, how, tmp_path):
    model = parse("g (float[4] x) => (float[4] y) { y = Add (x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(np.zeros(4, "f"), "w"))
    is_external = how != "add_initializer"
    onnx.save(
        model, path := tmp_path / "m.onnx", save_as_external_data=is_external, size_threshold=0
    )
    for number in (1, 2):  # the second must not find the first in a cache
        options = ort.SessionOptions()
        value = ort.OrtValue.ortvalue_from_numpy(np.full(4, number, "f"))
        getattr(options, how)(*((["w"], [value]) if is_external else ("w", value)))
        (y,) = ort.InferenceSession(path, options).run(None, {"x": np.ones(4, "f")})
        assert y.tolist() == [number + 1] * 4


def test_dimension_overrides(ort, errors):
    model, options = parse(SCALING), ort.SessionOptions()
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_TIME"
    options.add_free_dimension_override_by_name("batch", 1)
    options.add_free_dimension_override_by_denotation("data_time", 3)
    session = load(ort, model, options)
    assert session.get_inputs()[0].shape == [1, 3, 2]
    assert session.run(["y"], {"x": np.ones((1, 3, 2), "f")})[0].sum() == 12
    with pytest.raises(errors.InvalidArgument):
        session.run(None, {"x": np.ones((2, 3, 2), "f")})


def test_options_read_back(ort):
    options = ort.SessionOptions()
    assert options.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads, options.execution_mode = 1, ort.ExecutionMode.ORT_PARALLEL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    found = load(ort, SCALING, options).get_session_options()
    assert found.intra_op_num_threads == 1
    assert found.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(RuntimeError):
        found.get_session_config_entry("other")
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1


def test_files_that_options_ask_for(ort, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.optimized_model_filepath = str(tmp_path / "again.onnx")
    session = load(ort, SCALING, options)
    session.run(None, {"x": X})
    assert "Mul" in json.dumps(json.loads((tmp_path / session.end_profiling()).read_bytes()))
    assert ort.InferenceSession(tmp_path / "again.onnx").run(["y"], {"x": X})[0].max() == 2


def test_terminate(ort, errors):
    session, options = load(ort, SCALING), ort.RunOptions()
    options.terminate = True
    with pytest.raises(errors.Fail, match="terminate"):
        session.run(None, {"x": X}, options)
    options.terminate = False
    assert session.run(None, {"x": X}, options)[0].max() == 2


def test_run_async(ort):
    options, finished = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = load(ort, LOOKUP, options)
    for at in (1, 9):
        feed = {"x": np.float32([4, 5, 6]), "at": np.int64([at])}
        session.run_async(["y"], feed, lambda *found: finished.put(found), at)
        results, tag, complaint = finished.get(timeout=60)
        assert (tag, bool(complaint)) == (at, at == 9)
        assert [y.tolist() for y in results] == ([] if complaint else [[5]])


def test_ort_values(ort):
    value = ort.OrtValue.ortvalue_from_numpy(x := X.copy())
    assert (value.shape(), value.data_type(), value.element_type()) == (
        [1, 1, 2],
        "tensor(float)",
        1,
    )
    assert (value.data_ptr(), value.device_name(), value.is_tensor()) == (
        x.ctypes.data,
        "cpu",
        True,
    )
    value.update_inplace(X * 3)
    assert x.max() == 3
    y, z = load(ort, SCALING).run_with_ort_values(None, {"x": value})
    assert (y.numpy().max(), z.data_type()) == (6, "tensor(double)")
    assert ort.OrtValue.ortvalue_from_shape_and_type([2], 7).numpy().dtype == np.int64


def test_io_binding(ort):
    session, x, y = load(ort, SCALING), X.copy(), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    for number in (1, 2):
        x[...] = number
        session.run_with_iobinding(binding)
        assert y.tolist() == [[[2 * number] * 2]]
    assert [a.tolist() for a in binding.copy_outputs_to_cpu()] == [[-7], y.tolist()]
    assert binding.get_outputs()[1].data_ptr() == y.ctypes.data
    binding.bind_cpu_input("x", np.ones((2, 1, 2), "f"))
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)


def test_what_onnx_runtime_overlooks(ort):
    options, gain = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.array(5, "f"))
    for name in ("gain", "of another model"):
        options.add_initializer(name, gain)
    options.add_free_dimension_override_by_name("batch", 1)
    session = ort.InferenceSession(parse(SCALING).SerializeToString(), options, provider="CPU")
    feed = {"x": ort.OrtValue.ortvalue_from_numpy(X), "gain": None}
    assert session.run(["y"], feed)[0].max() == 5


def test_an_ort_value_is_dense(ort):
    value = ort.OrtValue.ortvalue_from_numpy(np.float32([[0, 1], [2, 3]]).T)
    assert list((ctypes.c_float * 4).from_address(value.data_ptr())) == [0, 2, 1, 3]
