"""The tensors of a graph, as the TOSA tensors and expressions that they have become."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import I32, INDEX, DType
from edgefuse.exporters.tosa import steps as S
from edgefuse.exporters.tosa.elements import Elements
from edgefuse.exporters.tosa.steps import Ref, Shape
from edgefuse.exporters.tosa.storage import offset_of, stored_type, tightened
from edgefuse.expr import Expr
from edgefuse.graph import Node, Value
from edgefuse.graph import primitives as P
from edgefuse.reference import fold

Bounds = tuple[Any, Any]


def shape_of(value: Value) -> Shape:
    return E.hints(value.shape)


class Scope:
    """Each tensor is an expression, so that a pattern can span several nodes."""

    def __init__(self, sizes: Mapping[Expr, int]) -> None:
        """`sizes` are those that were read from data. Their reading is refused in the end."""
        self.elements, self.sizes = Elements(), sizes
        self._expressions: dict[Value, Expr] = {}

    def __getitem__(self, value: Value) -> Expr:
        if value not in self._expressions:
            self._expressions[value] = self.elements.constant(fold(value))
        return self._expressions[value]

    def __setitem__(self, value: Value, x: Expr) -> None:
        self.elements.tensor(x)  # Now, so that what TOSA lacks is blamed on the right node.
        self._expressions[value] = x
        if value.dtype.is_integer and value.dtype.bits <= 16 and x.args:
            # Otherwise its readers would look through the cast, and work on INT32 tensors.
            stored = self.elements.held(_less_offset(x), stored_type(x))
            self.bind(value, stored, (x.lo, x.hi))

    def bind(self, value: Value, ref: Ref, bounds: Bounds | None = None) -> None:
        """Makes `ref` the stored form of `value`."""
        self._expressions[value] = self.loaded(ref, value.dtype, bounds)

    def loaded(self, ref: Ref, dtype: DType, bounds: Bounds | None = None) -> Expr:
        offset = offset_of(dtype)
        if not offset:
            return self.elements.leaf(ref, dtype, bounds)
        low, high = bounds or (dtype.lowest, dtype.highest)
        return (self.elements.leaf(ref, I32, (low - offset, high - offset)) + offset).cast(dtype)

    def stored(self, value: Value, type: str | None = None) -> Ref:
        """The whole tensor, less its type's offset."""
        x = self[value]
        return S.broadcast(
            self.elements.held(_less_offset(x), type or stored_type(x)), shape_of(value)
        )

    def whole(self, x: Expr, type: str, like: Value) -> Ref:
        return S.broadcast(self.elements.held(x, type), shape_of(like))

    def bounds(self, *values: Value) -> Bounds:
        return min(self[x].lo for x in values), max(self[x].hi for x in values)

    def substituted(self, x: Expr, node: Node, first: int, over: Value) -> Expr:
        """An expression of `node`: of its operands from `first` on, and the axes of `over`."""
        used, known = set(E.variables(x)), {}
        for n, value in enumerate(node.inputs[first:], first):
            if (operand := P.operand(n, value.dtype)) in used:
                known[operand] = self[value]
        for n, axis in enumerate(P.axes_of(over.shape)):
            if axis in used:
                line = np.arange(shape_of(over)[n]).reshape(-1, *[1] * (over.ndim - 1 - n))
                known[axis] = self.elements.constant(line, INDEX)
        known |= {size: E.const(self.sizes[size]) for size in used - known.keys()}
        return E.transform(x, known, tightened)


def _less_offset(x: Expr) -> Expr:
    return x.cast(I32) - offset if (offset := offset_of(x.dtype)) else x
