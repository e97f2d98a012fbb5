"""Branches, loops and shapes that data decides, against ONNX Runtime."""

import numpy as np
import pytest

import nnweave
from nnweave.errors import ExecutionError, ModelError
from tests.onnx.models import agree, assert_same, load, noise, parse, peer


def check(model, *feeds, **options):
    """One session must serve every set of inputs."""
    session = load(model, **options)
    for feed in feeds:
        arrays = {name: np.asarray(value) for name, value in feed.items()}
        assert_same(list(session.run(arrays).values()), peer(model, arrays))


def x(*shape):
    return noise(np.random.default_rng(sum(shape)), *shape)


def test_branches_on_data_may_differ_in_size():
    model = parse("""g (float[n] x) => (float[m] y) <float zero = {0}> {
        total = ReduceSum<keepdims = 0>(x)
        up = Greater(total, zero)
        picked = If(up) <
            then_branch = a () => (float[] twice) { twice = Concat<axis = 0>(x, x) },
            else_branch = b () => (float[] negated) { negated = Neg(x) }
        >
        y = Softmax(picked)
    }""")
    check(model, {"x": abs(x(3))}, {"x": -abs(x(3))}, {"x": abs(x(5))})


def test_branches_on_sizes_may_differ_in_rank():
    """PyTorch exports `squeeze(0)` so."""
    model = parse("""g (float[n, 3] x) => (int64[r] y) <int64[1] one = {1}> {
        first = Shape<end = 1>(x)
        single = Equal(first, one)
        squeezed = If(single) <
            then_branch = a () => (float[] less) { less = Squeeze(x) },
            else_branch = b () => (float[] same) { same = Identity(x) }
        >
        y = Shape(squeezed)
    }""")
    check(model, {"x": x(1, 3)}, {"x": x(4, 3)})


@pytest.mark.parametrize(("limit", "condition"), [("n", '""'), ("n", "go"), ('""', "go")])
def test_loops_carry_growing_tensors_and_stack_rows(limit, condition):
    model = parse(f"""g (float[k] x, int64 n, bool go) => (float[m] y, float[t] sums)
    <float bound = {{40}}> {{
        y, sums = Loop({limit}, {condition}, x) <
            body = b (int64 i, bool on, float[p] v) => (bool again, float[q] grown, float total) {{
                step = Cast<to = 1>(i)
                shifted = Add(x, step)
                grown = Concat<axis = 0>(v, shifted)
                total = ReduceSum<keepdims = 0>(grown)
                again = Less(total, bound)
            }}
        >
    }}""")
    feeds = [(2, 3, True), (3, 0, True), (2, 4, False), (1, 7, True)]
    check(model, *({"x": abs(x(k)), "n": n, "go": go} for k, n, go in feeds))


def test_a_branch_in_a_loop_sees_the_outermost_graph():
    model = parse("""g (float[2] x, int64 n) => (float[2] y) <int64 two = {2}> {
        y = Loop(n, "", x) <body = b (int64 i, bool on, float[2] v) => (bool still, float[2] w) {
            still = Identity(on)
            rest = Mod(i, two)
            odd = Cast<to = 9>(rest)
            w = If(odd) <
                then_branch = t () => (float[2] a) { a = Mul(v, x) },
                else_branch = e () => (float[2] s) { s = Sin(v) }
            >
        }>
    }""")
    check(model, {"x": x(2), "n": 5})


def test_scan_along_other_axes_and_backwards():
    model = parse("""g (float[2] start, float[2, t] x) => (float[2] last, float[2, t] y) {
        last, y = Scan(start, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[2] sum, float[2] row) => (float[2] next, float[2] out) {
                next = Add(sum, row)
                out = Mul(next, start)
            }
        >
    }""")
    check(model, {"start": x(2), "x": x(2, 4)}, {"start": x(2), "x": x(2, 1)})


def test_a_sequence_built_in_a_loop_runs_on_the_reference():
    model = parse("""g (float[n, 2] x, int64 count) => (float[m, 2] y) {
        empty = SequenceEmpty()
        all = Loop(count, "", empty) <
            body = b (int64 i, bool on, seq(float) s) => (bool still, seq(float) longer) {
                still = Identity(on)
                step = Cast<to = 1>(i)
                item = Mul(x, step)
                longer = SequenceInsert(s, item)
            }
        >
        joined = ConcatFromSequence<axis = 0>(all)
        y = Relu(joined)
    }""")
    check(model, {"x": x(3, 2), "count": 3}, {"x": x(1, 2), "count": 2}, format_options={})
    placed = load(model, format_options={}).explain().operators
    assert [op.kinds for op in placed if op.origin.kind == "Relu"] == [("Clip",)]


def test_a_sequence_of_known_items_needs_no_fallback():
    model = parse("""g (float[n, 5] x) => (float[n, 6] y) <int64 two = {2}, int64 last = {-1}> {
        parts = SplitToSequence<axis = 1>(x, two)
        tail = SequenceAt(parts, last)
        more = SequenceInsert(parts, tail, last)
        y = ConcatFromSequence<axis = 1>(more)
    }""")
    check(model, {"x": x(3, 5)}, {"x": x(1, 5)})


def test_detections_of_any_count_flow_on():
    model = parse("""g (float[1, n, 4] boxes, float[1, 1, n] scores, float[1] least)
    => (float[k, 4] y) <int64[1] most = {9}, float[1] overlap = {0.5}, int64 two = {2},
        int64[2] rows = {-1, 4}> {
        chosen = NonMaxSuppression(boxes, scores, most, overlap, least)
        places = Gather<axis = 1>(chosen, two)
        picked = Gather<axis = 1>(boxes, places)
        flat = Reshape(picked, rows)
        y = Sigmoid(flat)
    }""")
    common = {"boxes": x(1, 20, 4), "scores": x(1, 1, 20)}
    check(model, *(common | {"least": np.float32([least])} for least in (0, 99, 1.2, -9)))


