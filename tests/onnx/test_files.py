"""Reading files: the schema, external data, functions, custom operators and refusals."""

import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import nnweave
from nnweave.errors import ConfigError, LimitError, ModelError, UnsupportedError
from nnweave.formats import ModelSource
from nnweave.limits import Limits
from nnweave_onnx import elements, schema, supported_operators, wire
from nnweave_onnx.decoding import Decoder
from nnweave_onnx.operators import NEWEST_OPSET
from tests.onnx.models import Const, agree, assemble, load, ours, parse, single
from tests.onnx.programs import FUNCTION

X = np.array([[1, -2], [3, 4]], np.float32)


def test_the_declared_schema_is_part_of_onnxs():
    pending = [(schema.message_class("ModelProto").DESCRIPTOR, onnx.ModelProto.DESCRIPTOR)]
    seen = set()
    while pending:
        mine, theirs = pending.pop()
        seen.add(mine.name)
        for field in mine.fields:
            other = theirs.fields_by_name[field.name]
            assert (field.number, field.is_repeated) == (other.number, other.is_repeated)
            same_on_the_wire = {
                field.TYPE_ENUM: field.TYPE_INT32,
                field.TYPE_BYTES: field.TYPE_STRING,
                field.TYPE_STRING: field.TYPE_BYTES,
            }
            assert field.type in (other.type, same_on_the_wire.get(other.type))
            if field.message_type and field.message_type.name not in seen:
                pending.append((field.message_type, other.message_type))
    assert seen == schema.MESSAGES.keys()


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize(("element", "code"), elements.CODES.items())
def test_every_element_type_decodes(element, code, raw):
    dtype = helper.tensor_dtype_to_np_dtype(code)
    assert elements.stored_as(element) == dtype
    unusual = {"object": ["a", "é", ""], "float8_e8m0fnu": [1, 2, 4]}  # it has no zero
    array = np.array([unusual.get(element, [1, 0, 0])]).astype(dtype)
    tensor = (
        numpy_helper.from_array(array)
        if raw
        else helper.make_tensor("", code, (1, 3), array.ravel())
    )
    model = helper.make_model(helper.make_graph([], "g", [], [], [tensor]))
    (parsed,) = schema.parse_model(model.SerializeToString()).graph.initializer
    decoded = Decoder(None, Limits()).dense(parsed)
    assert (decoded.dtype, decoded.tolist()) == (dtype, array.tolist())


def test_an_ordinary_model_loads_without_the_onnx_package(tmp_path):
    onnx.save(single("Softmax", X)[0], path := tmp_path / "model")
    script = (
        "import sys, nnweave; nnweave.load(sys.argv[1], backends=['builtin']).run([[1., 2.]] * 2);"
        "print({'onnx', 'ml_dtypes', 'nnweave_onnx'} & sys.modules.keys())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert printed.strip() == "{'nnweave_onnx'}"


def save_with_external_data(folder):
    folder.mkdir()
    model, _ = single("Sum", X, Const(X * 2), Const(X * 4))
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    return folder / "m.onnx"


def test_external_data_loads_from_a_linked_cache(tmp_path):
    blobs, snapshot = save_with_external_data(tmp_path / "blobs").parent, tmp_path / "snapshot"
    snapshot.mkdir()
    for name, blob in (("m.onnx", "a1"), ("w", "b2")):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / blob))
    np.testing.assert_array_equal(nnweave.load(snapshot / "m.onnx").run(X)["y0"], X * 7)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("location", "../other/w", "leaves the model's folder"),
        ("location", "{other}", "leaves the model's folder"),
        ("location", "link", "outside the model's folder"),
        ("location", "absent", "cannot read 'absent'"),
        ("offset", "24", "may be cut short"),
        ("offset", "-1", "whole numbers"),
        pytest.param("offset", "9" * 5000, "whole numbers", id="endless offset"),
        ("length", "8", "holds 2 elements"),
    ],
)
def test_bad_external_data(tmp_path, key, value, message):
    path = save_with_external_data(tmp_path / "model")
    other = save_with_external_data(tmp_path / "other").with_name("w")
    path.with_name("link").symlink_to(other)
    model = onnx.load(path, load_external_data=False)
    (entry,) = (entry for entry in model.graph.initializer[0].external_data if entry.key == key)
    entry.value = value.format(other=other)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match=message):
        nnweave.load(path)


