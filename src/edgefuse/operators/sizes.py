"""Between tensors and Python: shapes as data, and data as shapes or options."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence

import numpy as np

from edgefuse import expr as E
from edgefuse import limits
from edgefuse.dtypes import BOOL, I64, Array, DType, signed
from edgefuse.errors import ModelError, NeedsDataError
from edgefuse.expr import LARGEST_SYMBOL, Dim, Expr, Size
from edgefuse.graph import (
    NotInLoopError,
    Value,
    add_node,
    ancestors,
    apply,
    constant,
    current_trace,
)
from edgefuse.graph import primitives as P
from edgefuse.operators.control import check
from edgefuse.operators.elementwise import bitcast, cast, clip, generate
from edgefuse.operators.shape_arithmetic import as_size, elements_of
from edgefuse.reference import fold, run_node

_GUESS = 101
"""For a size that comes from data."""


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
    return _sizes(x, -LARGEST_SYMBOL, LARGEST_SYMBOL, lambda: x)


def bounds_of(x: Value) -> list[Dim]:
    """`sizes_of`, for the ends of slices: all numbers beyond the largest extent mean the same."""
    ends = -LARGEST_SYMBOL, LARGEST_SYMBOL
    return _sizes(x, *ends, lambda: clip(cast(x, I64), *ends))


def read_extent(count: Value, most: Dim) -> Dim:
    """An integer scalar that is known to lie from 0 to `most`, as an extent."""
    (size,) = _sizes(count, 0, min(E.as_expr(most).hi, LARGEST_SYMBOL), lambda: count)
    E.at_most(size, most)  # It keeps the guess in range.
    return size


def _sizes(x: Value, low: int, high: int, readable: Callable[[], Value]) -> list[Dim]:
    if x.dtype.is_float:
        raise ModelError(f"sizes and axes must be integers, not {x.dtype}")
    _check_small(x)
    if x.is_constant:
        return [int(n) for n in fold(x).ravel()]
    trace, parts = current_trace(), elements_of(x)
    if any(as_size(part) is None for part in parts):
        if not trace.can_read_sizes:
            raise NotInLoopError
        if len(parts) > (most := limits.MAX_READ_SIZES):
            raise ModelError(f"{len(parts):,} sizes or axes come from data; the limit is {most:,}")
        source, prefix = cast(readable(), I64), _next_key()
        keys = tuple(f"{prefix}.{n}" for n in range(len(parts)))
        # A device may round differently from NumPy, and its answer is the one that a run will get.
        numbers: Sequence[int | None] = [trace.seen.get(key) for key in keys]
        if None in numbers and trace.examples is not None:
            numbers = example(source).ravel().tolist()
        if None in numbers and x.dtype is BOOL and not prefix.endswith("_1"):
            raise NeedsDataError  # A loop that asks whether to go on would never be told to stop.
        trace.effects.append(add_node(P.Bind(keys), [source], []))
        for part, key, number in zip(parts, keys, numbers, strict=True):
            size = as_size(part)
            if size is None:
                least, most = (int(min(max(n, low), high)) for n in (part.lo, part.hi))
                trace.sizes[part] = _from_data(key, number, least, most)
            else:
                trace.symbols.extents[key] = E.as_expr(size)
    return [size for size in map(as_size, parts) if size is not None]


def _from_data(key: str, value: int | None, low: int, high: int) -> Dim:
    symbols = current_trace().symbols
    number = min(max(_GUESS, low), high) if value is None else value
    return symbols.declare(key, number, low=low, high=high, is_guess=value is None, is_data=True)


def data_of(x: Value) -> Array:
    """The data of a small tensor. The graph is then valid only while `x` has this data."""
    if x.is_constant:
        return fold(x)
    bits = bitcast(x, signed(x.dtype.itemsize)) if x.dtype.is_float else x
    numbers = np.array([int(n) for n in sizes_of(bits)], np.int64).astype(bits.dtype.numpy)
    return numbers.view(x.dtype.numpy).reshape([int(size) for size in x.shape])


def is_known(x: Value) -> bool:
    """Whether `sizes_of` and `data_of` need no input data for `x`."""
    if x.is_constant:
        return True
    is_small = isinstance(x.size, int) and x.size <= limits.MAX_SHAPE_ELEMENTS
    if is_small and x.dtype.is_float:
        x = bitcast(x, signed(x.dtype.itemsize))
    return is_small and all(as_size(part) is not None for part in elements_of(x))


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
    is_evaluated = trace.examples is not None and any(map(any, keys))
    found = function(*map(example, inputs)) if is_evaluated else None

    def extent(n: int, axis: int) -> Dim:
        key, size = keys[n][axis], outputs[n][0][axis]
        if size is not None:
            return size
        assert key is not None
        value = trace.seen.get(key, None if found is None else found[n].shape[axis])
        return _from_data(key, value, 0, LARGEST_SYMBOL)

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
    if not E.at_most(x.size, limits.MAX_SHAPE_ELEMENTS):
        raise ModelError(
            f"a tensor of shape {x.shape} is used as sizes or options; the limit is "
            f"{limits.MAX_SHAPE_ELEMENTS:,} elements"
        )


def _next_key() -> str:
    """Named after the model's node, so that two traces of a model give one reading one key."""
    trace = current_trace()
    node = f"read{zlib.crc32(repr(trace.origin).encode()):08x}"
    trace.readings[node] += 1
    return f"{node}_{trace.readings[node]}"


def steps_between(start: Value, limit: Value, step: Value) -> Dim:
    """How many of a range's integer steps reach its limit. It is negative if they lead away."""
    if is_known(step):
        (span,), (length,) = sizes_of(limit - start), sizes_of(step)
        if length == 0:
            raise ModelError("the range has step 0")
        return E.ceil_div(span, length) if length > 0 else E.ceil_div(-span, -length)
    # Divided on the device, so that one program serves steps of either sign.
    check(apply(lambda n: n.eq(0), step), "the range has step 0")
    counted = apply(lambda span, n: E.select(n.eq(0), 0, -(span // n)), start - limit, step)
    return sizes_of(counted)[0]
