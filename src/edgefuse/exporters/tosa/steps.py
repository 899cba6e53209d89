"""A TOSA graph under construction, and the operators that only move or convert elements.

Only the steps that an output needs reach the file. So it costs nothing to build one that a better
one replaces, and a step that TOSA lacks is an error only if it is needed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.graph import current_trace
from edgefuse.importers.tosa.records import DTYPES, MAX_RANK

Shape = tuple[int, ...]
REFUSED = "REFUSED"
"""The operator of a step that TOSA cannot express. Its attribute `reason` says why."""
_MOST_OPERANDS = 64
"""A limit of TOSA's level 8K."""
_serials = itertools.count()


@dataclass(eq=False)
class Step:
    operator: str
    inputs: tuple[Ref, ...]
    attributes: Mapping[str, Any]
    outputs: tuple[Ref, ...] = ()
    origin: tuple[str, ...] = field(default_factory=lambda: current_trace().origin)
    serial: int = field(default_factory=lambda: next(_serials))


@dataclass(frozen=True, eq=False)
class Ref:
    """A tensor: a step's result, a constant with its `data`, or else an input."""

    type: str
    shape: Shape
    step: Step | None = None
    data: Array | None = None

    def made_by(self, *operators: str) -> Step | None:
        return self.step if self.step and self.step.operator in operators else None


@dataclass(frozen=True, eq=False)
class Region:
    """What becomes a block. It reads nothing from outside but constants."""

    inputs: Sequence[Ref]
    outputs: Sequence[Ref]


def several(
    operator: str, inputs: Sequence[Ref], outputs: Sequence[tuple[str, Shape]], **attributes: Any
) -> tuple[Ref, ...]:
    made = Step(operator, tuple(inputs), attributes)
    made.outputs = tuple(Ref(type, shape, made) for type, shape in outputs)
    return made.outputs


def step(operator: str, inputs: Sequence[Ref], type: str, shape: Shape, **attributes: Any) -> Ref:
    return several(operator, inputs, [(type, shape)], **attributes)[0]


def refused(reason: str, inputs: Sequence[Ref], type: str, shape: Shape) -> Ref:
    return step(REFUSED, inputs, type, shape, reason=reason)


def constant(data: Any, type: str) -> Ref:
    array = np.asarray(data)
    return Ref(type, array.shape, data=array)


def single(number: float, type: str) -> Ref:
    """A zero point, a shift or the like."""
    return constant([number], type)


def sizes(numbers: Sequence[int]) -> Ref:
    return constant(np.array(numbers, np.int64), "SHAPE")


def with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def reshape(x: Ref, shape: Shape) -> Ref:
    if x.data is not None:
        return constant(x.data.reshape(shape), x.type)
    x = before_reshape(x)
    return x if x.shape == shape else step("RESHAPE", [x, sizes(shape)], x.type, shape)


def before_reshape(x: Ref, *, same_channels: bool = False) -> Ref:
    """What `x` is a reshape of, if anything; with `same_channels`, only if the last axis stayed."""
    earlier = x.made_by("RESHAPE")
    source = earlier.inputs[0] if earlier else x
    return x if same_channels and source.shape[-1:] != x.shape[-1:] else source


def with_rank(x: Ref, rank: int) -> Ref:
    return reshape(x, (1,) * (rank - len(x.shape)) + x.shape)


