"""Matrix products, and any convolution as one: each pixel's window is a row of the left operand.

Before, every multiplication loads both of its operands:

    for row, column:
        for k: y[row, column] += x[row, k] * w[column, k]

After, a tile of sums stays in registers, so that each load serves a whole line of the tile. The
weights are laid out in panels, each as wide as a tile. A block of rows is small enough to stay in
the cache while all the panels pass over it:

    for block of rows:                  # tasks share these out
        copy the block's windows to scratch, unless x can be read where it is
        for panel:
            for tile in block:          # such as 6 rows by 4 vectors of columns
                for k: sums[0:6, 0:4] += x[tile, k] * panel[k, 0:4]
                store(sums)
"""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.expr import Dim, Expr
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu import tiles
from edgefuse.templates.cpu.extents import expected, round_up
from edgefuse.templates.cpu.formats import choose_format
from edgefuse.templates.cpu.operands import CopiedPanels, Panels, pack
from edgefuse.templates.cpu.scratch import thread_room, thread_scratch
from edgefuse.templates.cpu.sums import Product
from edgefuse.templates.layer import Layer
from edgefuse.templates.sweep import count_tasks, shape_text, share, task_loop, vector_loop

_FAIR_HEIGHT = 4
"""Rows of a tile from which wide tiles keep the multipliers busy."""


