"""Which backend gets each node, and the contract around that."""

import gc
from dataclasses import replace

import numpy as np
import pytest

import nnweave
from nnweave import compose, ops
from nnweave.backend import (
    Failure,
    HostAllocator,
    MemorySource,
    OptimizationViews,
    Refusal,
    Substitution,
)
from nnweave.errors import BackendUnavailable, ConfigError, UnsupportedError
from nnweave.execution.arena import ArenaTensorManager
from nnweave.memory import bump
from nnweave.timings import Timings
from nnweave_builtin.observers import Profiler, Tracer
from tests.support.mocks import ABLE, Device, Mock, Model, Work, load, named, runtime

X = np.float32([[0.5, -2, 3], [4, 1, -6]])
EXPECTED = np.tanh(np.sin(X)) + np.cos(np.sin(X))


def diamond(b, x):
    stem = named(b, 0, "stem", ops.Sin(), x)
    left, right = named(b, 1, "left", ops.Tanh(), stem), named(b, 2, "right", ops.Cos(), stem)
    return named(b, 3, "join", ops.Add(), left, right)


def placed(*backends, **options):
    """Each operator's backend, once the answer has proved right."""
    session = load(Model(diamond, x=(2, 3)), *backends, **options)
    np.testing.assert_allclose(session.run(X)["y0"], EXPECTED, rtol=1e-6)  # float32 rounding
    return [operator.backends[0] for operator in session.explain().operators]


def test_the_first_backend_that_accepts_gets_the_node_and_reasons_are_kept():
    session = load(Model(diamond, x=(2, 3)), Mock("a", ops.Sin), Mock("b", ops.Sin | ops.Cos))
    stem, left, right, join = session.explain().operators
    assert [o.backends for o in (stem, left, right)] == [("a",), ("builtin",), ("b",)]
    assert left.declined == {"a": "does not like Tanh", "b": "does not like Tanh"}
    assert [origin.name for origin in join.inputs] == ["left", "right"]
    assert "right  b        a: does not like Cos" in str(session.explain())


def test_overrides_by_index_name_and_type():
    placement = {"COS": "b", "join": "b", "ADD": "a", 0: "builtin", "stem": "b"}
    backends = placed(Mock("a"), Mock("b"), backends=["a"], placement=placement)
    assert backends == ["builtin", "a", "b", "b"]


def test_a_misspelt_override_gets_a_hint():
    with pytest.warns(UserWarning, match='called "stme"; did you mean "stem"'):
        placed(placement={"stme": "builtin"})


def test_strict_lists_every_operator_that_would_fall_back():
    with pytest.raises(UnsupportedError, match=r"(?s)left.*a does not like Tanh.*join"):
        placed(Mock("a", ops.Sin | ops.Cos), backends=["a"], strict=True)


def test_simulated_and_unavailable_backends_are_used_only_when_named():
    class Absent(Mock):
        def create_runtime_context(self, options):
            raise BackendUnavailable("no device answers")

    backends = Absent("absent"), Mock("sim", capabilities=replace(ABLE, simulated=True))
    assert set(placed(*backends)) == {"builtin"}
    assert set(placed(*backends, backends=["builtin", "sim"])) == {"sim"}
    with pytest.raises(BackendUnavailable, match="no device answers"):
        placed(*backends, backends=["absent"])


def test_computed_weights_need_the_capability():
    backend = Mock("a", capabilities=replace(ABLE, non_constant_weights=False))
    session = load(Model(lambda b, x: compose.matmul(b, x, x), x=(2, 2)), backend)
    assert session.explain().operators[0].declined == {"a": "needs constant weights"}


@pytest.mark.parametrize(
    ("executor", "parts"),
    [("linear", [["Sin", "Tanh"], ["Add"]]), ("parallel", [["Sin"], ["Tanh"], ["Add"]])],
)
def test_partitions_are_large_unless_another_backend_waits(executor, parts):
    main = Mock("main", ops.Sin | ops.Tanh | ops.Add, fuse=True)
    placed(main, executor=executor)
    assert main.parts == parts
    alone = Mock("alone", fuse=True)
    placed(alone, executor=executor)
    assert len(alone.parts) == 1


