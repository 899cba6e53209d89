"""Pooling. Images are channels-last, of any rank."""

from __future__ import annotations

import math
from collections.abc import Sequence

from edgefuse import expr as E
from edgefuse import limits
from edgefuse.dtypes import DType
from edgefuse.errors import ModelError
from edgefuse.expr import Expr
from edgefuse.graph import Value, emit
from edgefuse.graph import primitives as P
from edgefuse.operators.elementwise import binary, cast, full, generate, unary, widened
from edgefuse.operators.movement import reshape
from edgefuse.operators.reduction import reduce
from edgefuse.operators.windows import Padding, sliding_window


def pool(
    kind: P.ReduceKind,
    x: Value,
    size: Sequence[int],
    *,
    stride: Sequence[int] | None = None,
    dilation: Sequence[int] | None = None,
    padding: Padding = "valid",
) -> Value:
    """The `max`, `min` or `add` of each window. Padding takes no part."""
    if x.ndim < 3:
        raise ModelError(f"cannot pool a tensor of shape {x.shape}")
    window, spatial = sliding_window(x.shape[1:-1], size, stride, dilation, padding)
    shape = (x.shape[0], *spatial, x.shape[-1])
    if E.is_empty((*shape, *x.shape)):
        return full(shape, 0, x.dtype)
    window = _bounded(window, x.shape[1:-1], spatial)
    whole = E.exprs(x.shape[1:-1]) == E.exprs(window.size) and set(window.dilation) == {1}
    if whole and E.same(E.volume(spatial), 1) and all(E.same(n, 0) for n in window.before):
        return reduce(kind, x, range(1, x.ndim - 1))
    wide = x.dtype.wide
    return cast(emit(P.Pool(kind, window), [cast(x, wide)], shape, wide), x.dtype)


def _bounded(window: P.Window, extents: E.Shape, outputs: E.Shape) -> P.Window:
    """A pool's window costs nothing in the file, so only this ties it to the input's size."""
    if math.prod(window.size) > limits.MAX_WINDOW_TAPS:
        extents, outputs = tuple(map(int, extents)), tuple(map(int, outputs))
    window, _ = window.cropped(extents, outputs)
    taps = math.prod(window.size)
    if taps > limits.MAX_WINDOW_TAPS and taps > E.volume(2 * n for n in extents):
        raise ModelError(
            f"a window of {window.size} is mostly padding on an input of {extents}; the limit for "
            f"those is {limits.MAX_WINDOW_TAPS:,} taps"
        )
    return window


def window_counts(window: P.Window, extents: E.Shape, outputs: E.Shape, dtype: DType) -> Value:
    """How many taps of each window fall inside spatial `extents`, as `(*outputs, 1)`."""

    def count(*at: Expr) -> Expr:
        total = E.ONE
        for axis, extent in enumerate(extents):
            start, step = window.position(axis, at[axis], 0), window.dilation[axis]
            first = E.maximum((step - 1 - start) // step, 0)
            last = E.minimum((extent - 1 - start) // step + 1, window.size[axis])
            total *= E.maximum(last - first, 0)
        return total.cast(dtype)

    return generate((*outputs, 1), count)


def average_pool(
    x: Value,
    size: Sequence[int],
    *,
    stride: Sequence[int] | None = None,
    dilation: Sequence[int] | None = None,
    padding: Padding = "valid",
) -> Value:
    """The mean of each window's elements that are not padding."""
    wide = widened(x)
    total = pool("add", wide, size, stride=stride, dilation=dilation, padding=padding)
    window, spatial = sliding_window(x.shape[1:-1], size, stride, dilation, padding)
    return cast(total / window_counts(window, x.shape[1:-1], spatial, wide.dtype), x.dtype)


def local_response(
    x: Value, reach: tuple[int, int], scale: float, bias: float, power: float
) -> Value:
    """`x / (bias + scale * sums) ** power`, where `sums` are those of the squares of the channels
    within `reach`, before and after."""
    squares = reshape(x * x, (E.volume(x.shape[:-1]), x.shape[-1], 1))
    sums = pool("add", squares, [sum(reach) + 1], padding=[reach])
    damping = reshape(sums, x.shape) * scale + bias
    if power != 0.75:
        return x * binary("pow", damping, -power)
    root = unary("sqrt", damping)  # For the usual power, two roots are several times as fast.
    return x * (1 / (root * unary("sqrt", root)))
