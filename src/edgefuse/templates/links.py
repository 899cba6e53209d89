"""Checks that one group reads another's result exactly where a template will have it at hand."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from edgefuse import expr as E
from edgefuse.dtypes import F32
from edgefuse.expr import Expr
from edgefuse.fusion import Group
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.graph.elements import INLINABLE, element
from edgefuse.templates.rows import spans_row


def member_index(group: Group, member: Value, point: P.Index) -> P.Index:
    """Which element of a member is computed at a point of the group's domain."""
    known = P.bind_axes(group.domain, point)
    return tuple(E.substitute(x, known) for x in group.members[member])


def indices_read(
    group: Group, tensor: Value, wanted: Iterable[tuple[Value, P.Index]]
) -> set[P.Index]:
    """Where `tensor` is read when the group computes these elements."""
    found, nodes = set(), set(group.nodes)

    @cache
    def load(value: Value, index: P.Index, valid: Expr) -> Expr:
        if value is tensor:
            found.add(index)
        elif value.node in nodes and isinstance(value.op, INLINABLE):
            return element(value.node, index, valid, load)
        return E.var("element", value.dtype)

    for value, index in wanted:
        load(value, index, E.TRUE)
    return found


def feeds_input(first: Group, second: Group, tensor: Value, point: P.Index) -> bool:
    """Whether the contraction `second` reads `tensor` only through its input, and at
    `axes_of` that input reads what `first` computes at `point`."""
    x, w, *_ = second.anchors[0].inputs
    others = [(y, second.members[y]) for y in second.stored] + [(w, P.axes_of(w.shape))]
    return (
        tensor in first.members
        and not indices_read(second, tensor, others)
        and indices_read(second, tensor, [(x, P.axes_of(x.shape))])
        == {member_index(first, tensor, point)}
    )


def _is_batched_product(group: Group) -> bool:
    if not isinstance(group.op, P.Contract) or group.op.window.size or group.upstream:
        return False
    (x, w), y = group.anchors[0].inputs, group.anchors[0].output
    return x.dtype is F32 and y.dtype is F32 and not w.is_constant


def row_point(reductions: Group, index: P.Index) -> P.Index:
    """The point of the reductions' domain for a query, a head and a key."""
    query, head, key = index
    return (*E.unflatten(head, E.exprs(reductions.domain[:-2])), query, key)


def _has_scores_shape(reductions: Group, shape: E.Shape) -> bool:
    domain = reductions.domain
    return len(domain) >= 2 and E.exprs(shape) == E.exprs(
        (domain[-2], E.volume(domain[:-2]), domain[-1])
    )


def ends_attention(group: Group) -> bool:
    """Whether the group is the last of a chain that `is_attention` linked."""
    return any(isinstance(part.op, P.Reduce) for part in group.chain()[1:])


def is_attention(first: Group, second: Group, tensor: Value) -> bool:
    """Whether these are a product of activations and reductions over its rows, or those two
    already joined and a second product that takes the rows as they are."""
    if tensor.dtype is not F32:
        return False
    if isinstance(first.op, P.Reduce):
        if first.upstream is None or not _is_batched_product(second):
            return False
        shape = second.anchors[0].inputs[0].shape
        return (
            _has_scores_shape(first, shape)
            and spans_row(first, tensor)
            and feeds_input(first, second, tensor, row_point(first, P.axes_of(shape)))
        )
    if not (
        isinstance(second.op, P.Reduce)
        and _is_batched_product(first)
        and _has_scores_shape(second, first.domain)
        and second.op.axes == (len(second.domain) - 1,)
    ):
        return False
    index = P.axes_of(first.domain)
    point = row_point(second, index)
    wanted = [(anchor.inputs[0], point) for anchor in second.anchors]
    wanted += [(y, member_index(second, y, point)) for y in second.stored]
    return indices_read(second, tensor, wanted) == {member_index(first, tensor, index)}
