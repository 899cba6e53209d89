"""Matrix products and convolutions. Images are channels-last, of any rank."""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse import expr as E
from edgefuse.dtypes import I32, DType
from edgefuse.errors import ModelError
from edgefuse.expr import Dim
from edgefuse.graph import Value, broadcast_shapes, emit
from edgefuse.graph import primitives as P
from edgefuse.operators.elementwise import cast, full, widened
from edgefuse.operators.movement import (
    broadcast_to,
    expand_dims,
    flip,
    narrow,
    pad,
    reshape,
    squeeze,
    transpose,
    with_axis,
)
from edgefuse.operators.windows import Padding, sliding_window


def _contract(x: Value, w: Value, op: P.Contract, spatial: E.Shape, dtype: DType | None) -> Value:
    if x.dtype.is_float or w.dtype.is_float:
        if x.dtype is not w.dtype:
            raise ModelError(f"cannot multiply {x.dtype} by {w.dtype}")
        dtype = dtype or x.dtype
    elif not (x.dtype.is_integer and w.dtype.is_integer):
        raise ModelError(f"cannot multiply {x.dtype} by {w.dtype}")
    else:
        for zero, value in ((op.x_zero, x), (op.w_zero, w)):
            if not value.dtype.wide.lowest <= zero <= value.dtype.wide.highest:
                raise ModelError(f"zero point {zero} is out of range for {value.dtype}")
        dtype = dtype or max(I32, x.dtype, w.dtype, key=lambda t: (t.bits, t is not I32))
    shape = (x.shape[0], *spatial, *w.shape[:2])
    if E.is_empty((*x.shape, *w.shape, *shape)):
        return full(shape, 0, dtype)
    operands = [widened(value) for value in (x, w)]
    return cast(emit(op, operands, shape, x.dtype.wide if dtype.is_float else dtype), dtype)


def matmul(
    a: Value, b: Value, *, a_zero: int = 0, b_zero: int = 0, dtype: DType | None = None
) -> Value:
    """NumPy's `matmul` of `a - a_zero` and `b - b_zero`. Small integers sum in int32 by default."""
    if not a.ndim or not b.ndim or not E.agree(a.shape[-1], b.shape[max(0, b.ndim - 2)]):
        raise ModelError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    dropped = [-2] * (a.ndim == 1) + [-1] * (b.ndim == 1)
    a = expand_dims(a, [0]) if a.ndim == 1 else a
    b = expand_dims(b, [1]) if b.ndim == 1 else b
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    op = P.Contract(x_zero=a_zero, w_zero=b_zero)
    if all(E.same(size, 1) for size in b.shape[:-2]):
        x = reshape(a, (E.volume(a.shape[:-1]), 1, depth))
        w = transpose(reshape(b, (1, depth, columns)), (0, 2, 1))
        product = _contract(x, w, op, (), dtype)
    else:
        groups = E.volume(batch)
        x = reshape(broadcast_to(a, (*batch, rows, depth)), (groups, rows, depth))
        w = reshape(broadcast_to(b, (*batch, depth, columns)), (groups, depth, columns))
        product = _contract(transpose(x, (1, 0, 2)), transpose(w, (0, 2, 1)), op, (), dtype)
        product = transpose(product, (1, 0, 2))
    return squeeze(reshape(product, (*batch, rows, columns)), dropped)


def _check_filter(x: Value, w: Value, groups: int) -> None:
    if (
        x.ndim < 3
        or w.ndim != x.ndim
        or groups < 1
        or not E.agree(w.shape[0] % groups, 0)
        or not E.agree(w.shape[-1] * groups, x.shape[-1])
    ):
        raise ModelError(
            f"filters of shape {w.shape} (outputs, window, inputs) in {groups} group(s) do not fit "
            f"a channels-last input of shape {x.shape}"
        )


