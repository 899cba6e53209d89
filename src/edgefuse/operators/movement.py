"""Operators that move elements and compute nothing. Most end up as index arithmetic."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from edgefuse import expr as E
from edgefuse import limits
from edgefuse.errors import ModelError
from edgefuse.expr import Dim
from edgefuse.graph import Value, broadcast_shapes, emit, stretch
from edgefuse.graph import primitives as P


def axis_of(axis: Dim, rank: int) -> int:
    """A possibly negative axis as a position."""
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for a tensor with {rank} axes")
    return int(axis) % rank


def axes_in(axes: Iterable[Dim], rank: int) -> tuple[int, ...]:
    return tuple(sorted({axis_of(axis, rank) for axis in axes}))


def with_axis(shape: E.Shape, axis: int, size: Dim) -> E.Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _same(a: Iterable[Dim], b: Iterable[Dim]) -> bool:
    return E.exprs(a) == E.exprs(b)


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    """One extent may be -1, for whatever is left."""
    negative = [axis for axis, size in enumerate(shape) if not E.at_most(0, size)]
    free = [axis for axis in negative if shape[axis] == -1]
    if len(free) == 1:
        rest = E.volume(size for axis, size in enumerate(shape) if axis != free[0])
        if E.at_most(1, rest):
            shape = with_axis(tuple(shape), free[0], x.size // rest)
            negative.remove(free[0])
    if negative or not E.agree(E.volume(shape), x.size):
        raise ModelError(f"cannot reshape {x.shape} to {tuple(shape)}")
    if isinstance(x.op, P.Reshape):
        x = x.inputs[0]
    return x if _same(x.shape, shape) else emit(P.Reshape(), [x], shape, x.dtype)


def transpose(x: Value, perm: Sequence[Dim] | None = None) -> Value:
    """Reverses the axes by default."""
    order = tuple(axis_of(n, x.ndim) for n in (range(x.ndim)[::-1] if perm is None else perm))
    if sorted(order) != list(range(x.ndim)):
        raise ModelError(f"{order} is not a permutation of {x.ndim} axes")
    if isinstance(x.op, P.Transpose):
        order, x = tuple(map(x.op.perm.__getitem__, order)), x.inputs[0]
    if order == tuple(range(x.ndim)):
        return x
    return emit(P.Transpose(order), [x], [x.shape[axis] for axis in order], x.dtype)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.ndim))
    order.insert(axis_of(destination, x.ndim), order.pop(axis_of(source, x.ndim)))
    return transpose(x, order)


def expand_dims(x: Value, axes: Sequence[Dim]) -> Value:
    rank = x.ndim + len(axes)
    added, sizes = axes_in(axes, rank), iter(x.shape)
    if len(added) != len(axes):
        raise ModelError(f"the axes {tuple(axes)} repeat")
    return reshape(x, [1 if axis in added else next(sizes) for axis in range(rank)])


def squeeze(x: Value, axes: Iterable[Dim] | None = None) -> Value:
    """Drops `axes`, or every axis of extent one."""
    units = (axis for axis in range(x.ndim) if x.shape[axis] == 1)
    dropped = axes_in(units if axes is None else axes, x.ndim)
    if not all(E.agree(x.shape[axis], 1) for axis in dropped):
        raise ModelError(f"cannot squeeze axes {dropped} of shape {x.shape}")
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def broadcast_to(x: Value, shape: Sequence[Dim]) -> Value:
    if not E.shapes_agree(broadcast_shapes(tuple(shape), x.shape), shape):
        raise ModelError(f"cannot broadcast {x.shape} to {tuple(shape)}")
    x = stretch(x, tuple(shape))
    if E.same_shape(*([n for n in each if not E.same(n, 1)] for each in (shape, x.shape))):
        return x if x.ndim == len(shape) else reshape(x, shape)
    return emit(P.Broadcast(), [x], shape, x.dtype)


def _position(bound: Dim | None, extent: Dim, default: Dim) -> Dim:
    """A slice's bound, counted from the start. It may lie outside the axis."""
    if bound is None:
        return default
    if isinstance(bound, int) and abs(bound) >= E.LARGEST_SYMBOL:
        return extent if bound > 0 else -1
    return E.choose(bound, "lt", 0, bound + extent, bound)


def _range(part: slice, extent: Dim) -> tuple[Dim, int, Dim]:
    """The start, step and length of a slice."""
    if part.start is part.stop is part.step is None:
        return 0, 1, extent
    step = 1 if part.step is None else int(part.step)
    if step == 0:
        raise ModelError("a slice has step 0")
    if step > 0:
        start = _position(part.start, extent, 0)
        stop = E.smaller(_position(part.stop, extent, extent), extent)
        start, reach = E.larger(start, 0), E.smaller(stop - start, stop)
    else:
        start = E.smaller(_position(part.start, extent, extent), extent - 1)
        reach = start - E.larger(_position(part.stop, extent, -1), -1)
    return start, step, E.ceil_div(E.larger(reach, 0), abs(step))


