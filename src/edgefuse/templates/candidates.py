"""What the templates for non-maximum suppression share: a candidate's key, and its box."""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse import expr as E
from edgefuse.dtypes import I32, I64, INDEX
from edgefuse.expr import Expr
from edgefuse.graph import primitives as P
from edgefuse.operators.selection import overlap
from edgefuse.templates.context import KernelContext

NO_KEY = E.const(I64.lowest, I64)
"""Below the key of every candidate."""
_LAST = int(I32.highest)


def key_of(score: Expr, position: Expr) -> Expr:
    """An int64 that is greater for a higher score and, among equal scores, an earlier box."""
    bits = E.bitcast(score, I32)
    rank = E.select(bits < 0, -(bits & _LAST), bits)  # Both zeros get the same rank.
    return (rank.cast(I64) << 32) | (_LAST - position).cast(I64)


def position_of(key: Expr) -> Expr:
    return (_LAST - (key & _LAST)).cast(INDEX)


def box_at(context: KernelContext, image: Expr, position: Expr) -> list[Expr]:
    boxes = context.group.anchors[0].inputs[0]
    position = context.builder.let("box", position, below=boxes.shape[1])
    return [
        context.builder.let("side", context.load(boxes, (image, position, n))) for n in range(4)
    ]


def limit_of(context: KernelContext) -> Expr:
    """How many boxes a class may keep."""
    (node,) = context.group.anchors
    most = context.load(node.inputs[2], ()).cast(INDEX)
    return context.builder.let("limit", E.minimum(most, node.output.shape[2]))


def too_close(context: KernelContext, a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    (node,) = context.group.anchors
    assert isinstance(node.op, P.Suppress)
    shared, most = overlap(a, b), context.load(node.inputs[3], ())
    return shared >= most if node.op.inclusive else shared > most
