"""Pooling."""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I32, I64
from edgefuse.expr import Expr
from edgefuse.graph import Value, apply
from edgefuse.importers.tosa.records import Tensor
from edgefuse.importers.tosa.reduction import with_nan_mode
from edgefuse.importers.tosa.registry import FLOATS, SMALL_FLOATS, forms, operator
from edgefuse.importers.tosa.rules import (
    Pairs,
    accumulator,
    exact_padding,
    require,
    require_rank,
    zero_point,
)

_POOLED = ("INT8", "INT16", *FLOATS, *SMALL_FLOATS)


def _pool_padding(
    x: Value, kernel: Sequence[int], stride: Sequence[int], pad: Sequence[int]
) -> Pairs:
    require_rank(4, input=x)
    pads = exact_padding(x, kernel, stride, None, pad)
    require(
        all(max(pair) < size for pair, size in zip(pads, kernel, strict=True)),
        f"pad {pad} must be less than the kernel, {kernel}",
    )
    return pads


@operator("MAX_POOL2D", forms("T -> T", T=_POOLED))
def max_pool2d(
    x: Value, *, kernel: Sequence[int], stride: Sequence[int], pad: Sequence[int], nan_mode: str
) -> Value:
    pads = _pool_padding(x, kernel, stride, pad)
    return with_nan_mode(
        lambda kind, y: ops.pool(kind, y, kernel, stride=stride, padding=pads), "max", x, nan_mode
    )


@operator("AVG_POOL2D", forms("T T T -> T", T=_POOLED))
def avg_pool2d(
    x: Value,
    input_zp: Value,
    output_zp: Value,
    *,
    kernel: Sequence[int],
    stride: Sequence[int],
    pad: Sequence[int],
    acc_type: str,
    output: Tensor,
) -> Value:
    pads = _pool_padding(x, kernel, stride, pad)
    accumulator(acc_type, output)  # Only to check it.
    x_zero, y_zero = zero_point(input_zp, "input_zp"), zero_point(output_zp, "output_zp")
    if x.dtype.is_float:
        return ops.average_pool(x, kernel, stride=stride, padding=pads)
    total = ops.pool("add", ops.cast(x, I32) - x_zero, kernel, stride=stride, padding=pads)
    window, outputs = ops.sliding_window(x.shape[1:-1], kernel, stride, None, pads)
    counts = ops.window_counts(window, x.shape[1:-1], outputs if any(pad) else (1, 1), I32)

    def bits(count: Expr) -> Expr:
        return 32 - E.unary("clz", count - 1)

    # The specification divides by multiplying with this reciprocal, which rounds its own way.
    multiplier = apply(lambda n: (((1 << 30) + 1) << bits(n).cast(I64)) / n.cast(I64), counts)
    mean = ops.rescale(total, multiplier, apply(bits, counts) + 30, double=False)
    return ops.saturate(mean + y_zero, x.dtype)
