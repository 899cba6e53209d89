"""The end of a product on tensor cores, where a work-item has many sums and few neighbours.

Before, each sum's loads are in a branch of their own, and so they wait for memory in turn:

    for sum:
        if its place exists: y[place] = f(sum, skip[place])

After, they are all in flight together:

    for sum: results[sum] = f(sum, skip[place])
    for sum:
        if its place exists: y[place] = results[sum]
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from edgefuse import expr as E
from edgefuse.expr import Expr
from edgefuse.kernel import ir
from edgefuse.templates.context import KernelContext

_Rewrite = Callable[[Expr, list[ir.Store], Expr], list[ir.Statement]]
"""Takes a branch's condition, its stores, and the number of the turn among its loops' turns."""


@contextmanager
def storing_last(context: KernelContext) -> Iterator[None]:
    """Encloses unrolled loops that each end in one branch of stores. What those load must be in
    range whether or not the branch is taken."""
    builder, held = context.builder, dict[ir.Store, ir.Buffer]()
    with builder.withheld() as statements:
        yield

    def own(store: ir.Store, turn: Expr) -> tuple[ir.Buffer, Expr]:
        lanes = store.index.lanes
        if store not in held:
            held[store] = builder.array("results", store.buffer.dtype, int(turn.hi + 1) * lanes)
        return held[store], turn * lanes + E.lane(lanes)

    def keep(_: Expr, stores: list[ir.Store], turn: Expr) -> list[ir.Statement]:
        return [ir.Store(*own(x, turn), x.value) for x in stores]

    def write(condition: Expr, stores: list[ir.Store], turn: Expr) -> list[ir.Statement]:
        return [ir.If(condition, tuple(replace(x, value=ir.load(*own(x, turn))) for x in stores))]

    for statement in statements:
        copies = [statement]
        if isinstance(statement, ir.For):
            copies = [x for step in (keep, write) for x in _rewritten(statement, step, E.ZERO)]
        for copy in copies:
            builder.emit(copy)


def _rewritten(statement: ir.Statement, rewrite: _Rewrite, turn: Expr) -> list[ir.Statement]:
    if not isinstance(statement, ir.For | ir.If):
        return [statement]
    if isinstance(statement, ir.For):
        turn = turn * statement.stop + statement.name
    elif stores := [x for x in statement.body if isinstance(x, ir.Store)]:
        names = [x for x in statement.body if not isinstance(x, ir.Store)]
        return [*names, *rewrite(statement.condition, stores, turn)]
    body = [x for part in statement.body for x in _rewritten(part, rewrite, turn)]
    return [replace(statement, body=tuple(body))]
