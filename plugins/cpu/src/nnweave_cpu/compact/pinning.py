"""Keeps LLVM from rearranging a loop that needs nearly all of a microcontroller's registers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nnweave.compiler.dsl import Pointer, Register, Variable
from nnweave.ir import int32
from nnweave_cpu.llvm.function import LlvmFunction, function_of


def in_order(totals: Sequence[Variable], even: bool = False) -> None:
    """Make LLVM finish these sums before it loads more. Helium's need `even` registers."""
    for total in totals:
        x = total.value
        k = function_of(x)
        if k.target.is_microcontroller and x.dtype.itemsize == 4:
            if x.lanes == 1 and x.dtype == int32:
                total.value = k.opaque(x, "^Te" if even else "r")
            elif x.lanes == 4:
                total.value = k.opaque(x, "w")


def pinned(pointer: Pointer) -> Pointer:
    """The pointer in a register of its own, so that constant offsets from it cost nothing."""
    k = function_of(pointer)
    return Pointer(k, k.opaque(_as_register(pointer), "r").handle, pointer.dtype)


@contextmanager
def walking(
    k: LlvmFunction, turns: int, starts: Sequence[Pointer], strides: Sequence[int]
) -> Iterator[list[Pointer]]:
    """A loop with no state but its pointers."""
    variables = [k.variable(_as_register(start)) for start in starts]
    end = _as_register(starts[0] + turns * strides[0])
    with k.emitter.do_while(lambda: ~variables[0].value.equals(end)):
        current = [
            Pointer(k, v.value.handle, p.dtype) for v, p in zip(variables, starts, strict=True)
        ]
        yield current
        for variable, pointer, stride in zip(variables, current, strides, strict=True):
            variable.value = _as_register(pinned(pointer + stride))


def _as_register(pointer: Pointer) -> Register:
    """The int32 is nominal: the handle is still a pointer, so do no arithmetic on it."""
    return Register(pointer.k, pointer.handle, int32)
