"""A whole backend on `nnweave.compiler` without LLVM: it emits Python source that calls NumPy.

Its emitter is shaped like one for C. It has only the required builtins, and refuses a value that
is used outside its block.
"""

import math
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from nnweave.compiler import ARENA, CONSTANTS, FIRST_TENSOR, TABLES, BoundLoop, merge_axes
from nnweave.compiler.dsl import Emitter, Pointer, Register
from nnweave.compiler.kernels import FusedExpression, Kernel, KernelWriter, Number, Scope
from nnweave.compiler.lowering import COMMON_OPERATORS, Context, Operators, lower_partition
from nnweave.ir.types import int64
from nnweave.memory import interval_colouring

LANES = 8
OPERATORS = Operators(COMMON_OPERATORS)
BUILTINS = {
    "muladd": "{} * {} + {}",
    "sqrt": "np.sqrt({})",
    "fabs": "np.abs({})",
    "copysign": "np.copysign({}, {})",
    "any": "{}.any(keepdims=True)",
}
INTEGER_DIVISIONS = {"/": "({0} - np.fmod({0}, {1})) // {1}", "%": "np.fmod({}, {})"}


class Name(NamedTuple):
    text: str
    block: object


class PythonEmitter(Emitter):
    """A value is an array of its lanes, and a pointer is an offset in the byte array `memory`."""

    def __init__(self):
        self.lines, self.literals, self._blocks = [], [], [object()]

    def line(self, template, *operands):
        self.lines.append(" " * len(self._blocks) + template.format(*map(self._text, operands)))

    def let(self, template, *operands):
        name = Name(f"v{len(self.lines)}", self._blocks[-1])
        self.line(f"{name.text} = {template}", *operands)
        return name

    def _text(self, operand):
        operand = getattr(operand, "handle", operand)
        if isinstance(operand, Name):
            assert operand.block in self._blocks, f"{operand.text} is out of scope"
            return operand.text
        self.literals.append(operand)
        return f"literals[{len(self.literals) - 1}]"

    @contextmanager
    def _block(self, template, *operands):
        self.line(template, *operands)
        self._blocks.append(object())
        self.line("pass")
        yield
        self._blocks.pop()

    def constant(self, number, dtype, lanes):
        return self.let("{}", np.full(lanes, number).astype(dtype))

    def lane_numbers(self, dtype, lanes):
        return self.let("{}", np.arange(lanes, dtype=dtype))

    def arithmetic(self, symbol, a, b):
        special = a.dtype.kind != "f" and INTEGER_DIVISIONS.get(symbol)
        return self.let(special or f"{{}} {symbol} {{}}", a, b)

    def negate(self, x):
        return self.let("-{}", x)

    def compare(self, symbol, a, b):
        return self.let(f"{{}} {symbol} {{}}", a, b)

    def is_nan(self, x):
        return self.let("np.isnan({})", x)

    def select(self, condition, then, otherwise):
        return self.let("np.where({}, {}, {})", condition, then, otherwise)

    def convert(self, x, dtype):
        return self.let("{}.astype({})", x, dtype)

    def bitcast(self, x, dtype, lanes):
        return self.let("{}.view({})", x, dtype)

    def vector(self, elements, lanes):
        zeros = np.zeros(lanes - len(elements), elements[0].dtype)
        return self.let(f"np.concatenate([{'{}, ' * len(elements)}{{}}])", *elements, zeros)

    def extract(self, x, lane):
        return self.let("{}[{}]", x, [lane])

    def shuffle(self, a, b, lanes):
        return self.let("np.concatenate([{}, {}])[{}]", a, b, list(lanes))

    def builtin(self, name, *operands):
        return self.let(BUILTINS[name], *operands)

    def offset(self, pointer, dtype, elements):
        return self.let("{} + {}.item() * {}", pointer, elements, dtype.itemsize)

    def load(self, pointer, dtype, lanes):
        return self.let("np.frombuffer(memory, {}, {}, {}).copy()", dtype, lanes, pointer)

    def store(self, pointer, x):
        self.line("np.frombuffer(memory, {}, {}, {})[:] = {}", x.dtype, x.lanes, pointer, x)

    def load_masked(self, pointer, dtype, mask):
        return self.let("np.where({}, {}, 0)", mask, self.load(pointer, dtype, mask.lanes))

    def store_masked(self, pointer, x, mask):
        target = self.let("np.frombuffer(memory, {}, {}, {})", x.dtype, x.lanes, pointer)
        self.line("np.copyto({}, {}, where={})", target, x, mask)

    def declare(self, initial):
        return self.let("{}", initial)

    def read(self, variable):
        return self.let("{}", variable)

    def assign(self, variable, x):
        self.line("{} = {}", variable, x)

    def when(self, condition):
        return self._block("if {}:", condition)

    @contextmanager
    def while_loop(self, condition):
        with self._block("while True:"):
            self.line("if not {}: break", condition())
            yield

    @contextmanager
    def do_while(self, condition):
        with self._block("while True:"):
            yield
            self.line("if not {}: break", condition())

    def ret(self, result):
        self.line("return {}", result)

    def function(self, *parameters):
        """The lines so far, as a Python function."""
        names = {"np": np, "literals": self.literals}
        exec("\n".join([f"def function({', '.join(parameters)}):", *self.lines]), names)
        return names["function"]


