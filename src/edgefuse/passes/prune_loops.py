"""Drops the results of a loop or a branch that nothing needs, and the work that only they need.

    logits, scores = if (first) { ... } else { ... }      # and only `logits` is asked for

The scores are then never stored, so the attention that makes them can be one kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from edgefuse.graph import Graph, Node, Value, add_node, rewrite
from edgefuse.graph import primitives as P


def prune_loops(graph: Graph) -> Graph:
    needed = set(graph.outputs)
    kept: dict[Node, tuple[list[int], list[int]]] = {}
    for node in reversed(graph.nodes):
        wanted = {n for n, y in enumerate(node.outputs) if y in needed}
        read = node.inputs if wanted else ()
        if isinstance(node.op, P.Loop) and 0 < len(wanted) < len(node.outputs):
            inputs, outputs = _ports(node.op, wanted)
            # A loop of constants alone would be run by the compiler, however long it takes.
            if not all(node.inputs[n].is_constant for n in inputs):
                kept[node], read = (inputs, outputs), tuple(node.inputs[n] for n in inputs)
        needed.update(read)

    def rule(node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        if node not in kept or len(kept[node][1]) == len(node.outputs):
            return None
        assert isinstance(node.op, P.Loop)
        (inputs, outputs), (step, *own) = kept[node], node.op.body.inputs
        results = tuple(node.op.body.outputs[n] for n in outputs)
        body = Graph((step, *(own[n] for n in inputs)), results)
        op = replace(node.op, body=body, carried=sum(n < node.op.carried for n in outputs))
        specs = [(node.outputs[n].shape, node.outputs[n].dtype) for n in outputs]
        loop = add_node(op, [operands[n] for n in inputs], specs, node.origin)
        new = dict(zip(outputs, loop.outputs, strict=True))
        return [new.get(n, y) for n, y in enumerate(node.outputs)]

    return rewrite(graph, rule) if kept else graph


def _ports(op: P.Loop, wanted: set[int]) -> tuple[list[int], list[int]]:
    """The positions of the inputs and outputs that a loop needs to give the `wanted` outputs."""
    positions = {x: n for n, x in enumerate(op.body.inputs[1:])}
    outputs = wanted | {0} if op.conditional else set(wanted)
    pending, seen = [op.body.outputs[n] for n in outputs], set[Value]()
    while pending:
        if (x := pending.pop()) in seen:
            continue
        seen.add(x)
        if x not in positions:
            pending.extend(x.inputs if x.node else ())
        elif positions[x] < op.carried:
            outputs.add(positions[x])
            pending.append(op.body.outputs[positions[x]])
    inputs = {n for x, n in positions.items() if x in seen or (n < op.carried and n in outputs)}
    return sorted(inputs), sorted(outputs)
