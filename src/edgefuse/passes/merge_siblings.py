"""Makes one matrix product of several that share an input, such as attention's Q, K and V.

The results become slices of one tensor, which no epilogue can follow. So a product takes part only
if, after its bias, views alone lead to the kernels that read it. Products with block-quantized
weights gain more, as their input is rounded once: three or more are always merged. Fusion gives a
pair of them one kernel, with their epilogues.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32
from edgefuse.graph import Graph, Node, Value, add_node, ancestors, constant, rewrite
from edgefuse.graph import primitives as P

_ADD_BIAS = P.Map(P.operand(0, F32) + P.operand(1, F32))


@dataclass(frozen=True)
class _Layer:
    contract: Node
    last: Node
    """The contraction, or the addition of its bias."""

    @property
    def bias(self) -> Value:
        if self.last is self.contract:
            return constant(np.zeros(E.hints(self.contract.inputs[1].shape[:2]), np.float32))
        return self.last.inputs[1]


def merge_siblings(graph: Graph) -> Graph:
    """Expects biases as `fold_affine` leaves them."""
    families: dict[Hashable, list[_Layer]] = {}
    for node in graph.nodes:
        if layer := _layer(node, graph):
            x, w = node.inputs
            key = (x, node.op, E.exprs(node.output.shape[:-1]), w.shape[2:])
            families.setdefault(key, []).append(layer)
        elif isinstance(node.op, P.BlockProduct) and not node.output.is_constant:
            alike = (node.inputs[0], node.op, node.inputs[3].dtype)
            families.setdefault(alike, []).append(_Layer(node, node))
    family_of = {
        layer.contract: family
        for family in families.values()
        if len(family) >= (3 if isinstance(family[0].contract.op, P.BlockProduct) else 2)
        for layer in family
    }
    results: dict[Node, Value] = {}

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        family = family_of.get(node)
        if family and node is family[0].contract:
            parts = _merged(inputs[0], family)
            results.update(zip([layer.last for layer in family], parts, strict=True))
        return [results[node]] if node in results else None

    return rewrite(graph, rule) if family_of else graph


def _layer(node: Node, graph: Graph) -> _Layer | None:
    if not isinstance(node.op, P.Contract) or node.output.dtype is not F32:
        return None
    (x, w), last = node.inputs, node
    if x.is_constant or not w.is_constant or w.shape[0] != 1:
        return None
    if any(source.output.dtype is not F32 for source in ancestors([w])):
        return None  # Kernels read quantized weights as they are, and could not once joined.
    if graph.is_private(node.output):
        (reader,) = graph.readers[node.output]
        if reader.op == _ADD_BIAS and _is_bias(reader.inputs[1], w):
            last = reader
    pending = [last.output]
    while pending:
        value = pending.pop()
        if graph.returns(value):
            return None
        for reader in graph.readers[value]:
            if isinstance(reader.op, P.View):
                pending.append(reader.output)
            elif not isinstance(reader.op, P.Contract | P.Pool):
                return None
    return _Layer(node, last)


def _is_bias(value: Value, w: Value) -> bool:
    return value.is_constant and value.shape == w.shape[:2]


def _merged(x: Value, family: Sequence[_Layer]) -> list[Value]:
    first = family[0]
    origin = tuple(dict.fromkeys(name for layer in family for name in layer.last.origin))
    axis = 1 if isinstance(first.contract.op, P.Contract) else 0
    constants = zip(*(layer.contract.inputs[1:] for layer in family), strict=True)
    weights = [ops.concat(parts, axis) for parts in constants]
    spec = [((*first.last.output.shape[:-1], weights[0].shape[axis]), F32)]
    y = add_node(first.contract.op, [x, *weights], spec, origin).output
    if any(layer.last is not layer.contract for layer in family):
        bias = ops.concat([layer.bias for layer in family], 1)
        y = add_node(_ADD_BIAS, [y, bias], spec, origin).output
    return ops.split(y, [layer.last.output.shape[-1] for layer in family], -1)
