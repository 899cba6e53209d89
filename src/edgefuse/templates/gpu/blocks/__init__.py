"""Products with block-quantized weights, and a norm that comes just before one.

Before, three launches each wait for the one before:

    x = norm(hidden)
    for row, block: rounded[row, block], steps[row, block] = round(x[row, block])
    for row, column: y[row, column] = sum of steps * scales * dot(rounded, codes)

After, for a few rows, each work-group prepares the row for itself while its weights arrive:

    for row, some columns:              # work-groups
        codes = the columns' weights
        local = round(norm(hidden[row])); barrier
        y[row, columns] = sum of local.steps * scales * dot(local.rounded, codes)

For more rows, or where local memory is slow, one launch prepares every row in scratch, and another
multiplies. All the kernels read one copy of the weights, which are never expanded in memory.
"""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.dtypes import F16, F32, I8, DType
from edgefuse.expr import Expr
from edgefuse.kernel import ir
from edgefuse.target import gpus
from edgefuse.templates.blocks import Blocks
from edgefuse.templates.context import KernelContext
from edgefuse.templates.gpu.blocks import tiles
from edgefuse.templates.gpu.blocks.inputs import Prepared, accepts_norm
from edgefuse.templates.gpu.blocks.panels import Panels, step_of
from edgefuse.templates.gpu.blocks.product import multiply
from edgefuse.templates.gpu.grid import chosen, place_group, typical
from edgefuse.templates.gpu.hoisting import loading_first

__all__ = ["accepts_norm", "emit_block_products"]

_FEW_ROWS = 4
_FOR_SUMS = 8 << 10
"""Bytes of local memory that a prepared row must leave."""


def emit_block_products(context: KernelContext) -> None:
    blocks, target = Blocks(context.group), context.target
    weights = [Panels(context, blocks, node) for node in context.group.anchors]
    element = I8 if blocks.is_integer else F32
    fits = 1.25 * blocks.depth * element.itemsize + _FOR_SUMS <= target.local_memory_bytes
    few = E.as_expr(blocks.rows) <= _FEW_ROWS if target.fast_local_memory and fits else E.FALSE
    if few is not E.FALSE:
        with context.only_when(few):
            _in_one_kernel(context, blocks, weights, element)
    if few is not E.TRUE:
        matrices = _matrix_element(context, blocks)
        with context.only_when(~few):
            prepared = _prepare_all(context, blocks, matrices or element)
        for tile, when in tiles.tilings(blocks, len(weights), target, is_matrix=bool(matrices)):
            if (when := when & ~few) is not E.FALSE:
                with context.only_when(when):
                    row, column, grid = _place(context, blocks, tile)
                    multiply(context, weights, prepared, tile, row, column)
                    _launch(context, "block_matmul", prepared, tile, grid)


def _matrix_element(context: KernelContext, blocks: Blocks) -> DType | None:
    """What tensor cores take the input as, if there are any and the precision allows it."""
    options, shapes = context.options, context.target.matrix_shapes
    if step_of(blocks) != gpus.MMA_INT8.depth:
        return None
    if blocks.is_integer:
        return I8 if gpus.MMA_INT8 in shapes else None
    of_halves = any(y.is_half for y in context.group.members)
    may_round = options.fast_math or options.precision == "fp16" or of_halves
    return F16 if may_round and gpus.MMA_FLOAT16 in shapes else None


def _in_one_kernel(
    context: KernelContext, blocks: Blocks, weights: list[Panels], element: DType
) -> None:
    candidates = tiles.for_one_row(blocks, len(weights), context.target)
    tile = chosen(context, candidates) if typical(blocks.rows) <= _FEW_ROWS else candidates[0]
    with loading_first(context):
        # In this order, and with an exact grid, no load has to wait for the sizes of the run.
        counts = E.smaller(blocks.rows, _FEW_ROWS), -(-blocks.columns // tile.columns)
        (row, across), grid = place_group(context, counts)
        row, column = context.builder.let("row", row, below=blocks.rows), across * tile.columns
        prepared = Prepared(context, blocks, element, is_local=True)
        prepared.write(row, tile.items)
        context.builder.barrier()
        multiply(context, weights, prepared, tile, row, column)
    _launch(context, "block_gemv", prepared, tile, grid, has_few_grids=True)


def _prepare_all(context: KernelContext, blocks: Blocks, element: DType) -> Prepared:
    prepared = Prepared(context, blocks, element, is_local=False)
    rows, items = E.as_expr(blocks.rows), prepared.best_items()
    prepared.write(ir.group_id(0, rows), items)
    comment = f"{rows!r} rows of {blocks.depth} as {element.name}, {items} work-items each"
    context.launch("block_rows", comment, [rows], [items])
    return prepared


def _place(
    context: KernelContext, blocks: Blocks, tile: tiles.Tile
) -> tuple[Expr, Expr, list[Expr]]:
    """The tile's first row and column, and the grid. Neighbouring tiles share their weights."""
    counts = E.ceil_div(blocks.columns, tile.columns), E.ceil_div(blocks.rows, tile.rows)
    (across, down), grid = place_group(context, counts)
    return down * tile.rows, across * tile.columns, grid


def _launch(
    context: KernelContext,
    name: str,
    prepared: Prepared,
    tile: tiles.Tile,
    grid: list[Expr],
    *,
    has_few_grids: bool = False,
) -> None:
    blocks, count = prepared.blocks, len(context.group.anchors)
    sizes = f"{E.as_expr(blocks.rows)!r}x{blocks.depth} {prepared.element.name}"
    weights = f"{count}x{blocks.columns}x{blocks.depth} codes of {blocks.bits} bits"
    comment = f"{sizes} by {weights}\n{tile}"
    context.launch(name, comment, grid, [tile.items], has_few_grids=has_few_grids)
