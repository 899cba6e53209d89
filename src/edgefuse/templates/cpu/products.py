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
from edgefuse.templates.cpu.extents import round_up
from edgefuse.templates.cpu.formats import format_in, may_read_in_place
from edgefuse.templates.cpu.operands import CopiedPanels, Panels, Turn, pack
from edgefuse.templates.cpu.scratch import growing_room, thread_scratch
from edgefuse.templates.cpu.sums import Product
from edgefuse.templates.cpu.tally import Tally
from edgefuse.templates.cpu.widened import WidenedPanels
from edgefuse.templates.layer import Layer
from edgefuse.templates.sweep import count_tasks, shape_text, share, vector_loop

_FAIR_HEIGHT = 4
"""Rows of a tile from which wide tiles keep the multipliers busy."""


def split_work(
    context: KernelContext, tasks: Dim, blocks: Dim, panels: Dim, heavy: Dim, *, copies: bool = True
) -> tuple[Dim, Dim]:
    """Into how many parts to cut rows and columns, given at least how many the rows need.

    Where the weights are the heavier operand, `heavy` is positive. Tasks then divide the columns,
    so that each core reads only its own weights. If each task `copies` its rows, there are no more
    such tasks than threads. Otherwise there are more, and a core that is slowed gives some up.
    """
    threads = context.options.threads
    if tasks == 1:
        return blocks, 1
    is_fine = context.target.uneven_cores or not copies
    most = E.larger(E.smaller(tasks if is_fine else threads, panels), 1)
    by_columns = E.larger(blocks, E.ceil_div(threads, most))
    by_rows = round_up(E.larger(blocks, tasks), threads)
    return (
        E.choose(tasks, "le", 1, blocks, E.choose(0, "lt", heavy, by_columns, by_rows)),
        E.choose(tasks, "le", 1, 1, E.choose(0, "lt", heavy, most, 1)),
    )