@pytest.mark.parametrize("change", ["delete", "replace"])
def test_external_data_that_only_a_later_call_needs_is_that_of_the_load(tmp_path, change):
    """Nothing is built at load for an input of unknown rank."""
    path = save_with_external_data(tmp_path / "model")
    model = onnx.load(path, load_external_data=False)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    path.write_bytes(model.SerializeToString())
    sessions = [nnweave.load(path, cache_dir=tmp_path / "cache") for _ in range(2)]
    size = path.with_name("w").stat().st_size
    path.with_name("w").unlink()
    if change == "replace":
        path.with_name("w").write_bytes(bytes(size))
    for session in (*sessions, pickle.loads(pickle.dumps(sessions[1]))):
        np.testing.assert_array_equal(session.run(X)["y0"], X * 7)


def test_external_data_is_found_in_branches_and_functions(tmp_path):
    model = parse("""g (bool c) => (float[1] y) {
        y = If(c) <then_branch = t () => (float[1] a) <float[1] w = {1}> { a = Neg(w) },
                   else_branch = e () => (float[1] b) { b = local.Two() }> }
        <domain: "local", opset_import: ["": 19]>
        Two () => (z) { z = Constant<value = float[1] {2}>() }""")
    model.opset_import.add(domain="local", version=1)
    branch = next(a.g for a in model.graph.node[0].attribute if a.name == "then_branch")
    tensors = {"first": branch.initializer[0], "second": model.functions[0].node[0].attribute[0].t}
    for name, tensor in tensors.items():
        (tmp_path / name).write_bytes(numpy_helper.to_array(tensor).tobytes())
        tensor.ClearField("float_data")
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value=name)
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    parsed = nnweave.Runtime().open(path)
    for name in tensors:
        (tmp_path / name).unlink()
    session = nnweave.load(parsed)
    assert [session.run(np.array(c))["y"].item() for c in (True, False)] == [-1, 2]


def test_an_input_of_undeclared_rank_takes_any():
    session = load(parse("g (float[] x) => (float[] y) { y = Transpose(x) }"))
    for x in (X, X[None]):
        np.testing.assert_array_equal(session.run(x)["y"], x.T)


def test_sparse_initializers():
    model, feeds = single("Add", X, Const(X))
    values = numpy_helper.from_array(np.array([5, 7], np.float32), "x1")
    indices = numpy_helper.from_array(np.array([[0, 1], [1, 0]]))
    del model.graph.initializer[:]
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    agree(model, feeds)


@pytest.mark.parametrize(
    ("count", "size", "limit"), [(1, 1 << 40, "tensor_bytes"), (9, 1 << 16, "memory_bytes")]
)
def test_sparse_initializers_are_held_to_the_limits(count, size, limit):
    model, _ = single("Neg", X)
    for i in range(count):
        values = numpy_helper.from_array(X[0], f"w{i}")
        indices = numpy_helper.from_array(np.arange(2))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [size]))
    with pytest.raises(LimitError, match=limit):
        load(model, limits={"memory_bytes": 1 << 21})


def test_unsorted_nodes_run_and_a_cycle_is_refused():
    agree(parse("g (float[2,2] x) => (float[2,2] y) { y = Neg(a) a = Exp(x) }"), {"x": X})
    with pytest.raises(ModelError, match="cycle"):
        load(parse("g (float[2,2] x) => (float[2,2] y) { y = Neg(a) a = Add(x, y) }"))


def test_functions_nest_and_pass_attributes_and_absent_inputs():
    model = parse(f"""g (float[2,2] x) => (float[2,2] y) <float top = {{2}}> {{
        a = local.Outer<slope = 0.25>(x, top)
        y = local.Inner(a)
    }}
    {FUNCTION} Outer <slope> (x, top) => (y) {{ y = local.Inner<leak: float = @slope>(x, top) }}
    {FUNCTION} Inner <leak: float = 0.5> (x, top) => (y) {{
        a = LeakyRelu<alpha: float = @leak>(x)
        y = Clip(a, "", top)
    }}""")
    np.testing.assert_array_equal(ours(model, {"x": X})[0], [[1, -0.25], [2, 2]])


