"""Padding: around a tensor, and between its elements."""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import U8
from edgefuse.errors import ModelError
from edgefuse.expr import Dim
from edgefuse.graph import Value, apply
from edgefuse.importers.expectations import number_in, paired
from edgefuse.importers.tflite.registry import Options, operator, stablehlo_options
from edgefuse.importers.tflite.tracer import Node

Pads = Sequence[tuple[Dim, Dim]]


def amounts_of(paddings: Value) -> Pads:
    """What goes before and after each axis, from a tensor of pairs."""
    flat = ops.sizes_of(paddings)
    if any(amount < 0 for amount in flat):
        raise ModelError(f"the amounts {flat} must not be negative")
    return paired("the amounts before and after", flat[::2], flat[1::2])


def padded(x: Value, pads: Pads, fill: Value) -> Value:
    """`fill` may be data. A negative amount cuts."""
    if fill.is_constant:
        return ops.pad(x, pads, number_in(fill))
    inside = ops.pad(ops.full(x.shape, 1, U8), pads)
    operands = inside, ops.pad(x, pads), ops.reshape(fill, ())
    return apply(lambda mask, a, b: E.select(mask.ne(0), a, b), *operands, widen=False)


@operator("PAD")
@operator("PADV2")
def pad(node: Node, x: Value, paddings: Value, fill: Value | None = None) -> Value:
    pads = amounts_of(paddings)
    return ops.pad(x, pads, node.output.zero) if fill is None else padded(x, pads, fill)


@operator("MIRROR_PAD", Options("MirrorPadOptions", 77, "mode:i8"))
def mirror_pad(node: Node, x: Value, paddings: Value) -> Value:
    return ops.pad_from_border(
        x, amounts_of(paddings), "symmetric" if node.options.mode else "reflect"
    )


def dilated(x: Value, steps: Sequence[Dim], fill: Value) -> Value:
    """`x` with its elements `steps` apart."""
    if len(steps) != x.ndim or min(steps, default=1) < 1:
        raise ModelError(f"cannot spread shape {x.shape} by {tuple(steps)}")
    for axis, step in enumerate(steps):
        if step > 1 and not E.same(x.shape[axis], 0):
            gaps = [(0, step - 1 if n == axis + 1 else 0) for n in range(x.ndim + 1)]
            spread = padded(ops.expand_dims(x, [axis + 1]), gaps, fill)
            joined = ops.reshape(spread, ops.with_axis(x.shape, axis, x.shape[axis] * step))
            x = ops.slice_axis(joined, axis, 0, 1 - step)
    return x


@operator("DILATE")
def dilate(node: Node, x: Value, steps: Value, fill: Value) -> Value:
    return dilated(x, ops.sizes_of(steps), fill)


@operator(
    "STABLEHLO_PAD",
    stablehlo_options(
        "Pad", 10, "edge_padding_low:[i64] edge_padding_high:[i64] interior_padding:[i64]"
    ),
)
def pad_everywhere(node: Node, x: Value, fill: Value) -> Value:
    options = node.options
    pads = paired(
        "the amounts before and after",
        options.edge_padding_low.tolist(),
        options.edge_padding_high.tolist(),
    )
    steps = [gap + 1 for gap in options.interior_padding.tolist()]
    return padded(dilated(x, steps, fill), pads, fill)
