"""Operators that move elements and compute nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import BOOL
from edgefuse.errors import ModelError
from edgefuse.expr import Dim
from edgefuse.graph import Value, broadcast_shapes, current_trace
from edgefuse.importers.expectations import number_in, paired, positive, shape_as
from edgefuse.importers.onnx.registry import Ints, Item, choose, one_of, operator

_BORDERS: dict[str, Literal["edge", "reflect", "wrap"]] = {
    "edge": "edge",
    "reflect": "reflect",
    "wrap": "wrap",
}


def sizes_or_none(x: Value | None) -> list[Dim] | None:
    return None if x is None else ops.sizes_of(x)


def distinct_axes(axes: Sequence[Dim] | None, rank: int) -> list[int]:
    """The axes as positions, in the order given; all of them by default."""
    result = [ops.axis_of(axis, rank) for axis in (range(rank) if axes is None else axes)]
    if len(set(result)) != len(result):
        raise ModelError(f"the axes {result} repeat")
    return result


@operator("Identity")
def identity(x: Item) -> Item:
    return x


@operator("Reshape")
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = ops.sizes_of(shape)
    if not allowzero:
        if any(_copies(x, n, sizes[n]) for n in range(x.ndim, len(sizes))):
            raise ModelError(f"a 0 in {sizes} stands for an axis that {x} lacks")
        sizes = [x.shape[n] if _copies(x, n, size) else size for n, size in enumerate(sizes)]
    return ops.reshape(x, sizes)


def _copies(x: Value, axis: int, size: Dim) -> bool:
    """Whether `size` is a 0 that stands for another extent: the input's."""
    if not isinstance(size, E.Size):
        return size == 0
    differs = E.TRUE if axis >= x.ndim else size.expr.ne(x.shape[axis])
    return not size.symbols.assume(~(size.expr.eq(0) & differs)) and size == 0


