"""Between tensors and Python: shapes as data, and data as shapes or options."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from edgefuse import expr as E
from edgefuse import limits
from edgefuse.dtypes import BOOL, I64, INDEX, Array, DType, signed
from edgefuse.errors import ModelError, NeedsDataError
from edgefuse.expr import Dim, Expr, Size, Symbols
from edgefuse.expr.size import LARGEST_SYMBOL
from edgefuse.graph import (
    NotInLoopError,
    Value,
    add_node,
    ancestors,
    constant,
    current_trace,
)
from edgefuse.graph import primitives as P
from edgefuse.graph.elements import INLINABLE, element
from edgefuse.operators.elementwise import bitcast, cast, generate
from edgefuse.reference import fold, run_node

_DEEPEST_SHAPE_ARITHMETIC = 100
_MOST_SHAPE_STEPS = 4 * limits.MAX_SHAPE_ELEMENTS
_MOST_SYMBOLIC_ELEMENTS = 64


def from_sizes(sizes: Sequence[Dim], dtype: DType = I64) -> Value:
    """A vector of sizes, such as a tensor's shape."""
    if not any(isinstance(size, Size) for size in sizes):
        return constant(np.array(sizes, np.int64).astype(dtype.numpy))

    def pick(position: Expr) -> Expr:
        result = E.as_expr(sizes[-1])
        for n in reversed(range(len(sizes) - 1)):
            result = E.select(position <= n, E.as_expr(sizes[n]), result)
        return result.cast(dtype)

    return generate([len(sizes)], pick)


def sizes_of(x: Value) -> list[Dim]:
    """The elements of an integer or bool tensor, flat. They stay symbolic where they can.

    Elements that depend on input data are read between two stages of the run.
    """
    if x.dtype.is_float:
        raise ModelError(f"sizes and axes must be integers, not {x.dtype}")
    _check_small(x)
    if x.is_constant:
        return [int(n) for n in fold(x).ravel()]
    symbols = current_trace().symbols
    parts = _symbolic_elements(x)
    if parts is not None:
        known: dict[Expr, Dim] = {}
        return [_as_size(part, symbols, known) for part in parts]
    return _read(cast(x, I64))


def read_extent(count: Value, most: Dim) -> Dim:
    """An integer scalar that is known to lie from 0 to `most`, as an extent."""
    return sizes_of(count)[0]


def data_of(x: Value) -> Array:
    """The data of a small tensor. The graph is then valid only while `x` has this data."""
    if x.is_constant:
        return fold(x)
    bits = bitcast(x, signed(x.dtype.itemsize)) if x.dtype.is_float else x
    numbers = np.array([int(n) for n in sizes_of(bits)], np.int64).astype(bits.dtype.numpy)
    return numbers.view(x.dtype.numpy).reshape([int(size) for size in x.shape])


def is_known(x: Value) -> bool:
    """Whether `sizes_of` and `data_of` need no input data for `x`."""
    return x.is_constant or _symbolic_elements(x) is not None


def host(
    name: str,
    function: Callable[..., Sequence[Array]],
    inputs: Sequence[Value],
    outputs: Sequence[tuple[Sequence[Dim | None], DType]],
) -> tuple[Value, ...]:
    """Runs a NumPy function between two stages. An extent of None depends on the data."""
    trace = current_trace()
    if trace.loop_depth:
        raise NotInLoopError
    if all(x.is_constant for x in inputs):
        return tuple(constant(data) for data in function(*map(fold, inputs)))
    prefix = _next_key()
    keys = tuple(
        tuple(f"{prefix}.{n}.{axis}" if size is None else None for axis, size in enumerate(shape))
        for n, (shape, _) in enumerate(outputs)
    )
    found = function(*map(example, inputs)) if any(map(any, keys)) else None

    def extent(n: int, axis: int) -> Dim:
        key, size = keys[n][axis], outputs[n][0][axis]
        if size is not None:
            return size
        assert key is not None and found is not None
        return trace.symbols.observe(key, trace.seen.get(key, found[n].shape[axis]))

    specs = [
        ([extent(n, axis) for axis in range(len(shape))], dtype)
        for n, (shape, dtype) in enumerate(outputs)
    ]
    node = add_node(P.Host(name, function, keys), inputs, specs)
    if found is not None and trace.examples is not None:
        trace.effects.append(node)
        for value, data in zip(node.outputs, found, strict=True):
            trace.examples[value] = np.resize(data, E.hints(value.shape))
    return node.outputs


def example(x: Value) -> Array:
    """The data of `x` for the inputs being traced with. No guard records it."""
    trace = current_trace()
    if trace.examples is None:
        raise NeedsDataError
    known = trace.examples
    for node in ancestors([x], stop=known):
        results = run_node(node, [known[value] for value in node.inputs], trace.symbols.values)
        known.update(zip(node.outputs, results, strict=True))
    return known[x]


