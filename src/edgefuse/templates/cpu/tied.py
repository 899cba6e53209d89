"""Tied weights: a table whose rows are gathered, and that a product also multiplies by.

Before, a language model holds its embedding twice, as rows and as the panels of its last product:

    x[n, k] = table[token[n], k]

After, the gather picks its rows out of the same panels. Equal constants are held once:

    x[n, k] = panels[token[n] // width, k, token[n] % width]

A table that shares no panels is still held in 16 bits, if that changes none of its numbers.
"""

from __future__ import annotations

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import F32, Array
from edgefuse.expr import Expr
from edgefuse.fusion import Group
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.program import leaves
from edgefuse.reference import fold
from edgefuse.templates.constants import SMALL_CONSTANT, is_expanded, pad_axis
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu import dots
from edgefuse.templates.cpu.formats import HALVES
from edgefuse.templates.cpu.operands import (
    in_16_bits,
    in_panels,
    integers_for_panels,
    integers_of,
    is_packed,
    shortened,
)
from edgefuse.templates.cpu.products import Products
from edgefuse.templates.layer import Layer


def supply_tied_tables(context: KernelContext) -> None:
    nodes = [node for part in context.group.chain() for node in part.nodes]
    for table in dict.fromkeys(node.inputs[0] for node in nodes if isinstance(node.op, P.Gather)):
        if table.is_constant and table.ndim == 2 and E.hint(table.size) > SMALL_CONSTANT:
            found = integers_of(table) if is_expanded(table) else (table, None)
            if found is not None and found[0].shape == table.shape:
                groups = leaves(context.storage.fused.steps)
                is_tied = any(_supply(context, found[0], group) for group in groups)
                if not is_tied and found[0].dtype is F32:
                    _supply_short(context, found[0])


def _supply_short(context: KernelContext, table: Value) -> None:
    rows = in_16_bits(fold(table), context.target)
    if rows.itemsize == 2:
        _read_from_panels(context, table, rows, 1)


def _supply(context: KernelContext, table: Value, group: Group) -> bool:
    """Has the table read from the panels of `group`, if that is a product by it."""
    if not isinstance(group.op, P.Contract) or group.upstream:
        return False
    layer = Layer(group)
    if layer.dtype is not F32 or not layer.w.is_constant or layer.w.shape != (1, *table.shape):
        return False
    room = context.storage.fused.room((*group.reads, *group.stored))
    theirs = KernelContext(group, context.storage, context.target, context.options, 0, room)
    packed = is_packed(layer)
    if packed:
        weights = fold(layer.w)
    elif dots.is_preferred(theirs, layer) is not E.TRUE and (
        integers := integers_for_panels(theirs, layer)
    ):
        weights = integers[1]
    else:
        return False
    # The gather's own data fills the panels, so a wrong guess here cannot change an answer.
    rows, sample = fold(table), slice(None, None, 97)
    if not np.array_equal(rows[sample], weights[0, sample]):
        return False
    product = Products(theirs, layer, packed=packed)
    tile = product.tile
    if product.format is HALVES and np.array_equal(rows, weights[0]):
        weights = product.format.weights(weights)
    rows = shortened(layer, rows.astype(weights.dtype, copy=False), context.target)
    held = pad_axis(rows, 0, tile.lanes if packed else tile.width)
    _read_from_panels(context, table, held, tile.width)
    return True


def _read_from_panels(context: KernelContext, table: Value, rows: Array, width: int) -> None:
    buffer = context.constant("table", in_panels(rows[None], width), table)
    count, depth = rows.shape

    def load(_: Value, index: P.Index, valid: Expr) -> Expr:
        row, step = index
        first = row // width * width
        own_width = E.minimum(count - first, width) if count % width else width
        position = first * depth + step * own_width + row % width
        return ir.load(buffer, position, valid).cast(table.dtype)

    context.supplied[table] = load
