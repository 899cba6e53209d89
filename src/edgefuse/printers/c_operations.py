"""Spells one scalar operation in C, given the text of its operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgefuse.dtypes import BOOL, F16, F32, I32, INDEX, U32, U64, DType, unsigned
from edgefuse.expr import Expr
from edgefuse.kernel import ir
from edgefuse.printers.c_dialects import Dialect

# How tightly a piece of text binds. Bitwise and logical operators are always bracketed when mixed.
ATOM, PREFIX, PRODUCT, SUM, COMPARISON, BITWISE, CHOICE = range(7)

_ARITHMETIC = {"add": ("+", SUM), "sub": ("-", SUM), "mul": ("*", PRODUCT)}
_ARITHMETIC |= {"div": ("/", PRODUCT), "rem": ("%", PRODUCT)}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "=="}
_BITWISE = {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_LOGICAL = {"and": "&&", "or": "||"}
_FLOAT_FUNCTIONS = {"abs": "fabs", "rem": "fmod"}
_COPIES = ("cast", "bitcast", "var", "register", "select", "min", "max", "abs")
"""Operations whose result may be a byte that was only widened."""


@dataclass(frozen=True)
class Text:
    code: str
    level: int = ATOM

    def within(self, level: int) -> str:
        """The text, bracketed if it binds less tightly than `level`."""
        return self.code if self.level <= level else f"({self.code})"


def repeats_operands(node: Expr) -> bool:
    """Whether the spelling names an operand twice."""
    return node.op in ("min", "max") or (node.op == "abs" and node.dtype.is_integer)


def _infix(a: Text, symbol: str, b: Text, level: int) -> Text:
    if level == BITWISE:
        loosest = COMPARISON if symbol in ("&&", "||") else PREFIX
        left = a.code if symbol == "&&" and a.level == level and "||" not in a.code else None
        return Text(f"{left or a.within(loosest)} {symbol} {b.within(loosest)}", level)
    left = a.within(level if level < COMPARISON else SUM)
    return Text(f"{left} {symbol} {b.within(level - 1)}", level)


def _choice(condition: Text, a: Text, b: Text) -> Text:
    parts = [part.within(BITWISE) for part in (condition, a, b)]
    return Text("{} ? {} : {}".format(*parts), CHOICE)


def _call(name: str, args: Sequence[Text]) -> Text:
    return Text(f"{name}({', '.join(arg.code for arg in args)})", PREFIX if "(" in name else ATOM)


def _signed(code: str) -> Text:
    return Text(code, PREFIX if code.startswith("-") else ATOM)


def _short_reciprocal(node: Expr) -> tuple[int, int] | None:
    """A factor and a shift that divide a small index within 32 bits. A compiler, which does not
    know that it is small, would take the high half of a long product."""
    top, divisor = node.args
    if not divisor.is_const or divisor.value.bit_count() == 1:
        return None
    for shift in range(32):
        factor = (1 << shift) // divisor.value + 1
        if top.hi * (factor * divisor.value - (1 << shift)) < 1 << shift:
            return (factor, shift) if top.hi * factor < 1 << 32 else None
    return None


class Operations:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect

    def spell(self, node: Expr, args: Sequence[Text]) -> Text:
        op = node.op
        if op == "const":
            return self.constant(node.value, node.dtype)
        if op in ("var", "register"):
            return Text(node.attr[0] if op == "var" else node.attr)
        if op == "load":
            return self._load(node, args)
        if op == "word":
            return Text(f"{args[0].code}.{'xyzw'[node.attr]}")
        if op == "part":
            vector = f"{self.dialect.type(node.dtype)}{4 // node.dtype.itemsize}"
            return Text(f"as_{vector}({args[0].code}).s{node.attr}")
        if op == "pack":
            name = f"{self.dialect.type(node.args[0].dtype)}{len(args)}"
            return Text(f"as_uint({self.dialect.vector(name, [arg.code for arg in args])})")
        if op == "select":
            return self._choose(node, *args)
        if op in _COMPARISONS:
            return _infix(args[0], _COMPARISONS[op], args[1], COMPARISON)
        if op in ("cast", "bitcast"):
            convert = self._cast if op == "cast" else self._bitcast
            return convert(args[0], node.args[0].dtype, node.dtype)
        if op in ("min", "max"):
            first = _infix(args[0], "<" if op == "min" else ">", args[1], COMPARISON)
            return self._choose(node, first, *args)
        if node.dtype is BOOL:
            if op == "not":
                return Text(f"!{args[0].within(PREFIX)}", PREFIX)
            if op == "xor":
                return _infix(args[0], "!=", args[1], COMPARISON)
            return _infix(args[0], _LOGICAL[op], args[1], BITWISE)
        if node.dtype is INDEX:
            return self._index(node, args)
        return self._float(node, args) if node.dtype.is_float else self._integer(node, args)

    def constant(self, value: float, dtype: DType) -> Text:
        if dtype is BOOL:
            return Text("true" if value else "false")
        if dtype.is_float:
            number = dtype.numpy.type(value)
            if dtype is F16 or not math.isfinite(value):
                word = unsigned(dtype.itemsize)
                bits = self.constant(int(np.asarray(number).view(word.numpy)), word)
                return self._bitcast(bits, word, dtype)
            self.dialect.type(dtype)
            return _signed(f"{number!s}f" if dtype is F32 else repr(float(value)))
        is_long = dtype.bits == 64 and (dtype is not INDEX or self.dialect.wide)
        suffix = "u" * (dtype in (U32, U64)) + self.dialect.long_suffix * is_long
        if value == -(1 << (63 if is_long else 31)):  # C has no literal for the least integer.
            return Text(f"{value + 1}{suffix} - 1", SUM)
        return _signed(f"{value}{suffix}")

    def element(self, buffer: ir.Buffer, index: Text, offset: int, unit: int, name: str) -> Text:
        """The value of the C type `name` that is `offset` such values after the place that is
        `index` steps of `unit` bytes in."""
        if buffer.space == "global" and not self.dialect.target.has_fast_int64:
            return Text(f"({self._address(buffer, index, unit, name)})[{offset}]")
        own = self.dialect.stored_type(buffer.dtype)
        if name == own and unit == buffer.dtype.itemsize:
            return Text(f"{buffer.name}[{index.code}]")
        base = buffer.name
        if unit != buffer.dtype.itemsize:
            base = f"({self.dialect.pointer(buffer, self.dialect.type(unsigned(unit)))}){base}"
        pointer = self.dialect.pointer(buffer, name)
        return Text(f"*({pointer})({base} + {index.within(PRODUCT)})", PREFIX)

    def point(self, pointer: ir.Buffer, source: ir.Buffer, index: Text) -> str:
        """Declares `pointer`, at an element of `source`."""
        name = self.dialect.stored_type(source.dtype)
        address = self._address(source, index, source.dtype.itemsize, name)
        return f"{self.dialect.pointer(source, name)}{pointer.name} = {address};"

    def _address(self, buffer: ir.Buffer, index: Text, unit: int, name: str) -> str:
        """An unsigned count of bytes needs no sign extended, and no shift in 64 bits."""
        start = buffer.name
        if index.code != "0":
            count = self._as(U64 if self.dialect.wide else U32, index).code
            count += f" * {unit}" * (unit > 1)
            start = f"(({self.dialect.pointer(buffer, 'uchar')}){start} + {count})"
        return f"({self.dialect.pointer(buffer, name)}){start}"

    def type_of(self, node: Expr) -> str:
        return self.dialect.type(node.dtype) + (str(node.lanes) if node.lanes > 1 else "")

    def _choose(self, node: Expr, *args: Text) -> Text:
        varying = [arm for arm in node.args[-2:] if not arm.is_const]
        may_be_byte = len(varying) == 1 and (node.dtype.itemsize == 1 or varying[0].op in _COPIES)
        function = self.dialect.chooser(node.dtype) if may_be_byte else None
        return _call(function, args) if function else _choice(*args)

    def _load(self, node: Expr, args: Sequence[Text]) -> Text:
        unit, offset = (arg.value for arg in node.args[2:])
        name = "uchar" if node.dtype is BOOL else self.type_of(node)
        value = self.element(node.attr, args[0], offset, unit, name)
        if node.args[1].is_const and node.args[1].value:
            return value
        if function := self.dialect.guarded_loader(node.attr, node.dtype):
            return _call(function, [args[1], Text(f"&{value.code}")])
        zero = self.constant(0, node.dtype)
        if node.lanes > 1:
            zero = Text(self.dialect.vector(name, [zero.code] * node.lanes), PREFIX)
        return _choice(args[1], value, zero)

    def _as(self, dtype: DType, x: Text) -> Text:
        return Text(f"({self.dialect.type(dtype)}){x.within(PREFIX)}", PREFIX)

    def _cast(self, x: Text, before: DType, after: DType) -> Text:
        if before is F16:
            return _call(self.dialect.widen_half(), [x])
        if after is F16:
            return _call(self.dialect.narrow_float(), [x])
        if before.is_float and after.bits < 32:
            x = self._as(I32, x)
        return x if self.dialect.type(before) == self.dialect.type(after) else self._as(after, x)

    def _bitcast(self, x: Text, before: DType, after: DType) -> Text:
        if before.bits >= 32 and (before.is_float or after.is_float):
            return _call(self.dialect.reinterpret(before, after), [x])
        return x if self.dialect.type(before) == self.dialect.type(after) else self._as(after, x)

    def _float(self, node: Expr, args: Sequence[Text]) -> Text:
        if node.op == "neg":
            return Text(f"-{args[0].within(ATOM)}", PREFIX)
        if node.op in _ARITHMETIC and node.op != "rem":
            symbol, level = _ARITHMETIC[node.op]
            return _infix(args[0], symbol, args[1], level)
        if node.op == "exp2" and self.dialect.target.ptx:
            return _call(self.dialect.quick_exp2(), args)
        name = _FLOAT_FUNCTIONS.get(node.op, node.op)
        return _call(self.dialect.function(name, node.dtype), args)

    def _integer(self, node: Expr, args: Sequence[Text]) -> Text:
        op, dtype = node.op, node.dtype
        word = U64 if dtype.bits == 64 else U32
        if op == "dot":
            return _call(self.dialect.dot(node.attr), args)
        if op == "half_fma":
            return _call(self.dialect.half_fma(), args)
        if op == "mul_hi":
            return _call(op, [self._as(I32, arg) for arg in args])
        if op == "clz":
            bits = self._as(word, self._as(unsigned(dtype.itemsize), args[0]))
            count = self._as(dtype, _call(self.dialect.function("clz", word), [bits]))
            return count if dtype.bits >= 32 else Text(f"{count.code} - {32 - dtype.bits}", SUM)
        if op in ("neg", "abs"):
            negated = self._as(dtype, _infix(Text("0"), "-", self._as(word, args[0]), SUM))
            negative = _infix(args[0], "<", Text("0"), COMPARISON)
            return negated if op == "neg" else _choice(negative, negated, args[0])
        if op == "not":
            return self._as(dtype, Text(f"~{args[0].within(PREFIX)}", PREFIX))
        symbol, level = _ARITHMETIC.get(op) or (_BITWISE[op], BITWISE)
        # Signed overflow is undefined, and so is shifting a negative number left.
        fits = (node.lo, node.hi) != (dtype.lowest, dtype.highest) and op != "shl"
        if op in ("add", "sub", "mul", "shl") and dtype is not word and not fits:
            a, b = (self._as(word, arg) for arg in args)
            return self._as(dtype, _infix(a, symbol, b, level))
        result = _infix(args[0], symbol, args[1], level)
        return self._as(dtype, result) if op == "div" and dtype.bits < 32 else result

    def _index(self, node: Expr, args: Sequence[Text]) -> Text:
        if node.op == "sum":
            return self._sum(node, args)
        if node.op == "product":
            return Text(" * ".join(arg.within(PREFIX) for arg in args), PRODUCT)
        symbol = {"floordiv": "/", "mod": "%"}[node.op]
        if node.args[0].lo >= 0:
            word = U64 if self.dialect.wide else U32
            if not self.dialect.target.has_fast_int64 and (short := _short_reciprocal(node)):
                top = self._as(word, args[0]).code
                quotient = self._as(INDEX, Text(f"{top} * {short[0]}u >> {short[1]}", BITWISE))
                if symbol == "/":
                    return quotient
                return _infix(args[0], "-", _infix(quotient, "*", args[1], PRODUCT), SUM)
            return self._as(INDEX, _infix(self._as(word, args[0]), symbol, args[1], PRODUCT))
        index = self.dialect.type(INDEX)
        body = "a / b - (a % b < 0)" if symbol == "/" else "a % b + (a % b < 0 ? b : 0)"
        name = f"floor_{'divide' if symbol == '/' else 'modulo'}{64 if self.dialect.wide else 32}"
        self.dialect.define(index, name, f"{index} a, {index} b", f"return {body};")
        return _call(name, args)

    def _sum(self, node: Expr, args: Sequence[Text]) -> Text:
        coefficients, offset = node.attr
        terms = sorted(zip(coefficients, args, strict=True), key=lambda term: -term[0])
        code = ""
        for k, arg in terms:
            term = arg.within(PRODUCT)
            if abs(k) != 1:
                term += f" * {self.constant(abs(k), INDEX).code}"
            code += f" {'-' if k < 0 else '+'} {term}"
        if offset:
            code += f" {'-' if offset < 0 else '+'} {self.constant(abs(offset), INDEX).code}"
        return Text(code[3:] if code.startswith(" + ") else "0" + code, SUM)
