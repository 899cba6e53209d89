"""Scalar expressions as elementwise TOSA operators.

The leaves of an expression stand for whole tensors, which broadcast as in NumPy. Each
sub-expression gets a tensor that holds its exact value, in whichever type was at hand.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import BOOL, F32, I32, I64, INDEX, U32, Array, DType, dtype_of
from edgefuse.exporters.tosa import limbs, patterns
from edgefuse.exporters.tosa import steps as S
from edgefuse.exporters.tosa.expansions import expand, general_rescale
from edgefuse.exporters.tosa.steps import Ref
from edgefuse.exporters.tosa.storage import fits, type_of, working_type
from edgefuse.expr import Expr
from edgefuse.expr.evaluate import apply_numpy
from edgefuse.importers.tosa.records import DTYPES

_FUNCTIONS = ("ceil", "cos", "erf", "exp", "floor", "log", "pow", "rsqrt", "sigmoid", "sin", "tanh")
_OPERATORS = {
    **{name: name.upper() for name in (*_FUNCTIONS, "abs", "add", "clz", "mul", "sub")},
    **{name: f"BITWISE_{name.upper()}" for name in ("and", "or", "xor", "not")},
    "div": "INTDIV",
    "min": "MINIMUM",
    "max": "MAXIMUM",
    "shl": "LOGICAL_LEFT_SHIFT",
    "shr": "ARITHMETIC_RIGHT_SHIFT",
    "rounding_shift": "ARITHMETIC_RIGHT_SHIFT",
    "high_product": "MUL",
}
_COMPARISONS = {"lt": "GREATER", "le": "GREATER_EQUAL", "eq": "EQUAL"}
_SIGNLESS = ("add", "sub", "mul", "and", "or", "xor", "not", "shl", "clz", "eq", "select")
"""Operations that give the same bits for signed and unsigned operands."""
_UNFOLDED = ("rsqrt", "nearest", "rounding_shift", "high_product")
WIDE = "integers that may not fit int32"


def operation(op: str, operands: list[Ref], type: str) -> Ref:
    """The scalar operation `op` on operands that are in the type that it needs."""
    if op in _COMPARISONS:
        return S.elementwise(_COMPARISONS[op], operands[::-1], "BOOL")
    name = _OPERATORS[op]
    if type == "BOOL":
        name = _OPERATORS[{"min": "and", "mul": "and", "max": "or", "add": "or"}.get(op, op)]
        return S.elementwise(name.replace("BITWISE", "LOGICAL"), operands, type)
    if name == "MUL":
        return S.elementwise(name, operands, type, S.single(0 if op == "mul" else 31, "INT8"))
    if op in ("min", "max"):
        return S.elementwise(name, operands, type, nan_mode="PROPAGATE")
    if name == "ARITHMETIC_RIGHT_SHIFT":
        return S.elementwise(name, operands, type, round=op != "shr")
    return S.elementwise(name, operands, type)


class Elements:
    def __init__(self) -> None:
        self._refs: dict[Expr, Ref] = {}
        self._limbs: dict[Expr, limbs.Limbs | None] = {}

    def leaf(self, ref: Ref, dtype: DType, bounds: tuple[Any, Any] | None = None) -> Expr:
        """Stands for the elements of `ref`."""
        x = E.var(f"t{len(self._refs)}", dtype, bounds=bounds if dtype.is_integer else None)
        self._refs[x] = ref
        return x

    def constant(self, data: Array, dtype: DType | None = None) -> Expr:
        dtype = dtype or dtype_of(data.dtype)
        if data.size == 1:
            return E.const(data.item(), dtype)
        bounds = (int(data.min()), int(data.max())) if dtype.is_integer and data.size else None
        return self.leaf(self._known(data, dtype), dtype, bounds)

    def tensor(self, x: Expr) -> Ref:
        for node in E.postorder([x], self._refs):
            if node not in self._refs:  # An expansion may have reached it first.
                self._refs[node] = self._lower(node)
        return self._refs[x]

    def held(self, x: Expr, type: str) -> Ref:
        """`x` in a type that can hold all of its values."""
        ref = self.tensor(x)
        if ref.type != type and ref.data is None and type in ("INT8", "INT16"):
            return patterns.narrowed(x, type, self.tensor) or S.convert(ref, type)
        return S.convert(ref, type)

    @staticmethod
    def _known(data: Array, dtype: DType) -> Ref:
        small = dtype.is_integer and (
            dtype.bits <= 32 or bool(((data >= I32.lowest) & (data <= I32.highest)).all())
        )
        return S.constant(data, "INT32" if small else type_of(dtype))

    def _lower(self, node: Expr) -> Ref:
        if node.is_const:
            return self._known(np.array(node.value, node.dtype.numpy), node.dtype)
        args = [self._refs[arg] for arg in node.args]
        known = [
            ref.data.astype(arg.dtype.numpy, copy=False)
            for ref, arg in zip(args, node.args, strict=True)
            if ref.data is not None
        ]
        if len(known) == len(args) and node.op not in _UNFOLDED:
            data = np.asarray(apply_numpy(node.op, node.dtype, node.attr, known))
            if node.dtype.is_integer and data.size and (data == data.flat[0]).all():
                data = np.asarray(data.flat[0])
            return self._known(data, node.dtype)
        if (matched := patterns.match(node, self.tensor)) is not None:
            return matched
        if any(working_type(x) == "INT64" for x in node.args):
            return self._from_wide(node)
        if node.op in ("cast", "bitcast"):
            return self._cast(node, args[0])
        if node.op == "rescale":
            return self.tensor(general_rescale(node))
        if working_type(node) == "INT64":
            return self._refused(WIDE, node)
        if (simpler := expand(node)) is not None:
            return self.tensor(simpler)
        return self._operate(node)

    def _from_wide(self, node: Expr) -> Ref:
        """Only a result that fits int32 gets a tensor. Others are limbs, until one does."""
        if working_type(node) == "INT64":
            return self._refused(WIDE, node)
        for x in E.postorder(node.args, self._limbs):
            if x.dtype is not I64:
                self._limbs[x] = None
            elif fits(x) or self._refs[x].data is not None:
                self._limbs[x] = limbs.split(x.cast(I32) if fits(x) else x)
            else:
                self._limbs[x] = limbs.limbs_of(x, [self._limbs[arg] for arg in x.args])
        result = limbs.narrow_result(node, [self._limbs[arg] for arg in node.args])
        return self._refused(WIDE, node) if result is None else self.tensor(result)

    def _refused(self, reason: str, node: Expr) -> Ref:
        args = [self._refs[arg] for arg in node.args]
        shape = np.broadcast_shapes(*(x.shape for x in args))
        return S.refused(reason, args, working_type(node), shape)

    def _operate(self, node: Expr) -> Ref:
        op, type = node.op, working_type(node)
        args = [S.convert(self._refs[arg], working_type(arg)) for arg in node.args]
        if op == "select":
            return S.elementwise("SELECT", args, type)
        if op == "nearest":
            return S.convert(args[0], type)
        if node.dtype.is_float and op == "div":
            return S.elementwise("RECIPROCAL", args[1:], type)
        if op == "neg":
            return S.elementwise("NEGATE", args, type, *[S.single(0, type)] * 2)
        if op not in _OPERATORS and op not in _COMPARISONS:
            return self._refused(f"the function {op}", node)
        if op not in _SIGNLESS and any(x.dtype is U32 and not fits(x) for x in node.args):
            if op == "shr":
                return S.elementwise("LOGICAL_RIGHT_SHIFT", args, type)
            return self._refused(WIDE, node)
        if op == "clz" and node.dtype.bits != 32:
            return self._refused(f"the leading zeros of {node.dtype}", node)
        result = operation(op, args, type)
        return result if op in ("min", "max", "shr") else _wrapped(result, node)

    def _cast(self, node: Expr, ref: Ref) -> Ref:
        (source,), type = node.args, working_type(node)
        if node.op == "bitcast" and (source.dtype.is_float or node.dtype.is_float):
            return self._refused("the bits of a float", node)
        widens = node.dtype.is_float or node.dtype.bits > 32
        if source.dtype is U32 and not fits(source) and widens:
            return self._refused(WIDE, node)
        if node.dtype.is_float or source.dtype is BOOL:
            return S.convert(ref, type)
        if source.dtype.is_float:
            if source.dtype.is_narrow:
                return self.tensor(source.cast(F32).cast(node.dtype))
            if type == "INT64" or node.dtype is U32:
                return self._refused(WIDE, node)
            whole = source if patterns.is_whole(source) else E.unary("trunc", source)
            return S.convert(self.tensor(whole), type)
        if node.dtype is INDEX or fits(source, node.dtype):
            narrow = node.dtype.kind == "int" and node.dtype.bits in (8, 16)
            return self.held(source, type_of(node.dtype)) if narrow else ref
        if type == "INT64":
            return self._refused(WIDE, node)
        return _wrapped(S.convert(ref, type), node)


def _wrapped(ref: Ref, node: Expr) -> Ref:
    """An INT32 result, reduced to the range of the type of `node`."""
    dtype = node.dtype
    if (
        not dtype.is_integer
        or dtype.bits >= 32
        or (dtype.lowest < node.lo and node.hi < dtype.highest)
    ):
        return ref
    if dtype.kind == "uint":
        return operation("and", [ref, S.constant(dtype.highest, "INT32")], "INT32")
    if dtype is DTYPES[type_of(dtype)]:
        return S.convert(ref, type_of(dtype))
    spare = S.constant(32 - dtype.bits, "INT32")
    return operation("shr", [operation("shl", [ref, spare], "INT32"), spare], "INT32")
