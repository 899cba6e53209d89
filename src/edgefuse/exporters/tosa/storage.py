"""Which TOSA type holds a value. TOSA's integers are signed, and it computes in INT32."""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.dtypes import I32, I64, DType
from edgefuse.expr import Expr
from edgefuse.expr.scalar import rebuild
from edgefuse.importers.tosa.records import DTYPES

_TYPES = {dtype: name for name, dtype in DTYPES.items() if name not in ("INT4", "INT48", "SHAPE")}


def fits(x: Expr, dtype: DType = I32) -> bool:
    return bool(dtype.lowest <= x.lo and x.hi <= dtype.highest)


def type_of(dtype: DType) -> str:
    """TOSA's type of this width, or a name that it lacks."""
    if dtype.is_integer:
        return f"INT{max(dtype.bits, 8)}"
    return _TYPES.get(dtype, dtype.name)


def working_type(x: Expr) -> str:
    """The type that `x` is computed in. A uint32 is held as its bits."""
    if x.dtype.is_integer and (x.dtype.bits <= 32 or fits(x)):
        return "INT32"
    return type_of(x.dtype)


def stored_type(x: Expr) -> str:
    """The type that a tensor of `x` is kept in."""
    return type_of(x.dtype) if x.dtype.bits <= 32 else working_type(x)


def tightened(x: Expr) -> Expr:
    """An int64 in an equal form, if there is one, whose bounds show that it fits int32."""
    if x.dtype is not I64 or fits(x):
        return x
    if x.op == "select" and x.args[0].op == "lt" and x.args[0].args[1].is_const:
        (tested, limit), (below, other) = x.args[0].args, x.args[1:]
        if tested.dtype is I64:  # Such as an index that counts from the end.
            below = E.substitute(below, {tested: E.minimum(tested, limit - 1)})
            return E.select(x.args[0], below, other)
    if x.op in ("div", "rem", "neg", "abs") and all(map(fits, x.args)):
        limiting = x.args if x.op == "rem" else x.args[:1]
        reach = min(max(-arg.lo, arg.hi) for arg in limiting)
        if reach <= I32.highest and x.args[0].lo > I32.lowest:
            narrow = rebuild(x, tuple(arg.cast(I32) for arg in x.args))
            return E.clamp(narrow, -reach, reach).cast(I64)
    return x


def offset_of(dtype: DType) -> int:
    """How much less than its value a stored element is, so that a signed type can hold it."""
    return 1 << (dtype.bits - 1) if dtype.kind == "uint" and dtype.bits in (8, 16) else 0
