"""Gathers and scatters. No index, whatever its value, reaches outside a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import I64, INDEX, Array
from edgefuse.errors import ModelError
from edgefuse.expr import Dim, Expr
from edgefuse.graph import Value, apply, broadcast_shapes, constant, emit, stretch
from edgefuse.graph import primitives as P
from edgefuse.operators.control import check
from edgefuse.operators.elementwise import cast, full
from edgefuse.operators.movement import axis_of, narrow, pad, reshape, squeeze, unstack, with_axis
from edgefuse.reference import fold

Locate = Callable[[P.Index, Sequence[Expr]], Sequence[Expr]]
"""From the coordinates of an element and the index tensors' elements there: a place in the data."""
ScatterKind = P.ReduceKind | Literal["set"]
Negative = Literal["wrap", "error", "clamp"]
"""For an index: negative ones count from the end, or are errors; or any is clamped unchecked."""


def _place(
    data: Value, shape: Sequence[Dim], indices: Sequence[Value], first: int, locate: Locate
) -> P.Index:
    if not E.shapes_agree(broadcast_shapes(tuple(shape), *(x.shape for x in indices)), shape):
        raise ModelError(f"indices {list(indices)} do not fit shape {tuple(shape)}")
    operands = [P.operand(n, x.dtype).cast(INDEX) for n, x in enumerate(indices, first)]
    place = locate(P.axes_of(tuple(shape)), operands)
    return tuple(E.clamp(n, 0, size - 1) for n, size in zip(place, data.shape, strict=True))


def _with_an_element(data: Value, shape: E.Shape) -> Value:
    """`data`, with a zero to clamp to on each axis that can be empty while `shape` is not."""

    def lack(size: Dim) -> Dim:
        if not isinstance(size, E.Size) or size.expr in E.exprs(shape):
            return 0
        is_safe = size.symbols.settle((size.expr > 0) | E.as_expr(E.volume(shape)).eq(0))
        return 0 if is_safe is E.TRUE else E.larger(size, 1) - size

    return pad(data, [(0, lack(size)) for size in data.shape])


def gather(data: Value, shape: Sequence[Dim], indices: Sequence[Value], locate: Locate) -> Value:
    """The general gather. Integer `indices` broadcast to `shape`; places are clamped."""
    if E.is_empty((*data.shape, *shape)):
        return full(shape, 0, data.dtype)
    data = _with_an_element(data, tuple(shape))
    place = _place(data, shape, indices, 1, locate)
    indices = [stretch(x, tuple(shape)) for x in indices]
    return emit(P.Gather(place), [data, *indices], shape, data.dtype)


def scatter(
    data: Value,
    updates: Value,
    indices: Sequence[Value],
    locate: Locate,
    kind: ScatterKind = "set",
    *,
    unique: bool = False,
) -> Value:
    """The general scatter. Integer `indices` broadcast to the updates; places are clamped."""
    if data.dtype is not updates.dtype:
        raise ModelError(f"cannot scatter {updates.dtype} into {data.dtype}")
    if E.is_empty((*data.shape, *updates.shape)):
        return data
    if not E.either((1, "le", data.size), (updates.size, "eq", 0)) and data.size == 0:
        return data
    wide = data.dtype if kind == "set" else data.dtype.wide
    op = P.Scatter(_place(data, updates.shape, indices, 2, locate), kind, unique)
    inputs = [cast(data, wide), cast(updates, wide), *(stretch(x, updates.shape) for x in indices)]
    return cast(emit(op, inputs, data.shape, wide), data.dtype)


def checked_index(index: Value, extent: Dim, negative: Negative) -> Value:
    """`index` as a place on an axis of `extent`. One outside the axis fails the run."""
    if not index.dtype.is_integer:
        raise ModelError(f"indices must be integers, not {index.dtype}")
    if negative == "clamp":
        return index
    if index.dtype.bits < 32 or index.dtype.kind == "uint":
        index = cast(index, I64)
    low = -extent if negative == "wrap" else 0
    check((index < low) | (index >= extent), "an index is out of range for its axis")
    if negative == "wrap":
        return apply(lambda n, size: E.select(n < 0, n + size, n), index, extent)
    return index


def take(
    data: Value, index: Value, axis: int, *, batch_dims: int = 0, negative: Negative = "wrap"
) -> Value:
    """NumPy's `take`. The first `batch_dims` axes of both go together."""
    axis = axis_of(axis, data.ndim)
    if not 0 <= batch_dims <= min(axis, index.ndim) or (
        not E.shapes_agree(data.shape[:batch_dims], index.shape[:batch_dims])
    ):
        raise ModelError(f"{data} and {index} do not share {batch_dims} batch axes")
    if index.is_constant and not index.ndim and negative != "clamp":
        n, extent = int(fold(index)), data.shape[axis]
        if (n >= 0 or negative == "wrap") and E.at_most(max(n + 1, -n), extent):
            return squeeze(narrow(data, axis, n + extent if n < 0 else n, 1), [axis])
    picked, trailing = index.shape[batch_dims:], data.shape[axis + 1 :]
    aligned = (*index.shape[:batch_dims], *[1] * (axis - batch_dims), *picked, *[1] * len(trailing))
    return gather(
        data,
        (*data.shape[:axis], *picked, *trailing),
        [reshape(checked_index(index, data.shape[axis], negative), aligned)],
        lambda at, n: (*at[:axis], n[0], *at[axis + len(picked) :]),
    )