@pytest.mark.parametrize("divisor", [2, 3, 7, 0.75])
@pytest.mark.parametrize("rounding", ["Floor", "Ceil", "Identity"])
def test_sizes_computed_in_floats_stay_sizes(rounding, divisor):
    model = parse(f"""g (float[n] x) => (int64[1] y)
    <float by = {{{divisor}}}, float less = {{9.5}}> {{
        shape = Shape(x)
        real = Cast<to = 1>(shape)
        offset = Sub(real, less)
        part = Div(offset, by)
        whole = {rounding}(part)
        y = Cast<to = 7>(whole)
    }}""")
    check(model, *({"x": x(n)} for n in range(1, 40)))
    graph = nnweave.Runtime().import_graph(model.SerializeToString()).graph
    assert [node.op.kind for node in graph.nodes] == ["DimValues"]


def test_a_size_too_great_for_float32_rounds_as_the_file_says():
    model = parse("""g (bool[n] x) => (int64[1] y) {
        shape = Shape(x)
        real = Cast<to = 1>(shape)
        y = Cast<to = 7>(real)
    }""")
    assert load(model).run(np.zeros(2**24 + 1, bool))["y"] == [2**24]


def test_an_empty_batch_passes_through():
    model = parse("""g (float[n, 3] x) => (float[n, 3] y, float[3] sum) <int64[1] axes = {0}> {
        y = Softmax(x)
        sum = ReduceSum<keepdims = 0>(y, axes)
    }""")
    agree(model, {"x": x(0, 3)})


def test_a_free_size_of_one_expands_to_a_shape_that_is_fed():
    model = parse("g (float[a, b] x, int64[2] shape) => (float[c, d] y) { y = Expand(x, shape) }")
    check(model, {"x": x(3, 1), "shape": [3, 4]}, {"x": x(3, 4), "shape": [1, 4]})


def squeezed(source, name):
    """As PyTorch writes `name = source.nonzero().squeeze(0)`."""
    return f"""
        {name}_mask = Greater({source}, nought)
        {name}_columns = NonZero({name}_mask)
        {name}_rows = Transpose({name}_columns)
        {name}_count = Shape<end = 1>({name}_rows)
        {name}_is_one = Equal({name}_count, one)
        {name} = If({name}_is_one) <
            then_branch = a () => (int64[] {name}_a) {{ {name}_a = Squeeze({name}_rows, zero) }},
            else_branch = b () => (int64[] {name}_b) {{ {name}_b = Identity({name}_rows) }}
        >"""


def after_squeeze(nodes):
    constants = "<float nought = {0}, int64[1] zero = {0}, int64[1] one = {1}>"
    return parse(f"g (float[n] x) => (y) {constants} {{ {squeezed('x', 'i')} {nodes} }}")


NONE, ONE, TWO = ({"x": np.float32(row)} for row in ([-1, -2], [-1, 2, -3], [4, -1, 2]))
SEQUELS = {
    "an output": "y = Identity(i)",
    "an output later on": "picked = Gather(x, i) y = Exp(picked)",
    "a reduction": "picked = Gather(x, i) sum = ReduceSum<keepdims = 0>(picked) y = Add(x, sum)",
    "its rank": "shape = Shape(i) y = Size(shape)",
    "its shape as that of another": "shape = Shape(i) y = ConstantOfShape(shape)",
    "a zero whose sign follows the rank": """
        shape = Shape(i) rank = Size(shape) real = Cast<to = 1>(rank)
        between = Constant<value_float = 1.5>() sign = Sub(real, between) signed = Mul(sign, nought)
        total = ReduceSum<keepdims = 0>(i)
        other = Cast<to = 1>(total) positive = Exp(other) y = Div(positive, signed)""",
    "constants and sizes from in between": """
        axes = Constant<value_ints = [0, 2]>() last = Constant<value_ints = [-1]>() size = Shape(x)
        flat = Reshape(i, last) count = Size(flat) spread = Expand(count, size)
        y = Unsqueeze(spread, axes)""",
    "a second squeeze": f"""
        negated = Neg(x) {squeezed("negated", "j")} total = ReduceSum(j) y = Add(i, total)""",
}


@pytest.mark.parametrize("backend", ["builtin", "cpu"])
@pytest.mark.parametrize("sequel", SEQUELS)
def test_branches_on_data_may_differ_in_rank(sequel, backend):
    check(after_squeeze(SEQUELS[sequel]), TWO, ONE, NONE, backends=[*{backend: 0, "builtin": 0}])


def test_only_the_runs_that_meet_an_unsuitable_rank_fail():
    model = after_squeeze("y = Transpose<perm = [1, 0]>(i)")
    check(model, TWO, NONE)
    with pytest.raises(ExecutionError, match="Transpose"):
        load(model).run(ONE)
    with pytest.raises(ModelError, match="Transpose"):
        load(after_squeeze("y = Transpose<perm = [2, 1, 0]>(i)"))


def test_a_rank_that_data_decides_is_refused_by_its_node():
    model = parse("""g (float[4] x) => (y) <int64[1] flat = {-1}> {
        found = NonZero(x)
        sizes = Reshape(found, flat)
        y = ConstantOfShape(sizes)
    }""")
    with pytest.raises(nnweave.Error, match=r"\(ConstantOfShape\): .* depends on data"):
        load(model).run(x(4))
