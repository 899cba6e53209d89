"""One launch for several elementwise kernels that do not depend on each other.

Before, the second waits for the first:

    for group in range(A): a(group)
    for group in range(B): b(group)

After, each has a stretch of one grid:

    for group in range(A + B): a(group) if group < A else b(group - A)
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from edgefuse import expr as E
from edgefuse.kernel import ir
from edgefuse.templates.context import KernelContext


def emit_side_by_side(context: KernelContext, emit: Callable[[KernelContext], None]) -> None:
    """`emit` writes one kernel for each part. They all have work-groups of one size."""
    whole = context.group
    for part in whole.parts:
        context.group = part
        emit(context)
    kernels, context.kernels, context.group = context.kernels, [], whole
    builder, total = context.builder, sum((kernel.grid[0] for kernel in kernels), E.ZERO)
    number, start = ir.group_id(0, total), E.ZERO
    for kernel in kernels:
        (count,) = kernel.grid
        with builder.when((number >= start) & (number < start + count)):
            own = builder.let("part", number - start, below=count)
            names = {} if (old := ir.group_id(0, count)).is_const else {old: own}
            for statement in ir.map_expressions(kernel.body, partial(E.transform, done=names)):
                builder.emit(statement)
        start += count
    comment = " beside ".join(kernel.comment for kernel in kernels)
    context.launch("map", comment, [total], kernels[0].block)
