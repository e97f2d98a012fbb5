"""The function of one kernel: its arguments, its threads and their local memory.

The arguments are a struct with the launch's parameters and its number, a buffer for each address,
and then, if the kernel has use for them, the loop counters and the status.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import mul

import numpy as np

from nnweave.compiler import FIRST_COUNTER, Access, Address, Walk
from nnweave.compiler.dsl import Index, Pointer, Register, Truth
from nnweave.compiler.kernels import Kernel, KernelSignature, KernelWriter, Number
from nnweave.ir import Dim, DType, Expr, bool_, int32, uint8
from nnweave_opencl.kernels.emitter import PRELUDE, OpenClEmitter, Place, c_type
from nnweave_opencl.runtime.programs import Code, Interface
from nnweave_opencl.target import Target

RADIX = 16
"""How many threads' values are combined between two barriers."""


@dataclass(frozen=True)
class GpuKernel(Kernel):
    """Each item is a thread."""

    @abstractmethod
    def emit(self, k: "Writer") -> None: ...

    @property
    def cycles(self) -> Dim:
        return 0  # they only tell a CPU whether to wake its threads


class Writer(KernelWriter):
    index_dtype = int32
    emitter: OpenClEmitter

    def __init__(self, signature: KernelSignature, target: Target) -> None:
        in_place_of_float64 = () if target.has_float64 else ("sin", "cos", "pow", "fmod")
        builtins = {"rint", "floor", "fmin", "fmax", *in_place_of_float64}
        super().__init__(OpenClEmitter(target.family.muladd, builtins, target.divides_exactly))
        self._signature, self._unrolls = signature, target.family.unrolls
        self._addresses = [p for p in signature.places if isinstance(p, Address)]
        self._words = len(signature.places) + sum(1 + len(a.steps) for a in self._addresses)
        self._arrays: list[str] = []
        self._may_fail = False
        self.threads = target.threads
        """The threads in a work-group."""
        # Some drivers read arguments wrongly inside a branch.
        self._starts = {address: self._start(address) for address in self._addresses}
        self._numbers = {p: self._number(p) for p in signature.places if not isinstance(p, Address)}
        self._launch = self.emitter.pure("int", f"p.words[{self._words}]")

    def parameter(self, parameter: Expr | Number) -> Register:
        return self._numbers[parameter]

    def base(self, access: Access) -> Pointer:
        assert isinstance(access.address, Address)
        return Pointer(self, self._starts[access.address], access.dtype)

    def fail_if(self, condition: Register) -> None:
        """The thread ends, so no barrier may follow."""
        self._may_fail = True
        with self.when(condition):
            self.emitter.line(f"atomic_cmpxchg(status, 0, {self._launch});")
            self.ret()

    @contextmanager
    def each_item(self, extents: Sequence[Index]) -> Iterator[list[Index]]:
        """A thread for each position, for kernels whose threads never meet."""
        item = self._named(int32, "get_global_id(0)")
        with self.when(item < reduce(mul, extents, 1)):
            yield self.position(item, extents)

    def work_group(self, extents: Sequence[Index], threads: int) -> list[Index]:
        """A work-group of `threads` for each position. Gives that of this one."""
        self.threads = threads
        return self.position(self._named(int32, "get_group_id(0)"), extents)

    @property
    def thread(self) -> Index:
        """This thread's number in its work-group."""
        return self._named(int32, "get_local_id(0)") if self.threads > 1 else 0

    @contextmanager
    def loop(
        self, stop: Index, *, start: Index = 0, step: int = 1, unroll: int = 0
    ) -> Iterator[Index]:
        if isinstance(start, int) and isinstance(stop, int) and len(range(start, stop, step)) == 1:
            yield start
            return
        (first,), (end,) = (bound.handle for bound in self.unify(start, stop))
        if unroll and self._unrolls:
            self.emitter.line(f"#pragma unroll {unroll}")
        name = f"i{len(self.emitter.lines)}"
        with self.emitter.block(f"for (int {name} = {first}; {name} < {end}; {name} += {step})"):
            yield Register(self, (name,), int32)

    @contextmanager
    def shared_loop(self, stop: Index, first: Index, step: int, unroll: int = 0) -> Iterator[Index]:
        """Every `step`-th index from `first < step`, in a loop that is alike for all threads."""
        is_even = isinstance(stop, int) and stop % step == 0
        with self.loop(stop, step=step, unroll=unroll) as start:
            index = start + first
            with self.when(is_even or step == 1 or index < stop):
                yield index

    def divmod(self, index: Index, divisor: int) -> tuple[Register, Register]:
        """For an index that is not negative, which is cheaper to divide."""
        unsigned = self.as_register(index).view(np.dtype(np.uint32))
        return (unsigned // divisor).view(int32), (unsigned % divisor).view(int32)

    def volume(self, dims: Sequence[Dim]) -> Index:
        return reduce(mul, self.sizes(dims), 1)

    def walk(self, pointer: Pointer, flat: Index, walks: Sequence[Walk]) -> Pointer:
        """The `flat`-th element that these loops visit."""
        position = self.position(flat, self.sizes([extent for extent, _ in walks]))
        strides = self.sizes([stride for _, stride in walks])
        return pointer + sum(map(mul, position, strides))

    def load_if(self, condition: Truth, pointer: Pointer, lanes: int, fill: float) -> Register:
        """Where the condition fails, `fill`, and no memory is touched."""
        if condition is True:
            return pointer.load(lanes)
        otherwise = self.constant(fill, uint8 if pointer.dtype == bool_ else pointer.dtype, lanes)
        if not isinstance(condition, Register):
            return otherwise.astype(pointer.dtype)
        loaded = self.emitter.load_if(condition, pointer.handle, otherwise)
        return Register(self, loaded, otherwise.dtype, lanes).astype(pointer.dtype)

    def is_within(self, index: Index, limit: Index) -> Truth:
        """`0 <= index < limit`, in one comparison."""
        low, high = (x.view(np.dtype(np.uint32)) for x in self.unify(index, limit))
        return low < high

    def local_array(self, dtype: DType, count: int) -> Pointer:
        """Memory that the work-group shares, aligned for vectors of four."""
        name, quad = f"shared{len(self._arrays)}", f"u{c_type(np.dtype(f'i{dtype.itemsize}'), 4)}"
        self._arrays.append(f"  local {quad} {name}[{max(-(-count // 4), 1)}];")
        return Pointer(self, Place("local", quad, name), dtype)

    def barrier(self) -> None:
        if self.threads > 1:
            self.emitter.line("barrier(CLK_LOCAL_MEM_FENCE);")

    def combined(
        self,
        value: Register,
        combine: Callable[[Register, Register], Register],
        sharers: int,
        stride: int = 1,
    ) -> Register:
        """Combine the values of `sharers` threads, `stride` apart. Both are powers of two.

        All of them get the same result. In a loop, another barrier must follow.
        """
        while sharers > 1:
            radix, lanes = min(sharers, RADIX), value.lanes
            slots = self.local_array(value.dtype, self.threads * lanes)
            (slots + self.thread * lanes).store(value)
            self.barrier()
            first = slots + (self.thread & ~((radix - 1) * stride)) * lanes
            values = [(first + n * stride * lanes).load(lanes) for n in range(radix)]
            while len(values) > 1:
                values = list(map(combine, values[::2], values[1::2]))
            value, sharers, stride = values[0], sharers // radix, stride * radix
        return value

    def finish(self) -> tuple[str, Interface]:
        symbol, counts = self._signature.symbol, any(a.steps for a in self._addresses)
        arguments = [
            f"struct {symbol}_parameters p",
            *(f"global uchar *restrict m{n}" for n in range(len(self._addresses))),
            *["int4 turns"] * counts,
            *["volatile global int *status"] * self._may_fail,
        ]
        size = 8 * (self._words + len(arguments)) + 16 * counts  # which are aligned to 16 bytes
        lines = [
            f"struct {symbol}_parameters {{ long words[{self._words + 1}]; }};",
            f"kernel __attribute__((reqd_work_group_size({self.threads}, 1, 1)))",
            f"void {symbol}({', '.join(arguments)}) {{",
            *self._arrays,
            *self.emitter.lines,
            "}\n",
        ]
        return "\n".join(lines), Interface(self.threads, counts, self._may_fail, size)

    def _number(self, parameter: Expr | Number) -> Register:
        dtype = parameter.dtype if isinstance(parameter, Number) else int32
        word = f"p.words[{self._signature.places[parameter]}]"
        return self._named(np.dtype(f"i{dtype.itemsize}"), word).view(dtype)

    def _start(self, address: Address) -> Place:
        place = self._signature.places[address]
        terms = [f"m{self._addresses.index(address)}", f"p.words[{place + 1}]"]
        for word, (counter, _) in enumerate(address.steps, place + 2):
            terms.append(f"turns.s{counter - FIRST_COUNTER} * p.words[{word}]")
        return Place("global", "uchar", self.emitter.pure("global uchar *", " + ".join(terms)))

    def _named(self, dtype: DType, expression: str) -> Register:
        return Register(self, (self.emitter.pure(c_type(dtype), expression),), dtype)


def write_kernels(signatures: Iterable[KernelSignature], target: Target) -> Code:
    sources, interfaces = [PRELUDE], {}
    for signature in signatures:
        k = Writer(signature, target)
        signature.kernel.emit(k)
        source, interfaces[signature.symbol] = k.finish()
        sources.append(source)
    return Code("\n".join(sources), target.build_options, interfaces)
