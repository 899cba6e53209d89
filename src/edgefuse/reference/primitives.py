"""Each primitive in NumPy: the readable definition that generated kernels are tested against."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import Array
from edgefuse.graph import Node
from edgefuse.graph import primitives as P

Sizes = dict[E.Expr, int]
"""The value of each symbol."""
_UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


def extents(shape: Sequence[E.Dim], sizes: Sizes) -> tuple[int, ...]:
    return tuple([E.evaluate_size(n.expr, sizes) if isinstance(n, E.Size) else n for n in shape])


def compute(node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
    """The output of a node that has exactly one, and no sub-graph."""
    shape, dtype = extents(node.output.shape, sizes), node.output.dtype.numpy
    if 0 in shape:
        return np.zeros(shape, dtype)
    with np.errstate(all="ignore"):
        result = np.asarray(_compute(node, inputs, shape, sizes)).astype(dtype, copy=False)
    return result if result.shape == shape else np.broadcast_to(result, shape)


def _compute(node: Node, inputs: Sequence[Array], shape: tuple[int, ...], sizes: Sizes) -> Any:
    match op := node.op:
        case P.Constant():
            return op.data
        case P.Map():
            return E.evaluate(op.expr, _scope(node, inputs, node.output.shape, sizes))
        case P.Reshape():
            return inputs[0].reshape(shape)
        case P.Transpose():
            return inputs[0].transpose(op.perm)
        case P.Broadcast():
            return inputs[0]
        case P.Slice():
            starts = extents(op.starts, sizes)
            x = inputs[0][tuple(map(slice, starts, [None] * len(shape), op.steps))]
            return x[tuple(map(slice, shape))]
        case P.Pad():
            return _pad(inputs[0], extents(op.before, sizes), shape, op.fill.value)
        case P.Concat():
            return np.concatenate(inputs, op.axis)
        case P.Gather():
            scope = _scope(node, inputs, node.output.shape, sizes)
            return inputs[0][tuple(E.evaluate(position, scope) for position in op.index)]
        case P.Scatter():
            return _scatter(op, inputs, _scope(node, inputs, node.inputs[1].shape, sizes))
        case P.Contract():
            return _contract(op, inputs[0], inputs[1], shape, sizes)
        case P.BlockProduct():
            return _block_product(op, *inputs)
        case P.Pool():
            start = E.identity(op.kind, node.output.dtype).value
            result = np.full(shape, start, inputs[0].dtype)
            for _, outputs, met in _windows(inputs[0], op.window, shape, sizes):
                result[outputs] = _UFUNCS[op.kind](result[outputs], met)
            return result
        case P.Reduce():
            start = E.identity(op.kind, node.output.dtype).value
            x = inputs[0]
            exact = np.float64 if x.dtype.kind == "f" and op.kind == "add" else x.dtype
            return _UFUNCS[op.kind].reduce(x, op.axes, exact, keepdims=True, initial=start)
        case P.Scan():
            return _UFUNCS[op.kind].accumulate(inputs[0], op.axis, inputs[0].dtype)
        case P.Sort():
            return _sort(inputs[0], op.descending)[..., : shape[-1]]
        case P.Compact():
            return np.flatnonzero(inputs[0])
        case P.Suppress():
            return _suppress(op, inputs, shape)
    raise NotImplementedError(type(op).__name__)


def _scope(node: Node, inputs: Sequence[Array], shape: E.Shape, sizes: Sizes) -> dict[E.Expr, Any]:
    """The value of everything that the expressions of `node` may name."""
    scope: dict[E.Expr, Any] = dict(sizes)
    for n, (value, data) in enumerate(zip(node.inputs, inputs, strict=True)):
        scope[P.operand(n, value.dtype)] = data
    scope.update(zip(P.axes_of(shape), np.indices(extents(shape, sizes), sparse=True), strict=True))
    return scope


def _pad(x: Array, before: Sequence[int], shape: Sequence[int], fill: Any) -> Array:
    result = np.full(shape, fill, x.dtype)
    result[tuple(slice(lead, lead + n) for lead, n in zip(before, x.shape, strict=True))] = x
    return result


def _scatter(op: P.Scatter, inputs: Sequence[Array], scope: dict[E.Expr, Any]) -> Array:
    result, updates = inputs[0].copy(), inputs[1]
    if not updates.size:
        return result
    index = tuple(np.broadcast_to(E.evaluate(x, scope), updates.shape).ravel() for x in op.index)
    if op.kind == "set":
        result[index] = updates.ravel()
    else:
        _UFUNCS[op.kind].at(result, index, updates.ravel())
    return result


def _windows(
    x: Array, window: P.Window, shape: Sequence[int], sizes: Sizes
) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...], Array]]:
    """For each tap: the outputs at which it is inside the input, and what it meets there."""
    before = extents(window.before, sizes)
    for tap in itertools.product(*map(range, window.size)):
        outputs, inputs = [slice(None)], [slice(None)]
        for axis, step in enumerate(window.stride):
            offset = tap[axis] * window.dilation[axis] - before[axis]
            first = max(-(offset // step), 0)
            stop = min((x.shape[1 + axis] - 1 - offset) // step + 1, shape[1 + axis])
            outputs.append(slice(first, stop))
            inputs.append(slice(first * step + offset, (stop - 1) * step + offset + 1, step))
        if all(part.start < part.stop for part in outputs[1:]):
            yield tap, tuple(outputs), x[tuple(inputs)]


def _contract(op: P.Contract, x: Array, w: Array, shape: tuple[int, ...], sizes: Sizes) -> Array:
    integer = x.dtype.kind != "f"
    if integer:
        # Sums of 16-bit products are exact in float64, for which NumPy has a fast matmul.
        exact = np.float64 if max(x.itemsize, w.itemsize) <= 2 else np.int64
        x, w = x.astype(exact) - op.x_zero, w.astype(exact) - op.w_zero
    groups, depth = x.shape[-2:]
    if not depth:
        return np.zeros(shape)
    total, by_tap = np.zeros(shape, x.dtype), np.moveaxis(w, (0, 1), (-3, -2))
    for tap, outputs, met in _windows(x, op.window, shape, sizes):
        weights = by_tap[tap]
        if depth == 1:
            total[outputs] += met * weights[..., 0]
        else:
            rows = np.ascontiguousarray(met.reshape(-1, groups, depth).transpose(1, 0, 2))
            sums = rows @ np.ascontiguousarray(weights).transpose(0, 2, 1)
            total[outputs] += sums.transpose(1, 0, 2).reshape(*met.shape[:-1], -1)
    return total.astype(np.int64) if integer else total


def _block_product(
    op: P.BlockProduct, x: Array, codes: Array, scales: Array, zeros: Array
) -> Array:
    blocks = x.astype(np.float32).reshape(len(x), -1, op.block)
    if op.rounds_input:
        reach = abs(blocks).max(axis=2, keepdims=True)
        blocks = np.rint(blocks * np.where(reach > P.LEAST_REACH, 127 / reach, 0)) * (reach / 127)
    places = np.arange(0, 8, op.bits, dtype=np.uint8)
    unpacked = ((codes[..., None] >> places) & ((1 << op.bits) - 1)).reshape(*scales.shape, -1)
    weights = (unpacked - zeros[..., None].astype(np.float32)) * scales[..., None]
    product: Array = blocks.reshape(x.shape) @ weights.reshape(len(codes), -1).T
    return product


def _sort(x: Array, descending: bool) -> Array:
    if not descending:
        return np.argsort(x, axis=-1, kind="stable")
    order: Array = x.shape[-1] - 1 - np.argsort(x[..., ::-1], axis=-1, kind="stable")
    return order[..., ::-1]


def _suppress(op: P.Suppress, inputs: Sequence[Array], shape: tuple[int, ...]) -> Array:
    boxes, scores, most, most_overlap = inputs
    too_much = np.greater_equal if op.inclusive else np.greater
    result = np.full(shape, -1)
    for image, label in np.ndindex(*shape[:2]):
        low, high, own = boxes[image, :, :2], boxes[image, :, 2:], scores[image, label]
        areas, left = np.prod(high - low, axis=1), np.flatnonzero(~np.isnan(own))
        left = left[_sort(own[left], descending=True)]
        for slot in range(min(int(most), shape[2])):
            if not left.size:
                break
            best, left = left[0], left[1:]
            result[image, label, slot] = best
            sides = np.minimum(high[best], high[left]) - np.maximum(low[best], low[left])
            shared = np.prod(np.where(sides > 0, sides, 0), axis=1)
            union = areas[best] + areas[left] - shared
            left = left[~too_much(np.where(union > 0, shared / union, 0), most_overlap)]
    return result
