"""Copies a convolution's input with its padding, where testing or gathering each load is slow.

Before, every load of the sum is tested, and a first layer gathers its channels one by one:

    for i, j: sums += [x[c, row + (i, j)] if inside else 0 for c in range(3)] * w[i, j]

After, a first kernel does that once for each pixel, and the sum only loads vectors:

    for pixel: copy[pixel, 0:4] = [x[c, pixel - padding] if inside else 0 for c in range(3)]
    for i, j: sums += copy[row + (i, j), 0:4] * w[i, j]
"""

from __future__ import annotations

import math
from dataclasses import replace

from edgefuse import expr as E
from edgefuse.expr import Shape
from edgefuse.graph import primitives as P
from edgefuse.templates.gpu.operands import Bordered, Operands
from edgefuse.templates.gpu.ranking import cycles, ranked
from edgefuse.templates.sweep import sweep


def add_border(operands: Operands) -> None:
    """Where that should save more than it costs, launches the copy and has `operands` read it."""
    context, layer, piece = operands.context, operands.layer, operands.piece
    suits = layer.taps > 1 and piece >= 4 and isinstance(operands.channels, int)
    if context.target.has_fast_int64:  # A desktop GPU's cache absorbs a few gathered channels.
        suits &= operands.is_gathered and operands.pitch != piece and context.target.busy_items > 1
    if not (suits and _pays(operands)):
        return
    shape, dtype = _shape(operands), operands.held_dtype
    copy = context.scratch("bordered", dtype, E.volume(shape))

    def body(point: P.Index) -> None:
        extents = (*shape[:-1], shape[-1] // piece)
        *index, run = (
            context.builder.let("at", at, below=n) for at, n in zip(point, extents, strict=True)
        )
        channels = run * piece + E.lane(piece)
        place = [at - E.as_expr(n) for at, n in zip(index[1:], layer.window.before, strict=False)]
        valid = channels < operands.channels
        for at, extent in zip(place, layer.x.shape[1:], strict=False):
            valid &= (at >= 0) & (at < extent)
        value = operands.input_piece((index[0], *place, index[-1], channels), valid)
        position = E.flatten((*index, channels), E.exprs(shape))
        context.builder.store(copy, position, E.bitcast(value, dtype))

    sweep(context, "border", (*shape[:-1], shape[-1] // piece), body)
    operands.bordered = Bordered(copy, shape)


def _shape(operands: Operands) -> Shape:
    """All that the windows reach."""
    window, y = operands.layer.window, operands.layer.y
    reach = (
        E.larger(n - 1, 0) * window.stride[axis] + window.span(axis)
        for axis, n in enumerate(y.shape[1:-2])
    )
    return (y.shape[0], *reach, operands.groups, operands.pitch)


def _pays(operands: Operands) -> bool:
    count = math.prod(E.hints(_shape(operands)))
    rounding = 1 if isinstance(E.volume(_shape(operands)), int) else 1.25
    if rounding * count * operands.held_dtype.itemsize > operands.context.room:
        return False
    target, tested = operands.context.target, operands.problem()
    loads = operands.bordered_loads
    copies = loads == 1 and tested.packed and target.has_async_copies
    plain = replace(tested, loads=loads, windowed=False, copies=copies)
    before, after = (cycles(x, ranked(x, target)[0], target) for x in (tested, plain))
    cost = target.costs.tiles
    assert cost is not None
    pieces = count / operands.piece
    copying = pieces * cost.setup / (target.compute_units * target.subgroup_size * cost.issued)
    return after + copying + target.costs.launch_cycles < before
