"""Models with control flow and variables."""

import numpy as np
from flatbuffers import flexbuffers

from tests.tflite.harness import Net, const, floats, ints, out

VECTOR = out(np.float32, shape=(3,))
COUNT = out(np.int32)
RESOURCE = out(np.int32, type="RESOURCE")


def _function(main, kind, *constants):
    net = Net(main.file)
    return net.returns(net.apply(kind, net.input(floats(3)), *constants, to=VECTOR)).index


def branch():
    main = Net()
    x = main.input(floats(3))
    positive = main.apply("GREATER", main.apply("SUM", x, ints([0])), const(np.float32(0)), to=bool)
    then, otherwise = _function(main, "TANH"), _function(main, "MUL", const(floats(3)))
    options = {"then_subgraph_index": then, "else_subgraph_index": otherwise}
    return main.returns(main.apply("IF", positive, x, to=VECTOR, **options))


def _loop(main, operands, types, step):
    """Repeat `step(body, *tensors)` three times."""
    test, body = Net(main.file), Net(main.file)
    count, *_ = (test.input(type_) for type_ in (COUNT, *types))
    test.returns(test.apply("LESS", count, ints(3), to=bool))
    count, *tensors = (body.input(type_) for type_ in (COUNT, *types))
    body.returns(body.apply("ADD", count, ints(1), to=COUNT), *step(body, *tensors))
    options = {"cond_subgraph_index": test.index, "body_subgraph_index": body.index}
    return main.apply("WHILE", ints(0), *operands, to=[COUNT, *types], **options)


def loop():
    main = Net()
    x = main.input(floats(3))

    def step(body, total, term):
        return body.apply("ADD", body.apply("SIN", total), term, to=VECTOR), term

    return main.returns(*_loop(main, [x, x], [VECTOR, VECTOR], step)[:2])


def growing_loop():
    main = Net()

    def step(body, x):
        return [body.apply("CONCATENATION", x, body.apply("NEG", x), axis=0)]

    return main.returns(_loop(main, [main.input(floats(3))], [VECTOR], step)[1])


def tensor_list_loop():
    """How the converter writes a recurrent layer's outputs: slices around the counter's row."""
    main = Net()
    x, rows = main.input(floats(3)), out(np.float32, shape=(3, 3))

    def step(body, rows, x):
        count, x = body.inputs[0], body.apply("SIN", x, to=VECTOR)
        size = body.apply("PACK", count, ints(-1), to=np.int32, values_count=2)
        after = body.apply("ADD", count, ints(1), to=COUNT)
        start = body.apply("PACK", after, ints(0), to=np.int32, values_count=2)
        head = body.apply("SLICE", rows, ints([0, 0]), size)
        tail = body.apply("SLICE", rows, start, ints([-1, -1]))
        return body.apply("CONCATENATION", head, body.apply("EXPAND_DIMS", x, ints(0)), tail), x

    return main.returns(_loop(main, [const(rows), x], [rows, VECTOR], step)[1])


def _handle(net, name):
    return net.apply("VAR_HANDLE", to=RESOURCE, shared_name=name)


def _with_variables(**initial):
    main = Net()
    setup = Net(main.file).returns()
    for name, value in initial.items():
        setup.apply("ASSIGN_VARIABLE", _handle(setup, name), const(value), to=[])
    main.apply("CALL_ONCE", to=[], init_subgraph_index=setup.index)
    return main


def _accumulate(net, handle, x):
    total = net.apply("ADD", net.apply("READ_VARIABLE", handle, to=VECTOR), x, to=VECTOR)
    net.apply("ASSIGN_VARIABLE", handle, total, to=[])
    return total


def variables():
    """One variable is a running total, and one a weight that never changes."""
    main = _with_variables(total=floats(3), weight=floats(3))
    weight = main.apply("READ_VARIABLE", _handle(main, "weight"), to=VECTOR)
    x = main.apply("MUL", main.input(floats(3)), weight)
    return main.returns(_accumulate(main, _handle(main, "total"), x))


def variable_in_loop():
    main = _with_variables(total=floats(3))

    def step(body, x):
        return [body.apply("COS", _accumulate(body, _handle(body, "total"), x), to=VECTOR)]

    _, y = _loop(main, [main.input(floats(3))], [VECTOR], step)
    return main.returns(y, main.apply("READ_VARIABLE", _handle(main, "total"), to=VECTOR))


def composite():
    main = Net()
    options = {"name": "test.scale", "decomposition_subgraph_index": _function(main, "EXP")}
    options["composite_attributes"] = flexbuffers.Dumps({})
    return main.returns(
        main.apply("STABLEHLO_COMPOSITE", main.input(floats(3)), to=VECTOR, **options)
    )


def calls(callees, times):
    """Subgraph `i` calls `callees[i]` so many times, or negates if there is none."""
    nets = [Net()]
    nets += [Net(nets[0].file) for _ in callees[1:]]
    for net, callee in zip(nets, callees, strict=True):
        x = net.input(floats(3))
        for _ in range(times):
            call = {"kind": "STABLEHLO_COMPOSITE", "decomposition_subgraph_index": callee}
            x = net.apply(call.pop("kind"), x, **call) if callee else net.apply("NEG", x)
        net.returns(x)
    return nets[0].model()


PROGRAMS = [branch, loop, growing_loop, tensor_list_loop, variables, variable_in_loop, composite]
