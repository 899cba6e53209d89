"""Checks that one group reads another's result exactly where a template will have it at hand."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from edgefuse import expr as E
from edgefuse.expr import Expr
from edgefuse.fusion import Group
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.graph.elements import INLINABLE, element


def member_index(group: Group, member: Value, point: P.Index) -> P.Index:
    """Which element of a member is computed at a point of the group's domain."""
    axes = zip(P.axes_of(group.domain), point, strict=True)
    known = {axis: at for axis, at in axes if axis.op == "var"}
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
    anchor = second.anchors[0]
    x, w = anchor.inputs
    others = [(y, second.members[y]) for y in second.stored] + [(w, P.axes_of(w.shape))]
    return (
        tensor in first.members
        and not indices_read(second, tensor, others)
        and indices_read(second, tensor, [(x, P.axes_of(x.shape))])
        == {member_index(first, tensor, point)}
    )
