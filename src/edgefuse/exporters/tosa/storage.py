"""Which TOSA type holds a value. TOSA's integers are signed, and it computes in INT32."""

from __future__ import annotations

from edgefuse.dtypes import I32, DType
from edgefuse.expr import Expr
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


def offset_of(dtype: DType) -> int:
    """How much less than its value a stored element is, so that a signed type can hold it."""
    return 1 << (dtype.bits - 1) if dtype.kind == "uint" and dtype.bits in (8, 16) else 0
