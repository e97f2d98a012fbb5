"""The interface between the kernel language and the code that a backend generates."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

from nnweave.ir import DType

Handle: TypeAlias = Any
"""An emitter's own name for a value, a pointer or a variable. The language only passes it back."""


class Typed(Protocol):
    """An operand: a scalar if it has one lane, else a vector."""

    handle: Handle
    dtype: DType
    lanes: int


class Emitter(ABC):
    """Writes the body of one function, in the order of the calls.

    Control flow is structured, and a handle is used only inside the block that made it. Operands
    that are combined have one type and one number of lanes, unless a method says otherwise.
    """

    divides_exactly = True
    """Whether float32 `/` is correctly rounded. If not, it must be within 4 ULP."""

    @abstractmethod
    def constant(self, number: int | float, dtype: DType, lanes: int) -> Handle: ...

    @abstractmethod
    def lane_numbers(self, dtype: DType, lanes: int) -> Handle:
        """The vector 0, 1, 2 and so on."""

    @abstractmethod
    def arithmetic(self, symbol: str, a: Typed, b: Typed) -> Handle:
        """One of C's `+ - * / % & | ^ << >>`. Integers wrap around, and floats round each time."""

    @abstractmethod
    def negate(self, x: Typed) -> Handle:
        """Flip the sign of a float."""

    @abstractmethod
    def compare(self, symbol: str, a: Typed, b: Typed) -> Handle:
        """One of `< <= > >= ==`, as a bool for each lane. All are false for NaN."""

    @abstractmethod
    def is_nan(self, x: Typed) -> Handle: ...

    @abstractmethod
    def select(self, condition: Typed, then: Typed, otherwise: Typed) -> Handle:
        """The condition may be a scalar while the others are vectors."""

    @abstractmethod
    def convert(self, x: Typed, dtype: DType) -> Handle:
        """As C's cast, to any type but bool. True becomes 1."""

    def narrow(self, x: Typed, dtype: DType) -> Handle:
        """`convert` for an int32 that fits `dtype`, so that a saturating instruction may do it."""
        return self.convert(x, dtype)

    @abstractmethod
    def bitcast(self, x: Typed, dtype: DType, lanes: int) -> Handle: ...

    @abstractmethod
    def vector(self, elements: Sequence[Typed], lanes: int) -> Handle:
        """Scalars side by side, followed by zeros."""

    @abstractmethod
    def extract(self, x: Typed, lane: int) -> Handle: ...

    @abstractmethod
    def shuffle(self, a: Typed, b: Typed, lanes: Sequence[int]) -> Handle:
        """These lanes of the vector `a` followed by `b`."""

    @abstractmethod
    def builtin(self, name: str, *operands: Typed) -> Handle:
        """One of `muladd`, `sqrt`, `fabs` and `copysign` for floats, or `any` for a bool vector.

        `muladd` may round once or twice. Others are called only where `has_builtin` allows.
        """

    def has_builtin(self, name: str, x: Typed) -> bool:
        """Whether one of these is fast for the float `x`. If not, `numeric` writes it out.

        `rint` and `floor`; `round_to_int32`, which is `rint` as an integer; `minimum` and
        `maximum`, which give NaN if an operand is NaN; `fmin` and `fmax`, which give the other.
        A target without float64 must offer `sin`, `cos`, `pow` and `fmod`, which would use it.
        """
        return False

    @abstractmethod
    def offset(self, pointer: Handle, dtype: DType, elements: Typed) -> Handle:
        """Move a pointer. Pointers have no type of their own, and need not be aligned."""

    @abstractmethod
    def load(self, pointer: Handle, dtype: DType, lanes: int) -> Handle: ...

    @abstractmethod
    def store(self, pointer: Handle, x: Typed) -> None: ...

    @abstractmethod
    def load_masked(self, pointer: Handle, dtype: DType, mask: Typed) -> Handle:
        """Where `mask` is false, no memory is touched and the lane is zero."""

    @abstractmethod
    def store_masked(self, pointer: Handle, x: Typed, mask: Typed) -> None: ...

    @abstractmethod
    def declare(self, initial: Typed) -> Handle:
        """A variable, for use in the current block and those within it."""

    @abstractmethod
    def read(self, variable: Handle) -> Handle:
        """Its present value, which a later `assign` must not change."""

    @abstractmethod
    def assign(self, variable: Handle, x: Typed) -> None: ...

    @abstractmethod
    def when(self, condition: Typed) -> AbstractContextManager[None]:
        """C's `if`."""

    @abstractmethod
    def while_loop(self, condition: Callable[[], Typed]) -> AbstractContextManager[None]:
        """Call `condition` once, to write the test at the start of the loop's block."""

    @abstractmethod
    def do_while(self, condition: Callable[[], Typed]) -> AbstractContextManager[None]:
        """Call `condition` once, to write the test at the end of the loop's block."""

    @abstractmethod
    def ret(self, result: Typed | None) -> None: ...
