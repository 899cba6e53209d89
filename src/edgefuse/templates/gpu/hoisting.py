"""Starts a short kernel's loads together, so that it waits for memory once.

Before, each phase of the kernel waits for its own loads, and all wait for the kernel before:

    await inputs
    total = sum(x[item]); barrier
    y[item] = total * w[item] + skip[item]

After, the constants are on their way while the kernel before still runs:

    a = w[item]
    await inputs
    b, c = x[item], skip[item]
    total = sum(b); barrier
    y[item] = total * a + c
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from edgefuse import expr as E
from edgefuse.dtypes import INDEX, unsigned
from edgefuse.expr import Expr
from edgefuse.kernel import ir
from edgefuse.templates.context import KernelContext, Packed
from edgefuse.templates.gpu import instructions


@contextmanager
def loading_first(context: KernelContext) -> Iterator[None]:
    """Encloses a whole kernel, whose loads are all in range whichever branches it takes. Those in
    loops stay where they are."""
    builder = context.builder
    with builder.withheld() as statements:
        yield
    late: set[Expr] = set()
    """Variables that have no value at the start."""

    def is_late(x: Expr) -> bool:
        return any(part in late or ir.changes(part) for part in E.postorder([x]))

    rest = []
    for statement in statements:
        is_index = isinstance(statement, ir.Let) and statement.name.dtype is INDEX
        if is_index and not any(is_late(x) or ir.loads(x) for x in ir.expressions(statement)):
            builder.emit(statement)
        else:
            rest.append(statement)
            late.update(x.name for x in ir.statements((statement,)) if isinstance(x, ir.Let))
    found = [x for x in E.postorder(_outside_loops(tuple(rest))) if x.op == "load"]
    names: dict[Expr, Expr] = {}

    def start(loads: list[Expr]) -> None:
        for load in loads:
            if load not in names and not is_late(load):
                # A target may have no variables of a narrow float type.
                dtype = unsigned(load.dtype.itemsize) if load.dtype.is_narrow else load.dtype
                index, valid = (E.substitute(x, names) for x in load.args)
                early = builder.let("early", ir.load(load.attr, index, valid, dtype))
                names[load] = E.bitcast(early, load.dtype)

    def is_constant(x: Expr) -> bool:
        return all(isinstance(context.backing.get(load.attr), Packed) for load in ir.loads(x))

    start(list(filter(is_constant, found)))
    if context.target.overlaps_launches:
        instructions.await_inputs(builder)
    start(found)
    for statement in ir.map_expressions(tuple(rest), lambda x: E.transform(x, names)):
        builder.emit(statement)


def _outside_loops(block: ir.Block) -> Iterator[Expr]:
    for statement in block:
        yield from ir.expressions(statement)
        if isinstance(statement, ir.If):
            yield from _outside_loops(statement.body + statement.otherwise)
