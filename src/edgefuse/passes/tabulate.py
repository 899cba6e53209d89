"""Makes one table of a costly 8-bit function of one 8-bit tensor, such as quantized SiLU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I8, U8, Array
from edgefuse.graph import Graph, Node, Value, rewrite
from edgefuse.graph import primitives as P
from edgefuse.reference import fold


@dataclass(frozen=True)
class _Function:
    """What a tensor is for each value of `source`, a tensor of the new graph."""

    source: Value
    entries: Array
    origin: tuple[str, ...] = ()
    is_costly: bool = False


def tabulate(graph: Graph) -> Graph:
    known: dict[Value, _Function] = {}

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        y = node.output
        if y.is_constant or not isinstance(node.op, P.Map | P.Gather):
            return None
        for old, x in zip(node.inputs, inputs, strict=True):
            if old not in known and x.dtype in (I8, U8) and not x.is_constant:
                lowest = int(x.dtype.lowest)
                known[old] = _Function(x, np.arange(lowest, lowest + 256, dtype=x.dtype.numpy))
        function = _composed(node, known)
        if function is None:
            return None
        known[y] = function
        is_table = isinstance(node.op, P.Gather) and inputs[1:] == (function.source,)
        if y.dtype not in (I8, U8) or not function.is_costly or is_table:
            return None
        result = ops.table(function.source, function.entries)
        assert result.node is not None
        result.node.origin = function.origin
        return [result]

    return rewrite(graph, rule)


def _composed(node: Node, known: dict[Value, _Function]) -> _Function | None:
    op = node.op
    assert isinstance(op, P.Map | P.Gather)
    first, roots = (0, [op.expr]) if isinstance(op, P.Map) else (1, list(op.index))
    operands = list(enumerate(node.inputs))[first:]
    parts = [known[x] for _, x in operands if x in known]
    if len(parts) < len(operands) or len({part.source for part in parts}) != 1:
        return None
    scope = {P.operand(n, x.dtype): known[x].entries for n, x in operands}
    source = parts[0].source
    if not scope.keys() >= set(E.variables(*roots)) or not _fits(node, source):
        return None
    results = tuple(E.evaluate(root, scope) for root in roots)
    entries = fold(node.inputs[0])[results] if first else results[0]
    costly = bool(first) or any(part.op in E.TRANSCENDENTAL for part in E.postorder(roots))
    origin = tuple(dict.fromkeys([*(name for part in parts for name in part.origin), *node.origin]))
    costly = costly or any(part.is_costly for part in parts)
    return _Function(source, np.broadcast_to(entries, 256), origin[-16:], costly)


def _fits(node: Node, source: Value) -> bool:
    looks_up_data = isinstance(node.op, P.Gather) and not node.inputs[0].is_constant
    return E.exprs(node.output.shape) == E.exprs(source.shape) and not looks_up_data