def _sliced(x: Value, starts: Sequence[Dim], steps: Sequence[int], shape: Sequence[Dim]) -> Value:
    starts = [0 if E.same(size, 0) else n for n, size in zip(starts, shape, strict=True)]
    steps = [n if E.as_expr(size).hi > 1 else 1 for n, size in zip(steps, shape, strict=True)]
    if _same(shape, x.shape) and all(step == 1 for step in steps):
        return x
    return emit(P.Slice(tuple(starts), tuple(steps)), [x], shape, x.dtype)


def strided_slice(x: Value, slices: Sequence[slice]) -> Value:
    """`x[slices]`, with Python's meaning. Starts and stops may be symbolic."""
    if len(slices) > x.ndim:
        raise ModelError(f"{len(slices)} slices are too many for shape {x.shape}")
    ranges = list(map(_range, [*slices, *[slice(None)] * x.ndim], x.shape))
    return _sliced(x, *zip(*ranges, strict=True)) if ranges else x


def narrow(x: Value, axis: int, start: Dim, size: Dim) -> Value:
    """`size` elements of an axis from `start` on. The caller has checked that they are there."""
    starts = with_axis((0,) * x.ndim, axis, start)
    return _sliced(x, starts, [1] * x.ndim, with_axis(x.shape, axis, size))


def slice_axis(x: Value, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> Value:
    return strided_slice(x, [slice(None)] * axis_of(axis, x.ndim) + [slice(start, stop, step)])


def flip(x: Value, axes: Iterable[Dim]) -> Value:
    flipped = axes_in(axes, x.ndim)
    return strided_slice(x, [slice(None, None, -1 if n in flipped else 1) for n in range(x.ndim)])


def _check_parts(count: int) -> None:
    if count > limits.MAX_SHAPE_ELEMENTS:
        raise ModelError(
            f"a tensor is split into {count:,} parts; the limit is {limits.MAX_SHAPE_ELEMENTS:,}"
        )


def split(x: Value, sizes: Sequence[Dim], axis: int) -> list[Value]:
    _check_parts(len(sizes))
    axis = axis_of(axis, x.ndim)
    if not E.agree(sum(sizes), x.shape[axis]) or not all(E.at_most(0, size) for size in sizes):
        raise ModelError(f"cannot split an axis of {x.shape[axis]} into {tuple(sizes)}")
    parts = []
    start: Dim = 0
    for size in sizes:
        parts.append(narrow(x, axis, start, size))
        start += size
    return parts


def unstack(x: Value, axis: int) -> list[Value]:
    count = int(x.shape[axis_of(axis, x.ndim)])
    _check_parts(count)
    return [squeeze(part, [axis]) for part in split(x, [1] * count, axis)]


def concat(parts: Sequence[Value], axis: int) -> Value:
    if not parts:
        raise ModelError("there is nothing to concatenate")
    first = parts[0]
    axis = axis_of(axis, first.ndim)
    for part in parts:
        if (
            part.dtype is not first.dtype
            or part.ndim != first.ndim
            or not E.shapes_agree(with_axis(part.shape, axis, 0), with_axis(first.shape, axis, 0))
        ):
            raise ModelError(f"cannot concatenate {first} and {part} along axis {axis}")
    filled = [part for part in parts if not E.same(part.shape[axis], 0)] or [first]
    if len(filled) == 1:
        return filled[0]
    shape = with_axis(first.shape, axis, sum(part.shape[axis] for part in filled))
    return emit(P.Concat(axis), filled, shape, first.dtype)


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([expand_dims(part, [axis]) for part in parts], axis)


def tile(x: Value, repeats: Sequence[Dim]) -> Value:
    if len(repeats) != x.ndim or any(count < 0 for count in repeats):
        raise ModelError(f"cannot tile shape {x.shape} by {tuple(repeats)}")
    for axis, count in enumerate(repeats):
        if not E.same(count, 1):
            wider = expand_dims(x, [axis])
            copies = broadcast_to(wider, with_axis(wider.shape, axis, count))
            x = reshape(copies, with_axis(x.shape, axis, x.shape[axis] * count))
    return x


def pad(x: Value, pads: Sequence[tuple[Dim, Dim]], fill: float = 0) -> Value:
    """Adds `fill` before and after each axis. A negative amount cuts."""
    if len(pads) != x.ndim:
        raise ModelError(f"padding for {len(pads)} axes does not fit shape {x.shape}")
    before = tuple(E.larger(lead, 0) for lead, _ in pads)
    after = [E.larger(trail, 0) for _, trail in pads]
    kept = [E.larger(a + size + b, 0) for size, (a, b) in zip(x.shape, pads, strict=True)]
    shape = [a + size + b for a, size, b in zip(before, x.shape, after, strict=True)]
    if not _same(shape, x.shape):
        x = emit(P.Pad(before, E.const(fill, x.dtype)), [x], shape, x.dtype)
    return _sliced(x, [E.larger(-lead, 0) for lead, _ in pads], [1] * x.ndim, kept)