def test_functions_cannot_expand_without_bound():
    main = "g (float[2] x) => (float[2] y) { y = local.F0(x) }"
    with pytest.raises(LimitError, match="depth"):
        load(parse(f"{main} {FUNCTION} F0 (x) => (y) {{ y = local.F0(x) }}"))
    doubling = "".join(
        f"{FUNCTION} F{i} (x) => (y) {{ a = local.F{i + 1}(x) y = local.F{i + 1}(a) }}"
        for i in range(25)
    )
    with pytest.raises(LimitError, match="nodes"):
        load(parse(f"{main} {doubling} {FUNCTION} F25 (x) => (y) {{ y = Neg(x) }}"))


def test_a_custom_operator_gets_arrays_and_attributes():
    @nnweave.custom_operator("local.Repeat")
    def repeat(x, *, times, along):
        return np.repeat(x, times, axis="rc".index(along))

    model = parse("""g (float[2,2] x) => (float[2,6] y) {
        wide = local.Repeat<times = 3, along = "c">(x)
        y = Neg(wide)
    }""")
    (y,) = ours(model, {"x": X}, custom_operators=[repeat])
    np.testing.assert_array_equal(y, -X.repeat(3, axis=1))


def test_a_custom_operator_may_be_called_attention():
    negate = nnweave.custom_operator("Attention")(np.negative)
    model = parse("g (float[2,2] x) => (float[2,2] y) { y = Attention(x) }", opset=13)
    (y,) = ours(model, {"x": X}, custom_operators=[negate])
    np.testing.assert_array_equal(y, -X)


def test_all_unsupported_operators_are_listed_at_once():
    model = parse("g (float[2,2] x) => (float y) { a = local.Odd(x) b = Nonesuch(a) y = Det(b) }")
    with pytest.raises(UnsupportedError, match=r"Det, Nonesuch, local\.Odd;.*reference_fallback"):
        load(model)
    with pytest.raises(UnsupportedError, match=r"operators: Nonesuch, local\.Odd;"):
        load(model, format_options={})


def test_nested_loops_cannot_be_traced_without_bound():
    body = "y = Concat<axis = 0>(v0, v0)"
    for level in range(12):
        body = f"""y = Loop(n, "", {f"v{level + 1}" if level < 11 else "x"}, x) <
            body = b (int64 i, bool on, float[] v{level}, float[] w)
            => (bool on, float[] y, float[] z)
            {{ z = Concat<axis = 0>(w, w) {body} }}>"""
    with pytest.raises(LimitError, match="nodes"):
        load(parse(f"g (float[1] x, int64 n) => (float[m] y) {{ {body} }}"), limits={"nodes": 300})


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (single("Relu", X, cap=6.0), UnsupportedError, r"node 0 \(Relu\).*'cap'"),
        (single("MeanVarianceNormalization", X, axes=[0], odd=1), ModelError, "odd"),
        (single("Softmax", X, axis=1.0), ModelError, '"axis" must be an integer'),
        (single("Concat", X, X), ModelError, '"axis" is missing'),
        (single("Gemm", X, None, X), ModelError, "input b is missing"),
        (single("Softmax", X, X), ModelError, "cannot take 2 inputs"),
        (single("Relu", X, outputs=2), ModelError, "cannot give output 1"),
        (single("Relu", X, opset=NEWEST_OPSET + 1), UnsupportedError, "newest supported"),
        ((assemble([], {"x": X}, {}, ["y"]), {}), ModelError, '"y" is read before'),
    ],
)
def test_refusals_name_the_cause(model, error, message):
    with pytest.raises(error, match=message):
        load(model[0])


def test_a_misspelt_option_is_refused():
    with pytest.raises(ConfigError, match="reference_fallback"):
        load(single("Relu", X)[0], format_options={"onnx": {"fallback": False}})


