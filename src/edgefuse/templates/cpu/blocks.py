"""Products with block-quantized weights, for any number of rows.

Before, each output reads its own row of the input and its own column of codes:

    for row, column:
        for k: y[row, column] += x[row, k] * (code[column, k] - zero) * scale

After, the weights stream past a batch of rows that stays in the cache. One row thus runs at the
speed of memory, and many at that of the multipliers:

    for batch of rows, part of the panels:      # tasks share these out
        copy the rows to scratch, rounded to int8 if the product asks for that
        for panel:
            for tile in batch: store(x[tile] * panel)           # such as 6 rows by 32 columns
            for lower tile in the rows left over: the same      # of 2 rows, then of 1
"""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.dtypes import F32
from edgefuse.expr import Dim, Expr
from edgefuse.kernel import ir
from edgefuse.templates.blocks import Blocks
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu.block_floats import FloatTiles
from edgefuse.templates.cpu.block_integers import IntegerTiles
from edgefuse.templates.cpu.block_panels import VECTORS
from edgefuse.templates.cpu.products import split_work
from edgefuse.templates.cpu.scratch import growing_room
from edgefuse.templates.sweep import count_tasks, shape_text, share, task_loop

_BYTES_AN_OPERATION = 4
"""What a core reads from memory in the time of one vector operation."""
_ROWS_A_THREAD = 24
"""From here on, a thread has enough work to hide reading all of the weights itself."""


class BlockProducts:
    def __init__(self, context: KernelContext) -> None:
        self.context, self.blocks = context, Blocks(context.group)
        self.tiles = (IntegerTiles if self.blocks.is_integer else FloatTiles)(context, self.blocks)
        self.height, self.panels = self.tiles.heights[0], self.tiles.panels

    def _divide(self) -> tuple[Dim, Dim, Dim]:
        """The batches of rows, the parts of the panels, and the tasks that share them out."""
        context, rows, panels = self.context, self.blocks.rows, self.panels.count
        count = E.larger(E.ceil_div(rows, self.height), 1)
        room = growing_room(context, context.target.l2_bytes // 2)
        fitting = E.larger(room // (self.height * self.tiles.row_bytes), 1)
        steps = panels * VECTORS * self.blocks.depth // (4 if self.blocks.is_integer else 1)
        work = rows * steps + self.panels.nbytes // _BYTES_AN_OPERATION
        tasks = count_tasks(context, work, count * panels)
        heavy = _ROWS_A_THREAD * context.options.threads - rows
        batches, parts = split_work(context, tasks, E.ceil_div(count, fitting), panels, heavy)
        batches = E.larger(E.smaller(batches, count), 1)
        return batches, parts, E.larger(E.smaller(tasks, batches * parts), 1)

    def emit(self) -> None:
        context, builder, height = self.context, self.context.builder, self.height
        batches, parts, tasks = self._divide()
        rows, count = self.blocks.rows, E.ceil_div(self.blocks.rows, height)
        self.tiles.allocate(E.ceil_div(count, batches) * height, tasks)
        with task_loop(builder, "unit", tasks, parts * batches) as unit:
            part, batch = E.unflatten(unit, E.exprs((parts, batches)))
            start, stop = (n * height for n in share(batch, batches, count))
            start = builder.let("start", start)
            length = builder.let("rows", E.maximum(E.minimum(stop, rows) - start, 0))
            with builder.loop("row", length) as row:
                source = builder.let("row", start + row, below=rows)
                self.tiles.copy_row(source, row // height, row % height)
            first, last = share(part, parts, self.panels.count)
            with builder.loop("panel", last, start=first) as n:
                self._panel(builder.let("panel", n, below=self.panels.count), start, length)
        sizes = shape_text((rows, self.blocks.columns, self.blocks.depth))
        comment = (
            f"product of {sizes}, with {self.blocks.bits} bits in blocks of {self.blocks.block}"
        )
        context.launch("block_matmul", comment, [tasks])

    def _panel(self, panel: Expr, start: Expr, length: Expr) -> None:
        builder, height = self.context.builder, self.height
        held = builder.array("sums", F32, height * VECTORS * self.context.target.lanes)
        rows = E.as_expr(self.blocks.rows)
        left_over = rows.value % height if rows.is_const else height - 1
        self.tiles.select(panel, length)
        done = builder.register("done", E.ZERO)

        def multiply(heights: tuple[int, ...]) -> None:
            first = builder.let("first", done)
            if heights[1:]:
                with builder.when(length - first >= heights[0]):
                    multiply(heights[:1])
                with builder.otherwise():
                    multiply(heights[1:])
                return
            row = E.ZERO if heights[0] == height else first % height
            self.tiles.multiply(first // height, row, heights[0], held)
            builder.assign(done, first + heights[0])

        lower = [n for n in self.tiles.heights[1:] if n <= min(left_over, rows.hi)]
        with builder.repeat_while(done < length):
            first = builder.let("first", done)
            multiply((*[height] * (rows.hi >= height), *lower))
            with builder.loop("row", builder.let("rows", done - first)) as row:
                self._store(builder.let("row", start + first + row, below=rows), panel, row, held)

    def _store(self, row: Expr, panel: Expr, line: Expr, held: ir.Buffer) -> None:
        context, builder, lanes = self.context, self.context.builder, self.context.target.lanes
        width, columns = self.panels.width, self.blocks.columns

        def store(column: Expr, count: int) -> None:
            for first in range(0, count, lanes):
                at = first + E.lane(min(lanes, count - first))
                sums = {
                    node.output: builder.let(
                        "y", ir.load(held, line * VECTORS * lanes + n * width + at)
                    )
                    for n, node in enumerate(context.group.anchors)
                }
                context.store((row, column + at), sums)

        whole, rest = divmod(columns, width)
        if whole:
            with builder.when(panel < whole):
                store(builder.let("panel", panel, below=whole) * width, width)
        if rest:
            with builder.when(panel >= whole):
                store(E.const(whole * width), rest)
