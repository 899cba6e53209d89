"""Size expressions as a list of instructions, which native code evaluates in microseconds.

For `s0 * 384 + 64`, with `s0` in register 0:

    r2 = MULTIPLY r0, r1     ; r1 holds 384
    r4 = ADD r2, r3          ; r3 holds 64

Each distinct part of the expressions is computed once. `formulas.ll` has the loop that runs them.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache, cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import BOOL, F32, INDEX, Array, DType
from edgefuse.host import address_of

Op = IntEnum(
    "Op",
    "ADD MULTIPLY DIVIDE FLOOR_DIVIDE MIN MAX LESS EQUAL AND OR XOR SELECT "
    "REAL_ADD REAL_MULTIPLY REAL_DIVIDE FLOOR RINT SQRT SINGLE FROM_INTEGER TO_INTEGER "
    "REAL_LESS REAL_EQUAL FIRST_FIT COARSEN",
    start=0,
)
_LOWEST, _HIGHEST = -(1 << 63), (1 << 63) - 1
_SIMPLE = {
    "add": Op.ADD, "mul": Op.MULTIPLY, "div": Op.DIVIDE, "floordiv": Op.FLOOR_DIVIDE,
    "min": Op.MIN, "max": Op.MAX, "lt": Op.LESS, "eq": Op.EQUAL,
    "and": Op.AND, "or": Op.OR, "xor": Op.XOR, "select": Op.SELECT,
}  # fmt: skip
_SIMPLE_REAL = {
    "add": Op.REAL_ADD, "mul": Op.REAL_MULTIPLY, "div": Op.REAL_DIVIDE, "lt": Op.REAL_LESS,
    "eq": Op.REAL_EQUAL, "floor": Op.FLOOR, "rint": Op.RINT, "sqrt": Op.SQRT,
}  # fmt: skip


class Register(NamedTuple):
    """A position in the array that `Formulas.evaluate` fills."""

    number: int


@cache
def _evaluator() -> Callable[[int, int, int, int], None]:
    from edgefuse.native.support import library

    pointer, word = ctypes.c_void_p, ctypes.c_int64
    return ctypes.PYFUNCTYPE(None, pointer, pointer, word, word)(library().address("evaluate"))


class Formulas:
    """Add variables and expressions, and then evaluate them any number of times."""

    def __init__(self, variables: Sequence[E.Expr] = ()) -> None:
        self._initial: list[int] = []
        self._words: list[int] = []
        self._known: dict[Any, Register] = {}
        """By expression, by constant and by instruction."""
        for name in variables:
            self.variable(name)

    @property
    def mark(self) -> int:
        """Where the next instruction will be, for evaluating a part of them."""
        return len(self._words)

    @property
    def words(self) -> Sequence[int]:
        return self._words

    def blank(self) -> Array:
        """Registers that hold the constants. Nothing may be added after the first call."""
        return self._constants.copy()

    def evaluate(self, registers: Array, start: int = 0, stop: int | None = None) -> None:
        """Fills in the results between two marks, once the caller has set the variables."""
        stop = len(self._words) if stop is None else stop
        if start < stop:
            _evaluator()(self._code[1], address_of(registers), start, stop)

    def at(self, values: Sequence[int]) -> Array:
        """All the registers, for these values of the first variables."""
        registers = self.blank()
        registers[: len(values)] = values
        self.evaluate(registers)
        return registers

    @cached_property
    def _constants(self) -> Array:
        return np.array(self._initial, np.int64)

    @cached_property
    def _code(self) -> tuple[Array, int]:
        words = np.array(self._words, np.int64)
        return words, words.ctypes.data

    def variable(self, name: E.Expr, register: Register | None = None) -> Register:
        """A new register for a variable, or one more name for a register."""
        self._known[name] = self._new(0) if register is None else register
        return self._known[name]

    def cells(self, values: Sequence[int]) -> list[Register]:
        """New registers side by side, which start with these values. No formula writes them."""
        return list(map(self._new, values))

    def preset(self, cell: Register, value: int) -> None:
        self._initial[cell.number] = value

    def constant(self, value: int) -> Register:
        if value not in self._known:
            self._known[value] = self._new(min(max(value, _LOWEST), _HIGHEST))
        return self._known[value]

    def apply(self, op: Op, *operands: Register) -> Register:
        key = (op, *operands)
        if key not in self._known:
            result = self._known[key] = self._new(0)
            self._words += (op, result.number, *[x.number for x in operands], 0, 0)[:5]
        return self._known[key]

    def first_fit(
        self, nbytes: Register, rivals: Sequence[tuple[Register, Register]], cap: int
    ) -> Register:
        """The lowest aligned offset whose `nbytes` miss each rival's range, and lie in one stretch
        of `cap` bytes."""
        listed = self._new(len(rivals))
        self._initial += [x.number for rival in rivals for x in rival]
        return self.apply(Op.FIRST_FIT, nbytes, listed, self.constant(cap))

    def coarsened(self, x: Register, least_step: int) -> Register:
        """A count, rounded up so that it seldom changes as it grows: to a multiple of `least_step`,
        which is a power of two, and to at most four values each time that it doubles."""
        return self.apply(Op.COARSEN, x, self.constant(least_step))

    def register(self, root: E.Expr) -> Register:
        """Where the value of an expression of the variables will be."""
        if root not in self._known:
            for x in E.postorder([root], self._known):
                self._known[x] = self._translate(x, [self._known[arg] for arg in x.args])
        return self._known[root]

    def _new(self, value: int) -> Register:
        self._initial.append(value)
        return Register(len(self._initial) - 1)

    def _real_constant(self, value: float) -> Register:
        return self.constant(struct.unpack("q", struct.pack("d", value))[0])

    def _scaled(self, x: Register, factor: int) -> Register:
        return x if factor == 1 else self.apply(Op.MULTIPLY, x, self.constant(factor))

    def _translate(self, x: E.Expr, args: list[Register]) -> Register:
        if x.is_const:
            return self._real_constant(x.value) if x.dtype.is_float else self.constant(int(x.value))
        assert args, f"{x} has no value yet"
        if x.op == "cast":
            return self._cast(args[0], x.args[0].dtype, x.dtype)
        if x.op == "le":
            less, equal = self._comparisons(x.args[0].dtype)
            return self.apply(Op.OR, self.apply(less, *args), self.apply(equal, *args))
        if x.args[0].dtype.is_float:
            return self._rounded(self._real(x.op, *args), x.dtype)
        return self._rounded(self._integer(x, args), x.dtype)

    @staticmethod
    def _comparisons(dtype: DType) -> tuple[Op, Op]:
        return (Op.REAL_LESS, Op.REAL_EQUAL) if dtype.is_float else (Op.LESS, Op.EQUAL)

    def _integer(self, x: E.Expr, args: list[Register]) -> Register:
        add, a, b = partial(self.apply, Op.ADD), args[0], args[-1]
        match x.op:
            case "sum":
                coefficients, constant = x.attr
                total = reduce(add, map(self._scaled, args, coefficients))
                return add(total, self.constant(constant)) if constant else total
            case "product":
                return reduce(partial(self.apply, Op.MULTIPLY), args)
            case "mod" | "rem":
                whole = self.apply(Op.FLOOR_DIVIDE if x.op == "mod" else Op.DIVIDE, a, b)
                rest = add(a, self._scaled(self.apply(Op.MULTIPLY, whole, b), -1))
                return rest if x.args[1].lo > 0 else self.apply(Op.SELECT, b, rest, b)
            case "sub":
                return add(a, self._scaled(b, -1))
            case "neg":
                return self._scaled(a, -1)
            case "abs":
                return self.apply(Op.MAX, a, self._scaled(a, -1))
            case "not":
                return self.apply(Op.XOR, a, self.constant(1 if x.dtype is BOOL else -1))
        return self.apply(_SIMPLE[x.op], *args)

    def _real(self, op: str, *args: Register) -> Register:
        a, b, real = args[0], args[-1], self._real

        def signed(size: Register) -> Register:
            negative = real("lt", a, self._real_constant(0))
            return self.apply(Op.SELECT, negative, real("neg", size), size)

        match op:
            case "neg":
                return real("mul", a, self._real_constant(-1))
            case "sub":
                return real("add", a, real("neg", b))
            case "abs":
                return signed(a)
            case "min" | "max":
                return self.apply(Op.SELECT, real("lt", a, b), *(args if op == "min" else (b, a)))
            case "ceil":
                return real("neg", real("floor", real("neg", a)))
            case "trunc":
                return signed(real("floor", real("abs", a)))
            case "round":  # The largest double below a half, so that nothing below one rounds up.
                half = self._real_constant(0.49999999999999994)
                return signed(real("floor", real("add", real("abs", a), half)))
            case "rem":
                return real("sub", a, real("mul", real("trunc", real("div", a, b)), b))
        return self.apply(_SIMPLE_REAL[op], *args)

    def _cast(self, x: Register, before: DType, after: DType) -> Register:
        if after is BOOL:
            is_zero = self.apply(self._comparisons(before)[1], x, self.constant(0))
            return self.apply(Op.XOR, is_zero, self.constant(1))
        if before.is_float != after.is_float:
            x = self.apply(Op.FROM_INTEGER if after.is_float else Op.TO_INTEGER, x)
        return self._rounded(x, after)

    def _rounded(self, x: Register, dtype: DType) -> Register:
        """A result of 64 bits, as one of `dtype`."""
        if dtype is F32:
            return self.apply(Op.SINGLE, x)
        if dtype is BOOL or dtype is INDEX or dtype.bits == 64:
            return x
        lowest, mask = int(dtype.lowest), self.constant((1 << dtype.bits) - 1)
        wrapped = self.apply(Op.AND, self.apply(Op.ADD, x, self.constant(-lowest)), mask)
        return self.apply(Op.ADD, wrapped, self.constant(lowest))