def split_work(
    context: KernelContext, tasks: int, blocks: int, panels: int, heavy: bool
) -> tuple[int, int]:
    """Into how many parts to cut rows and columns, given at least how many the rows need.

    Where the weights are the `heavy` operand, tasks divide the columns, so that each core reads
    only its own weights.
    """
    threads = context.options.threads
    if tasks == 1:
        return blocks, 1
    if heavy:
        parts = min(tasks if context.target.uneven_cores else threads, panels)
        return max(blocks, -(-threads // parts)), parts
    return int(round_up(max(blocks, tasks), threads)), 1


class Products:
    def __init__(self, context: KernelContext, layer: Layer, *, packed: bool) -> None:
        self.context, self.layer = context, layer
        self.format = format = choose_format(layer, context.target, packed=packed)
        self.groups, self.columns = layer.y.shape[-2:]
        self.pixels = layer.rows
        self.pitch = round_up(layer.depth, format.pack)
        """From one copied row to the next."""
        self.stride = self._direct_stride()
        stride = E.as_expr(self.pitch) if self.stride is None else self.stride
        heights = tiles.heights(self.pixels, stride, format.x_type.itemsize)
        if self.stride is None and isinstance(self.pixels * self.pitch, int):
            # On a short input, the windows of a high tile would outweigh the input itself.
            fitting = max(context.room, E.hint(layer.x.nbytes)) // format.x_type.itemsize
            heights = heights[: max(fitting // int(self.pitch), _FAIR_HEIGHT)]
        rows, columns = tiles.covered(self.pixels), tiles.covered(self.columns)
        self.tile = tiles.choose_tile(context.target, format, rows, columns, heights)
        self.count = E.ceil_div(self.pixels, self.tile.rows)
        self._divide()

        weights: Panels
        if packed:
            weights = pack(context, layer, format, self.tile, int(layer.depth))
        else:
            weights = CopiedPanels(context, layer, format, self.tile, self.tasks)
        self.product = Product(context, format, self.tile, weights, self.columns, (), layer.depth)
        rows_held = self.block * self.tile.rows
        if self.stride is None:
            size = rows_held * self.pitch
            self.rows = thread_scratch(context, "rows", format.x_type, size, self.tasks)
        if format.w_zero:
            self.offsets = thread_scratch(context, "offsets", format.total, rows_held, self.tasks)

    def _input(self, pixel: Expr, group: Expr, channel: Expr) -> Expr:
        origin = (E.ZERO,) * self.layer.rank
        place, _ = self.layer.under(self.layer.position(pixel), origin)
        return self.context.load(self.layer.x, (*place, group, channel))

    def _direct_stride(self) -> Expr | None:
        """The distance between pixels, if tiles can read the input where it is."""
        if not (self.layer.is_pointwise and self.format.total.is_float):
            return None
        _, *rest = P.axes_of((1, *self.layer.x.shape[-2:]))
        pixel = E.coordinate("probe", E.as_expr(self.pixels) - 1)
        first, second = (self._input(at, *rest) for at in (pixel, pixel + 1))
        if not all(x.op == "load" and x.args[1] is E.TRUE for x in (first, second)):
            return None
        return second.args[0] - first.args[0]

    def _divide(self) -> None:
        """Cuts the work into blocks of tiles whose inputs stay in the cache, and into tasks."""
        context, tile, cache = self.context, self.tile, self.context.target.l2_bytes
        sizes = self.groups, self.columns, self.pixels, self.layer.depth
        groups, columns, pixels, depth = map(expected, sizes)
        count = -(-pixels // tile.rows)
        size, panels = self.format.x_type.itemsize, -(-columns // tile.width)
        light = columns * depth * size <= cache // 4
        room = 16 << 10 if light and self.layer.w.is_constant else cache // 2
        if self.stride is None:
            room = thread_room(context, room)
        block = max(room // (tile.rows * depth * size), 1)
        work = groups * pixels * -(-columns // tile.lanes) * (depth / self.format.pack + 4)
        self.tasks = count_tasks(context, work, groups * count * panels)
        heavy = columns > 2 * pixels or count < context.options.threads
        wanted = 1 if groups >= self.tasks else self.tasks
        blocks, self.parts = split_work(context, wanted, -(-count // block), panels, heavy)
        self.block = -(-count // min(blocks, count))
        """The most tiles in a block."""
        if not isinstance(self.count, int):
            self.block = max(self.block, min(block, 8)) if self.parts == 1 < wanted else block
        self.blocks = E.ceil_div(self.count, self.block)
        if isinstance(self.count, int):
            self.blocks = min(blocks, count)
        if isinstance(self.groups * self.blocks, int):
            self.tasks = min(self.tasks, groups * E.hint(self.blocks) * self.parts)

    def emit(self) -> None:
        context, builder, tile = self.context, self.context.builder, self.tile
        extents = (self.groups, self.parts, self.blocks)
        with task_loop(builder, "unit", self.tasks, E.volume(extents)) as unit:
            group, part, block = E.unflatten(unit, E.exprs(extents))
            start, stop = (builder.let("tile", n) for n in share(block, self.blocks, self.count))
            base = tiles.first_row(context, tile, start, self.pixels)
            if self.stride is None:
                with builder.loop(
                    "pixel", E.minimum(stop * tile.rows, self.pixels), start=base
                ) as n:
                    self._copy_window(builder.let("pixel", n, below=self.pixels), group, n - base)

            def panel(column: Expr, width: Dim | Expr) -> None:
                with builder.loop("tile", stop, start=start) as n:
                    number = builder.let("tile", n, below=self.count)
                    self._tile(group, column, width, number, base, n - start)

            self.product.each_panel(group, *share(part, self.parts, self.product.panels), panel)
        sizes = shape_text((self.groups, self.pixels, self.columns, self.layer.depth))
        name = "conv" if self.layer.rank else "matmul"
        context.launch(name, f"{name} of {sizes} in tiles of {tile}", [self.tasks])

    def _copied(self, row: Expr, at: Expr) -> Expr:
        return ir.load(self.rows[0], self.rows[1] + row * self.pitch + at)

    def _copy_window(self, pixel: Expr, group: Expr, row: Expr) -> None:
        context, builder, layer = self.context, self.context.builder, self.layer
        channels, zero = layer.x.shape[-1], layer.x_zero
        lanes = context.target.vector_bytes // self.format.x_type.itemsize
        with builder.loops("tap", layer.window.size) as taps:
            place, valid = layer.under(self.layer.position(pixel), taps)
            start = self.rows[1] + row * self.pitch
            start += E.flatten(taps, E.exprs(layer.window.size)) * channels

            def copy(at: Expr) -> None:
                x = context.load_padded(layer.x, (*place, group, at), valid, zero)
                builder.store(self.rows[0], start + at, self.format.input(x))

            vector_loop(builder, "channel", channels, lanes, copy)
        if self.format.w_zero:
            offset = self.product.input_sum(lambda _, at: self._copied(row, at))
            builder.store(self.offsets[0], self.offsets[1] + row, offset)

    def _tile(
        self, group: Expr, column: Expr, width: Dim | Expr, number: Expr, base: Expr, turn: Expr
    ) -> None:
        pixel = tiles.tile_rows(self.context, self.tile, number, self.pixels)

        def rows(row: int, _: tuple[Expr, ...], at: Expr) -> Expr:
            if self.stride is None:
                return self._copied(pixel(row) - base, at)
            return self._input(pixel(row), group, at)

        offsets = [
            ir.load(self.offsets[0], self.offsets[1] + pixel(row) - base)
            for row in range(self.tile.rows if self.format.w_zero else 0)
        ]
        turns = min(self.block, E.hint(self.count))
        totals = self.product.multiply(rows, width, offsets=offsets, turn=(turn, turns))
        sink = self.layer.store(self.context)
        self.product.finish(
            totals,
            width,
            lambda row, at, y: sink((*self.layer.position(pixel(row)), group, column + at), y),
        )