class PythonWriter(KernelWriter):
    def __init__(self, signature):
        super().__init__(PythonEmitter())
        self._places = signature.places

    def parameter(self, parameter):
        dtype = parameter.dtype if isinstance(parameter, Number) else int64
        place = self._places[parameter]
        return Register(self, self.emitter.let("words[{}:].view({})[:1]", place, dtype), dtype)

    def base(self, access):
        let, place = self.emitter.let, self._places[access.address]
        address = let("bases[words[{}]] + words[{}]", place, place + 1)
        for step, (counter, _) in enumerate(access.address.steps, place + 2):
            address = let("{} + bases[{}] * words[{}]", address, counter, step)
        return Pointer(self, address, access.dtype)

    def fail_if(self, condition):
        with self.when(condition):
            self.emitter.line("raise IndexError")


@dataclass(frozen=True)
class Lines(Kernel):
    space: tuple
    expression: FusedExpression
    items = cycles = 1

    def emit(self, k):
        *outer, size = k.sizes(self.space)
        root = Scope(k, self.expression, len(self.space), LANES)
        with k.loop(math.prod(outer)) as line:
            scope = root.at_leading(k.position(line, outer))
            for index, count in k.strips(size, LANES):
                scope.at(len(outer), index, count).finish()


class PythonContext(Context):
    def expression_kernel(self, space, expression):
        space, strides = merge_axes(space, expression.strides, keep_one=True)
        return Lines(space, expression.with_strides(strides))


def compile_graph(graph, evaluate):
    """The launch list, and a function for each kernel."""
    context = partial(PythonContext, operators=OPERATORS)
    program, kernels = lower_partition(graph.copy(), evaluate, context)
    functions = {}
    for symbol, signature in kernels.items():
        k = PythonWriter(signature)
        signature.kernel.emit(k)
        functions[symbol] = k.emitter.function("memory", "words", "bases")
    return program, functions


def run(program, functions, sizes, feed):
    schedule = program.schedule(sizes, interval_colouring)
    regions = {
        ARENA: bytes(schedule.arena_bytes),
        CONSTANTS: schedule.constants.tobytes(),
        TABLES: schedule.tables.tobytes(),
    }
    tensors = [*(x.tobytes() for x in feed), *(bytes(y.nbytes) for y in schedule.outputs)]
    memory, bases = bytearray(), {}
    for region, contents in (*regions.items(), *enumerate(tensors, FIRST_TENSOR)):
        bases[region] = len(memory)
        memory += contents + bytes(8 * LANES)  # masked lanes are read and then dropped

    def walk(steps):
        for step in steps:
            if isinstance(step, BoundLoop):
                for turn in range(step.count):
                    bases[step.counter] = turn
                    walk(step.body)
            else:
                functions[step.kernel](memory, np.array(step.parameters, int64), bases)

    with np.errstate(all="ignore"):
        walk(schedule.steps)
    outputs = enumerate(schedule.outputs, FIRST_TENSOR + len(feed))
    return [np.ndarray(y.shape, y.dtype, memory, bases[region]) for region, y in outputs]
