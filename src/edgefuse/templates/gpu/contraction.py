"""The kernel of a matrix product or convolution, with a depthwise one inside it where that pays."""

from __future__ import annotations

import math
from dataclasses import replace

from edgefuse import expr as E
from edgefuse.expr import Expr
from edgefuse.fusion import Group
from edgefuse.graph import Node, Value
from edgefuse.graph import primitives as P
from edgefuse.options import Options
from edgefuse.target import Target
from edgefuse.templates.context import KernelContext
from edgefuse.templates.gpu.arithmetic import choose_arithmetic
from edgefuse.templates.gpu.grid import chosen, place_group
from edgefuse.templates.gpu.operands import Operands, Upstream, piece_of
from edgefuse.templates.gpu.product import Product
from edgefuse.templates.gpu.tiles import Problem, cycles, ranked
from edgefuse.templates.gpu.windows import Windows, is_depthwise
from edgefuse.templates.links import feeds_input
from edgefuse.templates.sweep import shape_text

_MOST_TAPS = 25


def emit_contraction(context: KernelContext) -> None:
    group = context.group
    upstream = None if group.upstream is None else _depthwise(context, group.upstream)
    operands = Operands(context, group.anchors[0], upstream)
    problem = operands.problem()
    tile = chosen(context, ranked(problem, context.target))
    down, across = E.ceil_div(operands.rows, tile.rows), E.ceil_div(operands.columns, tile.columns)
    (batch, row, column), grid = place_group(context, (operands.groups, down, across))
    Product(operands, tile).compute(batch, row, column, context.store, first=True)
    name = "conv" if operands.op.window.size else "gemv" if problem.rows == 1 else "matmul"
    sizes = f"{shape_text(operands.x.shape)} by {shape_text(operands.w.shape)}"
    comment = f"{name} of {sizes}\n{operands.arithmetic.name}, {tile}"
    context.launch(f"depthwise_{name}" if upstream else name, comment, grid, [tile.items])


def _depthwise_point(index: P.Index) -> P.Index:
    """Where a depthwise convolution computes this element of a pointwise one's input."""
    return (*index[:-2], index[-1], E.ZERO)


def _depthwise(context: KernelContext, group: Group) -> Upstream:
    (anchor,), result = group.anchors, group.result
    assert result is not None
    windows = Windows(context, anchor)

    def at(index: P.Index) -> Expr:
        point = _depthwise_point(index)
        (total,) = windows.compute(point[:-1])
        return context.evaluate(group, result, point, {anchor.output: total})

    return Upstream(result, at, math.prod(windows.window.size), _work(anchor))


def _work(depthwise: Node) -> int:
    """What integers cost beyond floats: each tap is widened, and the sum is rescaled."""
    assert isinstance(depthwise.op, P.Contract)
    taps = math.prod(depthwise.op.window.size)
    return 0 if depthwise.output.dtype.is_float else 2 * taps + 12


def accepts_depthwise(
    first: Group, second: Group, tensor: Value, target: Target, options: Options
) -> bool:
    """Whether the launch and the traffic saved outweigh computing the input for each tile."""
    if not (isinstance(first.op, P.Contract) and isinstance(second.op, P.Contract)):
        return False
    node, taps = second.anchors[0], math.prod(first.op.window.size)
    (x, w), y, window = node.inputs, node.output, second.op.window
    channels = x.shape[-1]
    if not (
        is_depthwise(first.anchors[0])
        and not is_depthwise(node)
        and taps <= _MOST_TAPS
        and w.is_constant
        and isinstance(channels, int)
        and channels % 4 == 0
        and window.is_identity
        and E.exprs(x.shape) == E.exprs((*y.shape[:-2], 1, channels))
        and E.exprs(first.domain) == E.exprs((*y.shape[:-2], channels, 1))
        and feeds_input(first, second, tensor, _depthwise_point(P.axes_of(x.shape)))
    ):
        return False
    rows, halves = E.hint(E.volume(y.shape[:-2])), options.precision == "fp16"
    arithmetic = choose_arithmetic(node, rows, target, options, halves=halves, packs=True)
    pieces = arithmetic.chunk // piece_of(channels, arithmetic.chunk)
    chunks = -(-channels // arithmetic.chunk)
    apart = Problem(arithmetic, 1, rows, E.hint(y.shape[-1]), chunks, pieces, copies=pieces == 1)
    work = arithmetic.chunk * _work(first.anchors[0])
    together = replace(apart, loads=pieces * taps, copies=False, work=work)
    alone, fused = (cycles(p, ranked(p, target)[0], target) for p in (apart, together))
    depthwise = rows * chunks * taps / (4 * target.compute_units)
    return fused < alone + depthwise + target.costs.launch_cycles
