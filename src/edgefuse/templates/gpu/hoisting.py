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

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from edgefuse import expr as E
from edgefuse.dtypes import I32, INDEX, unsigned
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
    found = _loads(_outside_loops(tuple(rest)))
    names: dict[Expr, Expr] = {}

    def start(loads: list[Expr]) -> None:
        for load in loads:
            if load not in names and not is_late(load):
                names[load] = _started(context, load, names)

    start([load for load in found if _is_constant(context, load)])
    if context.target.overlaps_launches:
        instructions.await_inputs(builder)
    start(found)
    for statement in ir.map_expressions(tuple(rest), lambda x: E.transform(x, names)):
        builder.emit(statement)


def load_ahead(context: KernelContext, work: ir.Block, end: ir.Block, registers: int) -> None:
    """Emits a product's `work` and then its `end`, whose loads are all in range whichever branches
    it takes. As many of those as fit in `registers` start before the work does."""
    builder, defined, late = context.builder, dict[Expr, Expr](), set[Expr]()
    for statement in ir.statements((*work, *end)):
        if isinstance(statement, ir.Let) and statement.name.dtype is INDEX:
            defined[statement.name] = E.substitute(statement.value, defined)
        elif isinstance(statement, ir.Let | ir.For):
            late.add(statement.name)
    roots = [x for statement in ir.statements(end) for x in ir.expressions(statement)]
    early: list[Expr] = []
    for load in sorted(_loads(roots), key=lambda load: not _is_constant(context, load)):
        parts = E.postorder([E.substitute(x, defined) for x in load.args])
        words = -(-load.lanes * load.dtype.itemsize // 4)
        is_ready = not any(x in late or x.op == "load" or ir.changes(x) for x in parts)
        if is_ready and not ir.changes(load) and words <= registers:
            early.append(load)
            registers -= words
    names = {x: _started(context, x, defined) for x in early if _is_constant(context, x)}
    waits = (n + 1 for n, x in enumerate(work) if getattr(x, "name", "") == "await_inputs")
    for statement in work[: (ready := next(waits, 0))]:
        builder.emit(statement)
    if ready or not context.target.overlaps_launches:
        names |= {x: _started(context, x, defined) for x in early if x not in names}
    for statement in (*work[ready:], *ir.map_expressions(end, lambda x: E.transform(x, names))):
        builder.emit(statement)


def _loads(roots: Iterable[Expr]) -> list[Expr]:
    return [x for x in E.postorder(roots) if x.op == "load"]


def _is_constant(context: KernelContext, x: Expr) -> bool:
    return all(isinstance(context.backing.get(load.attr), Packed) for load in ir.loads(x))


def _started(context: KernelContext, load: Expr, known: dict[Expr, Expr]) -> Expr:
    # A target may have no variables of a narrow float type, and to unpack a word would wait for it.
    dtype = unsigned(load.dtype.itemsize) if load.dtype.is_narrow else load.dtype
    index, valid = (E.substitute(x, known) for x in load.args)
    value = ir.load(load.attr, index, valid, dtype)
    if load.dtype.is_narrow and load.lanes * dtype.itemsize % 4 == 0:
        value = E.bitcast(value, I32)
    return E.bitcast(context.builder.let("early", value), load.dtype)


def _outside_loops(block: ir.Block) -> Iterator[Expr]:
    for statement in block:
        yield from ir.expressions(statement)
        if isinstance(statement, ir.If):
            yield from _outside_loops(statement.body + statement.otherwise)
