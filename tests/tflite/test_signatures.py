"""A file's signatures share its variables, as LiteRT's signature runners do."""

import copy
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import nnweave
from nnweave.errors import ConfigError, ExecutionError, ModelError
from nnweave.runtime import unpickle_session
from nnweave_builtin.observers import Profiler
from tests.tflite.harness import Net, const, ints, out
from tests.tflite.programs import RESOURCE, VECTOR

VARIABLES = "abc"


def vector(value):
    return np.full(3, value, np.float32)


def handle(net, name):
    return net.apply("VAR_HANDLE", to=RESOURCE, shared_name=name)


def read(net, name):
    return net.apply("READ_VARIABLE", handle(net, name), to=VECTOR)


def assign(net, name, value):
    net.apply("ASSIGN_VARIABLE", handle(net, name), value, to=[])


def initializer(file, **values):
    net = Net(file).returns()
    for name, value in values.items():
        assign(net, name, const(vector(value)))
    return net.index


def trainable(*names):
    """`infer` multiplies by a weight of 1, which `restore` sets and `train` adds to."""
    steps = {
        "infer": lambda net, x: net.apply("MUL", x, read(net, "w"), to=VECTOR),
        "restore": lambda net, x: assign(net, "w", x),
        "train": lambda net, x: assign(net, "w", net.apply("ADD", x, read(net, "w"), to=VECTOR)),
    }
    first = Net()
    nets = [first, Net(first.file), Net(first.file)]
    setup = initializer(first.file, w=1)
    for net, name, step in zip(nets, names or steps, steps.values(), strict=True):
        net.apply("CALL_ONCE", to=[], init_subgraph_index=setup)
        net.returns(step(net, net.input(vector(0))) or read(net, "w"))
        net.graph.sign(name, ["x"], ["y"])
    return first.model()


def call(session, value):
    (y,) = session.run(vector(value)).values()
    return y[0]


def random_steps(rng, net, x, may_branch=True):
    """Small whole numbers are added and subtracted, so every result is exact."""
    for _ in range(rng.randint(1, 3)):
        step = rng.choice(["read", "read", "assign", "assign", "branch"][: 4 + may_branch])
        if step == "read":
            x = net.apply(
                rng.choice(["ADD", "SUB"]), x, read(net, rng.choice(VARIABLES)), to=VECTOR
            )
        elif step == "assign":
            assign(net, rng.choice(VARIABLES), x)
        else:
            then, otherwise = Net(net.file), Net(net.file)
            for branch in (then, otherwise):
                branch.returns(random_steps(rng, branch, branch.input(vector(0)), False))
            total = net.apply("SUM", x, ints([0]))
            is_positive = net.apply("GREATER", total, const(np.float32(0)), to=out(bool))
            options = {"then_subgraph_index": then.index, "else_subgraph_index": otherwise.index}
            x = net.apply("IF", is_positive, x, to=VECTOR, **options)
    return net.apply("NEG", x, to=VECTOR)


def random_file(rng, style):
    """`fill` assigns every variable. The other signatures do as they please."""
    fill = Net()
    nets = {"fill": fill} | {name: Net(fill.file) for name in ("f", "g", "h")}
    every = initializer(fill.file, a=1, b=2, c=3)
    own = [initializer(fill.file, **{name: 5}) for name in VARIABLES]
    for name, net in nets.items():
        chosen = {"one": [every], "none": [], "mixed": rng.sample([every, *own], rng.randrange(3))}
        for index in chosen[style]:
            net.apply("CALL_ONCE", to=[], init_subgraph_index=index)
        x = net.input(vector(0))
        for variable in VARIABLES if net is fill else ():
            assign(net, variable, x)
        net.returns(random_steps(rng, net, x)).graph.sign(name, ["x"], ["y"])
    return fill.model()


def litert_runners(model):
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=model, experimental_op_resolver_type=kernels)
    return {key: interpreter.get_signature_runner(key) for key in interpreter.get_signature_list()}


def check_random_calls(seed, style, backend):
    rng = random.Random(seed)
    model = random_file(rng, style)
    session = nnweave.load(model, signature=rng.choice("fgh"), backends=[backend])
    assert session.signatures == ("fill", "f", "g", "h")
    for _ in range(2):
        oracle = litert_runners(model)
        names = rng.choices(session.signatures, k=12)
        for name in names if style == "one" else ["fill", *names]:
            x = np.float32([rng.randint(-4, 4) for _ in range(3)])
            np.testing.assert_array_equal(
                session.signature(name).run(x)["y"], oracle[name](x=x)["y"], name
            )
            if (chance := rng.random()) < 0.1:
                session, original = session.clone(), session
                original.signature("fill").run(vector(99))
            elif chance < 0.15:
                session = pickle.loads(pickle.dumps(session))
            elif chance < 0.3:
                session = session.signature(name)
        session.reset()


