"""Casts and rescaling."""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I8, I32, I64, DType, unsigned
from edgefuse.expr import Expr
from edgefuse.graph import Value, apply
from edgefuse.importers.tosa.records import Tensor
from edgefuse.importers.tosa.registry import FLOATS, INTEGERS, SMALL_FLOATS, Form, forms, operator
from edgefuse.importers.tosa.rules import require, scalar
from edgefuse.reference import fold


def _among(first: Sequence[str], second: Sequence[str]) -> list[Form]:
    pairs = [(a, b) for a in first for b in second if a != b]
    return [((a,), (b,)) for a, b in dict.fromkeys([*pairs, *(pair[::-1] for pair in pairs)])]


_CASTS = [
    *_among(INTEGERS, ("BOOL", *INTEGERS, *FLOATS)),
    *_among(FLOATS, SMALL_FLOATS),
    *_among(("FP16", "BF16"), ("FP32",)),
]


def _as_unsigned(dtype: DType, wanted: bool) -> DType:
    return unsigned(dtype.itemsize) if wanted else dtype


@operator("CAST", _CASTS)
def cast(x: Value, *, input_unsigned: bool, output: Tensor) -> Value:
    dtype = output.dtype
    require(x.dtype.is_integer or not input_unsigned, f"{x.dtype} cannot be read as unsigned")
    if not (x.dtype.is_float and dtype.is_integer):
        return ops.cast(ops.cast(x, _as_unsigned(x.dtype, input_unsigned)), dtype)

    def nearest(a: Expr) -> Expr:
        whole = E.maximum(E.unary("rint", a), dtype.lowest)
        # Not a clamp, because float32 cannot hold the greatest int32.
        return E.select(whole >= dtype.highest, dtype.highest, whole.cast(dtype))

    return apply(nearest, x)


def _zero_point(value: Value, role: str, dtype: DType) -> int:
    number = E.const(scalar(value, role), dtype).value
    allowed = (0, 32768) if dtype is unsigned(2) else (0,)
    require(
        value.dtype is I8 or number in allowed,
        f"{role} must be {' or '.join(map(str, allowed))} for {dtype}, not {number}",
    )
    return int(number)


def _check_factors(x: Value, multiplier: Value, shift: Value, per_channel: bool) -> None:
    require(x.ndim or not per_channel, "per_channel needs an input with at least one axis")
    shape = x.shape[-1:] if per_channel else (1,)
    require(
        multiplier.shape == shift.shape == shape,
        f"multiplier {multiplier} and shift {shift} must have shape {shape}",
    )
    if multiplier.is_constant:
        require(fold(multiplier).min() >= 0, "a multiplier must not be negative")
    if shift.is_constant:
        require(2 <= fold(shift).min() <= fold(shift).max() <= 62, "a shift must be from 2 to 62")


@operator(
    "RESCALE",
    forms("A M INT8 A B -> B", A=INTEGERS, M=("INT16", "INT32"), B=INTEGERS),
    forms("INT48 INT16 INT8 INT48 B -> B", B=INTEGERS),
)
def rescale(
    x: Value,
    multiplier: Value,
    shift: Value,
    input_zp: Value,
    output_zp: Value,
    *,
    scale32: bool,
    rounding_mode: str,
    per_channel: bool,
    input_unsigned: bool,
    output_unsigned: bool,
    output: Tensor,
) -> Value:
    double = rounding_mode == "DOUBLE_ROUND"
    require(rounding_mode.endswith("_ROUND"), f"{rounding_mode} is no rounding_mode")
    require(scale32 == (multiplier.dtype is I32), "scale32 must say if the multiplier is INT32")
    require(scale32 or not double, "DOUBLE_ROUND needs scale32")
    require(not (input_unsigned and output_unsigned), "only one side may be unsigned")
    require(
        not (input_unsigned or output_unsigned) or max(x.dtype.bits, output.dtype.bits) <= 16,
        "with an unsigned side, both must be INT8 or INT16",
    )
    _check_factors(x, multiplier, shift, per_channel)
    source = _as_unsigned(x.dtype, input_unsigned)
    result = _as_unsigned(output.dtype, output_unsigned)
    x_zero = _zero_point(input_zp, "input_zp", source)
    y_zero = _zero_point(output_zp, "output_zp", result)

    def scaled(a: Expr, m: Expr, s: Expr) -> Expr:
        if source is I64:
            y = ((a * m.cast(I64) + (1 << (s.cast(I64) - 1))) >> s.cast(I64)).cast(I32)
        else:
            y = E.rescale(a.cast(source).cast(I32) - x_zero, m, s, double=double)
        return E.clamp(y + y_zero, result.lowest, result.highest).cast(output.dtype)

    return ops.reshape(apply(scaled, x, multiplier, shift), x.shape)
