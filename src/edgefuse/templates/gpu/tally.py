"""A depthwise convolution and the global pool after it, as in squeeze-and-excite, in one kernel.

Before, the pool is a launch of its own, which reads the image back:

    for pixel, channels: y[pixel, channels] = window(x)             # work-items
    for channels: total[channels] = sum(y[:, channels])             # teams

After, a work-group takes every pixel of a few channels, and adds them up as it stores them:

    for a few vectors of channels:                                  # work-groups
        for this work-item's pixels: y[pixel, channels] = v = window(x); total += v
        total = the sum of the team's totals, through local memory

That leaves fewer work-groups, so it is only for images that are small for their device.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from edgefuse import expr as E
from edgefuse.expr import Expr
from edgefuse.fusion import Group
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.target import Target
from edgefuse.templates.context import KernelContext
from edgefuse.templates.gpu import windows
from edgefuse.templates.gpu.grid import place_group, typical
from edgefuse.templates.gpu.operands import common_width
from edgefuse.templates.gpu.rows import Rows, Team
from edgefuse.templates.layer import Layer
from edgefuse.templates.links import member_index
from edgefuse.templates.rows import SUM_RUN, kind_of, spans_row
from edgefuse.templates.sweep import shape_text

_TAPS_A_CYCLE = 2
"""Of a work-group's pixels. Each is one line of the cache, whatever part of it is used."""
_WIDEST = 4
"""Vectors of a line that a kernel with no such work-groups uses, at the least."""
_LARGEST_TOTAL = 16
"""Bytes of all the reductions of one channel."""


@dataclass(frozen=True)
class _Shares:
    """How a layer's outputs are shared out."""

    lanes: int
    vectors: int
    side: int
    """Vectors of channels in a work-group. A desktop GPU has the cache for narrow ones."""
    run: int
    runs: tuple[int, ...]
    """Along each axis of an image."""
    team: int

    @property
    def blocks(self) -> int:
        """Work-groups for an image."""
        return -(-self.vectors // self.side)

    @staticmethod
    def of(layer: Layer, target: Target) -> _Shares:
        *lines, width, channels = E.hints(layer.y.shape[1 : 2 + layer.rank])
        lanes, pixels = common_width(channels, 4), E.volume(lines) * width
        room = target.local_memory_bytes // (3 * lanes * _LARGEST_TOTAL)
        items = min(target.max_group_size, 512 if target.fast_local_memory else 128, room)
        side = min(2 if target.fast_local_memory else 4, items)
        most = 1 << (items // side).bit_length() - 1
        run = 2 if pixels > most and windows.overlap(layer) else 1
        runs = (*lines, -(-width // run))
        team = min(most, 1 << (int(E.volume(runs)) - 1).bit_length())
        return _Shares(lanes, channels // lanes, side, run, runs, team)


def accepts(first: Group, second: Group, target: Target) -> bool:
    """Whether `second` pools what `first` computes, and saves more than idle compute units cost."""
    if not (isinstance(first.op, P.Contract | P.Pool) and isinstance(second.op, P.Reduce)):
        return False
    layer = Layer(first)
    sizes = layer.y.shape[1:]
    if not (
        windows.suits(layer)
        and target.busy_items > 1
        and all(isinstance(n, int) and n for n in sizes)
        and second.reads.keys() <= set(first.stored)
        and second.upstream is None
        and not any(spans_row(second, y) for y in second.stored)
        and sum(node.output.dtype.itemsize for node in second.anchors) <= _LARGEST_TOTAL
        and _pools_pixels(layer, second)
    ):
        return False
    shares, images = _Shares.of(layer, target), typical(layer.y.shape[0])
    pixels = int(E.volume(sizes[: layer.rank]))
    waves, each = images * shares.blocks / target.compute_units, pixels * layer.taps / _TAPS_A_CYCLE
    together = math.ceil(waves) * each
    apart = waves * each * shares.side / _WIDEST + target.costs.launch_cycles
    return together < apart and pixels <= shares.team * SUM_RUN


def _pools_pixels(layer: Layer, pool: Group) -> bool:
    """Whether each result has just the layer's pixels of one image and channel, and no more."""
    assert isinstance(pool.op, P.Reduce)
    members, pixel = layer.group.members, set(P.axes_of(layer.y.shape)[1 : 1 + layer.rank])
    indices = {members.get(anchor.inputs[0]) for anchor in pool.anchors}
    if len(indices) > 1 or (index := indices.pop()) is None:
        return False
    for axis, at in enumerate(index):
        used = set(E.variables(at))
        if not (used <= pixel if axis in pool.op.axes else used.isdisjoint(pixel)):
            return False
    reduced = E.volume(pool.domain[axis] for axis in pool.op.axes)
    return E.same(reduced, E.volume(layer.y.shape[1 : 1 + layer.rank]))


def emit_tally(context: KernelContext) -> None:
    whole, builder = context.group, context.builder
    context.group, pool = whole.parts
    layer = Layer(context.group)
    shares, compute = _Shares.of(layer, context.target), windows.computer(context, layer)
    team = Team(shares.team, shares.side, shares.team * shares.side, 1)
    (image, block), grid = place_group(context, (layer.y.shape[0], shares.blocks))
    number = block * shares.side + ir.item_id(0, team.items) % shares.side
    vector = builder.let("vector", E.minimum(number, shares.vectors - 1), below=shares.vectors)
    channel, exists = vector * shares.lanes + E.lane(shares.lanes), number < shares.vectors
    totals = {
        node: builder.register("total", E.identity(kind_of(node), node.output.dtype), shares.lanes)
        for node in pool.anchors
    }

    def store(point: P.Index, result: Expr) -> None:
        result = builder.let("y", result)
        context.store(point, result)
        for node, total in totals.items():
            term = context.evaluate(layer.group, node.inputs[0], point, {layer.y: result})
            builder.assign(total, E.binary(kind_of(node), total, term))

    count = int(E.volume(shares.runs))
    with builder.loop("turn", -(-count // team.size)) as turn:
        unit = turn * team.size + team.member
        with builder.when(exists & (unit < count)):
            *line, first = E.unflatten(builder.let("run", unit, below=count), E.exprs(shares.runs))
            start = (image, *line, first * shares.run, channel)
            windows.store_run(context, layer, start, compute(start, shares.run), store)
    context.group, rows = pool, Rows(context, pool, (), team)
    results = {node.output: rows.share(kind_of(node), total) for node, total in totals.items()}
    corner = (image, *[E.ZERO] * layer.rank, channel, E.ZERO)[: layer.y.ndim]
    rows.store(member_index(layer.group, pool.anchors[0].inputs[0], corner), exists, results)
    context.group, name = whole, "pool" if layer.is_pool else "depthwise"
    comment = f"{name} to {shape_text(layer.y.shape)} with statistics, {team.size} work-items each"
    context.launch(f"{name}_rows", comment, grid, [team.items])
