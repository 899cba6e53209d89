"""Keeps the 2-bit and 4-bit weights of an integer matrix product packed.

A `Contract` holds a byte for each weight. A `BlockProduct` whose scales are all one does not, and
its float32 sum is exact while that cannot pass 2**24:

    contract(x, w, x_zero)  ->  int32(block_product(x, packed(w))) - x_zero * sum(w)
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32, I8, I32, U8
from edgefuse.graph import Graph, Node, Value, ancestors, apply, constant, model_node, rewrite
from edgefuse.graph import primitives as P
from edgefuse.reference import fold

_FEWEST_WEIGHTS = 1 << 14
"""A smaller layer would lose more to padding than packing saves."""
_EXACT = 1 << 24


def pack_weights(graph: Graph) -> Graph:
    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if not (bits := _narrow_bits(node)):
            return None
        assert isinstance(node.op, P.Contract)
        with model_node(node.origin[-1] if node.origin else "", "product"):
            y = _packed(node.op, inputs[0], inputs[1], bits)
        return None if y is None else [y]

    return rewrite(graph, rule) if any(map(_narrow_bits, graph.nodes)) else graph


def _narrow_bits(node: Node) -> int:
    """The bits that the weights have in the file, if this is such a product; else 0."""
    if not isinstance(node.op, P.Contract) or node.op.window.size or node.output.dtype is not I32:
        return 0
    x, w = node.inputs
    if x.is_constant or x.dtype.bits != 8 or not w.is_constant or w.shape[0] != 1:
        return 0
    if E.hint(w.size) < _FEWEST_WEIGHTS:
        return 0
    types = {source.output.dtype for source in ancestors([w])}
    return max((dtype.bits for dtype in types if dtype.is_integer and dtype.is_narrow), default=0)


def _packed(op: P.Contract, x: Value, w: Value, bits: int) -> Value | None:
    steps = fold(w)[0].astype(np.int16) - op.w_zero
    lowest = min(int(steps.min()), 0)
    fits = max(int(steps.max()), 0) - lowest < 1 << bits
    if not fits or 128 * int(abs(steps).sum(axis=1).max()) > _EXACT:
        return None
    codes = ops.cast(ops.cast(ops.squeeze(w, [0]), I8) - (op.w_zero + lowest), U8)
    ones, zeros = ops.full((), 1, F32), ops.full((), -lowest, U8)
    weights = ops.BlockWeights.of(codes, ones, zeros, bits=bits)
    x_zero = op.x_zero
    if x.dtype is U8:
        x, x_zero = apply(lambda a: E.bitcast(a ^ 128, I8), x), x_zero - 128
    total = ops.cast(ops.block_matmul(x, weights), I32)
    return total - constant(x_zero * steps.sum(axis=1), I32) if x_zero else total
