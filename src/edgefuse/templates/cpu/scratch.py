"""Each thread's own part of the arena."""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.dtypes import DType
from edgefuse.expr import Dim, Expr
from edgefuse.kernel import ir
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu.extents import round_up


def thread_room(context: KernelContext, wanted: int) -> int:
    """The `wanted` bytes of scratch for each thread, or as many as the arena has to spare."""
    return min(wanted, context.room // context.options.threads)


def growing_room(context: KernelContext, wanted: int) -> Dim:
    """As `thread_room`, which is for the typical sizes: a larger arena has more to spare."""
    room, points = thread_room(context, wanted), E.volume(context.group.domain)
    if room == wanted:
        return room
    return E.smaller(room * E.larger(points // max(E.hint(points), 1), 1), wanted)


def thread_scratch(
    context: KernelContext, stem: str, dtype: DType, count: Dim, tasks: Dim
) -> tuple[ir.Buffer, Expr]:
    """Scratch, and where this thread's `count` elements start. A vector may be read past them.

    `tasks` is the kernel's whole grid. If there are fewer than threads, each task has a share.
    """
    threads, line = context.options.threads, 64 // dtype.itemsize
    share, grid = round_up(count, line) + line, E.as_expr(tasks)
    owner = E.select(grid < threads, ir.group_id(0, grid), ir.thread_id(threads))
    return context.scratch(stem, dtype, share * E.smaller(tasks, threads)), owner * share
