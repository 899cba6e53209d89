"""Partitions a graph into groups, and lowers its loops onto tensors in memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from edgefuse import expr as E
from edgefuse.dtypes import I32, INDEX
from edgefuse.fusion.epilogues import grow
from edgefuse.fusion.group import Fused, Group, Home, Repetition, Step
from edgefuse.fusion.inlining import settle
from edgefuse.fusion.ordering import Accepts, link_chains, merge_elementwise, order_for_memory
from edgefuse.fusion.placement import place
from edgefuse.graph import Graph, Node, Value, add_node, rewrite
from edgefuse.graph import primitives as P
from edgefuse.options import Options
from edgefuse.target import Target


def fuse(graph: Graph, target: Target, options: Options, accepts: Accepts) -> Fused:
    fused = Fused(graph.inputs)
    fused.outputs, fused.steps = _Fuser(fused, target, options, accepts).region(graph)
    return fused


class _Fuser:
    def __init__(self, fused: Fused, target: Target, options: Options, accepts: Accepts) -> None:
        self.fused, self.target, self.options, self.accepts = fused, target, options, accepts

    def region(self, graph: Graph) -> tuple[tuple[Value, ...], list[Step]]:
        """The steps of a graph or loop body, and the tensors that hold its outputs."""
        fused, merge = self.fused, self.options.fuse
        placement = place(graph, fuse=merge)
        fused.nodes += placement.graph.nodes
        for node in placement.placed:
            self._place_pieces(node)
        groups, in_memory = settle(placement, grow(placement, fuse=merge), self.target)
        fused.in_memory |= in_memory
        if merge:
            groups = merge_elementwise(groups, fused, placement.forced)
            groups = link_chains(groups, fused, placement.forced, self.accepts)
        groups = order_for_memory(groups, fused)
        self._reuse_in_place(groups, placement.forced)
        steps: list[Step] = []
        for group in groups:
            steps += self._loop(group.anchors[0]) if isinstance(group.op, P.Loop) else [group]
        return placement.graph.outputs, steps

    def _place_pieces(self, node: Node) -> None:
        assert isinstance(node.op, P.Concat)
        axis, start = node.op.axis, E.ZERO
        for piece in node.inputs:
            self.fused.homes[piece] = Home(
                node.output,
                lambda at, _, start=start: (*at[:axis], at[axis] + start, *at[axis + 1 :]),  # type: ignore[misc]
            )
            start += piece.shape[axis]

    def _reuse_in_place(self, groups: Sequence[Group], forced: set[Value]) -> None:
        """Lets an elementwise kernel overwrite a tensor that it is the last to read."""
        written = {y for group in groups if not isinstance(group.op, P.Loop) for y in group.stored}
        unread = Counter(x for group in groups for x in group.reads)
        for group in groups:
            unread.subtract(group.reads.keys())
            if group.anchors or len(group.stored) != 1 or group.stored[0] in forced:
                continue
            (y,) = group.stored
            for x, paths in group.reads.items():
                spare = x in written and x not in forced and not unread[x]
                if spare and paths == {()} and x.dtype is y.dtype:
                    self.fused.homes[y] = Home(self.fused.root(x))
                    break

    def _loop(self, node: Node) -> list[Step]:
        op, homes = node.op, self.fused.homes
        assert isinstance(op, P.Loop)
        # A body names what it captures by the outer tensor, which may have another home there.
        inner = rewrite(op.body, inputs={x: Value(x.shape, x.dtype) for x in op.body.inputs})
        step, *parameters = inner.inputs

        def scalar(expr: E.Expr, *inputs: Value) -> Value:
            return add_node(P.Map(expr), inputs, [((), I32)], node.origin).output

        (counter,), setup = self.region(Graph((), (scalar(E.const(0, I32)),)))
        homes[step] = Home(counter)
        homes.update(
            (x, Home(outer)) for x, outer in zip(parameters, node.inputs, strict=True)
        )
        results, body = self.region(inner)
        for row, stack in zip(results[op.carried :], node.outputs[op.carried :], strict=True):
            homes[row] = Home(stack, lambda at, load: (load(step, (), E.TRUE).cast(INDEX), *at))

        # The body may read any carried tensor until its end, so the new values are copied after.
        *following, number = [Value(x.shape, x.dtype) for x in (*results[: op.carried], step)]
        homes.update(
            zip([*following, number], map(Home, (*results[: op.carried], step)), strict=True)
        )
        advance = scalar(P.operand(0, I32) + 1, number)
        copies, commit = self.region(Graph((*following, number), (*following, advance)))
        carried = node.inputs[: op.carried]
        homes.update(zip(copies, map(Home, (*carried, counter)), strict=True))
        homes.update(zip(node.outputs, map(Home, carried), strict=False))
        return [*setup, Repetition(body + commit, op.count, carried[0] if op.conditional else None)]
