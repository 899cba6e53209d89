"""The loops over a sum, on GPUs where the arithmetic of an address is slow.

Before, one loop runs over the chunks, and divides to find each one's place under the window:

    for chunk: i, j, c = unflatten(chunk); sums += x[row + (i, j), c] * w[chunk]

After, each axis of the window has a loop of its own. Every address is then linear in the loops'
counters, so `kernel.pointers` can step it. A *round* is one turn of the innermost loop, and takes
several steps, which share the cost of that turn:

    for i, j, round:
        for c in this round's steps: sums += x[row + (i, j), c] * w[i, j, c]
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from edgefuse import expr as E
from edgefuse.expr import Dim, Expr
from edgefuse.templates.gpu.operands import Operands
from edgefuse.templates.gpu.tiles import Tile, round_steps


@contextmanager
def rounds(operands: Operands, tile: Tile) -> Iterator[list[Expr]]:
    """Gives the numbers of a round's steps."""
    extents, written = _extents(operands, tile), 1
    while extents and isinstance(last := extents[-1], int):
        steps = round_steps(last, written)
        written *= steps
        if steps < last:
            extents[-1] = last // steps
            break
        extents.pop()
    with ExitStack() as loops:
        builder = operands.context.builder
        counters = [loops.enter_context(builder.loop("round", n, unroll=1)) for n in extents]
        first = E.flatten(counters, E.exprs(extents)) * written
        yield [first + n for n in range(written)]


def _extents(operands: Operands, tile: Tile) -> list[Dim]:
    """The steps as an array, with the window's axes if no step lies under two taps."""
    span = operands.arithmetic.chunk * tile.step_chunks
    window, steps = operands.layer.window, operands.pitch // span
    if E.as_expr(operands.pitch % span) is not E.ZERO:
        return [E.ceil_div(operands.chunks, tile.step_chunks)]
    if operands.bordered and window.dilation[-1] == 1 and E.as_expr(operands.groups) is E.ONE:
        return [*window.size[:-1], window.size[-1] * steps]  # A row of the window is one stretch.
    return [*window.size, steps]
