"""Products with very few rows, as dot products along the depth.

Before, one sum is taken a term at a time:

    for column:
        for k: y[column] += x[k] * w[column, k]

After, vectors lie along `k`, and a few columns share each load of `x`:

    for four columns:                   # tasks share these out
        for k in steps of 8:
            for n in 0:4: sums[n] += x[k:k+8] * w[column + n, k:k+8]
        for n in 0:4: y[column + n] = add_lanes(sums[n])

So the right operand is read once, where it is. That suits a decoder's keys, and weights that stay
quantized: copying them into panels would cost as much as the product.
"""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse import expr as E
from edgefuse.expr import Expr
from edgefuse.fusion.expectation import expected
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.templates.context import KernelContext
from edgefuse.templates.layer import Layer
from edgefuse.templates.sweep import sweep, vector_loop

_MOST_ROWS = 4
_MOST_SINGLE_ROWS = 3
"""The rows of a symbolic extent are taken one at a time, and so share no load."""
_COLUMNS = 4


def is_preferred(context: KernelContext, layer: Layer) -> Expr:
    """At which sizes."""
    if layer.rank or expected(layer.depth) < context.target.lanes:
        return E.FALSE
    group, column, step = P.axes_of((*layer.w.shape[:2], layer.depth // 2))
    if not ir.is_dense(context.load(layer.w, (group, column, 2 * step + E.lane(2)))):
        return E.FALSE
    rows = E.as_expr(layer.y.shape[0])
    return rows <= (_MOST_ROWS if rows.is_const else _MOST_SINGLE_ROWS)


def emit(context: KernelContext, layer: Layer) -> None:
    rows, groups, columns = layer.y.shape
    height = rows if isinstance(rows, int) else 1
    width = max(_COLUMNS // height, 2) if E.as_expr(columns).lo >= _COLUMNS else 1

    def body(point: P.Index) -> None:
        group, block = point
        start = context.builder.let(
            "first", E.minimum(block * width, columns - width), below=columns - width + 1
        )
        with context.builder.loop("row", rows, step=height) as top:
            cells = [(top + row, group, start + n) for row in range(height) for n in range(width)]
            for cell, total in zip(cells, sums(context, layer, cells), strict=True):
                context.store(cell, total)

    cost = layer.depth * width * (height + 3) // context.target.lanes + 1
    sweep(context, "dots", (groups, E.ceil_div(columns, width)), body, cost=cost)


def sums(context: KernelContext, layer: Layer, cells: Sequence[P.Index]) -> list[Expr]:
    """Elements of the layer's output, with no bias."""
    builder, dtype, lanes = context.builder, layer.dtype, context.target.lanes
    zero = E.const(0, dtype)
    totals = [builder.register("sum", zero, lanes) for _ in cells]

    def step(at: Expr) -> None:
        for (row, group, column), total in zip(cells, totals, strict=True):
            x = context.load(layer.x, (row, group, at)).cast(dtype) - layer.x_zero
            w = context.load(layer.w, (group, column, at)).cast(dtype) - layer.w_zero
            if at.lanes == lanes:
                builder.assign(total, E.fma(x, w, total))
            else:
                builder.assign(total, total + ir.extend(x * w, at.lanes, lanes, zero))

    vector_loop(builder, "k", layer.depth, lanes, step)
    return [builder.let("y", ir.fold_lanes("add", total)) for total in totals]
