"""Inputs, outputs, state and the direct call."""

import array
import asyncio
import pickle

import numpy as np
import pytest

import nnweave
from nnweave import compose, ops
from nnweave.errors import ExecutionError, InputError
from nnweave.ir import Quantization, TensorType
from tests.support.mocks import Mock, Model, load, named

X = np.float32([[1, -2, 3], [4, 5, -6]])


def difference(b, x, z):
    return b.add(ops.Sub(), x, z)


def accumulate(b, x):
    total = b.add(ops.Add(), b.state("total", np.zeros(3, np.float32)), x)
    b.update_state("total", total)
    return b.add(ops.Neg(), total)


def spec(dtype, shape=(3,), quant=None):
    return nnweave.TensorSpec("x", np.dtype(dtype), shape, quant)


@pytest.fixture(params=["builtin", "direct"])
def backends(request):
    return [Mock("fused", fuse=True)] if request.param == "direct" else []


class OnlyDLPack:
    def __dlpack__(self, **options):
        return X.__dlpack__(**options)

    def __dlpack_device__(self):
        return X.__dlpack_device__()


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray(X),
        X.astype(">f4"),
        X.astype(np.float64),
        np.repeat(X, 2, axis=1)[:, ::2],
        np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(2, 3),
        X.tolist(),
        memoryview(array.array("f", X.ravel())).cast("B").cast("f", (2, 3)),
        OnlyDLPack(),
    ],
    ids=lambda form: type(form).__name__,
)
def test_any_form_of_an_input_gives_the_same_result(form, backends):
    session = load(Model(difference, x=(2, 3), z=(2, 3)), *backends)
    session.run(X, X)  # whose shapes the session then expects
    assert np.array_equal(session.run(form, 2 * X)["y0"], -X)
    assert np.array_equal(session.run({"z": form, "x": 2 * X})["y0"], X)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ((X,), r'expected 2 inputs \("x" float32\[2, 3\], "z".*got 1'),
        (([X, X],), r"run\(\*inputs\)"),
        (({"x": X},), 'missing: "z"'),
        (({"x": X, "zz": X},), 'no input "zz"; did you mean "z"'),
        ((X, X.astype(np.uint8)), '"z" must be float32, but is uint8'),
        ((X, "text"), '"z" must be float32'),
        ((X, [[1.0], [1.0, 2.0]]), "must be an array"),
        ((X, X[0]), r'"z" float32\[2, 3\], but got \[3\]; add a batch axis'),
        ((X, X.T), r"\[2, 3\], \[3, 2\] do not fit"),
    ],
)
def test_bad_inputs_are_explained(arguments, complaint, backends):
    session = load(Model(difference, x=(2, 3), z=(2, 3)), *backends)
    with pytest.raises(InputError, match=f"^Model: .*{complaint}"):
        session.run(*arguments)
    assert not session.run(X, X)["y0"].any()


def test_integers_are_converted_only_if_they_fit():
    session = load(Model(lambda b, x: b.add(ops.Neg(), x), x=spec("i1")))
    assert session.run([1, -2, 127])["y0"].tolist() == [-1, 2, -127]
    with pytest.raises(InputError, match="from 1 to 128, which do not fit"):
        session.run([1, 2, 128])


def test_float_io_quantizes_at_the_edges():
    model = Model(lambda b, x: compose.flip(b, x, [0]), x=spec("i1", quant=Quantization.of(0.5, 3)))
    with pytest.raises(InputError, match="float_io"):
        load(model).run(X[0])
    session = load(model, float_io=True)
    assert (session.inputs[0].dtype, session.outputs[0].quantization) == (np.float32, None)
    assert session.run([0.9, -2.0, 1000.0])["y0"].tolist() == [62, -2, 1]


def test_the_caller_owns_every_output(backends):
    def outputs(b, x):
        y = b.add(ops.Neg(), x)
        return y, y, x, b.constant(X), compose.reshape(b, y, (6,))

    session, x = load(Model(outputs, x=(2, 3)), *backends), X.copy()
    for result in session.run(x).values():
        result += 100
    results = list(session.run(x).values())
    session.run(0 * x)
    assert [result.sum() for result in results] == [-5, -5, 5, 5, -5]


