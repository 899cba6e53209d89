"""What each scalar operation means, in NumPy. Generated code must agree with this."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from edgefuse.dtypes import DType, unsigned
from edgefuse.expr.node import Expr, postorder


def _divide(a: Any, b: Any) -> Any:
    if a.dtype.kind == "f":
        return a / b
    return np.where(b == 0, 0, (a - np.fmod(a, b)) // b)


def _round_away(x: Any) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _shift_count(a: Any, count: Any) -> Any:
    return count & (8 * a.dtype.itemsize - 1)


def _leading_zeros(x: Any) -> Any:
    bits = np.asarray(x).view(unsigned(x.dtype.itemsize).numpy)
    return sum((bits >> n) == 0 for n in range(8 * x.dtype.itemsize))


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x.astype(np.float64)))


def _rescale(x: Any, multiplier: Any, shift: Any, double: bool) -> Any:
    x, shift = x.astype(np.int64), shift.astype(np.int64)
    half = np.int64(1) << (shift - 1)
    if double:
        half = half + np.where(shift > 31, np.where(x < 0, -(1 << 30), 1 << 30), 0)
    return (x * multiplier + half) >> shift


def _cast(x: Any, dtype: DType) -> Any:
    if x.dtype.kind not in "biuf":  # The small types convert to one another only by way of these.
        x = x.astype(np.int8 if "int" in x.dtype.name else np.float32)
    if x.dtype.kind == "f" and dtype.is_integer and dtype.bits < 32:
        x = x.astype(np.int32)
    return x.astype(dtype.numpy)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "abs")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "rint", "add")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "pow": np.power,
    "neg": np.negative,
    "not": np.invert,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": lambda a, n: a << _shift_count(a, n),
    "shr": lambda a, n: a >> _shift_count(a, n),
    "clz": _leading_zeros,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "select": np.where,
    "round": _round_away,
    "erf": np.frompyfunc(math.erf, 1, 1),
    "sigmoid": _sigmoid,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "product": lambda *factors: math.prod(factors),
}


def apply_numpy(op: str, dtype: DType, attr: Any, args: Sequence[Any]) -> Any:
    """One operation on arrays or NumPy scalars."""
    with np.errstate(all="ignore"):
        if op == "cast":
            return _cast(args[0], dtype)
        if op == "bitcast":
            return np.asarray(args[0]).view(dtype.numpy)
        if op == "sum":
            result = sum((k * x for k, x in zip(attr[0], args, strict=True)), attr[1])
        elif op == "rescale":
            result = _rescale(args[0], args[1], args[2], attr)
        else:
            result = _FUNCTIONS[op](*args)
        return np.asarray(result).astype(dtype.numpy, copy=False)


def evaluate(root: Expr, values: Mapping[Expr, Any]) -> Any:
    """`root` as an array, given an array or number for each of its variables."""
    nodes = list(postorder([root]))
    readers = Counter(arg for node in nodes for arg in node.args)
    results: dict[Expr, Any] = {}
    for node in nodes:
        if node.args:
            args = [results[arg] for arg in node.args]
            results[node] = apply_numpy(node.op, node.dtype, node.attr, args)
            for arg in node.args:
                readers[arg] -= 1
                if not readers[arg]:
                    del results[arg]
        else:
            leaf = node.value if node.is_const else values[node]
            results[node] = np.asarray(leaf, node.dtype.numpy)
    return results[root]


def evaluate_size(x: Expr | int, values: dict[Expr, int]) -> int:
    """An extent or guard as a Python integer. `values` also remembers every part computed."""
    if isinstance(x, int):
        return x
    known = values.get(x)
    if known is not None:
        return known
    if x.op == "const":
        return int(x.attr)
    if x.op in _SIZE_FUNCTIONS and x.args[0].dtype.kind in ("index", "bool"):
        result = _SIZE_FUNCTIONS[x.op](*[evaluate_size(arg, values) for arg in x.args])
    elif x.op == "sum":
        pairs = zip(x.args, x.attr[0], strict=True)
        result = x.attr[1] + sum([k * evaluate_size(arg, values) for arg, k in pairs])
    else:
        result = evaluate(x, values)
    values[x] = int(result)
    return values[x]


_SIZE_FUNCTIONS: dict[str, Callable[..., int]] = {
    "product": lambda *factors: math.prod(factors),
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "lt": lambda a, b: a < b,
    "eq": lambda a, b: a == b,
    "not": lambda a: not a,
}
