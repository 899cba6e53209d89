"""Convolutions of any rank. ONNX puts channels first, and the library puts them last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.errors import ModelError
from edgefuse.expr import Dim, Expr
from edgefuse.graph import Value
from edgefuse.importers.expectations import paired, positive, shape_as
from edgefuse.importers.onnx.registry import Ints, choose, one_of, operator
from edgefuse.operators.windows import Padding

_AUTO_PADS: dict[str, Padding | None] = {
    "NOTSET": None,
    "": None,
    "VALID": "valid",
    "SAME_UPPER": "same",
    "SAME_LOWER": "same_lower",
}


def padding_of(auto_pad: str, pads: Ints) -> Padding:
    half, odd = divmod(len(pads), 2)
    if odd:
        raise ModelError(f"pads {list(pads)} must hold a start and an end for each axis")
    explicit = list(zip(pads[:half], pads[half:], strict=True))
    return choose("auto_pad", auto_pad, _AUTO_PADS) or explicit or "valid"


def convolve(
    x: Value,
    w: Value,
    x_zero: int = 0,
    w_zero: int = 0,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """The sums of a channels-first convolution, channels last, and not rounded to a narrow type."""
    check_kernel(w, kernel_shape)
    return ops.conv(
        ops.channels_last(x),
        ops.channels_last(w),
        stride=strides or None,
        dilation=dilations or None,
        padding=padding_of(auto_pad, pads),
        groups=group,
        x_zero=x_zero,
        w_zero=w_zero,
        dtype=x.dtype.wide if x.dtype.is_float else None,
    )


def check_kernel(w: Value, kernel_shape: Ints) -> None:
    if kernel_shape and not E.shapes_agree(kernel_shape, w.shape[2:]):
        raise ModelError(f"kernel_shape {kernel_shape} does not fit filters of shape {w.shape}")


def with_bias(sums: Value, bias: Value | None) -> Value:
    """Adds one number to each of the last axis's channels."""
    return sums if bias is None else sums + ops.reshape(ops.cast(bias, sums.dtype), sums.shape[-1:])


@operator("Conv", attributes_of=convolve)
def conv(x: Value, w: Value, bias: Value | None, **window: Any) -> Value:
    return ops.channels_first(ops.cast(with_bias(convolve(x, w, **window), bias), x.dtype))


@operator("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    one_of("auto_pad", auto_pad, *_AUTO_PADS)
    check_kernel(w, kernel_shape)
    rank = x.ndim - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    shape_as(x, "N C length ...")
    paired(
        "its spatial axes, the filters', the strides and the dilations",
        x.shape[2:],
        w.shape[2:],
        strides,
        dilations,
    )
    pads, extra = pads or [0] * 2 * rank, output_padding or [0] * rank
    if len(pads) != 2 * rank or len(extra) != rank or len(output_shape) not in (0, rank, x.ndim):
        raise ModelError(f"the pads or the output's shape do not fit {rank} spatial axes")
    before: list[Dim] = []
    extents: list[Dim] = []
    for axis, size in enumerate(x.shape[2:]):
        span = (w.shape[2 + axis] - 1) * dilations[axis] + 1
        whole = (size - 1) * strides[axis] + span + extra[axis]
        if output_shape or auto_pad.startswith("SAME"):
            extents.append(output_shape[axis - rank] if output_shape else size * strides[axis])
            total = E.larger(whole - extents[-1], 0) if output_shape else whole - extents[-1]
            before.append(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2)
        else:
            extents.append(whole - pads[axis] - pads[rank + axis])
            before.append(pads[axis])
    # (C, M / G, *window) to (M, *window, C / G)
    filters = ops.move_axis(
        ops.reshape(w, (group, w.shape[0] // positive("group", group), *w.shape[1:])), 1, -1
    )
    filters = ops.reshape(filters, (group * w.shape[1], *filters.shape[2:]))
    sums = ops.conv_transpose(
        ops.channels_last(x),
        filters,
        stride=strides,
        before=before,
        extents=extents,
        dilation=dilations,
        groups=group,
        dtype=x.dtype.wide,
    )
    return ops.channels_first(ops.cast(with_bias(sums, bias), x.dtype))


@operator("Col2Im")
def columns_to_image(
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    extents, padding = tuple(ops.sizes_of(image_shape)), padding_of("NOTSET", pads)
    window, blocks = ops.sliding_window(
        extents, ops.sizes_of(block_shape), strides or None, dilations or None, padding
    )
    (batch, rows, count), taps, rank = (
        shape_as(x, "N rows blocks"),
        E.volume(window.size),
        len(extents),
    )
    if not (E.agree(rows % taps, 0) and E.agree(count, E.volume(blocks))):
        raise ModelError(f"{blocks} blocks of {window.size} do not fit columns of shape {x.shape}")

    def starts(at: Sequence[Expr]) -> list[Expr]:
        """Where the block starts whose tap `at[-1]` is on this pixel, times the stride."""
        tap = E.unflatten(at[-1], E.exprs(window.size))
        return [at[2 + n] - window.position(n, E.ZERO, tap[n]) for n in range(rank)]

    def exists(*at: Expr) -> Expr:
        result = E.TRUE
        for start, step, size in zip(starts(at), window.stride, blocks, strict=True):
            result &= (start % step).eq(0) & (start >= 0) & (start < size * step)
        return result

    def source(at: Sequence[Expr], _: object) -> list[Expr]:
        block = [start // step for start, step in zip(starts(at), window.stride, strict=True)]
        return [at[0], at[1] * taps + at[-1], E.flatten(block, E.exprs(blocks))]

    shape = (batch, rows // taps, *extents, taps)
    parts = ops.where(ops.generate(shape, exists), ops.gather(x, shape, [], source), 0)
    return ops.reduce("add", parts, [-1], keepdims=False)
