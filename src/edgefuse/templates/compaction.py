"""Writes the positions of a mask's true elements.

A processor makes one pass, and skips a vector at a time where the mask is false. A GPU gives a
block of the mask to each work-item, after finding where each block's positions start.
"""

from __future__ import annotations

from collections.abc import Callable

from edgefuse import expr as E
from edgefuse.dtypes import I32, INDEX
from edgefuse.expr import Dim, Expr
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.templates.context import KernelContext
from edgefuse.templates.sweep import sweep

_BLOCK = 64
"""Elements for one work-item."""
_SECTION = 256
"""Blocks whose counts one work-item adds up."""


def emit_compaction(context: KernelContext) -> None:
    (_in_blocks if context.target.has_work_groups else _in_one_pass)(context)


def _append(context: KernelContext, cursor: Expr, start: Expr, stop: Expr) -> None:
    """Writes every position and advances past the true ones, so no branch depends on the mask."""
    (node,), builder = context.group.anchors, context.builder
    with builder.loop("at", stop, start=start) as n:
        with builder.when(cursor < node.output.shape[0]):
            context.store([cursor], n.cast(I32))
        builder.assign(cursor, cursor + context.load(node.inputs[0], [n]).cast(INDEX))


def _in_one_pass(context: KernelContext) -> None:
    (mask,), lanes = context.group.anchors[0].inputs, context.target.vector_bytes // 2
    length = E.as_expr(mask.size)

    def body(_: P.Index) -> None:
        builder = context.builder
        cursor = builder.register("cursor", E.ZERO)
        with builder.loop("vector", length // lanes) as n:
            flags = context.load(mask, [n * lanes + E.lane(lanes)])
            with builder.when(ir.fold_lanes("or", flags)):
                _append(context, cursor, n * lanes, (n + 1) * lanes)
        _append(context, cursor, length // lanes * lanes, length)

    sweep(context, "compact", (), body)


def _in_blocks(context: KernelContext) -> None:
    (mask,) = context.group.anchors[0].inputs
    blocks = E.ceil_div(mask.size, _BLOCK)
    sections = E.ceil_div(blocks, _SECTION)
    in_section = context.scratch("block_starts", I32, blocks)
    in_mask = context.scratch("section_starts", I32, sections)

    def span(part: Expr, size: int, total: Dim) -> tuple[Expr, Expr]:
        return part * size, E.minimum((part + 1) * size, total)

    def add_up(start: Expr, stop: Expr, term: Callable[[Expr, Expr], Expr]) -> Expr:
        """`term` takes a position, and the sum of the terms before it."""
        total = context.builder.register("total", E.const(0, I32))
        with context.builder.loop("at", stop, start=start) as n:
            context.builder.assign(total, total + term(n, total))
        return total

    def exchange(buffer: ir.Buffer) -> Callable[[Expr, Expr], Expr]:
        def count_for_start(n: Expr, before: Expr) -> Expr:
            count = context.builder.let("count", ir.load(buffer, n))
            context.builder.store(buffer, n, before)
            return count

        return count_for_start

    def count_block(at: P.Index) -> None:
        total = add_up(
            *span(at[0], _BLOCK, mask.size), lambda n, _: context.load(mask, [n]).cast(I32)
        )
        context.builder.store(in_section, at[0], total)

    def start_blocks(at: P.Index) -> None:
        total = add_up(*span(at[0], _SECTION, blocks), exchange(in_section))
        context.builder.store(in_mask, at[0], total)

    def start_sections(_: P.Index) -> None:
        add_up(E.ZERO, E.as_expr(sections), exchange(in_mask))

    def fill_block(at: P.Index) -> None:
        builder, (block,), (node,) = context.builder, at, context.group.anchors
        first = ir.load(in_section, block) + ir.load(in_mask, block // _SECTION)
        cursor = builder.register("cursor", first.cast(INDEX))
        start, stop = span(block, _BLOCK, mask.size)
        with (
            builder.loop("at", stop, start=start) as n,
            builder.when(context.load(mask, [n]) & (cursor < node.output.shape[0])),
        ):
            context.store([cursor], n.cast(I32))
            builder.assign(cursor, cursor + 1)

    sweep(context, "compact_count", (blocks,), count_block)
    sweep(context, "compact_blocks", (sections,), start_blocks)
    sweep(context, "compact_sections", (), start_sections)
    sweep(context, "compact", (blocks,), fill_block)
