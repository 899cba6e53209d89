"""Which float tensors may be beyond half's range, as far as the graph shows.

An input can have any size, as a mask of -1e9 does. So can a power, a quotient, and all that is
worked out from these, until a product with weights, a norm or a bounded function brings the values
back to an ordinary size.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from edgefuse import expr as E
from edgefuse.expr import Expr
from edgefuse.graph import Node, Value
from edgefuse.graph import primitives as P
from edgefuse.reference import fold

_LARGE = 1 << 15
"""From here on, a constant leaves a half too little room for what is added to it."""
_SMALL = 2.0**-14
"""The least half that has all its digits."""
_BOUNDED = frozenset({"sigmoid", "tanh", "erf", "sin", "cos", "atan", "atan2", "log", "log1p"})


@dataclass(frozen=True)
class _Range:
    is_large: bool = False
    """It may have any size, and passes that on."""
    is_unscaled: bool = False
    """It is out of range until the next product or quotient: a quantized layer's sum that waits
    for its scale, or a divisor with an epsilon that a half would lose."""
    is_statistic: bool = False
    """It depends on data through reductions alone."""
    is_inverse: bool = False
    """It is the reciprocal of a statistic, so a product with it is normalized."""
    is_constant: bool = False


def beyond_half(nodes: Iterable[Node]) -> set[Value]:
    """`nodes` come each after its inputs."""
    ranges: dict[Value, _Range] = {}

    def of(x: Value) -> _Range:
        if x not in ranges:
            ranges[x] = _of_constant_tensor(x) if x.is_constant else _Range(is_large=_is_wide(x))
        return ranges[x]

    for node in nodes:
        if node.output.is_constant:
            continue
        if isinstance(node.op, P.Contract | P.BlockProduct):
            found = _Range()
        elif isinstance(node.op, P.Map):
            operands = {P.operand(n, x.dtype): of(x) for n, x in enumerate(node.inputs)}
            found = _of_expression(node.op.expr, operands)
        elif isinstance(node.op, P.Reduce):
            found = _Range(is_large=of(node.inputs[0]).is_large, is_statistic=True)
        elif isinstance(node.op, P.Gather):  # The other inputs are positions.
            found = _joined([of(node.inputs[0]), *[_Range()] * (len(node.inputs) - 1)])
        else:
            found = _joined([of(x) for x in node.inputs])
        ranges.update(dict.fromkeys(node.outputs, found))
    return {x for x, own in ranges.items() if own.is_large or own.is_unscaled or own.is_statistic}


def _is_wide(x: Value | Expr) -> bool:
    return x.dtype.bits > 8


def _of_constant_tensor(x: Value) -> _Range:
    if not (x.dtype.is_float and _is_wide(x)):
        return _Range(is_constant=True)
    data = fold(x)
    largest = max(data.max(initial=0), -data.min(initial=0))
    return _Range(is_large=bool(largest >= _LARGE), is_constant=True)


def _joined(parts: Sequence[_Range]) -> _Range:
    """For a sum or a mix of `parts`."""
    moving = [part for part in parts if not part.is_constant]
    return _Range(
        is_large=any(part.is_large for part in parts),
        is_unscaled=any(part.is_unscaled for part in parts),
        is_statistic=all(part.is_statistic for part in moving),
        is_inverse=bool(moving) and all(part.is_inverse for part in moving),
        is_constant=not moving,
    )


def _of_expression(root: Expr, operands: dict[Expr, _Range]) -> _Range:
    ranges = dict(operands)
    for x in E.postorder([root], operands):
        ranges[x] = _of_operation(x, [ranges[arg] for arg in x.args])
    return ranges[root]


def _of_operation(x: Expr, args: Sequence[_Range]) -> _Range:
    if x.is_const:
        return _Range(is_large=x.dtype.is_float and abs(x.value) >= _LARGE, is_constant=True)
    if x.op in ("min", "max"):  # A bound that only clamps does not reach the result.
        args = [replace(arg, is_large=False) if arg.is_constant else arg for arg in args]
    found = _joined(args)
    if x.op in _BOUNDED or not _is_wide(x):
        return replace(found, is_large=False, is_unscaled=False)
    if x.op == "cast" and x.dtype.is_float and x.args[0].dtype.is_integer:
        return replace(found, is_unscaled=_is_wide(x.args[0]))
    if x.op in ("add", "max") and x.args[1].is_const and 0 < abs(x.args[1].value) < _SMALL:
        return replace(found, is_unscaled=True)
    if x.op in ("mul", "div"):
        found = replace(found, is_unscaled=False)
    if found.is_constant or not x.dtype.is_float:
        return found
    if x.op == "div" and not args[1].is_constant:
        is_norm = args[1].is_statistic
        return replace(found, is_large=not is_norm, is_inverse=is_norm and args[0].is_constant)
    if x.op == "pow" and args[0].is_statistic and x.args[1].hi < 0:
        return replace(found, is_large=False, is_inverse=True)
    if x.op == "mul" and (_is_scaled_by(*args) or _is_scaled_by(*reversed(args))):
        return replace(found, is_large=False)
    if x.op in ("exp", "pow") or (x.op == "mul" and x.args[0] is x.args[1]):
        return replace(found, is_large=True)
    return found


def _is_scaled_by(x: _Range, factor: _Range) -> bool:
    """Whether the product ends a norm, or a layer whose input was quantized by its own range."""
    is_sum = x.is_unscaled and not x.is_large
    return factor.is_inverse or (is_sum and factor.is_statistic and not factor.is_constant)