class Products:
    def __init__(self, context: KernelContext, layer: Layer, *, packed: bool) -> None:
        self.context, self.layer = context, layer
        self.format = format = format_in(context, layer, packed=packed)
        self.groups, self.columns = layer.y.shape[-2:]
        self._arrange()
        stride = self.pitch if self.stride is None else self.stride
        size, copied = format.x_type.itemsize, self.stride is None
        heights = tiles.heights(self.pixels, stride, size, overruns=copied)
        if copied and isinstance(self.pixels * self.pitch, int):
            # On a short input, the windows of a high tile would outweigh the input itself.
            fitting = max(context.room, E.hint(layer.x.nbytes)) // size
            heights = heights[: max(fitting // int(self.pitch), _FAIR_HEIGHT)]
        rows, columns = tiles.covered(self.pixels), tiles.covered(self.columns)
        large = layer.w.is_constant and E.hint(layer.w.nbytes) > context.target.l2_bytes // 2
        self.tile = tiles.choose_tile(context.target, format, rows, columns, heights, large=large)
        self.count = E.ceil_div(self.pixels, self.tile.rows)
        self.packed = packed

    def _allocate(self) -> None:
        context, layer, format, tile = self.context, self.layer, self.format, self.tile
        weights: Panels
        if self.packed:
            weights = pack(context, layer, format, tile, int(self.run))
            if weights.is_widened and WidenedPanels.pay(layer, context.target):
                weights = WidenedPanels(context, weights, tile, int(layer.depth), self.tasks)
        else:
            weights = CopiedPanels(context, layer, format, tile, self.tasks)
        self.product = Product(
            context, format, tile, weights, self.columns, self.taps, self.run,
            tiles.lower_heights(tile, self.pixels), self.pixels,
        )  # fmt: skip
        rows_held = self.block * tile.rows
        if self.stride is None:
            count = rows_held * self.pitch + self.overhang
            self.rows = thread_scratch(context, "rows", format.x_type, count, self.tasks)
        if format.w_zero:
            self.offsets = thread_scratch(context, "offsets", format.total, rows_held, self.tasks)

    def _arrange(self) -> None:
        """Says how the input becomes the rows of a matrix."""
        self.images: Dim = 1
        """Runs of `pixels`, which no tile crosses."""
        self.pixels = self.layer.rows
        self.taps: tuple[int, ...] = ()
        self.run = self.layer.depth
        self.pitch = round_up(self.layer.depth, self.format.pack)
        """From one copied row to the next."""
        self.overhang = 0
        """How much longer than `pitch` a copied row is."""
        self.stride = self._direct_stride()

    def _position(self, pixel: Expr) -> P.Index:
        return self.layer.position(pixel)

    def _input(self, pixel: Expr, group: Expr, channel: Expr) -> Expr:
        origin = (E.ZERO,) * self.layer.rank
        place, _ = self.layer.under(self.layer.position(pixel), origin)
        return self.format.input(self.context.load(self.layer.x, (*place, group, channel)))

    def _direct_stride(self) -> Expr | None:
        """The distance between pixels, if tiles can read the input where it is."""
        if not may_read_in_place(self.context, self.layer, self.format):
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
        columns, depth, size = self.columns, self.layer.depth, self.format.x_type.itemsize
        matrices, count = self.images * self.groups, E.larger(self.count, 1)
        panels = E.ceil_div(columns, tile.width)
        light = self.layer.w.is_constant and E.hint(columns * depth) * size <= cache // 4
        wanted = 16 << 10 if light else cache // 2
        room = growing_room(context, wanted) if self.stride is None else wanted
        row_bytes = size * (self.pitch if self.overhang else depth)
        block = E.larger(room // E.larger(tile.rows * row_bytes, 1), 1)
        # A lone row waits for its weights, and takes at least as long as two would.
        work = matrices * E.larger(self.pixels, 2) * E.ceil_div(columns, tile.lanes)
        tasks = count_tasks(
            context, work * (depth // self.format.pack + 4), matrices * self.count * panels
        )
        heavy = E.larger(columns - 2 * self.pixels, context.options.threads - count)
        each = E.choose(tasks, "le", matrices, 1, tasks)
        blocks, self.parts = split_work(
            context, each, E.ceil_div(count, block), panels, heavy, copies=self.stride is None
        )
        self.blocks = E.larger(E.smaller(blocks, count), 1)
        self.block = E.larger(E.ceil_div(count, self.blocks), 1)
        """The most tiles in a block."""
        self.tasks = E.larger(E.smaller(tasks, matrices * self.blocks * self.parts), 1)

    def emit(self) -> None:
        self._divide()
        self._allocate()
        context, builder, tile = self.context, self.context.builder, self.tile
        extents = (self.images, self.groups, self.parts, self.blocks)
        # Unless the weights are packed, another kernel takes this one's place at some sizes.
        parts = self.groups * self.parts
        tally = Tally(context, self.layer, self.tasks, parts, in_order=self.packed)
        with tally.task_loop("unit", E.volume(extents), self._first_pixel) as unit:
            self._image, group, part, block = E.unflatten(unit, E.exprs(extents))
            start, stop = (builder.let("tile", n) for n in share(block, self.blocks, self.count))
            base = tiles.first_row(context, tile, start, self.pixels)
            if self.stride is None:
                self._copy(group, base, E.minimum(stop * tile.rows, self.pixels))

            def panel(column: Expr, width: Dim | Expr) -> None:
                with builder.loop("tile", stop, start=start) as n:
                    number = builder.let("tile", n, below=self.count)
                    self._tile(group, column, width, number, base, self._turn(n, start, stop))

            self.product.each_panel(group, *share(part, self.parts, self.product.panels), panel)
            tally.reach(self._first_pixel(unit + 1))
        sizes = shape_text((self.groups, self.layer.rows, self.columns, self.layer.depth))
        name = "conv" if self.layer.rank else "matmul"
        comment = f"{name} of {sizes} in tiles of {tile}{self.format.remark}{tally.remark}"
        context.launch(name, comment, [self.tasks])

    def _first_pixel(self, unit: Expr) -> Expr:
        start, _ = share(unit % self.blocks, self.blocks, self.count)
        return unit // self.blocks * self.pixels + start * self.tile.rows

    def _turn(self, number: Expr, start: Expr, stop: Expr) -> Turn:
        if not self.product.lower:
            return Turn(number - start, self.block)
        height = self.tile.rows
        end = E.minimum(stop * height, self.pixels)
        rows = (
            (number - start) * height,
            E.minimum(end - number * height, height),
            end - start * height,
        )
        before, own, total = (self.context.builder.let("rows", E.maximum(n, 0)) for n in rows)
        return Turn(number - start, self.block, (before, own, total))

    def _copied(self, row: Expr, taps: P.Index, at: Expr) -> Expr:
        return ir.load(self.rows[0], self.rows[1] + row * self.pitch + at)

    def _copy(self, group: Expr, start: Expr, stop: Expr) -> None:
        builder = self.context.builder
        with builder.loop("pixel", stop, start=start) as n:
            self._copy_window(builder.let("pixel", n, below=self.pixels), group, n - start)

    def _copy_window(self, pixel: Expr, group: Expr, row: Expr) -> None:
        context, builder, layer = self.context, self.context.builder, self.layer
        channels, zero = layer.x.shape[-1], layer.x_zero
        lanes = tiles.copied_lanes(context.target, self.format.x_type, channels)
        with builder.loops("tap", layer.window.size) as taps:
            place, valid = layer.under(self.layer.position(pixel), taps)
            start = self.rows[1] + row * self.pitch
            start += E.flatten(taps, E.exprs(layer.window.size)) * channels

            def copy(at: Expr) -> None:
                x = context.load_padded(layer.x, (*place, group, at), valid, zero)
                builder.store(self.rows[0], start + at, self.format.input(x))

            vector_loop(builder, "channel", channels, lanes, copy)
        if self.format.w_zero:
            offset = self.product.input_sum(lambda *at: self._copied(row, *at))
            builder.store(self.offsets[0], self.offsets[1] + row, offset)

    def _tile(
        self, group: Expr, column: Expr, width: Dim | Expr, number: Expr, base: Expr, turn: Turn
    ) -> None:
        pixel = tiles.tile_rows(self.context, self.tile, number, self.pixels)

        def rows(row: int, taps: P.Index, at: Expr) -> Expr:
            if self.stride is None:  # Scratch has room for whole tiles.
                return self._copied(pixel(0) + row - base, taps, at)
            return self._input(pixel(row), group, at)

        offsets = [
            ir.load(self.offsets[0], self.offsets[1] + pixel(row) - base)
            for row in range(self.tile.rows if self.format.w_zero else 0)
        ]
        sink = self.layer.store(self.context)
        self.product.compute(
            rows,
            width,
            lambda row, at, y: sink((*self._position(pixel(row)), group, column + at), y),
            tiles.rows_left(self.tile.rows, pixel(0), self.pixels),
            offsets=offsets,
            turn=turn,
        )