def _check_small(x: Value) -> None:
    if E.hint(x.size) > limits.MAX_SHAPE_ELEMENTS:
        raise ModelError(
            f"a tensor of shape {x.shape} is used as sizes or options; the limit is "
            f"{limits.MAX_SHAPE_ELEMENTS:,} elements"
        )


def _next_key() -> str:
    trace = current_trace()
    trace.readings += 1
    return f"read{trace.readings}"


def _read(x: Value) -> list[Dim]:
    trace = current_trace()
    if trace.loop_depth:
        raise NotInLoopError
    prefix = _next_key()
    keys = tuple(f"{prefix}.{n}" for n in range(int(x.size)))
    # A device may round differently from NumPy, and its answer is the one that the run will get.
    if all(key in trace.seen for key in keys):
        numbers = [trace.seen[key] for key in keys]
    else:
        numbers = example(x).ravel().tolist()
    trace.effects.append(add_node(P.Bind(keys), [x], []))
    return [trace.symbols.observe(key, n) for key, n in zip(keys, numbers, strict=True)]


class _DependsOnDataError(Exception):
    pass


def _symbolic_elements(x: Value) -> list[Expr] | None:
    """Each element as an expression of symbols, or None if one needs input data."""
    memo: dict[tuple[Value, P.Index], Expr] = {}
    depth, unrolled = 0, list(x.shape)

    def load(value: Value, index: P.Index, valid: Expr) -> Expr:
        nonlocal depth
        if (value, index) not in memo:
            depth += 1
            memo[value, index] = compute(value, index, valid)
            depth -= 1
        return memo[value, index]

    def compute(value: Value, index: P.Index, valid: Expr) -> Expr:
        if value.is_constant and valid is E.TRUE and all(n.is_const for n in index):
            return E.const(fold(value)[tuple(n.value for n in index)].item(), value.dtype)
        if value.node is None or depth > _DEEPEST_SHAPE_ARITHMETIC or len(memo) > _MOST_SHAPE_STEPS:
            raise _DependsOnDataError
        op = value.node.op
        if isinstance(op, INLINABLE):
            return element(value.node, index, valid, load)
        if isinstance(op, P.Reduce) and E.hint(value.inputs[0].size) <= _MOST_SYMBOLIC_ELEMENTS:
            (source,) = value.inputs
            unrolled.extend(source.shape[axis] for axis in op.axes)
            ranges = [
                map(E.const, range(size)) if axis in op.axes else [index[axis]]
                for axis, size in enumerate(E.hints(source.shape))
            ]
            terms = [load(source, place, valid) for place in itertools.product(*ranges)]
            return reduce(partial(E.binary, op.kind), terms, E.identity(op.kind, value.dtype))
        raise _DependsOnDataError

    if E.hint(x.size) > limits.MAX_SHAPE_ELEMENTS:
        return None
    try:
        places = np.ndindex(*E.hints(x.shape))
        parts = [load(x, tuple(map(E.const, place)), E.TRUE) for place in places]
    except _DependsOnDataError:
        return None
    for size in unrolled:  # The parts hold only while these extents stay as they are.
        int(size)
    return parts


def _as_size(x: Expr, symbols: Symbols, known: dict[Expr, Dim]) -> Dim:
    """An expression of integer data as index arithmetic, which the simplifier understands."""
    if x not in known:
        size = _translated(x, symbols, lambda arg: _as_size(arg, symbols, known))
        if size is None or not I64.lowest <= E.hint(size) <= I64.highest:
            size = Size(x.cast(INDEX), symbols)
            in_range = 2 <= size <= LARGEST_SYMBOL
            size = symbols.size(E.clamp(size.expr, 2, LARGEST_SYMBOL)) if in_range else int(size)
        known[x] = size
    return known[x]


def _translated(x: Expr, symbols: Symbols, as_size: Callable[[Expr], Dim]) -> Dim | None:
    if x.is_const:
        return int(x.value)
    if x.dtype is INDEX and x.op not in ("select", "cast"):
        return symbols.size(x)
    if x.dtype is BOOL:
        return int(symbols.decide(x))
    if x.op == "select":
        return as_size(x.args[1 if symbols.decide(x.args[0]) else 2])
    if x.dtype.bits < 32 or any(arg.dtype.is_float for arg in x.args):
        return None
    if x.op == "cast":
        return as_size(x.args[0])
    if x.op in ("add", "sub", "mul", "min", "max"):
        return symbols.size(E.binary(x.op, *E.exprs(map(as_size, x.args))))
    if x.op in ("div", "rem"):
        a, b = map(as_size, x.args)
        if a >= 0 and b > 0:
            return a // b if x.op == "div" else a % b
    return None
