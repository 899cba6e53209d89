"""Visits every point of an index space: in vectors on a CPU's threads, or as a GPU's work-items.

Before:

    for i, j, k: body(i, j, k)

After, on a CPU, the innermost axes that are contiguous in memory become one line of vectors:

    for i in this task's share:
        for at in steps of 8: body(i, (at:at+8) // K, (at:at+8) % K)    # the divisions cancel

And on a GPU, where each work-item takes one vector:

    if item < I * J * K / 4: body(*unflatten(4 * item : 4 * item + 4))
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from edgefuse import expr as E
from edgefuse.expr import Dim, Expr, Shape
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.kernel.builder import Builder
from edgefuse.templates.context import KernelContext

Body = Callable[[P.Index], None]
_WORTH_A_THREAD = 12_000
"""Vector operations that pay for handing a task to another thread."""
_TASKS_PER_THREAD = 4
"""Enough for fast cores to take work from slow ones."""
_BLOCK = 2048


def shape_text(shape: Sequence[Dim]) -> str:
    return "x".join(map(repr, E.exprs(shape))) or "scalar"


def count_tasks(
    context: KernelContext, work: float, units: Dim, per_thread: int = _TASKS_PER_THREAD
) -> int:
    """Into how many tasks to split `units` that together take `work` vector operations."""
    threads = context.options.threads
    tasks = min(threads * per_thread, int(work / _WORTH_A_THREAD), E.hint(units))
    if threads == 1 or tasks < 2:
        return 1
    return tasks - tasks % threads if tasks > threads else tasks


def share(number: Expr, parts: Dim, units: Dim) -> tuple[Expr, Expr]:
    """The range of one of `parts` even shares of `range(units)`."""
    return number * units // parts, (number + 1) * units // parts


@contextmanager
def task_loop(builder: Builder, stem: str, tasks: int, units: Dim) -> Iterator[Expr]:
    start, stop = share(ir.group_id(0, E.const(tasks)), tasks, units)
    with builder.loop(stem, stop, start=start) as unit:
        yield unit if tasks == 1 else builder.let(stem, unit, below=units)


def vector_loop(
    builder: Builder, stem: str, extent: Dim | Expr, lanes: int, body: Callable[[Expr], None]
) -> None:
    """Calls `body` with vectors of positions that cover `range(extent)` exactly."""
    size = E.as_expr(extent)
    whole = size // lanes
    if whole is not E.ZERO:
        with builder.loop(stem, whole) as n:
            body(n * lanes + E.lane(lanes))
    rest = size % lanes
    if not rest.is_const:
        with builder.loop(stem, size, start=whole * lanes) as n:
            body(n)
    elif rest.value:
        body(whole * lanes + E.lane(rest.value))


def spread(index: list[Expr], axes: Sequence[int], position: Expr, shape: Shape) -> P.Index:
    """`index` with a row-major position over `axes` filled in."""
    result = list(index)
    for axis, part in zip(
        axes, E.unflatten(position, E.exprs(shape[n] for n in axes)), strict=True
    ):
        result[axis] = part
    return tuple(result)


def contiguous_axes(
    context: KernelContext, shape: Shape, axes: Sequence[int], lanes: int, body: Body
) -> int:
    """How many of the innermost `axes` a vector can run across with no division in any lane."""
    outer = list(P.axes_of(shape))
    for count in range(len(axes), 1, -1):
        inner = axes[-count:]
        vectors = E.as_expr(E.ceil_div(E.volume(shape[n] for n in inner), lanes) + 1)
        with context.dry_run() as builder:
            body(
                spread(outer, inner, E.coordinate("probe", vectors) * lanes + E.lane(lanes), shape)
            )
        parts = E.postorder(x for s in ir.statements(builder.body) for x in ir.expressions(s))
        if not any(part.op in ("floordiv", "mod") and part.lanes > 1 for part in parts):
            return count
    return min(len(axes), 1)


def sweep(
    context: KernelContext,
    name: str,
    shape: Shape,
    body: Body,
    *,
    order: Sequence[int] | None = None,
    lanes: int = 1,
    cost: float = 1,
) -> None:
    """One kernel that runs `body` at each point, where it takes about `cost` operations.

    With `lanes`, the index is a vector along the innermost axes of `order`.
    """
    axes = [n for n in (range(len(shape)) if order is None else order) if shape[n] != 1]
    comment = f"{name} over {shape_text(shape)}"
    if context.target.has_work_groups:
        _sweep_items(context, name, comment, shape, axes, body, lanes)
        return
    builder, origin = context.builder, [E.ZERO] * len(shape)
    split = len(axes) - (contiguous_axes(context, shape, axes, lanes, body) if lanes > 1 else 0)
    rows, line = (E.volume(shape[n] for n in part) for part in (axes[:split], axes[split:]))
    work = E.hint(rows * line) * cost / lanes
    blocks = 1
    if context.options.threads > 1 and E.hint(rows) < 4 * context.options.threads:
        blocks = count_tasks(
            context, work, E.ceil_div(line, max(lanes, int(_BLOCK / max(cost, 1))))
        )
    tasks = count_tasks(context, work, rows * blocks)
    with task_loop(builder, "row", tasks, rows * blocks) as unit:
        index = list(spread(origin, axes[:split], unit // blocks, shape))

        def visit(position: Expr) -> None:
            body(spread(index, axes[split:], position, shape))

        if blocks == 1:
            vector_loop(builder, "at", line, lanes, visit)
        else:
            block, vectors = unit % blocks, line // lanes
            start, stop = share(block, blocks, vectors)
            with builder.loop("at", stop, start=start) as n:
                visit(builder.let("at", n, below=vectors) * lanes + E.lane(lanes))
            if E.as_expr(line % lanes) is not E.ZERO:
                with (
                    builder.when(block.eq(0)),
                    builder.loop("at", line, start=vectors * lanes) as n,
                ):
                    visit(n)
    context.launch(name, comment, [tasks])


def _sweep_items(
    context: KernelContext,
    name: str,
    comment: str,
    shape: Shape,
    axes: list[int],
    body: Body,
    lanes: int,
) -> None:
    if lanes > 1:
        inner = axes[len(axes) - contiguous_axes(context, shape, axes, lanes, body) :]
        while E.as_expr(E.volume(shape[n] for n in inner) % lanes) is not E.ZERO:
            lanes //= 2
    items = E.volume(shape) // lanes
    size = min(128, context.target.max_group_size, context.target.max_group_shape[0])
    groups = E.as_expr(E.ceil_div(items, size))
    item = ir.group_id(0, groups) * size + ir.item_id(0, size)
    with context.builder.when(item < items):
        position = context.builder.let("item", item, below=items) * lanes + E.lane(lanes)
        body(spread([E.ZERO] * len(shape), axes, position, shape))
    context.launch(name, comment, [groups], [size])