@operator("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    if not -x.ndim <= axis <= x.ndim:
        raise ModelError(f"axis {axis} is out of range for a tensor with {x.ndim} axes")
    return ops.reshape(x, (E.volume(x.shape[:axis]), E.volume(x.shape[axis:])))


@operator("Squeeze")
def squeeze_by_attribute(x: Value, *, axes: Ints = ()) -> Value:
    return ops.squeeze(x, axes or None)


@operator("Squeeze", since=13)
def squeeze(x: Value, axes: Value | None) -> Value:
    return ops.squeeze(x, sizes_or_none(axes) or None)


@operator("Unsqueeze")
def unsqueeze_by_attribute(x: Value, *, axes: Ints) -> Value:
    return ops.expand_dims(x, axes)


@operator("Unsqueeze", since=13)
def unsqueeze(x: Value, axes: Value) -> Value:
    return ops.expand_dims(x, ops.sizes_of(axes))


@operator("Transpose")
def transpose(x: Value, *, perm: Ints | None = None) -> Value:
    return ops.transpose(x, perm)


@operator("Expand")
def expand(x: Value, shape: Value) -> Value:
    return ops.broadcast_to(x, broadcast_shapes(x.shape, tuple(ops.sizes_of(shape))))


@operator("Tile")
def tile(x: Value, repeats: Value) -> Value:
    return ops.tile(x, ops.sizes_of(repeats))


@operator("Concat")
def concat(*parts: Value, axis: int) -> Value:
    # Exporters start a growing tensor as an empty one, whose other extents mean nothing.
    filled = [part for part in parts if not E.is_empty(part.shape)]
    return ops.concat(filled or parts, axis)


def _split(x: Value, sizes: Sequence[Dim] | None, axis: int, count: int) -> tuple[Value, ...]:
    if not sizes:
        extent = x.shape[ops.axis_of(axis, x.ndim)]
        chunk = E.ceil_div(extent, positive("the number of outputs", count))
        sizes = [chunk] * (count - 1) + [extent - chunk * (count - 1)]
    return tuple(ops.split(x, sizes, axis))


@operator("Split")
def split_by_attribute(
    x: Value, *, axis: int = 0, split: Ints = (), outputs: int
) -> tuple[Value, ...]:
    return _split(x, split, axis, outputs)


@operator("Split", since=13)
def split(
    x: Value, sizes: Value | None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> tuple[Value, ...]:
    if num_outputs not in (None, outputs):
        raise ModelError(f"num_outputs is {num_outputs}, and the node has {outputs} outputs")
    return _split(x, sizes_or_none(sizes), axis, outputs)


def _is_last(start: Dim) -> bool:
    return isinstance(start, int) and start >= -1


def _slice(
    x: Value,
    starts: Sequence[Dim],
    ends: Sequence[Dim],
    axes: Sequence[Dim] | None,
    steps: Sequence[Dim] | None,
) -> Value:
    slices = [slice(None)] * x.ndim
    chosen = distinct_axes(axes or range(len(starts)), x.ndim)
    for axis, start, end, step in paired(
        "its axes, starts, ends and steps", chosen, starts, ends, steps or [1] * len(starts)
    ):
        # Going backwards from before the first element, Python takes nothing and ONNX takes it.
        first = E.larger(start, -x.shape[axis]) if step < 0 and not _is_last(start) else start
        slices[axis] = slice(first, end, step)
    return ops.strided_slice(x, slices)


@operator("Slice")
def slice_by_attributes(x: Value, *, starts: Ints, ends: Ints, axes: Ints | None = None) -> Value:
    return _slice(x, starts, ends, axes, None)


@operator("Slice", since=10)
def strided_slice(
    x: Value, starts: Value, ends: Value, axes: Value | None, steps: Value | None
) -> Value:
    if current_trace().can_read_sizes:
        bounds = ops.bounds_of(starts), ops.bounds_of(ends)
        return _slice(x, *bounds, sizes_or_none(axes), sizes_or_none(steps))
    firsts, lasts = (ops.unstack(ops.reshape(bound, [-1]), 0) for bound in (starts, ends))
    chosen = distinct_axes(sizes_or_none(axes) or range(len(firsts)), x.ndim)
    strides = sizes_or_none(steps) or [1] * len(firsts)
    for axis, start, end, step in paired(
        "its starts, ends, axes and steps", chosen, firsts, lasts, strides
    ):
        if E.same(step, 1) and not (ops.is_known(start) and ops.is_known(end)):
            x = ops.sliding_slice(x, axis, start, end)
        else:
            x = _slice(x, ops.bounds_of(start), ops.bounds_of(end), [axis], [step])
    return x


def _pad(
    x: Value, pads: Sequence[Dim], axes: Sequence[Dim] | None, mode: str, fill: Value | float
) -> Value:
    one_of("mode", mode, "constant", *_BORDERS)
    chosen = distinct_axes(axes, x.ndim)
    if len(pads) != 2 * len(chosen):
        raise ModelError(f"{len(pads)} pads do not fit {len(chosen)} axes")
    pairs: list[tuple[Dim, Dim]] = [(0, 0)] * x.ndim
    for n, axis in enumerate(chosen):
        pairs[axis] = pads[n], pads[n + len(chosen)]
    if mode != "constant":
        x = ops.pad(x, [(E.smaller(a, 0), E.smaller(b, 0)) for a, b in pairs])
        pairs = [(E.larger(a, 0), E.larger(b, 0)) for a, b in pairs]
        return ops.pad_from_border(x, pairs, _BORDERS[mode])
    if not isinstance(fill, Value):
        return ops.pad(x, pairs, fill)
    if fill.is_constant:
        return ops.pad(x, pairs, number_in(fill))
    inside = ops.pad(ops.full(x.shape, True, BOOL), pairs, False)
    return ops.where(inside, ops.pad(x, pairs), ops.reshape(fill, ()))


@operator("Pad")
def pad_by_attributes(x: Value, *, pads: Ints, mode: str = "constant", value: float = 0.0) -> Value:
    return _pad(x, pads, None, mode, value)


@operator("Pad", since=11)
def pad(
    x: Value, pads: Value, fill: Value | None, axes: Value | None, *, mode: str = "constant"
) -> Value:
    value = 0 if fill is None or E.is_empty(fill.shape) else fill
    return _pad(x, ops.sizes_of(pads), sizes_or_none(axes), mode, value)


@operator("CenterCropPad")
def center_crop_pad(x: Value, shape: Value, *, axes: Ints | None = None) -> Value:
    pairs: list[tuple[Dim, Dim]] = [(0, 0)] * x.ndim
    for axis, size in paired(
        "its axes and sizes", distinct_axes(axes, x.ndim), ops.sizes_of(shape)
    ):
        growth = size - x.shape[axis]
        lead = E.choose(growth, "lt", 0, -(-growth // 2), growth // 2)
        pairs[axis] = lead, growth - lead
    return ops.pad(x, pairs)


@operator("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (batch, channels, height, width), block = shape_as(x, "N C H W"), (blocksize, blocksize)
    depth = channels // positive("blocksize", blocksize) ** 2
    layouts = {
        "DCR": ((*block, depth), (0, 3, 4, 1, 5, 2)),
        "CRD": ((depth, *block), (0, 1, 4, 2, 5, 3)),
    }
    parts, order = choose("mode", mode, layouts)
    blocks = ops.transpose(ops.reshape(x, (batch, *parts, height, width)), order)
    return ops.reshape(blocks, (batch, depth, height * blocksize, width * blocksize))


@operator("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = shape_as(x, "N C H W")
    rows, columns = height // positive("blocksize", blocksize), width // blocksize
    order = choose("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = ops.reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    return ops.reshape(
        ops.transpose(blocks, order), (batch, channels * blocksize**2, rows, columns)
    )