def _check_along(data: Value, index: Value, axis: int) -> int:
    axis = axis_of(axis, data.ndim)
    others = zip(with_axis(index.shape, axis, 0), data.shape, strict=False)
    if index.ndim != data.ndim or not all(E.at_most(*pair) for pair in others):
        raise ModelError(f"indices of shape {index.shape} do not fit data of shape {data.shape}")
    return axis


def take_along(data: Value, index: Value, axis: int, *, negative: Negative = "wrap") -> Value:
    axis = _check_along(data, index, axis)
    places = [checked_index(index, data.shape[axis], negative)]
    return gather(data, index.shape, places, lambda at, n: (*at[:axis], n[0], *at[axis + 1 :]))


def scatter_along(
    data: Value, index: Value, updates: Value, axis: int, kind: ScatterKind = "set"
) -> Value:
    axis = _check_along(data, index, axis)
    if updates.ndim != index.ndim:
        raise ModelError(f"updates {updates} do not fit indices {index}")
    places = [checked_index(index, data.shape[axis], "wrap")]
    return scatter(data, updates, places, lambda at, n: (*at[:axis], n[0], *at[axis + 1 :]), kind)


def _coordinates(
    data: Value, index: Value, skip: int, negative: Negative
) -> tuple[list[Value], E.Shape]:
    """The last axis of `index` as one tensor for each axis of the data, and the result's shape."""
    if not index.ndim or skip + index.shape[-1] > data.ndim or skip >= index.ndim:
        raise ModelError(f"indices of shape {index.shape} do not fit data of shape {data.shape}")
    trailing = data.shape[skip + int(index.shape[-1]) :]
    parts = [
        reshape(checked_index(part, extent, negative), (*part.shape, *[1] * len(trailing)))
        for part, extent in zip(unstack(index, -1), data.shape[skip:], strict=False)
    ]
    return parts, (*index.shape[:-1], *trailing)


def gather_nd(
    data: Value, index: Value, *, batch_dims: int = 0, negative: Negative = "wrap"
) -> Value:
    parts, shape = _coordinates(data, index, batch_dims, negative)
    return gather(data, shape, parts, lambda at, n: (*at[:batch_dims], *n, *at[index.ndim - 1 :]))


def scatter_nd(
    data: Value,
    index: Value,
    updates: Value,
    kind: ScatterKind = "set",
    *,
    negative: Negative = "wrap",
    unique: bool = False,
) -> Value:
    parts, shape = _coordinates(data, index, 0, negative)
    if not E.shapes_agree(updates.shape, shape):
        raise ModelError(f"updates have shape {updates.shape}, and the indices need {shape}")
    return scatter(
        data, updates, parts, lambda at, n: (*n, *at[index.ndim - 1 :]), kind, unique=unique
    )


def table(x: Value, entries: Array) -> Value:
    """`entries[x - lowest]`, with one entry for each value of the integer type of `x`."""
    assert entries.shape == (1 << x.dtype.bits,)
    lowest = int(x.dtype.lowest)
    return gather(
        constant(np.ascontiguousarray(entries)), x.shape, [x], lambda _, n: [n[0] - lowest]
    )


def pad_from_border(
    x: Value, pads: Sequence[tuple[Dim, Dim]], mode: Literal["edge", "reflect", "symmetric", "wrap"]
) -> Value:
    """NumPy's `pad` in the modes that repeat the tensor's own elements."""
    if len(pads) != x.ndim:
        raise ModelError(f"padding for {len(pads)} axes does not fit shape {x.shape}")

    def source(n: Expr, extent: Dim, reach: Dim) -> Expr:
        if mode == "edge" or E.same(extent, 1) or E.same(E.larger(reach, 0), 0):
            return n
        if mode == "wrap":
            return n % E.larger(extent, 1)
        repeat = int(mode == "symmetric")
        period = 2 * (extent - 1 + repeat)
        is_near = E.same(E.larger(reach + 1, extent), extent)
        n = E.maximum(n, -n - repeat) if is_near else n % E.larger(period, 1)
        return E.minimum(n, period - repeat - n)

    def locate(at: P.Index, _: Sequence[Expr]) -> list[Expr]:
        return [
            source(n - lead, extent, E.larger(lead, trail))
            for n, extent, (lead, trail) in zip(at, x.shape, pads, strict=True)
        ]

    shape = [lead + size + trail for size, (lead, trail) in zip(x.shape, pads, strict=True)]
    return gather(x, shape, [], locate)


def resample(
    x: Value, axis: int, positions: Sequence[Value], weights: Sequence[Value] = ()
) -> Value:
    """The sum of `weights[k] * x[positions[k]]` along `axis`, which is how every resize works.

    Each is a vector as long as the new axis. Positions are clamped. With no weights, there is one.
    """
    taps = [take(x, position, axis, negative="clamp") for position in positions]
    if not weights:
        return taps[0]
    line = [positions[0].size, *[1] * (x.ndim - 1 - axis_of(axis, x.ndim))]
    terms = [tap * reshape(weight, line) for tap, weight in zip(taps, weights, strict=True)]
    return sum(terms[1:], terms[0])
