"""How LLVM IR spells each operation on values that are already computed."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from edgefuse.dtypes import BOOL, F16, F32, I32, INDEX, DType
from edgefuse.expr import Expr
from edgefuse.target import Target

_FLOATS = {16: "half", 32: "float", 64: "double"}
_INTRINSICS = {
    "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "trunc": "trunc", "rint": "rint",
    "round": "round", "abs": "fabs", "fma": "fmuladd", "min": "minimum", "max": "maximum",
}  # fmt: skip
_FLOAT_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "rem": "frem"}
_NEON = {
    "doubling_multiply": "sqdmulh", "rounding_shift": "srshl", "saturating_add": "sqadd",
    "saturate": "sqxtn", "long_multiply": "smull", "pair_sums": "saddlp",
}  # fmt: skip


@cache
def scalar_type(dtype: DType) -> str:
    return _FLOATS[dtype.bits] if dtype.is_float else "i1" if dtype is BOOL else f"i{dtype.bits}"


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


@cache
def type_of(dtype: DType, lanes: int = 1) -> str:
    return vector_of(scalar_type(dtype), lanes)


@cache
def suffix(dtype: DType, lanes: int) -> str:
    return (f"v{lanes}" if lanes > 1 else "") + f"{'f' if dtype.is_float else 'i'}{dtype.bits}"


def literal(value: float, dtype: DType, lanes: int = 1) -> str:
    if dtype is F16:
        text = f"0xH{int(np.float16(value).view(np.uint16)):04X}"
    elif dtype.is_float:
        text = f"0x{struct.unpack('<Q', struct.pack('<d', value))[0]:016X}"
    else:
        text = str(value).lower()
    return text if lanes == 1 else f"splat ({scalar_type(dtype)} {text})"


def _is_signed(dtype: DType) -> bool:
    return dtype.kind in ("int", "index")


class Operations:
    """`emit` writes one instruction and returns the name of its result."""

    def __init__(self, target: Target, emit: Callable[[str], str]) -> None:
        self.target, self.emit = target, emit
        self.declarations: dict[str, None] = {}

    def call(self, name: str, result: str, args: Sequence[tuple[str, str]]) -> str:
        """The text of a call, whose function is declared."""
        self.declarations[f"declare {result} @{name}({', '.join(t for t, _ in args)})"] = None
        return f"call {result} @{name}({', '.join(f'{t} {value}' for t, value in args)})"

    def spell(self, x: Expr, args: Sequence[str]) -> str:
        """`args` have as many lanes as `x`."""
        op, dtype, emit = x.op, x.dtype, self.emit
        own, theirs = type_of(dtype, x.lanes), type_of(x.args[-1].dtype, x.lanes)
        if op in ("lt", "le", "eq"):
            source = x.args[0].dtype
            if source.is_float:
                return emit(f"fcmp o{op} {theirs} {args[0]}, {args[1]}")
            sign = "" if op == "eq" else "s" if _is_signed(source) else "u"
            return emit(f"icmp {sign}{op} {theirs} {args[0]}, {args[1]}")
        if op == "select":
            return emit(
                f"select {type_of(BOOL, x.lanes)} {args[0]}, {own} {args[1]}, {own} {args[2]}"
            )
        if op == "cast":
            return self._cast(args[0], x.args[0].dtype, dtype, x.lanes)
        if op == "permute":
            name = "llvm.x86.avx512.vpermi2var.d.512"
            return emit(self.call(name, own, [(own, arg) for arg in args]))
        if op == "within":
            return args[0]
        if op == "pinned":
            return emit(f'call {own} asm sideeffect "", "=w,0"({own} {args[0]})')
        if op in _NEON:
            return self._neon(x, args)
        if op == "dot":
            return self._dot(x, *args)
        if dtype.is_float:
            return self._float(x, args)
        return (
            self._index(x, args)
            if dtype is INDEX and op not in ("min", "max")
            else self._integer(x, args)
        )

    def _neon(self, x: Expr, args: Sequence[str]) -> str:
        name, tail, theirs = _NEON[x.op], suffix(x.dtype, x.lanes), x.args[0].dtype
        operands = [(type_of(theirs, x.lanes), arg) for arg in args]
        if x.op == "doubling_multiply" and x.attr:
            name = "sqrdmulh"
        elif x.op == "saturate" and not _is_signed(x.dtype):
            name = "sqxtun"
        elif x.op == "pair_sums":
            operands = [("<8 x i16>", self.emit(f"bitcast <4 x i32> {args[0]} to <8 x i16>"))]
            tail += ".v8i16"
        own = type_of(x.dtype, x.lanes)
        return self.emit(self.call(f"llvm.aarch64.neon.{name}.{tail}", own, operands))

    def _cast(self, value: str, source: DType, dtype: DType, lanes: int) -> str:
        before, after = type_of(source, lanes), type_of(dtype, lanes)
        if source.is_float and not dtype.is_float:
            if dtype.bits < 32:
                return self._cast(self._cast(value, source, I32, lanes), I32, dtype, lanes)
            whole = self.emit(
                f"fpto{'s' if _is_signed(dtype) else 'u'}i {before} {value} to {after}"
            )
            return self.emit(f"freeze {after} {whole}")  # Out of range, it would be poison.
        grows = source is BOOL or source.bits < dtype.bits
        if source.is_float:
            name = "fpext" if grows else "fptrunc"
        elif dtype.is_float:
            name = "sitofp" if _is_signed(source) else "uitofp"
        elif before == after:
            return value
        else:
            name = ("sext" if _is_signed(source) else "zext") if grows else "trunc"
        return self.emit(f"{name} {before} {value} to {after}")

    def _float(self, x: Expr, args: Sequence[str]) -> str:
        own, emit = type_of(x.dtype, x.lanes), self.emit
        if x.op == "neg":
            return emit(f"fneg {own} {args[0]}")
        if x.op in _FLOAT_INSTRUCTIONS:
            return emit(f"{_FLOAT_INSTRUCTIONS[x.op]} {own} {args[0]}, {args[1]}")
        if x.op in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[x.op]}.{suffix(x.dtype, x.lanes)}"
            return emit(self.call(name, own, [(own, arg) for arg in args]))
        name, element = x.op + "f" * (x.dtype is F32), scalar_type(x.dtype)  # From the C library.
        if x.lanes == 1:
            return emit(self.call(name, element, [(element, arg) for arg in args]))
        result = "poison"
        for n in range(x.lanes):
            lane = [(element, emit(f"extractelement {own} {arg}, i32 {n}")) for arg in args]
            value = emit(self.call(name, element, lane))
            result = emit(f"insertelement {own} {result}, {element} {value}, i32 {n}")
        return result

    def _integer(self, x: Expr, args: Sequence[str]) -> str:
        op, dtype, own, emit = x.op, x.dtype, type_of(x.dtype, x.lanes), self.emit
        sign, tail = "s" if _is_signed(dtype) else "u", suffix(dtype, x.lanes)
        if op == "neg":
            return emit(f"sub {own} zeroinitializer, {args[0]}")
        if op == "not":
            return emit(
                f"xor {own} {args[0]}, {literal(True if dtype is BOOL else -1, dtype, x.lanes)}"
            )
        if op in ("abs", "clz"):
            name = f"llvm.{'abs' if op == 'abs' else 'ctlz'}.{tail}"
            return emit(self.call(name, own, [(own, args[0]), ("i1", "false")]))
        if op in ("min", "max"):
            return emit(self.call(f"llvm.{sign}{op}.{tail}", own, [(own, arg) for arg in args]))
        names = {"div": f"{sign}div", "rem": f"{sign}rem", "shr": "ashr" if sign == "s" else "lshr"}
        return emit(f"{names.get(op, op)} {own} {args[0]}, {args[1]}")

    def _index(self, x: Expr, args: Sequence[str]) -> str:
        own, emit = type_of(INDEX, x.lanes), self.emit
        if x.op == "product":
            result = args[0]
            for arg in args[1:]:
                result = emit(f"mul {own} {result}, {arg}")
            return result
        result = self._divide(x, *args)
        # LLVM's strength reduction would take such a division to be unsafe to hoist, and would
        # compute every address that depends on it anew in the innermost loop.
        return result if x.args[1].is_const else emit(f"freeze {own} {result}")

    def _divide(self, x: Expr, a: str, b: str) -> str:
        (top, bottom), own, emit = x.args, type_of(INDEX, x.lanes), self.emit
        name = "udiv" if x.op == "floordiv" else "urem"
        if top.lo >= 0 and max(top.hi, bottom.hi) < 1 << 32:
            half = type_of(I32, x.lanes)
            a, b = (emit(f"trunc {own} {arg} to {half}") for arg in (a, b))
            return emit(f"zext {half} {emit(f'{name} {half} {a}, {b}')} to {own}")
        if top.lo >= 0:
            return emit(f"{name} {own} {a}, {b}")
        # For a negative a, a // b == ~(~a // b).
        flip = emit(f"ashr {own} {a}, {literal(63, INDEX, x.lanes)}")
        quotient = emit(f"udiv {own} {emit(f'xor {own} {a}, {flip}')}, {b}")
        quotient = emit(f"xor {own} {quotient}, {flip}")
        return (
            quotient
            if x.op == "floordiv"
            else emit(f"sub {own} {a}, {emit(f'mul {own} {quotient}, {b}')}")
        )

    def byte_pairs(self, x: Expr, args: Sequence[str]) -> str:
        words, parts = type_of(I32, x.lanes // 2), f"<{2 * x.lanes} x i8>"
        pair = [(parts, self.emit(f"bitcast {words} {arg} to {parts}")) for arg in args]
        name = {8: "ssse3.pmadd.ub.sw.128", 16: "avx2.pmadd.ub.sw", 32: "avx512.pmaddubs.w.512"}
        return self.emit(self.call(f"llvm.x86.{name[x.lanes]}", type_of(x.dtype, x.lanes), pair))

    def _dot(self, x: Expr, total: str, a: str, b: str) -> str:
        own, bits, emit = type_of(I32, x.lanes), 32 * x.lanes, self.emit
        if x.attr == "u8s8" or (x.attr == "s16s16" and self.target.has_dot4):
            name = f"llvm.x86.avx512.{'vpdpbusd' if x.attr == 'u8s8' else 'vpdpwssd'}.{bits}"
            return emit(self.call(name, own, [(own, total), (own, a), (own, b)]))
        parts = f"<{4 * x.lanes} x i8>" if "s8" in x.attr else f"<{2 * x.lanes} x i16>"
        pair = [(parts, emit(f"bitcast {own} {arg} to {parts}")) for arg in (a, b)]
        if "s8" in x.attr:
            name = "sdot" if x.attr == "s8s8" else "smmla"
            name = f"llvm.aarch64.neon.{name}.v{x.lanes}i32.v{4 * x.lanes}i8"
            return emit(self.call(name, own, [(own, total), *pair]))
        name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[bits]
        return emit(f"add {own} {total}, {emit(self.call(f'llvm.x86.{name}', own, pair))}")
