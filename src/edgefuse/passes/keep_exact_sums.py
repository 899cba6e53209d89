"""Marks the float contractions whose exact results decide something, so that they stay exact.

A direct sum is exact in two cases. Simple weights, such as a box filter's, count a mask's pixels
without error. And any weights give exactly zero where the input is zero. Winograd's method and a
scale folded into the weights both lose this. Their error is small, but a step or a steep function
makes it large. An inpainting model computes, where `count` is 0 in a hole and 3e-5 by Winograd:

    576 / (count + 1e-8) * clip(count, 0, 1)

The pass walks back from each such function. A bias, an exponential or trained weights on the way
usually show that nothing exact can arrive, so the layers of ordinary networks are not marked.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import IntEnum

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import Array
from edgefuse.expr import Expr
from edgefuse.graph import Graph, Node, Value, add_node, ancestors, rewrite
from edgefuse.graph import primitives as P
from edgefuse.graph.elements import INLINABLE
from edgefuse.reference import fold

_NEAR_ZERO = 2e-3
"""Up to here a constant is an epsilon, and beyond it a bias or a threshold."""
_SIMPLE_BITS = 8
_LARGEST_MATRIX = 1 << 16
"""Elements. A larger matrix is taken to be trained, and is not read."""


class _Need(IntEnum):
    """How much depends on a value being exact. Each need includes those before it."""

    NONE = 0
    COUNTS = 1
    """It meets a step away from zero, which only the sums of simple weights land on."""
    STEEP_AT_ZERO = 2
    STEP_AT_ZERO = 3


_NEEDS = {
    **dict.fromkeys(("trunc", "rint", "round", "rem"), _Need.COUNTS),
    **dict.fromkeys(("log", "sqrt"), _Need.STEEP_AT_ZERO),
    **dict.fromkeys(("floor", "ceil", "atan2"), _Need.STEP_AT_ZERO),
}
_NEVER_EXACT = frozenset({"exp", "sigmoid", "cos", "cosh", "acos"})
_COMPARISONS = frozenset({"lt", "le", "eq"})


def keep_exact_sums(graph: Graph) -> Graph:
    # What follows an output that is handed on is out of sight.
    needs = defaultdict(lambda: _Need.NONE, dict.fromkeys(graph.handed_on, _Need.STEP_AT_ZERO))
    exact: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.output.is_constant:
            continue
        need = needs[node.output]
        if isinstance(node.op, P.BlockProduct) and need <= _Need.COUNTS:
            continue
        if isinstance(node.op, P.Contract) and node.output.dtype.is_float:
            has_zeros = need > _Need.COUNTS
            if need and ((has_zeros and node.op.window.size) or _has_simple_weights(node)):
                exact.add(node)
            elif not has_zeros:
                continue
        for x, own in _input_needs(node, need):
            if x.dtype.is_float:
                needs[x] = max(needs[x], own)

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if node not in exact:
            return None
        assert isinstance(node.op, P.Contract)
        op, y = replace(node.op, is_exact=True), node.output
        return add_node(op, inputs, [(y.shape, y.dtype)], node.origin).outputs

    return rewrite(graph, rule) if exact else graph


def _has_simple_weights(node: Node) -> bool:
    """Whether they have one magnitude, or are small integers times a power of two."""
    assert isinstance(node.op, P.Contract)
    w = node.inputs[1]
    if not w.is_constant:
        return False
    if not node.op.window.size and E.hint(w.size) > _LARGEST_MATRIX:
        return False
    if any(source.output.dtype.bits <= 8 for source in ancestors([w])):
        return False  # Quantized weights are trained ones.
    data = fold(w)
    return _are_simple(data.flat[:256]) and _are_simple(data)


def _are_simple(weights: Array) -> bool:
    sizes = abs(weights[weights != 0])
    if not sizes.size or sizes.min() == sizes.max():
        return True
    steps = np.ldexp(sizes, _SIMPLE_BITS - np.frexp(sizes.max())[1])
    return np.array_equal(steps, np.floor(steps))


def _input_needs(node: Node, need: _Need) -> Iterator[tuple[Value, _Need]]:
    op = node.op
    if isinstance(op, P.Map):
        needs = _part_needs(node, op.expr, need)
        for n, x in enumerate(node.inputs):
            yield x, needs.get(P.operand(n, x.dtype), _Need.NONE)
        return
    if isinstance(op, P.Loop):
        need = _Need.STEP_AT_ZERO
    elif isinstance(op, P.Reduce) and op.kind == "add" and need is _Need.STEEP_AT_ZERO:
        need = _Need.COUNTS  # A norm divides by such a sum, which is seldom all zeros.
    elif not node.output.dtype.is_float and not isinstance(op, INLINABLE):
        need = _Need.COUNTS  # A sort, for one, breaks ties by position.
    for x in node.inputs:
        yield x, need


def _part_needs(node: Node, root: Expr, need: _Need) -> dict[Expr, _Need]:
    constants = {P.operand(n, x.dtype): x for n, x in enumerate(node.inputs) if x.is_constant}

    def is_near_zero(x: Expr) -> bool | None:
        """None unless `x` is a constant."""
        while x.op == "cast":
            x = x.args[0]
        if x in constants:
            return bool(abs(fold(constants[x]).astype(np.float64)).max(initial=0) <= _NEAR_ZERO)
        return abs(x.value) <= _NEAR_ZERO if x.is_const else None

    def of_arguments(x: Expr, need: _Need) -> Sequence[_Need | None]:
        """None for an argument whose own steps do not count."""
        if x.op in _COMPARISONS and x.args[0] is not x.args[1]:
            return [_Need.STEP_AT_ZERO if any(map(is_near_zero, x.args)) else _Need.COUNTS] * 2
        if x.op == "select":
            return None if _is_kink(x) else _Need.NONE, need, need
        if x.op == "div":
            return need, max(need, _Need.STEEP_AT_ZERO)
        if x.op == "pow":
            return max(need, _Need.STEEP_AT_ZERO), _Need.NONE
        if x.op in ("cast", "bitcast") and not x.dtype.is_float:
            need = _Need.COUNTS
        elif x.op in _NEVER_EXACT or not x.dtype.is_float:
            need = _Need.NONE
        elif x.op in ("add", "sub") and need > _Need.COUNTS and False in map(is_near_zero, x.args):
            need = _Need.COUNTS
        return [max(need, _NEEDS.get(x.op, _Need.NONE))] * len(x.args)

    needs = {root: need}
    for x in reversed(list(E.postorder([root]))):
        if x in needs:
            for arg, own in zip(x.args, of_arguments(x, needs[x]), strict=True):
                if own is not None:
                    needs[arg] = max(needs.get(arg, own), own)
    return needs


def _is_kink(choice: Expr) -> bool:
    """Whether both sides follow the value that is tested, as in a leaky ReLU or an ELU."""
    test, *sides = choice.args
    tested = {x for x in test.args if not x.is_const}
    return test.op in _COMPARISONS and all(tested <= set(E.postorder([x])) for x in sides)
