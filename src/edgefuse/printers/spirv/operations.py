"""Spells one scalar operation in SPIR-V, given the names of its operands.

An integer of under 32 bits is held in 32, extended as its sign asks, and a float16 is held as its
bits. So no device needs arithmetic on small types.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from edgefuse.dtypes import BOOL, F16, INDEX, DType
from edgefuse.expr import Expr
from edgefuse.printers.spirv.module import Module

_COMPARISONS = {"lt": "LessThan", "le": "LessThanEqual", "eq": "Equal"}
_LOGICAL = {"and": "And", "or": "Or", "xor": "NotEqual", "not": "Not"}
_FLOAT = {"add": "FAdd", "sub": "FSub", "mul": "FMul", "div": "FDiv"}
_FUNCTIONS = {"abs": "FAbs", "rint": "RoundEven", "fmax": "NMax"}
"""Those of GLSL.std.450 that have another name than ours."""
_WRAPPING = {
    "add": "IAdd", "sub": "ISub", "mul": "IMul", "neg": "SNegate", "not": "Not",
    "shl": "ShiftLeftLogical",
}  # fmt: skip
_BITWISE = {"and": "BitwiseAnd", "or": "BitwiseOr", "xor": "BitwiseXor"}


def _sign(dtype: DType) -> str:
    return "S" if dtype.kind in ("int", "index") else "U"


class Operations:
    def __init__(self, module: Module, wide: bool) -> None:
        self.module, self._wide = module, wide

    def type(self, dtype: DType) -> str:
        if dtype is BOOL:
            return "%bool"
        if dtype.is_float and dtype is not F16:
            return f"%f{dtype.bits}"
        return "%u64" if dtype.bits == 64 and (dtype is not INDEX or self._wide) else "%u32"

    def constant(self, value: float, dtype: DType) -> str:
        number = int(np.float16(value).view(np.uint16)) if dtype is F16 else value
        return self.module.constant(number, self.type(dtype))

    def spell(self, node: Expr, args: Sequence[str]) -> str:
        op, kind, value = node.op, self.type(node.dtype), self.module.value
        if op == "const":
            return self.constant(node.value, node.dtype)
        if op == "word":
            return value("CompositeExtract", kind, args[0], node.attr)
        if op == "select":
            return value("Select", kind, *args)
        if op in _COMPARISONS:
            dtype = node.args[0].dtype
            prefix = "FOrd" if dtype.is_float else "I" if op == "eq" else _sign(dtype)
            return value(prefix + _COMPARISONS[op], kind, *args)
        if op == "cast":
            return self._cast(args[0], node.args[0], node.dtype)
        if op == "bitcast":
            x = self.as_type(args[0], self.type(node.args[0].dtype), kind)
            return x if _sign(node.dtype) == _sign(node.args[0].dtype) else self.fit(x, node.dtype)
        if node.dtype is BOOL:
            return value(f"Logical{_LOGICAL[op]}", kind, *args)
        if node.dtype.is_float:
            if op in _FLOAT:
                return value(_FLOAT[op], kind, *args, exact=True)
            if op == "neg":
                return value("FNegate", kind, *args)
            return self.module.function(_FUNCTIONS.get(op, op.capitalize()), kind, *args)
        return self._integer(node, kind, args)

    def as_type(self, x: str, before: str, after: str) -> str:
        return x if before == after else self.module.value("Bitcast", after, x)

    def resized(self, x: str, before: str, after: str, sign: str) -> str:
        module, value = self.module, self.module.value
        if before == after:
            return x
        if after == "%u32" or sign == "U":
            return value("UConvert", after, x)
        # Mesa 22.3 is wrong when it compares what it has seen widened with a constant.
        signs = value("ShiftRightArithmetic", before, x, module.constant(31))
        return value("Bitcast", after, value("CompositeConstruct", "%u32x2", x, signs))

    def fit(self, x: str, dtype: DType) -> str:
        """The low bits of a word, as a value of this type is held."""
        value, constant = self.module.value, self.module.constant
        if dtype.bits >= 32:
            return x
        if dtype.kind == "int":
            return value("BitFieldSExtract", "%u32", x, constant(0), constant(dtype.bits))
        return value("BitwiseAnd", "%u32", x, constant((1 << dtype.bits) - 1))

    def _cast(self, x: str, source: Expr, after: DType) -> str:
        module, value, before, kind = self.module, self.module.value, source.dtype, self.type(after)
        if F16 in (before, after):
            module.converts_halves = True
            if before is F16:
                pair = module.function("UnpackHalf2x16", "%f32x2", x)
                return value("CompositeExtract", kind, pair, 0)
            half = value("FConvert", "%f16", x)
            pair = value("CompositeConstruct", "%f16x2", half, module.zero("%f16"))
            # NVIDIA's compiler drops a rounding that is widened again, even with NoContraction.
            # It cannot see through this, which only turns one NaN into another.
            bits = value("Bitcast", kind, pair)
            return module.function("UMin", kind, bits, module.constant(0xFFFE))
        if before is BOOL:
            return value("Select", kind, x, self.constant(1, after), self.constant(0, after))
        if after.is_float:
            return value("FConvert" if before.is_float else f"Convert{_sign(before)}ToF", kind, x)
        if before.is_float:
            sign = _sign(after) if after.bits >= 32 else "S"
            return self.fit(value(f"ConvertFTo{sign}", kind, x), after)
        x = self.resized(x, self.type(before), kind, _sign(before))
        return x if after.lowest <= source.lo and source.hi <= after.highest else self.fit(x, after)

    def _integer(self, node: Expr, kind: str, args: Sequence[str]) -> str:
        module, value, op, dtype = self.module, self.module.value, node.op, node.dtype
        sign = _sign(dtype)
        if op in _WRAPPING:
            x = value(_WRAPPING[op], kind, *args)
            return self.fit(x, dtype) if (node.lo, node.hi) == (dtype.lowest, dtype.highest) else x
        if op in _BITWISE:
            return value(_BITWISE[op], kind, *args)
        if op == "shr":
            return value("ShiftRight" + ("Arithmetic" if sign == "S" else "Logical"), kind, *args)
        if op in ("min", "max", "abs"):
            x = module.function(sign + op.capitalize(), kind, *args)
            return self.fit(x, dtype) if op == "abs" else x
        if op in ("div", "rem", "floordiv", "mod"):
            return self._division(node, kind, *args)
        if op == "sum":
            return self._sum(node, kind, args)
        if op == "product":
            x, *others = args
            for other in others:
                x = value("IMul", kind, x, other)
            return x
        if op == "clz":
            x = args[0]
            if dtype.bits < 32:
                x = value("BitwiseAnd", kind, x, module.constant((1 << dtype.bits) - 1))
            top = module.function("FindUMsb", kind, x)
            return value("ISub", kind, module.constant(dtype.bits - 1), top)
        if op == "mul_hi":
            return value("CompositeExtract", kind, self.two_words("SMulExtended", *args), 1)
        if op == "half_fma":
            module.converts_halves = True
            pairs = (value("Bitcast", "%f16x2", arg) for arg in args)
            return value("Bitcast", kind, module.function("Fma", "%f16x2", *pairs))
        assert op == "dot", op
        module.need("DotProduct", "DotProductInput4x8BitPacked")
        total, a, b = args
        name = {"s8s8": "SDot", "u8s8": "SUDot", "u8u8": "UDot"}[node.attr]
        return value("IAdd", kind, total, value(name, kind, b, a, "PackedVectorFormat4x8Bit"))

    def two_words(self, op: str, a: str, b: str) -> str:
        word = self.module.type("%u32")
        kind = self.module.declare("%two_words", f"OpTypeStruct {word} {word}")
        return self.module.value(op, kind, a, b)

    def _division(self, node: Expr, kind: str, a: str, b: str) -> str:
        """Vulkan leaves the remainder of a negative number undefined."""
        value, is_quotient = self.module.value, node.op in ("div", "floordiv")
        if node.args[0].lo >= 0 and (node.args[1].lo >= 0 or node.dtype is INDEX):
            return value("UDiv" if is_quotient else "UMod", kind, a, b)
        quotient = value("SDiv", kind, a, b)
        if node.op == "div":
            return quotient
        rest = value("ISub", kind, a, value("IMul", kind, quotient, b))
        if node.op == "rem":
            return rest
        below = value("ShiftRightArithmetic", kind, rest, self.module.constant(int(kind[2:]) - 1))
        if is_quotient:
            return value("IAdd", kind, quotient, below)
        return value("IAdd", kind, rest, value("BitwiseAnd", kind, below, b))

    def _sum(self, node: Expr, kind: str, args: Sequence[str]) -> str:
        value, (coefficients, offset), total = self.module.value, node.attr, ""
        # Terms that are known earlier have the smaller numbers. Their sum can leave a loop.
        for k, x in sorted(zip(coefficients, args, strict=True), key=lambda term: _age(term[1])):
            term = x if k == 1 else value("IMul", kind, x, self.constant(k, INDEX))
            total = value("IAdd", kind, total, term) if total else term
        return value("IAdd", kind, total, self.constant(offset, INDEX)) if offset else total


def _age(name: str) -> tuple[int, str]:
    return len(name), name