def test_any_tensor_of_the_file_can_be_an_output():
    def chain(b, x):
        named(b, 0, "unused", ops.Abs(), x)
        return named(b, 2, "last", ops.Neg(), named(b, 1, "first", ops.Neg(), x))

    session = load(Model(chain, x=("n", 3)), outputs=["first", "unused"])
    assert [(s.name, s.shape) for s in session.outputs] == [
        ("first", ("n", 3)),
        ("unused", ("n", 3)),
    ]
    assert [result.sum() for result in session.run(X).values()] == [-5, 21]
    with pytest.raises(nnweave.Error, match='no tensor "frist"; did you mean "first"'):
        load(Model(chain, x=(2, 3)), outputs=["frist"])


def test_objects_are_unwrapped_at_the_edges():
    def append(box):
        result = np.empty((), object)
        result[()] = [*box.item(), "more"]
        return [result]

    op = ops.Custom("Append", append, results=(TensorType(np.dtype(object), ()),))
    session = load(Model(lambda b, x: b.add(op, x), x=spec(object, ())))
    assert session.run([1, 2]) == session.run({"x": [1, 2]}) == {"y0": [1, 2, "more"]}


def test_state_lasts_until_reset_and_clones_have_their_own(backends):
    session, one = load(Model(accumulate, x=(3,)), *backends), np.ones(3, np.float32)
    assert [session.run(one)["y0"][0], session.run(one.tolist())["y0"][0]] == [-1, -2]
    twin = session.clone()
    session.reset()
    assert [session.run(one)["y0"][0], twin.run(one)["y0"][0]] == [-1, -3]
    session.close()
    assert twin.run(one)["y0"][0] == -4
    with pytest.raises(ExecutionError, match="closed"):
        session.run(one)


def test_a_pickle_carries_the_state_and_the_options():
    session = load(Model(accumulate, x=(3,)), executor="dataflow")
    session.run(X[0])
    twin = pickle.loads(pickle.dumps(session))
    assert np.array_equal(twin.run(X[0])["y0"], -2 * X[0])
    assert twin.config.executor == "dataflow"


def test_one_partition_is_called_directly_unless_it_is_observed():
    backend, observer = Mock("fused", fuse=True), nnweave.IExecutionObserver()
    model = Model(lambda b, unused, x, z: difference(b, z, x), unused=(2, 3), x=(2, 3), z=(2, 3))
    session = load(model, backend)
    assert np.array_equal(session.run(X, X, 3 * X)["y0"], 2 * X)
    session.add_observer(observer)
    session.run(X, X, X)
    assert backend.log.count("direct") == 1
    session.remove_observer(observer)
    session.run(X, X, X)
    assert backend.log.count("direct") == 2


def test_the_direct_call_follows_a_shape_that_keeps_coming():
    backend = Mock("fused", fuse=True)
    session = load(Model(lambda b, x: b.add(ops.Neg(), x), x=("n",)), backend)
    for size in (1, 2, 3, 2, 3, 4, 4, 4, 4):
        assert session.run(np.ones(size, np.float32))["y0"].sum() == -size
    assert (len(backend.direct_calls), backend.log.count("direct")) == (2, 3)


def test_shapes_that_alternate_seldom_change_the_direct_call():
    backend = Mock("fused", fuse=True)
    session = load(Model(lambda b, x: b.add(ops.Neg(), x), x=("n",)), backend)
    for size in (1, 2) * 200:
        session.run(np.ones(size, np.float32))
    assert len(backend.direct_calls) < 10


def test_running_into_the_callers_buffers(backends):
    session, buffer = load(Model(difference, x=(2, 3), z=(2, 3)), *backends), np.zeros_like(X)
    assert session.run(2 * X, X, into={"y0": buffer})["y0"] is buffer
    assert np.array_equal(buffer, X)
    for bad, complaint in [
        (buffer.T, "C order"),
        (buffer[:1], r"float32\[2, 3\]"),
        (X, "overlaps"),
    ]:
        with pytest.raises(InputError, match=complaint):
            session.run(X, X, into={"y0": bad})


def test_async_runs_can_be_awaited_and_keep_their_order():
    session = load(Model(accumulate, x=(3,)))

    async def main():
        return await asyncio.gather(*(session.run_async(np.ones(3)) for _ in range(20)))

    assert [-result["y0"][0] for result in asyncio.run(main())] == list(range(1, 21))
    assert isinstance(session.run_async().exception(), InputError)


def test_a_session_shows_its_edges_and_escapes_them():
    session = load(Model(lambda b, x: b.add(ops.Neg(), x), **{"<b>": ("n", 3)}))
    assert '("<b>" float32[n, 3]) -> ("y0" float32[n, 3]), on builtin' in repr(session)
    assert "&lt;b&gt;" in session._repr_html_()