@pytest.mark.parametrize("style", ["one", "none", "mixed"])
@pytest.mark.parametrize(("seed", "backend"), [*((n, "builtin") for n in range(8)), (8, "cpu")])
def test_random_calls_agree_with_litert(seed, style, backend):
    check_random_calls(seed, style, backend)


@pytest.mark.parametrize("backend", ["builtin", "cpu"])
def test_signatures_share_variables_when_cold_and_warm(tmp_path, backend):
    (path := tmp_path / "m.tflite").write_bytes(trainable())
    for _ in range(2):
        session = nnweave.load(path, backends=[backend], cache_dir=tmp_path / "cache")
        stored = session.run
        assert session.signatures == ("infer", "restore", "train")
        assert call(session, 2) == 2
        call(session.signature("restore"), 5)
        assert call(session, 2) == call(session.signature("infer"), 2) == 10
        assert [y[0] for y in stored(vector(2)).values()] == [10]


def test_a_signature_comes_from_the_file_as_it_was_loaded(tmp_path):
    (path := tmp_path / "m.tflite").write_bytes(trainable())
    session = nnweave.load(path)
    path.write_bytes(trainable("restore", "train", "infer"))
    assert call(session.signature("restore"), 5) == 5


def test_reading_a_variable_before_any_signature_assigns_it_fails():
    get = Net()
    get.input(vector(0))
    get.returns(read(get, "w")).graph.sign("get", ["x"], ["y"])
    put = Net(get.file)
    assign(put, "w", x := put.input(vector(0)))
    put.returns(put.apply("NEG", x)).graph.sign("put", ["x"], ["y"])
    session = nnweave.load(get.model())
    for _ in range(2):
        with pytest.raises(ExecutionError, match="'w' is read before anything is assigned"):
            call(session, 0)
        call(session.signature("put"), 7)
        assert call(session, 0) == 7
        session.reset()


def test_the_default_signature_is_serving_default():
    session = nnweave.load(trainable("first", "second", "serving_default"))
    assert [call(session, 2), call(session, 2)] == [3, 5]


def test_signatures_pickled_together_stay_together_and_copies_do_not():
    session = nnweave.load(trainable())
    infer, restore = pickle.loads(pickle.dumps((session, session.signature("restore").run)))
    restore(vector(5))
    call(copy.copy(infer).signature("restore"), 6), call(copy.deepcopy(infer.signature("train")), 7)
    assert (call(infer, 2), call(session, 2)) == (10, 2)


def test_a_pickle_of_the_first_format_keeps_its_graph_and_state():
    session = nnweave.load(trainable("first", "serving_default", "third"))
    call(session, 5)
    _, (*parts, version, states) = session.__reduce__()
    old = unpickle_session(*parts)
    old.__setstate__(states.__reduce__()[1][0])
    assert call(old, 2) == call(pickle.loads(pickle.dumps(old)), 2) == 10
    with pytest.raises(ModelError, match="upgrade"):
        unpickle_session(*parts, version + 1, states)


def test_runs_of_all_signatures_take_turns_and_queued_ones_keep_their_order():
    session = nnweave.load(trainable())
    trainers = [session.signature("train"), session.signature("infer").signature("train")]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda turn: call(trainers[turn % 2], 1), range(400)))
    assert call(session, 1) == 401
    pairs = [
        [session.signature(name).run_async(vector(value)) for name in ("restore", "infer")]
        for value in range(50)
    ]
    assert [inferred.result()["y"][0] for _, inferred in pairs] == [n * n for n in range(50)]


def test_a_signature_is_compiled_once_and_freed_with_its_sessions():
    builds, profiler = [], Profiler()
    session = nnweave.load(trainable(), observers=[profiler])
    restore = session.signature("restore")
    assert session.signature("restore") is restore
    assert restore.observers == (profiler,)
    restore.close()
    for other in (session, session.clone()):
        builds.append(other.signature("restore")._runner.specializer)
    assert builds[0] is builds[1]
    model = weakref.ref(builds[0].model)
    del builds, other
    session.close()
    assert model() is None


def test_a_signature_takes_outputs_and_shapes():
    session = nnweave.load(trainable())
    call(session.signature("restore"), 5)
    batched = session.signature("infer", shapes={"x": ("n", 3)}, outputs=["variable 'w'", "y"])
    weight, y = batched.run(np.ones((2, 3))).values()
    assert (weight.tolist(), y.tolist()) == ([5] * 3, [[5] * 3] * 2)
    with pytest.raises(ConfigError, match="no signature 'save'; it has 'infer', 'restore'"):
        session.signature("save")


def test_a_standalone_signature_folds_the_variables_that_only_others_assign():
    runtime = nnweave.Runtime()
    assert [state.name for state in runtime.import_graph(trainable()).graph.states] == [
        "variable 'w'"
    ]
    assert not runtime.import_graph(trainable(), standalone=True).graph.states
    assert runtime.import_graph(trainable(), signature="train", standalone=True).graph.states