class Scripted(Mock):
    def __init__(self, answer):
        super().__init__("scripted")
        self.answer = answer

    def optimize_subgraph(self, part, context):
        def fuse(*nodes):
            piece = part.extract(nodes)[0]
            return Substitution(Work(self, piece.nodes, piece.inputs, piece.outputs), nodes)

        return self.answer(fuse, *part.nodes)


def test_only_what_failed_is_placed_again():
    def answer(fuse, stem, left, right, join):
        return OptimizationViews([fuse(stem, left)], [Failure("too big", [right])], [join])

    second = Mock("second", fuse=True)
    assert placed(Scripted(answer), second) == ["scripted", "scripted", "second", "scripted"]
    assert second.parts == [["Cos"]]
    assert set(placed(Scripted(lambda *_: OptimizationViews.refused("no")))) == {"builtin"}


def test_a_backend_that_crashes_loses_its_partition_with_a_warning():
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        assert set(placed(Scripted(lambda *_: 1 // 0))) == {"builtin"}
    with pytest.raises(nnweave.Error, match="ZeroDivisionError"):
        placed(Scripted(lambda *_: 1 // 0), strict=True)


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (lambda fuse, *n: OptimizationViews(untouched=n[1:]), "stem.* 0 times"),
        (lambda fuse, *n: OptimizationViews([fuse(n[0])], untouched=n), "stem.* 2 times"),
        (lambda fuse, *n: OptimizationViews([fuse(n[0], n[3])], untouched=n[1:3]), "comes back"),
    ],
)
def test_a_wrong_answer_from_optimize_subgraph_is_refused(answer, complaint):
    with pytest.raises(nnweave.Error, match=f'"scripted" .*{complaint}'):
        placed(Scripted(answer))


def transfers(*backends):
    tracer = Tracer()
    placed(*backends, observers=[tracer])
    return [span.name for span in tracer.spans() if span.category == "transfer"]


def test_edges_are_direct_exported_or_copied():
    assert transfers(Mock("a", ops.Sin)) == []
    assert transfers(Device("d")) == ["Copy x from host to d", "Copy join from d to host"]
    assert transfers(Device("d", ops.Sin), Device("e", ops.Cos | ops.Tanh | ops.Add))[1:-1] == [
        "Copy stem from d to e"
    ]
    assert transfers(Device("d", ops.Sin, shares=True)) == [
        "Export x from host to d",
        "Export stem from d to host",
    ]


def test_a_backend_without_preimported_io_gets_copies():
    shy = Mock("shy", capabilities=replace(ABLE, preimported_io=False))
    assert transfers(shy) == ["Copy x from host to host", "Copy join from host to host"]


@pytest.mark.parametrize(("repeated", "offsets"), [(False, [(0, 0), (2, 0)]), (True, [])])
def test_inputs_of_a_concatenation_may_become_views(repeated, offsets):
    class Nesting(Device):
        def create_workload(self, node):
            work = super().create_workload(node)
            bound = work.bind(nnweave.ir.Bindings())
            bound.subtensors = [(0, 0), (2, 0)] if isinstance(node.op, ops.Concat) else ()
            work.bind = lambda sizes: bound
            return work

    def model(b, x):
        first = b.add(ops.Sin(), x)
        return b.add(ops.Concat(0), first, first if repeated else b.add(ops.Cos(), x))

    load(Model(model, x=(2, 3)), device := Nesting("device"))
    views = [request for request in device.memory.requests if request.parent is not None]
    assert [view.offsets for view in views] == offsets
    assert all(device.memory.requests[view.parent].type.shape == (4, 3) for view in views)


def test_contexts_and_memory_follow_the_life_of_a_session():
    device = Device("device", fuse=True)
    rt = runtime(device)
    gc.disable()  # nothing may wait for the collector
    try:
        session = rt.load(Model(diamond, x=(2, 3)))
        session.run(X), session.run(X)
        assert device.log == ["before_load", "bind", "after_load", "acquire"]
        session.close()
        assert device.log[4:] == ["before_unload", "release", "manager closed", "after_unload"]
        del rt
        assert device.log[8:] == ["close"]
    finally:
        gc.enable()


class Counting(HostAllocator):
    def __init__(self, source=MemorySource.MALLOC):
        self.source, self.live = source, 0

    def allocate(self, size, alignment):
        self.live += 1
        return super().allocate(size, alignment)

    def free(self, block):
        self.live -= 1


@pytest.mark.parametrize("owner", ["host", "a"])
def test_the_users_allocator_gets_all_its_memory_back(owner):
    can = replace(ABLE, externally_managed_memory=True)
    allocator, backend = Counting(), Mock("a", fuse=True, capabilities=can)
    with load(Model(diamond, x=("n", 3)), backend, allocators={owner: allocator}) as session:
        for size in (1, 500, 2):
            session.run(np.ones((size, 3)))
            assert allocator.live == 1
    assert allocator.live == 0


def test_a_backend_may_refuse_an_allocator():
    with pytest.raises(ConfigError, match="does not take an allocator"):
        placed(Mock("a"), allocators={"a": Counting()})
    picky = Mock("a", capabilities=replace(ABLE, externally_managed_memory=True))
    picky.check_allocator = lambda allocator: Refusal("needs DMA")
    with pytest.raises(ConfigError, match="needs DMA"):
        placed(picky, allocators={"a": Counting()})


def test_protected_mode_computes_only_in_protected_memory():
    can = replace(ABLE, externally_managed_memory=True, protected_memory=True)
    options = {"protected": True, "allocators": {"safe": Counting(MemorySource.PROTECTED)}}
    assert set(placed(Mock("open"), Device("safe", capabilities=can), **options)) == {"safe"}
    with pytest.raises(UnsupportedError, match="builtin has no protected memory"):
        placed(Device("safe", ops.Sin, capabilities=can), **options)
    with pytest.raises(BackendUnavailable, match="needs an allocator"):
        placed(Device("safe", capabilities=can), protected=True, backends=["safe"])


def test_a_plugin_supplies_the_planner_and_the_tensor_manager():
    used = []

    def manager(allocator, planner):
        used.append(planner)
        return ArenaTensorManager(allocator, planner)

    rt = runtime(planners={"wasteful": bump}, tensor_managers={"mine": manager})
    rt.load(Model(diamond, x=(2, 3)), planner="wasteful", tensor_manager="mine").run(X)
    assert used == [bump]


def test_a_chain_runs_in_place():
    def chain(b, x):
        for _ in range(5):
            x = b.add(ops.Sin(), x)
        return x

    (arena,) = load(Model(chain, x=(256,))).memory_plan()
    assert (arena.size, arena.lower_bound, len(arena.tensors)) == (1024, 1024, 4)


@pytest.mark.parametrize(("copy_ns", "expected"), [(10, "device"), (10**6, "host")])
def test_the_cost_scheduler_moves_an_operator_only_if_it_pays(tmp_path, copy_ns, expected):
    timings = Timings()
    for kind in ("Sin", "Tanh", "Cos", "Add"):
        timings.record("host", f"{kind}/float32", 100, 100_000)
        timings.record("device", f"{kind}/float32", 100, 1000 if kind == "Cos" else 10**7)
    timings.record("device", "Copy/float32", 100, copy_ns)
    (tmp_path / "t.json").write_bytes(timings.to_bytes())
    backends = placed(Mock("host"), Device("device"), scheduler="cost", timings=tmp_path / "t.json")
    assert backends == ["host", "host", expected, "host"]


def test_the_profiler_feeds_the_scheduler(tmp_path):
    path = tmp_path / "timings.json"
    for backend in (Device("a"), Mock("b", fuse=True)):
        placed(backend, observers=[profiler := Profiler()])
        profiler.save_timings(path)
    timings = Timings.read(path)
    assert all(timings.estimate(name, "Cos/float32", 54) > 0 for name in "ab")
    assert timings.estimate("a", "Copy/float32", 48) > 0
    path.write_text("[]")
    with pytest.raises(ConfigError, match="expected stored timings"):
        placed(scheduler="cost", timings=path)


def test_timings_are_interpolated():
    timings = Timings()
    for amount, time in [(100, 10), (200, 20), (200, 40)]:
        timings.record("a", "k", amount, time)
    assert [timings.estimate("a", "k", amount) for amount in (1, 150, 400)] == [10, 20, 60]
