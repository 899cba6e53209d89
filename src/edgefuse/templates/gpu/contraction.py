"""The kernel of a matrix product or convolution, with a depthwise one or a norm inside it.

Before, a work-item computes one output, and loads both operands for every multiplication:

    for row, column:                    # work-items
        for k: y[row, column] += x[row, k] * w[column, k]

After, it keeps a tile of sums in registers, and loads 16-byte chunks along `k`:

    for tile of the output:             # work-groups
        for part of the tile:           # work-items; such as 4 rows by 4 columns
            for chunk of k:
                a, b = x[4 rows, chunk], w[4 columns, chunk]
                sums[0:4, 0:4] += a @ transpose(b)
            store(sums)

A small layer also splits `k` into slices among the work-items, and adds them up in local memory.
Where a depthwise convolution is fused in, each `x[row, chunk]` is computed from its window as it
is read, and never stored.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from edgefuse import expr as E
from edgefuse.expr import Expr
from edgefuse.fusion import Group
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.options import Options
from edgefuse.target import Target
from edgefuse.templates.constants import is_expanded
from edgefuse.templates.context import KernelContext
from edgefuse.templates.gpu import windows
from edgefuse.templates.gpu.arithmetic import MMA_F16, choose_arithmetic
from edgefuse.templates.gpu.borders import add_border
from edgefuse.templates.gpu.grid import place_group, typical
from edgefuse.templates.gpu.norms import Norm, as_norm
from edgefuse.templates.gpu.operands import Operands, Upstream, piece_of
from edgefuse.templates.gpu.packing import Packing
from edgefuse.templates.gpu.product import Product
from edgefuse.templates.gpu.ranking import cycles, ranked
from edgefuse.templates.gpu.tiles import Problem
from edgefuse.templates.gpu.tilings import tilings
from edgefuse.templates.layer import Layer, Sink
from edgefuse.templates.links import feeds_input
from edgefuse.templates.sweep import shape_text

_MOST_TAPS = 25


def emit_contraction(context: KernelContext, layer: Layer) -> None:
    before, upstream, norm = context.group.upstream, None, None
    if before is not None and isinstance(before.op, P.Reduce):
        assert before.result is not None
        norm = as_norm(before, before.result)
        assert norm is not None
        context.supplied[before.result] = partial(_unnormed, context, norm)
    elif before is not None:
        upstream = _depthwise(context, before)
    operands = Operands(context, layer, upstream, norm)
    add_border(operands)
    prefix = "norm_" if norm else "depthwise_" * bool(upstream)
    emit_product(operands, operands.problem(), context.store, prefix)


def _unnormed(context: KernelContext, norm: Norm, _: Value, index: P.Index, valid: Expr) -> Expr:
    return context.load(norm.x, index, valid)


def emit_product(operands: Operands, problem: Problem, store: Sink, prefix: str = "") -> None:
    """A kernel for each of the product's tiles, given its typical `problem`."""
    context, options = operands.context, tilings(operands, problem)
    packing = None if operands.data is None else Packing(operands, [x.tile for x in options])
    sizes = f"{shape_text(operands.x.shape)} by {shape_text(operands.w.shape)}"
    for tiling in options:
        tile = tiling.tile
        down, across = (
            E.ceil_div(operands.rows, tile.rows),
            E.ceil_div(operands.columns, tile.columns),
        )
        (batch, row, column), grid = place_group(context, (operands.groups, down, across))
        Product(operands, tile, packing).compute(batch, row, column, store, first=True)
        name = "conv" if operands.layer.rank else "gemv" if tiling.problem.rows == 1 else "matmul"
        comment = f"{name} of {sizes}\n{operands.arithmetic.name}, {tile}"
        with context.only_when(tiling.when):
            context.launch(prefix + name, comment, grid, [tile.items])


def _depthwise_point(index: P.Index) -> P.Index:
    """Where a depthwise convolution computes this element of a pointwise one's input."""
    return (*index[:-2], index[-1], E.ZERO)


