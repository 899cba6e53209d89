"""Partitions a graph into groups, and lowers its loops onto tensors in memory."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from edgefuse import expr as E
from edgefuse.dtypes import I32, INDEX
from edgefuse.fusion.chains import Chaining, link_chains
from edgefuse.fusion.epilogues import fuse_epilogues
from edgefuse.fusion.group import Fused, Step, SubTensor
from edgefuse.fusion.inlining import inline_producers
from edgefuse.fusion.merging import merge_elementwise, share_launches
from edgefuse.fusion.ordering import order_for_memory
from edgefuse.fusion.overwriting import overwrite_carried, overwrite_dead_inputs
from edgefuse.fusion.placement import Placement, copy_of, place, worth_turning
from edgefuse.graph import Graph, Node, Value, add_node, rewrite
from edgefuse.graph import primitives as P
from edgefuse.graph.elements import Load, bindings
from edgefuse.options import Options
from edgefuse.program import Loop
from edgefuse.target import Target


def fuse(graph: Graph, target: Target, options: Options, chaining: Chaining) -> Fused:
    transposed = (
        worth_turning(graph, target) if options.fuse and not target.has_work_groups else set()
    )
    placement = place(graph, transposed, fuse=options.fuse)
    outputs = tuple(y for y in placement.graph.outputs if not isinstance(y.op, P.Update))
    fused = Fused(graph.inputs, outputs)
    fused.steps = _Fuser(fused, target, options, chaining).steps(placement)
    if options.fuse and target.has_work_groups:
        fused.steps = share_launches(fused.steps, fused, chaining)
    return fused


class _Fuser:
    def __init__(self, fused: Fused, target: Target, options: Options, chaining: Chaining) -> None:
        self.fused, self.target, self.options, self.chaining = fused, target, options, chaining

    def steps(self, placement: Placement) -> list[Step]:
        fused, merge = self.fused, self.options.fuse
        fused.nodes += placement.graph.nodes
        for node in placement.placed:
            self._place_pieces(node)
        groups, in_memory = inline_producers(
            placement, fuse_epilogues(placement, fuse=merge), self.target
        )
        fused.in_memory |= in_memory
        if merge:
            groups = merge_elementwise(groups, fused, placement.forced)
        fused.largest_layer_bytes = max(
            [fused.largest_layer_bytes, *(group.layer_bytes for group in groups)]
        )
        if merge:
            groups = link_chains(groups, fused, placement.forced, self.chaining)
        groups = order_for_memory(groups, fused)
        overwrite_dead_inputs(groups, fused, placement.forced)
        steps: list[Step] = []
        for group in groups:
            steps += self._loop(group.anchors[0]) if isinstance(group.op, P.Loop) else [group]
        return steps

    def _region(self, graph: Graph) -> tuple[tuple[Value, ...], list[Step]]:
        """For a part of a loop: the tensors that hold its outputs, and its steps."""
        placement = place(graph, frozenset(), fuse=self.options.fuse)
        return placement.graph.outputs, self.steps(placement)

    def _place_pieces(self, node: Node) -> None:
        if isinstance(node.op, P.Update):
            self.fused.sub_tensors[node.output] = SubTensor(node.inputs[0])
            self.fused.sub_tensors[node.inputs[1]] = SubTensor(node.output, partial(_place, node))
            return
        assert isinstance(node.op, P.Concat)
        axis, start = node.op.axis, E.ZERO
        for piece in node.inputs:
            self.fused.sub_tensors[piece] = SubTensor(
                node.output,
                lambda at, _, start=start: (*at[:axis], at[axis] + start, *at[axis + 1 :]),  # type: ignore[misc]
            )
            start += piece.shape[axis]

    def _loop(self, node: Node) -> list[Step]:
        op, sub_tensors = node.op, self.fused.sub_tensors
        assert isinstance(op, P.Loop)
        # A body names what it captures by the outer tensor, which may lie elsewhere there.
        inner = rewrite(op.body, inputs={x: Value(x.shape, x.dtype) for x in op.body.inputs})
        step, *parameters = inner.inputs
        sub_tensors.update(
            zip(node.inputs[: op.carried], map(SubTensor, node.outputs), strict=False)
        )
        sub_tensors.update(zip(parameters, map(SubTensor, node.inputs), strict=True))

        following, rows = inner.outputs[: op.carried], inner.outputs[op.carried :]
        moving = {x: y for x, y in zip(parameters, following, strict=False) if x is not y}
        results, body = self._region(Graph(inner.inputs, (*moving.values(), *rows)))
        for row, stack in zip(results[len(moving) :], node.outputs[op.carried :], strict=True):
            sub_tensors[row] = SubTensor(
                stack, lambda at, load: (load(step, (), E.TRUE).cast(INDEX), *at)
            )
        pairs = list(zip(moving, results, strict=False))
        if self.options.fuse:
            overwrite_carried(body, self.fused, pairs)
        body += self._commit([pair for pair in pairs if pair[1] not in sub_tensors], node.origin)

        setup: list[Step] = []
        if rows or inner.readers[step] or inner.returns(step):
            setup, advance = self._counter(step, node.origin)
            body += advance
        return [*setup, Loop(body, op.count, node.inputs[0] if op.conditional else None)]

    def _alias(self, x: Value) -> Value:
        """An input for another region, in the memory of `x`."""
        alias = Value(x.shape, x.dtype)
        self.fused.sub_tensors[alias] = SubTensor(x)
        return alias

    def _commit(self, pairs: Sequence[tuple[Value, Value]], origin: tuple[str, ...]) -> list[Step]:
        """Copies each next value over the present one, once the body has read all of those."""
        sources = tuple(self._alias(following) for _, following in pairs)
        copies, steps = self._region(Graph(sources, tuple(copy_of(x, origin) for x in sources)))
        self.fused.sub_tensors.update(
            zip(copies, [SubTensor(present) for present, _ in pairs], strict=True)
        )
        return steps

    def _counter(self, step: Value, origin: tuple[str, ...]) -> tuple[list[Step], list[Step]]:
        """The steps that start `step` at zero, and those that add one to it."""
        (first,), start = self._region(Graph((), (_scalar(E.const(0, I32), origin),)))
        self.fused.sub_tensors[step] = SubTensor(first)
        number = self._alias(step)
        advanced = _scalar(P.operand(0, I32) + 1, origin, number)
        (later,), advance = self._region(Graph((number,), (advanced,)))
        self.fused.sub_tensors[later] = SubTensor(step)
        return start, advance


def _place(update: Node, at: P.Index, load: Load) -> P.Index:
    assert isinstance(update.op, P.Update)
    known = bindings(update, 2, at, update.inputs[1].shape, E.TRUE, load)
    return tuple(E.transform(position, known) for position in update.op.index)


def _scalar(expr: E.Expr, origin: tuple[str, ...], *inputs: Value) -> Value:
    return add_node(P.Map(expr), inputs, [((), I32)], origin).output
