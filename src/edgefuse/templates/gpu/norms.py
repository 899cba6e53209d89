"""Folds a layer norm or an RMS norm into the product after it, where there are tensor cores.

Before, the norm is a kernel of its own, which on a small tensor takes as long as the product:

    z[row, k] = (x[row, k] - mean[row]) * factor[row] * gain[k] + shift[k]
    y[row, column] = sum(z[row, k] * w[column, k])

After, the product takes `x` as it is. The constants go into the weights, and the row's numbers
follow from two more sums, of `x` and of its squares:

    total = sum(x[row, k] * (gain * w)[column, k])
    y[row, column] = (total - mean[row] * sum(gain * w)[column]) * factor[row] + (shift @ w)[column]

A variance from those sums loses digits where the mean is large, though fewer than storing `x` as a
half has. So this is only for `precision="fp16"`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import F32, Array
from edgefuse.expr import Expr
from edgefuse.fusion import Group
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.graph.elements import element
from edgefuse.reference import fold
from edgefuse.templates.constants import is_expanded

_X, _SUM, _SQUARES = (E.var(name, F32) for name in ("x", "sum", "squares"))


@dataclass(frozen=True)
class Norm:
    x: Value
    mean: Expr
    factor: Expr
    """Both are in terms of the row's sums."""
    gain: Array
    shift: Array

    def numbers(self, total: Expr, squares: Expr) -> tuple[Expr, Expr]:
        """A row's mean and factor, from the sums of its elements and of their squares."""
        mean = E.transform(self.mean, {_SUM: total})
        spread = E.maximum(E.fma(mean, mean * len(self.gain) - 2 * total, squares), 0)
        return mean, E.transform(self.factor, {_SUM: total, _SQUARES: spread})


def as_norm(group: Group, result: Value) -> Norm | None:
    """What these reductions do to the last axis of a tensor, if that is a norm."""
    domain, anchors = group.domain, group.anchors
    kinds = {(node.op, node.output.dtype) for node in anchors}
    if kinds != {(P.Reduce("add", (len(domain) - 1,)), F32)} or len(anchors) > 2:
        return None
    x = anchors[0].inputs[0]
    if len(anchors) == 1 and isinstance(x.op, P.Map) and x.inputs:
        x = x.inputs[0]  # It adds up the squares at once.
    if not isinstance(length := domain[-1], int) or not x.shape == result.shape == domain:
        return None
    leaves = {x: _X, anchors[0].output: _SUM, anchors[-1].output: _SQUARES}
    point, constants = P.axes_of(domain), dict[Expr, Array]()

    def load(value: Value, index: P.Index, valid: Expr) -> Expr:
        if value in leaves and index == P.broadcast_index(point, value.shape):
            return leaves[value]
        if value.is_constant and value.dtype is F32 and not is_expanded(value):
            if value.size == 1:
                return E.const(fold(value).item(), F32)
            if value.size == length and index[-1] is point[-1]:
                name = E.var(f"constant{len(constants)}", F32)
                constants[name] = fold(value).ravel()
                return name
        elif value.node in group.nodes and isinstance(value.op, P.Map | P.Broadcast):
            return element(value.node, index, valid, load)
        return E.var("other", value.dtype)

    squared = load(anchors[-1].inputs[0], point, E.TRUE)
    if squared.op != "mul" or (centred := squared.args[0]) is not squared.args[1]:
        return None
    mean = centred.args[1] if centred.op == "sub" and centred.args[0] is _X else E.const(0, F32)
    if (centred is not _X and mean.is_const) or not set(E.variables(mean)) <= {_SUM}:
        return None
    plain = Norm(x, mean, E.const(1, F32), np.ones(length), np.zeros(length))
    return _scaled(load(result, point, E.TRUE), centred, plain, constants)


def _scaled(y: Expr, centred: Expr, plain: Norm, constants: dict[Expr, Array]) -> Norm | None:
    """The norm that gives `y`, where the `plain` one gives `centred`."""
    if y is centred:
        return plain
    if y.op not in ("add", "mul", "div"):
        return None
    inner, other = y.args if _X in E.variables(y.args[0]) or y.op == "div" else y.args[::-1]
    if (norm := _scaled(inner, centred, plain, constants)) is None:
        return None
    if (names := set(E.variables(other))) <= constants.keys():
        numbers = E.evaluate(other, constants)
        if y.op == "add":
            return replace(norm, shift=norm.shift + numbers)
        if y.op == "mul":
            return replace(norm, gain=norm.gain * numbers, shift=norm.shift * numbers)
    elif names <= {_SUM, _SQUARES} and y.op != "add" and not norm.shift.any():
        return replace(norm, factor=E.binary(y.op, norm.factor, other))
    return None
