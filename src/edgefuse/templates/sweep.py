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
_LONG_LINE = 16
"""Vectors."""
_TASKS_PER_THREAD = 4
"""Enough for fast cores to take work from slow ones."""


def shape_text(shape: Sequence[Dim]) -> str:
    return "x".join(map(repr, E.exprs(shape))) or "scalar"


def count_tasks(
    context: KernelContext, work: Dim, units: Dim, per_thread: int = _TASKS_PER_THREAD
) -> Dim:
    """Into how many tasks to split `units` that together take `work` vector operations."""
    threads = context.options.threads
    if threads == 1:
        return 1
    tasks = E.larger(E.smaller(E.smaller(work // _WORTH_A_THREAD, units), threads * per_thread), 1)
    return E.larger(tasks // threads * threads, E.smaller(tasks, threads))


def share(number: Expr, parts: Dim, units: Dim | Expr) -> tuple[Expr, Expr]:
    """The range of one of `parts` even shares of `range(units)`."""
    return number * units // parts, (number + 1) * units // parts


def task_share(builder: Builder, tasks: Dim, units: Dim) -> tuple[Expr, Expr]:
    start, stop = share(ir.group_id(0, E.as_expr(tasks)), tasks, units)
    if isinstance(tasks, int):
        return start, stop
    return builder.let("start", start), builder.let("stop", stop)


@contextmanager
def task_loop(builder: Builder, stem: str, tasks: Dim, units: Dim) -> Iterator[Expr]:
    start, stop = task_share(builder, tasks, units)
    with builder.loop(stem, stop, start=start) as unit:
        yield unit if tasks == 1 else builder.let(stem, unit, below=units)


def vector_loop(
    builder: Builder, stem: str, extent: Dim | Expr, lanes: int, body: Callable[[Expr], None]
) -> None:
    """Calls `body` with vectors of positions that cover `range(extent)` exactly."""
    size = E.as_expr(extent)
    if size // lanes is not E.ZERO:
        with builder.loop(stem, size // lanes) as n:
            body(n * lanes + E.lane(lanes))
    _after_vectors(builder, stem, size, lanes, body)


def _after_vectors(
    builder: Builder, stem: str, size: Expr, lanes: int, body: Callable[[Expr], None]
) -> None:
    start, rest = size // lanes * lanes, size % lanes
    if not rest.is_const:
        with builder.loop(stem, size, start=start) as n:
            body(n)
    elif rest.value:
        body(start + E.lane(rest.value))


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
    """How many of the innermost `axes` a vector can run across with no division in any lane, and
    none for each vector that is by a symbol, or that a long line could share."""
    outer = list(P.axes_of(shape))
    for count in range(len(axes), 1, -1):
        inner = axes[-count:]
        vectors = E.as_expr(E.ceil_div(E.volume(shape[n] for n in inner), lanes) + 1)
        probe = E.coordinate("probe", vectors)
        with context.dry_run() as builder:
            body(spread(outer, inner, probe * lanes + E.lane(lanes), shape))
        parts = E.postorder(x for s in ir.statements(builder.body) for x in ir.expressions(s))
        line = E.as_expr(E.volume(shape[n] for n in inner[1:]))
        is_long = line.lo >= _LONG_LINE * lanes and not context.target.has_work_groups
        if not any(
            part.lanes > 1
            or ((is_long or not part.args[1].is_const) and probe in E.variables(part))
            for part in parts
            if part.op in ("floordiv", "mod")
        ):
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
    cost: Dim = 1,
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
    vectors, line_work = E.ceil_div(line, lanes), E.ceil_div(line * cost, lanes)

    def visitor(row: Expr) -> Callable[[Expr], None]:
        index = list(spread(origin, axes[:split], row, shape))
        return lambda position: body(spread(index, axes[split:], position, shape))

    tasks = count_tasks(context, rows * line * cost // lanes, rows * vectors)
    many_rows = E.as_expr(rows).lo >= _TASKS_PER_THREAD * context.options.threads
    if tasks == 1 or vectors == 1 or many_rows or E.as_expr(line_work).hi < _WORTH_A_THREAD / 8:
        with task_loop(builder, "row", tasks, rows) as row:
            _line(context, line, lanes, visitor(row))
    else:
        _share_vectors(builder, tasks, rows, line, lanes, visitor)
    context.launch(name, comment, [tasks])


def _line(context: KernelContext, line: Dim, lanes: int, visit: Callable[[Expr], None]) -> None:
    """Where only the first and last vectors load lane by lane, as with padding by reflection,
    they are taken out of the loop."""
    builder, size = context.builder, E.as_expr(line)
    if lanes == 1 or not isinstance(line, int) or (last := line // lanes - 1) < 3:
        vector_loop(builder, "at", line, lanes, visit)
        return

    def between(start: int, stop: int) -> list[ir.Statement]:
        with builder.withheld() as statements, builder.loop("at", stop, start=start) as n:
            visit(n * lanes + E.lane(lanes))
        return statements

    def is_dense(block: list[ir.Statement]) -> bool:
        return all(ir.is_dense(x) for s in ir.statements(tuple(block)) for x in ir.expressions(s))

    statements = between(0, last + 1)
    if not is_dense(statements) and is_dense(middle := between(1, last)):
        statements = [*between(0, 1), *middle, *between(last, last + 1)]
    for statement in statements:
        builder.emit(statement)
    _after_vectors(builder, "at", size, lanes, visit)


def _share_vectors(
    builder: Builder,
    tasks: Dim,
    rows: Dim,
    line: Dim,
    lanes: int,
    visitor: Callable[[Expr], Callable[[Expr], None]],
) -> None:
    """For rows that may be too few to share out: a task's part may start and end within one."""
    vectors, whole = E.as_expr(E.ceil_div(line, lanes)), E.as_expr(line // lanes)
    first, last = task_share(builder, tasks, rows * E.ceil_div(line, lanes))
    limits = (0, 1) if rows == 1 else (first // vectors, (last + vectors - 1) // vectors)
    with builder.loop("row", limits[1], start=limits[0]) as number:
        row = builder.let("row", number, below=rows)
        visit, stop = visitor(row), builder.let("stop", last - row * vectors)
        start = E.maximum(first - row * vectors, 0)
        with builder.loop("at", E.minimum(stop, whole), start=start) as n:
            visit(builder.let("at", n, below=whole) * lanes + E.lane(lanes))
        if vectors is not whole:
            with builder.when(stop > whole):
                _after_vectors(builder, "at", E.as_expr(line), lanes, visit)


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