def transpose(x: Ref, perm: Sequence[int]) -> Ref:
    if x.data is not None:
        return constant(x.data.transpose(perm), x.type)
    if earlier := x.made_by("TRANSPOSE"):
        x, perm = earlier.inputs[0], [earlier.attributes["perms"][axis] for axis in perm]
    shape = tuple(x.shape[axis] for axis in perm)
    moved = [axis for axis in perm if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    if len(perm) > MAX_RANK and len(moved) < len(perm):
        squeezed = reshape(x, tuple(n for n in x.shape if n != 1))
        return reshape(transpose(squeezed, [sorted(moved).index(axis) for axis in moved]), shape)
    return step("TRANSPOSE", [x], x.type, shape, perms=tuple(perm))


def broadcast(x: Ref, shape: Shape) -> Ref:
    if x.data is not None:
        return constant(np.broadcast_to(x.data, shape), x.type)
    return tile(with_rank(x, len(shape)), shape)


def tile(x: Ref, shape: Shape) -> Ref:
    """Repeats the axes of extent one when the graph runs, even those of a constant."""
    if len(shape) > MAX_RANK:
        runs = itertools.groupby(zip(x.shape, shape, strict=True), lambda pair: pair[0] == pair[1])
        merged = [map(math.prod, zip(*run, strict=True)) for _, run in runs]
        before, after = zip(*merged, strict=True)
        if len(after) <= MAX_RANK:
            return reshape(tile(reshape(x, before), after), shape)
    multiples = [new if old == 1 else 1 for old, new in zip(x.shape, shape, strict=True)]
    return x if x.shape == shape else step("TILE", [x, sizes(multiples)], x.type, shape)


def crop(x: Ref, start: Sequence[int], shape: Shape) -> Ref:
    if x.data is not None:
        window = tuple(slice(first, first + n) for first, n in zip(start, shape, strict=True))
        return constant(x.data[window], x.type)
    return x if x.shape == shape else step("SLICE", [x, sizes(start), sizes(shape)], x.type, shape)


def pad(x: Ref, before: Sequence[int], shape: Shape, fill: float) -> Ref:
    if x.shape == shape:
        return x
    extents = zip(before, x.shape, shape, strict=True)
    amounts = [n for lead, old, new in extents for n in (lead, new - old - lead)]
    return step("PAD", [x, sizes(amounts), single(fill, x.type)], x.type, shape)


def pad_axis(x: Ref, axis: int, before: int, extent: int, fill: float) -> Ref:
    leads = with_extent((0,) * len(x.shape), axis, before)
    return pad(x, leads, with_extent(x.shape, axis, extent), fill)


def every(x: Ref, axis: int, start: int, count: int, stride: int = 1) -> Ref:
    """`count` elements along `axis`, from `start` on and `stride` apart."""
    if len(x.shape) > MAX_RANK:
        flat = reshape(
            x, (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
        )
        return reshape(every(flat, 1, start, count, stride), with_extent(x.shape, axis, count))
    if stride < 0:
        rising = every(x, axis, start + (count - 1) * stride, count, -stride)
        return step("REVERSE", [rising], x.type, rising.shape, axis=axis)
    stride = stride if count > 1 else 1
    reach = min(count * stride, x.shape[axis] - start)
    x = crop(x, with_extent((0,) * len(x.shape), axis, start), with_extent(x.shape, axis, reach))
    if stride == 1:
        return x
    rows, inner = math.prod(x.shape[:axis]) * count, math.prod(x.shape[axis + 1 :])
    runs = reshape(pad_axis(x, axis, 0, count * stride, 0), (rows, stride * inner))
    return reshape(crop(runs, (0, 0), (rows, inner)), with_extent(x.shape, axis, count))


def concat(parts: Sequence[Ref], axis: int) -> Ref:
    if len(parts) > _MOST_OPERANDS:
        starts = range(0, len(parts), _MOST_OPERANDS)
        return concat([concat(parts[n : n + _MOST_OPERANDS], axis) for n in starts], axis)
    shape = with_extent(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return step("CONCAT", parts, parts[0].type, shape, axis=axis) if parts[1:] else parts[0]


def elementwise(operator: str, operands: Sequence[Ref], type: str, *extra: Ref, **rest: Any) -> Ref:
    """`operands` broadcast as in NumPy. The `extra` inputs follow them as they are."""
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    ranked = [with_rank(x, len(shape)) for x in operands]
    return step(operator, [*ranked, *extra], type, shape, **rest)


def rescale(x: Ref, multiplier: Ref, shift: Ref, *, double: bool = False, x_zero: int = 0) -> Ref:
    """To INT32. It goes ahead of a reshape, which TOSA does not define for INT48."""
    per_channel = multiplier.shape != (1,)
    source = before_reshape(x, same_channels=per_channel)
    result = step(
        "RESCALE",
        [source, multiplier, shift, single(x_zero, x.type), single(0, "INT32")],
        "INT32",
        source.shape,
        scale32=multiplier.type == "INT32",
        rounding_mode="DOUBLE_ROUND" if double else "SINGLE_ROUND",
        per_channel=per_channel,
        input_unsigned=False,
        output_unsigned=False,
    )
    return reshape(result, x.shape)


def convert(x: Ref, type: str) -> Ref:
    """TOSA's CAST: integers wrap, and floats round to the nearest."""
    if x.type == type:
        return x
    if x.data is not None:
        return constant(x.data, type)
    if x.type == "INT48":
        return convert(rescale(x, single(4, "INT16"), single(2, "INT8")), type)
    if x.type == "BOOL" and type in DTYPES and DTYPES[type].is_float:
        x = convert(x, "INT8")
    return step("CAST", [x], type, x.shape)
