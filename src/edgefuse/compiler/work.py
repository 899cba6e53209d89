"""Counts the work that a group must do, for a profile to hold its time against.

The counts are those of the plain algorithm. They do not depend on how a template tiles it.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence

from edgefuse import expr as E
from edgefuse.expr import Expr
from edgefuse.fusion import Group, Storage
from edgefuse.graph import Node, Value
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.templates.blocks import Blocks
from edgefuse.templates.context import Packed

_PICKING = P.Gather | P.Slice
"""These read no more elements of their first input than they give."""
_POINTWISE = P.Map | P.Reshape | P.Transpose | P.Broadcast | P.Pad | P.Concat


def count_work(
    group: Group, storage: Storage, constants: Iterable[Packed], kernels: Sequence[ir.Kernel]
) -> tuple[Expr, Expr, str]:
    """The `flops`, `traffic` and `arithmetic` of the group's record."""
    operations = sum(_operations(node, group) for part in group.chain() for node in part.nodes)
    return E.as_expr(operations), _traffic(group, storage, constants), _arithmetic(group, kernels)


def _operations(node: Node, group: Group) -> E.Dim:
    """Multiplications and additions. Elementwise work around the anchors is not counted."""
    if isinstance(node.op, P.Contract):
        return 2 * node.output.size * E.volume(node.inputs[1].shape[2:])
    if isinstance(node.op, P.BlockProduct):
        return 2 * node.output.size * node.inputs[0].shape[1]
    if isinstance(node.op, P.Pool):
        return node.output.size * E.volume(node.op.window.size)
    if isinstance(node.op, P.Reduce | P.Scan):
        terms = node.inputs[0]
        is_dot_product = node.op.kind == "add" and _is_product(terms) and terms not in group.reads
        return terms.size * (1 + is_dot_product)
    return 0


def _is_product(x: Value) -> bool:
    return isinstance(x.op, P.Map) and x.op.expr.op == "mul"


def _arithmetic(group: Group, kernels: Sequence[ir.Kernel]) -> str:
    """That of the sums, whatever type the weights are stored in."""
    for statement in (each for kernel in kernels for each in ir.statements(kernel.body)):
        if isinstance(statement, ir.Instruction) and statement.name.startswith("mma."):
            return statement.name
    if isinstance(group.op, P.BlockProduct):
        return "integer" if Blocks(group).is_integer else "float"
    sums = [
        node.output for part in group.parts or group.chain() for node in part.anchors
    ] or group.stored
    return "float" if sums[0].dtype.is_float else "integer"


def _traffic(group: Group, storage: Storage, constants: Iterable[Packed]) -> Expr:
    """Bytes read and written. A table that is only gathered from counts for the part picked."""
    picked = _picked(group)
    total = E.as_expr(sum(y.size * storage.dtype(y).itemsize for y in group.stored))
    for x in group.reads:
        total += picked.get(x, E.as_expr(x.size)) * storage.dtype(x).itemsize
    for constant in constants:
        source, nbytes = constant.source, E.const(constant.data.nbytes)
        if source is not None and source in picked:
            nbytes = E.minimum(nbytes, picked[source] * constant.data.itemsize)
        total += nbytes
    return total


def _picked(group: Group) -> dict[Value, Expr]:
    """For the tensors of which the group needs only a part: at most how many elements."""
    own = {node for part in group.chain() for node in part.nodes}
    if not any(isinstance(node.op, _PICKING) for node in own):
        return {}
    whole: set[Value] = set(group.stored)
    parts: dict[Value, Expr] = {}
    nodes = {y.node.serial: y.node for y in group.stored if y.node}
    # Later nodes come first, so every use of a tensor is known before its own node is looked at.
    pending = sorted(-serial for serial in nodes)
    while pending:
        node = nodes[-heapq.heappop(pending)]
        count = parts.get(node.output) if node.output not in whole else None
        for position, x in enumerate(node.inputs):
            if isinstance(node.op, _PICKING) and position == 0:
                needed: Expr | None = E.as_expr(node.output.size) if count is None else count
            else:
                needed = count if isinstance(node.op, _PICKING | _POINTWISE) else None
            if needed is None:
                whole.add(x)
            else:
                parts[x] = E.minimum(parts.get(x, E.ZERO) + needed, E.as_expr(x.size))
            if x.node and (x.node in own or x.is_constant) and x.node.serial not in nodes:
                nodes[x.node.serial] = x.node
                heapq.heappush(pending, -x.node.serial)
    return {x: count for x, count in parts.items() if x not in whole}