def conv(
    x: Value,
    w: Value,
    *,
    stride: Sequence[int] | None = None,
    dilation: Sequence[int] | None = None,
    padding: Padding = "valid",
    groups: int = 1,
    x_zero: int = 0,
    w_zero: int = 0,
    dtype: DType | None = None,
) -> Value:
    """`x (N, *spatial, C)` with `w (M, *window, C / groups)`. Padding stands for `x_zero`."""
    _check_filter(x, w, groups)
    window, spatial = sliding_window(x.shape[1:-1], w.shape[1:-1], stride, dilation, padding)
    outputs, depth = w.shape[0], w.shape[-1]
    x = reshape(x, (*x.shape[:-1], groups, depth))
    # With a depth multiplier, each output gets a group of its own.
    if E.same(depth, 1) and groups > 1 and isinstance(outputs, int) and groups < outputs:
        x = reshape(
            broadcast_to(x, (*x.shape[:-1], outputs // groups)), (*x.shape[:-2], outputs, 1)
        )
    w = reshape(w, (x.shape[-2], outputs // x.shape[-2], *w.shape[1:]))
    result = _contract(x, w, P.Contract(window, x_zero, w_zero), spatial, dtype)
    return reshape(result, (x.shape[0], *spatial, outputs))


def conv_transpose(
    x: Value,
    w: Value,
    *,
    stride: Sequence[int],
    before: Sequence[Dim],
    extents: Sequence[Dim],
    dilation: Sequence[int] | None = None,
    groups: int = 1,
    x_zero: int = 0,
    w_zero: int = 0,
    dtype: DType | None = None,
) -> Value:
    """Adds `x[i] * w[k]` at `i * stride + k * dilation - before` of an output of spatial `extents`.

    `w` is `(M, *window, C / groups)`. It runs as one plain convolution that computes every phase
    of the stride as more channels, so that no product is with an inserted zero.
    """
    _check_filter(x, w, groups)
    rank = x.ndim - 2
    window, _ = sliding_window((1 << 40,) * rank, w.shape[1:-1], stride, dilation, "valid")
    if len(before) != rank or len(extents) != rank or any(size < 0 for size in extents):
        raise ModelError(f"an output of {tuple(extents)} does not fit an input of {x.shape}")
    outputs = w.shape[0]
    for axis in reversed(range(1, rank + 1)):
        w = _split_phases(w, axis, window.stride[axis - 1], window.dilation[axis - 1], w_zero)
    # (M, taps, phase, taps, phase, ..., C) to (G * phases * M / G, taps, ..., C)
    w = reshape(w, (groups, outputs // groups, *w.shape[1:]))
    tap_axes, phase_axes = range(2, 2 + 2 * rank, 2), range(3, 3 + 2 * rank, 2)
    w = transpose(flip(w, tap_axes), (0, *phase_axes, 1, *tap_axes, -1))
    w = reshape(w, (E.volume(w.shape[: rank + 2]), *w.shape[rank + 2 :]))

    pads, starts = [], []
    for axis, step in enumerate(window.stride):
        first, last = before[axis] // step, E.ceil_div(before[axis] + extents[axis], step)
        pads.append((w.shape[1 + axis] - 1 - first, last - x.shape[1 + axis]))
        starts.append(before[axis] - first * step)
    x = pad(x, [(0, 0), *((E.smaller(a, 0), E.smaller(b, 0)) for a, b in pads), (0, 0)])
    inner = [(E.larger(a, 0), E.larger(b, 0)) for a, b in pads]
    y = conv(x, w, padding=inner, groups=groups, x_zero=x_zero, w_zero=w_zero, dtype=dtype)

    coarse = y.shape[1:-1]
    y = reshape(y, (*y.shape[:-1], groups, *window.stride, outputs // groups))
    interleaved = [n for axis in range(rank) for n in (1 + axis, 2 + rank + axis)]
    y = transpose(y, (0, *interleaved, 1 + rank, -1))
    fine = [size * step for size, step in zip(coarse, window.stride, strict=True)]
    y = reshape(y, (y.shape[0], *fine, outputs))
    for axis, (start, size) in enumerate(zip(starts, extents, strict=True), 1):
        y = narrow(y, axis, start, size)
    return y


def _split_phases(w: Value, axis: int, stride: int, dilation: int, zero: int) -> Value:
    """One window axis as two: the tap, and the position within the stride."""

    def grown(x: Value, at: int, amount: Dim) -> Value:
        return pad(x, [(0, amount if n == at else 0) for n in range(x.ndim)], zero)

    if dilation > 1:
        spread = grown(expand_dims(w, [axis + 1]), axis + 1, dilation - 1)
        w = grown(reshape(spread, with_axis(w.shape, axis, -1)), axis, 1 - dilation)
    w = grown(w, axis, -w.shape[axis] % stride)
    return reshape(w, (*w.shape[:axis], w.shape[axis] // stride, stride, *w.shape[axis + 1 :]))