def test_the_operator_table_covers_the_standard():
    ways = supported_operators()
    assert (ways["Conv"], ways["HannWindow"], ways["Det"]) == ("native", "function", "reference")
    assert "MaxRoiPool" not in ways
    standard = {name for name in ways if "." not in name} - {"SimplifiedLayerNormalization"}
    assert all(map(onnx.defs.has, standard - {"Scatter", "Upsample"}))


def test_large_tensors_bypass_protobuf_wherever_they_lie():
    rng = np.random.default_rng(0)
    arrays = [rng.integers(9, size=wire.MIN_BYTES // 4 + n).astype(np.int32) for n in range(3)]
    listed, attribute, inner = map(numpy_helper.from_array, arrays, "abc")
    body = helper.make_graph([], "body", [], [], [inner])
    nodes = [helper.make_node("N", [], [], value=attribute), helper.make_node("N", [], [], g=body)]
    data = helper.make_model(helper.make_graph(nodes, "g", [], [], [listed])).SerializeToString()
    rest = wire.without_large_tensors(memoryview(data))
    assert len(rest) < 1000
    graph = schema.parse_model(rest).graph
    first, second = (node.attribute[0] for node in graph.node)
    decoder = Decoder(ModelSource("m", data), Limits())
    tensors = graph.initializer[0], first.t, second.g.initializer[0]
    for tensor, array in zip(tensors, arrays, strict=True):
        np.testing.assert_array_equal(decoder.dense(tensor), array)
    for size in rng.integers(wire.MIN_BYTES, len(data) - 99, 8):
        with pytest.raises(nnweave.Error, match="cut short"):
            nnweave.load(data[:size])


def test_an_attribute_that_lists_its_elements_is_left_to_protobuf(monkeypatch):
    def counted(*place):
        reads.append(place)
        return read_varint(*place)

    reads, read_varint = [], wire._read_varint
    monkeypatch.setattr(wire, "_read_varint", counted)
    node = helper.make_node("N", [], [], floats=[1.5] * wire.MIN_BYTES)
    data = helper.make_model(helper.make_graph([node], "g", [], [])).SerializeToString()
    assert bytes(wire.without_large_tensors(memoryview(data))) == data
    assert len(reads) < 1000


def test_a_tensor_given_twice_is_merged_as_by_protobuf():
    def field(number, payload):
        return bytes([number << 3 | 2]) + wire._varint(len(payload)) + payload

    tensors = (onnx.TensorProto(raw_data=raw) for raw in (bytes(wire.MIN_BYTES), b"last"))
    attribute = b"".join(field(5, tensor.SerializeToString()) for tensor in tensors)
    data = field(7, field(1, field(5, attribute)))
    rest = bytes(wire.without_large_tensors(memoryview(data)))
    assert onnx.ModelProto.FromString(rest) == onnx.ModelProto.FromString(data)


def test_a_pickle_may_lack_the_file_of_a_branch_that_is_never_taken(tmp_path):
    """Earlier versions read a file only when its tensor was traced."""

    def branch(name, value):
        weight = numpy_helper.from_array(np.full(4, value, np.float32), name)
        add = helper.make_node("Add", ["x", name], [f"{name}_sum"])
        return helper.make_graph(
            [add], name, [], [onnx.ValueInfoProto(name=add.output[0])], [weight]
        )

    x, y = (helper.make_tensor_value_info(name, 1, [4]) for name in "xy")
    nodes = [
        helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(np.array(True))),
        helper.make_node(
            "If", ["c"], ["y"], then_branch=branch("a", 1), else_branch=branch("b", 2)
        ),
    ]
    model = helper.make_model(
        helper.make_graph(nodes, "g", [x], [y]), opset_imports=[helper.make_opsetid("", 21)]
    )
    path = tmp_path / "m.onnx"
    onnx.save(
        model, path, save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0
    )
    source = ModelSource("m", path.read_bytes(), companions={"a": (tmp_path / "a").read_bytes()})
    session = nnweave.load(pickle.loads(pickle.dumps(source)), backends=["builtin"])
    assert session.run(np.zeros(4, np.float32))["y"].tolist() == [1] * 4