def _depthwise(context: KernelContext, group: Group) -> Upstream:
    layer, result = Layer(group), group.result
    assert result is not None
    template = windows.Windows(context, layer)

    def at(index: P.Index) -> Expr:
        point = _depthwise_point(index)
        (total,) = template.compute(point[:-1])
        return context.evaluate(group, result, point, {layer.y: total})

    return Upstream(result, at, layer.taps, _work(layer))


def _work(depthwise: Layer) -> int:
    """What integers cost beyond floats: each tap is widened, and the sum is rescaled."""
    return 0 if depthwise.dtype.is_float else 2 * depthwise.taps + 12


def accepts_depthwise(
    first: Group, second: Group, tensor: Value, target: Target, options: Options
) -> bool:
    """Whether the launch and the traffic saved outweigh computing the input for each tile."""
    if not (isinstance(first.op, P.Contract) and isinstance(second.op, P.Contract)):
        return False
    before, after = Layer(first), Layer(second)
    x, y, taps = after.x, after.y, before.taps
    channels = x.shape[-1]
    if not (
        windows.suits(before)
        and not windows.suits(after)
        and taps <= _MOST_TAPS
        and after.w.is_constant
        and isinstance(channels, int)
        and channels % 4 == 0
        and after.keeps_pixels
        and E.as_expr(x.shape[-2]) is E.ONE
        and E.exprs(first.domain) == E.exprs((*y.shape[:-2], channels, 1))
        and feeds_input(first, second, tensor, _depthwise_point(P.axes_of(x.shape)))
    ):
        return False
    rows, halves = typical(after.rows), options.precision == "fp16"
    arithmetic = choose_arithmetic(after, target, options, halves=halves, packs=True)
    pieces = arithmetic.chunk // piece_of(channels, arithmetic.chunk)
    chunks = -(-channels // arithmetic.chunk)
    apart = Problem(arithmetic, 1, rows, typical(y.shape[-1]), chunks, pieces, copies=pieces == 1)
    work = arithmetic.chunk * _work(before)
    together = replace(apart, loads=pieces * taps, copies=False, work=work)
    alone, fused = (cycles(p, ranked(p, target)[0], target) for p in (apart, together))
    depthwise = rows * chunks * taps / (4 * target.compute_units)
    return fused < alone + depthwise + target.costs.launch_cycles


def accepts_folded_norm(
    first: Group, second: Group, tensor: Value, target: Target, options: Options
) -> bool:
    """Whether the launch and the traffic saved outweigh two more sums for each row of each tile."""
    if not (isinstance(first.op, P.Reduce) and isinstance(second.op, P.Contract)):
        return False
    layer, depth = Layer(second), first.domain[-1]
    source, groups = layer.x, E.as_expr(layer.x.shape[-2])
    while isinstance(source.op, P.Rearrangement) and source is not tensor:
        source = source.inputs[0]
    arithmetic = choose_arithmetic(layer, target, options, halves=True, packs=True)
    if not (
        (options.precision, arithmetic, first.upstream) == ("fp16", MMA_F16, None)
        and (source, groups, layer.x.shape[-1]) == (tensor, E.ONE, depth)
        and layer.keeps_pixels
        and layer.w.is_constant
        and not (is_expanded(layer.w) or windows.suits(layer))
        and as_norm(first, tensor)
    ):
        return False
    *place, _, channel = P.axes_of(layer.x.shape)
    row = E.flatten(place, E.exprs(layer.x.shape[:-2]))
    if not feeds_input(
        first, second, tensor, (*E.unflatten(row, E.exprs(first.domain[:-1])), channel)
    ):
        return False
    rows, chunks = typical(layer.rows), -(-typical(depth) // arithmetic.chunk)
    apart = Problem(arithmetic, 1, rows, typical(layer.y.shape[-1]), chunks, copies=True)
    alone, fused = (
        cycles(p, ranked(p, target)[0], target) for p in (apart, replace(apart, normed=True))
    )
    return fused < alone + rows * chunks / target.compute_units + target.costs.launch_cycles
