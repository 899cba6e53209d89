"""Steps pointers through loops, for GPUs on which the arithmetic of an address is slow.

Before, each turn widens an index to 64 bits and adds it to the buffer's address, for each load:

    for tap in range(3):
        for k in range(16): total += x[row * 64 + tap * 1024 + k * 4]

After, a load is at a constant distance from a pointer:

    p = x + row * 64
    for tap in range(3):
        for k in range(16): total += p[0]; p += 4
        p += 1024 - 64

Only loops that a template keeps rolled, with `unroll=1`, are changed.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from edgefuse import expr as E
from edgefuse.expr import Expr
from edgefuse.kernel import ir

_MOST_POINTERS = 8
"""Each takes two registers."""
_HIDDEN_ZERO = ir.group_count(2) - 1
"""No grid has a third axis. Mesa peels the first turn of a loop that it sees start from a constant,
which doubles the code and leaves a copy of most sums in every turn."""


class _Walk(NamedTuple):
    """The elements of a buffer that a nest of loops visits."""

    buffer: ir.Buffer
    start: Expr
    strides: tuple[Expr, ...]
    """For each loop, from the outermost."""


def step_pointers(body: ir.Block) -> ir.Block:
    numbers = count()

    def visit(block: ir.Block) -> ir.Block:
        result: list[ir.Statement] = []
        for x in block:
            if nest := _nest(x):
                result += _stepped(nest, f"pointer{next(numbers)}")
            elif isinstance(x, ir.If):
                result.append(replace(x, body=visit(x.body), otherwise=visit(x.otherwise)))
            else:
                result.append(replace(x, body=visit(x.body)) if isinstance(x, ir.For) else x)
        return tuple(result)

    return visit(body)


def _nest(x: ir.Statement) -> list[ir.For]:
    """`x` if it is a rolled loop, and those of one length that are all of the last one's body."""
    if not (isinstance(x, ir.For) and x.unroll == 1 and x.step == 1 and _is_steady(x.start, set())):
        return []
    inner = _nest(x.body[0]) if len(x.body) == 1 else []
    if inner and inner[0].start is E.ZERO and all(_is_steady(y.stop, {x.name}) for y in inner):
        return [x, *inner]
    return [x]


def _is_steady(x: Expr, defined: set[Expr]) -> bool:
    return not any(y in defined or y.op in ("load", "register") for y in E.postorder([x]))


def _stepped(nest: list[ir.For], stem: str) -> list[ir.Statement]:
    defined = {x.name for x in ir.statements((nest[0],)) if isinstance(x, ir.Let | ir.For)}
    pointers: dict[_Walk, ir.Buffer] = {}

    def through_pointer(x: Expr) -> Expr:
        found = _walk_of(x, [loop.name for loop in nest], defined) if x.op == "load" else None
        if found is None or (found[0] not in pointers and len(pointers) == _MOST_POINTERS):
            return x
        pointer = pointers.setdefault(found[0], replace(x.attr, name=f"{stem}_{len(pointers)}"))
        return ir.load(pointer, found[1], x.args[1])

    done: dict[Expr, Expr] = {}
    block = ir.map_expressions(nest[-1].body, lambda x: E.transform(x, done, through_pointer))
    for n, loop in reversed(list(enumerate(nest))):
        for walk, pointer in pointers.items():
            step = walk.strides[n]
            if n + 1 < len(nest):
                step -= walk.strides[n + 1] * E.maximum(nest[n + 1].stop, 0)
            block += (ir.Instruction("advance", (), (step,), (pointer,)),) * (step is not E.ZERO)
        start = _HIDDEN_ZERO if loop.start is E.ZERO else loop.start
        block = (replace(loop, start=start, body=block),)
    starts = [
        ir.Instruction("point", (), (x.start + x.strides[0] * nest[0].start,), (pointer, x.buffer))
        for x, pointer in pointers.items()
    ]
    return [*starts, *block]


def _walk_of(load: Expr, counters: list[Expr], defined: set[Expr]) -> tuple[_Walk, Expr] | None:
    """A pointer that would serve the load, and its index from there."""
    buffer, line = load.attr, E.lane_stride(load.args[0])
    if buffer.space != "global" or load.dtype is not buffer.dtype or line is None:
        return None
    terms, constant = E.terms_of(line[0])
    start, strides = E.ZERO, dict.fromkeys(counters, E.ZERO)
    for atom, k in terms.items():
        factors = list(atom.args if atom.op == "product" else (atom,))
        counter = next((x for x in factors if x in strides), None)
        if counter is not None:
            factors.remove(counter)
        if not _is_steady(term := math.prod(factors, start=E.const(k)), defined):
            return None
        if counter is None:
            start += term
        else:
            strides[counter] += term
    # The printer takes a pointer, like a buffer, to be aligned for the widest load.
    is_aligned = all(
        k % math.gcd(load.lanes, 16 // load.dtype.itemsize) == 0 for k in terms.values()
    )
    is_forward = all(x.lo >= 0 for x in (start, *strides.values(), counters[0]))
    if not (is_aligned and is_forward) or set(strides.values()) == {E.ZERO}:
        return None
    return _Walk(buffer, start, tuple(strides.values())), load.args[0] - line[0] + constant
