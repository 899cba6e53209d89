"""Elementwise work that reads along one axis and writes along another.

Before, a vector of outputs gathers its inputs one at a time:

    for i, j in steps of 8: y[i, j:j+8] = f(x[j:j+8, i])

After, a square tile is computed in vectors along the input's innermost axis, transposed in
registers, and stored in vectors along the output's:

    for i in steps of 8, j in steps of 8:
        for n in 0:8: tile[n] = f(x[j + n, i:i+8])
        tile = transpose(tile)
        for n in 0:8: y[i + n, j:j+8] = tile[n]
"""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.dtypes import BOOL
from edgefuse.expr import Expr
from edgefuse.fusion.expectation import expected
from edgefuse.fusion.inlining import operations
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu.operands import transposed
from edgefuse.templates.sweep import count_tasks, shape_text, spread, task_loop, vector_loop

_FEWEST_ELEMENTS = 2048
_SHORTEST_AXIS = 4
_PAGE, _WAYS = 4096, 8
"""Lines that are whole pages apart share a set of the cache, which holds so many of them."""


def emit(context: KernelContext) -> bool:
    group = context.group
    y, shape = group.stored[0], group.domain
    if (
        group.stored[1:]
        or expected(y.size) < _FEWEST_ELEMENTS
        or y.dtype.is_narrow
        or y.dtype is BOOL
    ):
        return False
    *others, written = [n for n in context.storage.order(y) if shape[n] != 1]
    point = P.axes_of(shape)
    used = E.variables(context.evaluate(group, y, point, {}))
    choices = [n for n in others if E.hint(shape[n]) >= _SHORTEST_AXIS and point[n] in used]
    if not choices or E.hint(shape[written]) < _SHORTEST_AXIS:
        return False
    scattered = _scattered_loads(context, written)
    if not scattered:
        return False
    fewest, read = min((_scattered_loads(context, n), n) for n in choices)
    if 2 * fewest > scattered:
        return False
    _Tiles(context, read, written).emit([n for n in others if n != read])
    return True


def _scattered_loads(context: KernelContext, axis: int) -> int:
    """How many loads go lane by lane if vectors lie along `axis`."""
    group = context.group
    point = list(P.axes_of(group.domain))
    vectors = E.as_expr(E.larger(group.domain[axis] // _SHORTEST_AXIS, 1))
    point[axis] = E.coordinate("probe", vectors) * _SHORTEST_AXIS + E.lane(_SHORTEST_AXIS)
    loads = ir.loads(context.evaluate(group, group.stored[0], point, {}))
    return sum(not ir.is_contiguous(load) for load in loads)


class _Tiles:
    def __init__(self, context: KernelContext, read: int, written: int) -> None:
        self.context, self.read, self.written = context, read, written
        (self.y,), self.shape = context.group.stored, context.group.domain
        order = context.storage.order(self.y)
        stride = E.volume(self.shape[n] for n in order[order.index(read) + 1 :])
        is_aliased = E.same(stride * self.y.dtype.itemsize % _PAGE, 0)
        self.side = min(context.target.lanes, _WAYS) if is_aliased else context.target.lanes
        self.tile = context.builder.array("tile", self.y.dtype, self.side * self.side)

    def emit(self, outer: list[int]) -> None:
        context, shape, side, builder = self.context, self.shape, self.side, self.context.builder
        extent = shape[self.read]
        whole, rest, strips = extent // side, extent % side, E.ceil_div(extent, side)
        units = E.volume(shape[n] for n in outer) * strips
        cost = sum(map(operations, context.group.nodes))
        tasks = count_tasks(context, self.y.size * (cost + 6) // side, units)
        with task_loop(builder, "strip", tasks, units) as unit:
            index = spread([E.ZERO] * len(shape), outer, unit // strips, shape)
            strip = unit % strips
            if not E.same(whole, 0):
                with builder.when(strip < whole):
                    self._strip(index, builder.let("strip", strip, below=whole) * side, side)
            if not E.same(rest, 0):
                with builder.when(strip >= whole):
                    if isinstance(rest, int):
                        self._strip(index, E.as_expr(whole * side), rest)
                    else:
                        with builder.loop("line", extent, start=whole * side) as line:
                            self._strip(index, line, 1)
        comment = f"transpose over {shape_text(shape)}, in tiles of {side}x{side}"
        context.launch("transposing_map" if cost else "copy", comment, [tasks])

    def _strip(self, index: P.Index, start: Expr, height: int) -> None:
        """`height` places from `start` on the axis that is read, and all of the other."""
        context, side, builder = self.context, self.side, self.context.builder

        def point(read: Expr, written: Expr) -> P.Index:
            places = {self.read: read, self.written: written}
            return tuple(places.get(axis, position) for axis, position in enumerate(index))

        def visit(along: Expr) -> None:
            width, first = along.lanes, along - E.lane(along.lanes)
            if 1 in (width, height):
                context.store(point(start + E.lane(height), along))
                return
            with builder.loop("line", width) as n:
                at = point(start + E.lane(height), first + n)
                value = context.evaluate(context.group, self.y, at, {})
                builder.store(self.tile, n * side + E.lane(height), value)
            lines = [
                builder.let("line", ir.load(self.tile, min(n, width - 1) * side + E.lane(side)))
                for n in range(side)
            ]
            for place, column in enumerate(transposed(lines)[:height]):
                buffer, position = context.address(
                    self.y, point(start + place, along), writable=True
                )
                builder.store(buffer, position, ir.shuffle(column, range(width)).cast(buffer.dtype))

        vector_loop(builder, "at", self.shape[self.written], side, visit)
