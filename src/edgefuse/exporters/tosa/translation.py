"""Turns each primitive of a graph into TOSA steps."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I32
from edgefuse.exporters.tosa import movement, products, reductions
from edgefuse.exporters.tosa import steps as S
from edgefuse.exporters.tosa.elements import operation
from edgefuse.exporters.tosa.scope import Scope, shape_of
from edgefuse.exporters.tosa.steps import Ref, Region
from edgefuse.exporters.tosa.storage import stored_type, type_of
from edgefuse.graph import Node, Trace, Value, ancestors, tracing
from edgefuse.graph import primitives as P


def translate(scope: Scope, nodes: Iterable[Node]) -> None:
    """Constants are left until something reads them."""
    for node in nodes:
        if not all(y.is_constant for y in node.outputs):
            with tracing(Trace(origin=node.origin)):
                _translate(scope, node)


def _translate(scope: Scope, node: Node) -> None:
    match op := node.op:
        case P.Map():
            scope[node.output] = scope.substituted(op.expr, node, 0, node.output)
        case P.View():
            movement.view(scope, node, op)
        case P.Concat():
            movement.concat(scope, node, op)
        case P.Gather():
            movement.gather(scope, node, op)
        case P.Scatter():
            movement.scatter(scope, node, op)
        case P.Contract():
            products.contract(scope, node, op)
        case P.BlockProduct():
            _block_product(scope, node, op)
        case P.Pool():
            reductions.pool(scope, node, op)
        case P.Reduce():
            reductions.reduce(scope, node, op)
        case P.Scan():
            reductions.scan(scope, node, op)
        case P.Loop():
            _loop(scope, node, op)
        case P.Suppress():
            _refuse(scope, node, "non-maximum suppression")
        case P.Host():
            _refuse(scope, node, f"the host function {op.name}")
        case _:
            _refuse(scope, node, f"a {type(op).__name__.lower()}")


def _block_product(scope: Scope, node: Node, op: P.BlockProduct) -> None:
    """TOSA has no such product, so the weights are written as floats."""
    x, codes, scales, zeros = node.inputs
    weights = ops.BlockWeights(codes, scales, zeros, op.bits, op.block)
    y = ops.expanded_block_matmul(x, weights, rounds_input=op.rounds_input)
    translate(scope, ancestors([y], stop=set(node.inputs)))
    scope[node.output] = scope[y]


def _refuse(scope: Scope, node: Node, reason: str) -> None:
    inputs = [scope.stored(x) for x in node.inputs]
    for y in node.outputs:
        scope.bind(y, S.refused(reason, inputs, type_of(y.dtype), shape_of(y)))


def _placeholders(refs: Sequence[Ref]) -> list[Ref]:
    return [Ref(ref.type, ref.shape) for ref in refs]


def _loop_test(op: P.Loop, state: Sequence[Ref]) -> Region:
    inputs = _placeholders(state)
    tests = [S.reshape(inputs[1], ())] if op.conditional else []
    if op.count is not None:
        tests.append(operation("lt", [inputs[0], S.constant(E.hint(op.count), "INT32")], "BOOL"))
    test = operation("and", tests, "BOOL") if tests[1:] else tests[0]
    return Region(inputs, [test])


def _loop(scope: Scope, node: Node, op: P.Loop) -> None:
    """A WHILE_LOOP over the step number, the node's inputs, and then the stacks."""
    moving, fixed = node.inputs[: op.carried], node.inputs[op.carried :]
    count = 0 if op.count is None else E.hint(op.count)
    given = [
        S.constant(0, "INT32"),
        *(scope.stored(x, type_of(x.dtype)) for x in moving),
        *(scope.stored(x) for x in fixed),
    ]
    inner, inputs = Scope(scope.sizes), _placeholders(given)
    bounds = [(0, count or I32.highest), *[None] * len(moving), *map(scope.bounds, fixed)]
    for value, ref, known in zip(op.body.inputs, inputs, bounds, strict=True):
        inner.bind(value, ref, known)
    translate(inner, op.body.nodes)
    carried, rows = op.body.outputs[: op.carried], op.body.outputs[op.carried :]
    following = [
        operation("add", [inputs[0], S.constant(1, "INT32")], "INT32"),
        *(inner.stored(y, type_of(y.dtype)) for y in carried),
        *inputs[1 + op.carried :],
    ]

    def stacked(row: Value) -> Ref:
        type, length = stored_type(inner[row]), math.prod(shape_of(row))
        given.append(S.broadcast(S.constant(0, type), (1, count, length)))
        inputs.append(Ref(type, given[-1].shape))
        update = S.reshape(inner.stored(row), (1, 1, length))
        return movement.scatter_rows(inputs[-1], S.reshape(inputs[0], (1, 1)), update)

    following += [stacked(row) for row in rows]
    results = S.several(
        "WHILE_LOOP",
        given,
        [(ref.type, ref.shape) for ref in given],
        cond_graph=_loop_test(op, given),
        body_graph=Region(inputs, following),
    )
    for y, ref in zip(node.outputs[: op.carried], results[1:], strict=False):
        scope.bind(y, ref)
    for y, row, ref in zip(
        node.outputs[op.carried :], rows, results[1 + len(node.inputs) :], strict=True
    ):
        scope.bind(y, S.reshape(ref, shape_of(y)), inner.bounds(row))
