"""Data layout, gather and scatter, and resizing."""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse import operators as ops
from edgefuse.dtypes import I32, DType
from edgefuse.expr import Dim, Expr
from edgefuse.graph import Value
from edgefuse.importers.tosa.records import Tensor
from edgefuse.importers.tosa.registry import FLOATS, NUMBERS, forms, operator
from edgefuse.importers.tosa.rules import require, require_axis, require_rank, scalar

_MOVED = ("BOOL", *NUMBERS)
_LARGEST_IMAGE = 16383
_LARGEST_SCALE = 1 << 11


def _require_per_axis(x: Value, count: int = 1, **lists: Sequence[int]) -> None:
    require(x.ndim, "the input must have at least one axis")
    for role, numbers in lists.items():
        require(
            len(numbers) == count * x.ndim,
            f"{role} {numbers} must have {count * x.ndim} numbers for shape {x.shape}",
        )


@operator("CONCAT", forms("T -> T", T=_MOVED))
def concat(*parts: Value, axis: int) -> Value:
    require_axis(axis, parts[0])
    return ops.concat(parts, axis)


@operator("PAD", forms("T SHAPE T -> T", T=_MOVED))
def pad(x: Value, padding: Sequence[int], pad_const: Value) -> Value:
    _require_per_axis(x, 2, padding=padding)
    require(min(padding) >= 0, f"padding {padding} must not be negative")
    pads = list(zip(padding[::2], padding[1::2], strict=True))
    return ops.pad(x, pads, scalar(pad_const, "pad_const"))


@operator("RESHAPE", forms("T SHAPE -> T", T=_MOVED))
def reshape(x: Value, shape: Sequence[int]) -> Value:
    return ops.reshape(x, shape)


@operator("REVERSE", forms("T -> T", T=_MOVED))
def reverse(x: Value, *, axis: int) -> Value:
    require_axis(axis, x)
    return ops.flip(x, [axis])


@operator("SLICE", forms("T SHAPE SHAPE -> T", T=_MOVED))
def slice_(x: Value, start: Sequence[int], size: Sequence[int], *, output: Tensor) -> Value:
    _require_per_axis(x, start=start, size=size)
    # Converters write -1 for the whole of a dynamic axis.
    dynamic = output.shape is None or None in output.shape
    parts = []
    for first, count, extent in zip(start, size, x.shape, strict=True):
        stop = extent if count == -1 and dynamic else first + count
        require(
            0 <= first < stop <= extent,
            f"start {start} and size {size} must pick a part of shape {x.shape}",
        )
        parts.append(slice(first, stop))
    return ops.strided_slice(x, parts)


@operator("TILE", forms("T SHAPE -> T", T=_MOVED))
def tile(x: Value, multiples: Sequence[int]) -> Value:
    _require_per_axis(x, multiples=multiples)
    return ops.tile(x, multiples)


@operator("TRANSPOSE", forms("T -> T", T=_MOVED))
def transpose(x: Value, *, perms: Sequence[int]) -> Value:
    _require_per_axis(x, perms=perms)
    require(min(perms) >= 0, f"perms {perms} must not be negative")
    return ops.transpose(x, perms)


@operator("GATHER", forms("T INT32 -> T", T=NUMBERS))
def gather(values: Value, indices: Value) -> Value:
    require_rank(3, values=values)
    require_rank(2, indices=indices)
    return ops.take(values, indices, 1, batch_dims=1, negative="error")


@operator("SCATTER", forms("T INT32 T -> T", T=NUMBERS))
def scatter(values: Value, indices: Value, updates: Value) -> Value:
    require_rank(3, values_in=values, input=updates)
    require(
        indices.shape == updates.shape[:2] and values.shape[::2] == updates.shape[::2],
        f"values_in {values}, indices {indices} and input {updates} must have the shapes "
        "[N, K, C], [N, W] and [N, W, C]",
    )
    rows = ops.expand_dims(ops.checked_index(indices, values.shape[1], "error"), [2])
    return ops.scatter(values, updates, [rows], lambda at, n: (at[0], n[0], at[2]), unique=True)


def _resized_extent(extent: Dim, up: int, down: int, offset: int, border: int) -> Dim:
    require(0 < up <= _LARGEST_SCALE, f"a scale's numerator must be from 1 to 2048, not {up}")
    require(0 < down < 16 * up, f"the scale {up}/{down} must be above 1/16")
    require(-up <= offset < 16 * up, f"offset {offset} must be from {-up} to {16 * up - 1}")
    require(-16 * up <= border < up, f"border {border} must be from {-16 * up} to {up - 1}")
    reach = (extent - 1) * up - offset + border
    require(reach % down == 0, f"the scale's denominator, {down}, must divide {reach}")
    resized = reach // down + 1
    require(
        extent <= _LARGEST_IMAGE and 0 < resized <= _LARGEST_IMAGE,
        f"the extents {extent} and {resized} must be from 1 to {_LARGEST_IMAGE}",
    )
    return resized


def _resize_axis(
    x: Value, axis: int, extent: Dim, up: int, down: int, offset: int, blend: DType | None
) -> Value:
    """Takes the nearest element, or blends two in the given type."""

    def position(lead: int) -> Value:
        return ops.generate(
            [extent], lambda n: ((2 * (n * down + offset) + lead) // (2 * up)).cast(I32)
        )

    if blend is None:
        return ops.resample(x, axis, [position(up)])

    def fraction(n: Expr) -> Expr:
        rest = ((n * down + offset) % up).cast(blend)
        return rest / up if blend.is_float else rest

    far = ops.generate([extent], fraction)
    near = (1 if blend.is_float else up) - far
    return ops.resample(ops.cast(x, blend), axis, [position(0), position(2 * up)], [near, far])


@operator(
    "RESIZE",
    forms("T SHAPE SHAPE SHAPE -> T", T=("INT8", "INT16", *FLOATS)),
    forms("INT8 SHAPE SHAPE SHAPE -> INT32"),
    forms("INT16 SHAPE SHAPE SHAPE -> INT48"),
)
def resize(
    x: Value,
    scale: Sequence[int],
    offset: Sequence[int],
    border: Sequence[int],
    *,
    mode: str,
    output: Tensor,
) -> Value:
    require_rank(4, input=x)
    require(
        (len(scale), len(offset), len(border)) == (4, 2, 2),
        f"scale {scale}, offset {offset} and border {border} must have 4, 2 and 2 numbers",
    )
    require(mode in ("NEAREST", "BILINEAR"), f"mode must be NEAREST or BILINEAR, not {mode}")
    require(
        x.dtype.is_float or (output.dtype is x.dtype) == (mode == "NEAREST"),
        f"{mode} does not make {output.type} from {x.dtype}",
    )
    blend = output.dtype.wide if mode == "BILINEAR" else None
    for n in (1, 0):
        sampling = (scale[2 * n], scale[2 * n + 1], offset[n])
        extent = _resized_extent(x.shape[1 + n], *sampling, border[n])
        x = _resize_axis(x, 1 + n, extent, *sampling, blend)
    return ops.cast(x, output.dtype)
