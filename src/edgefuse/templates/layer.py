"""A convolution, matrix product or pooling, with what the templates of every family ask of it.

The input is `(batch, *spatial, groups, channels)`, the weights are `(groups, columns, *window,
channels)`, and the output is `(batch, *spatial, groups, columns)`. A matrix product has no spatial
axes. A pooling has no weights, and one axis of channels in place of the last two.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import F32, Array
from edgefuse.expr import Dim, Expr
from edgefuse.fusion import Group
from edgefuse.graph import Node, Value
from edgefuse.graph import primitives as P
from edgefuse.graph.elements import by_channel
from edgefuse.reference import fold
from edgefuse.templates.constants import fits_half, is_expanded, is_widened
from edgefuse.templates.context import KernelContext

Sink = Callable[[P.Index, Expr], None]
"""Takes a point of a layer's output, and the sum there."""


class Layer:
    def __init__(self, group: Group) -> None:
        node = group.anchors[0]
        assert isinstance(node.op, P.Contract | P.Pool)
        self.group, self.op, self.window = group, node.op, node.op.window
        self.x, self.y, self.dtype = node.inputs[0], node.output, node.output.dtype
        self.w = node.inputs[-1]
        self.rank = len(self.window.size)
        self.is_pool = isinstance(node.op, P.Pool)
        self.kind = node.op.kind if isinstance(node.op, P.Pool) else "add"
        """How the terms under the window are combined."""
        self.x_zero = node.op.x_zero if isinstance(node.op, P.Contract) else 0
        self.w_zero = node.op.w_zero if isinstance(node.op, P.Contract) else 0

    @property
    def is_channelwise(self) -> bool:
        """Whether each channel of the output comes from the same channel of the input alone."""
        return self.is_pool or E.exprs((self.x.shape[-1], self.y.shape[-1])) == (E.ONE, E.ONE)

    @property
    def is_depthwise(self) -> bool:
        """Whether it is channelwise, with several channels for a vector to lie along."""
        return self.is_pool or (self.is_channelwise and E.hint(self.x.shape[-2]) > 1)

    @property
    def is_pointwise(self) -> bool:
        """Whether each output reads one pixel, which is never padding."""
        window = self.window
        after = [
            window.after(n, self.x.shape[1 + n], self.y.shape[1 + n]) for n in range(self.rank)
        ]
        return (
            set(window.size) <= {1}
            and set(E.exprs(window.before)) <= {E.ZERO}
            and all((size <= 0) is E.TRUE for size in E.exprs(after))
        )

    @property
    def keeps_pixels(self) -> bool:
        """Whether each output reads just the pixel in its own place: no stride, and no padding."""
        return self.window.is_identity and E.exprs(self.x.shape[:-2]) == E.exprs(self.y.shape[:-2])

    @property
    def is_tiny(self) -> bool:
        """Whether the sums are too few to pay for a copy of an operand into panels."""
        terms = self.y.size * self.depth
        return isinstance(terms, int) and terms <= 1024

    @property
    def rows(self) -> Dim:
        """Positions of the output, which are the rows of the layer as a matrix product."""
        return E.volume(self.y.shape[: 1 + self.rank])

    @property
    def taps(self) -> int:
        return math.prod(self.window.size)

    @property
    def inputs(self) -> Dim:
        """Channels of the input, over all groups."""
        return E.volume(self.x.shape[1 + self.rank :])

    @property
    def outputs(self) -> Dim:
        return E.volume(self.y.shape[1 + self.rank :])

    @property
    def depth(self) -> Dim:
        """Terms in each sum."""
        return self.taps * (1 if self.is_pool else self.x.shape[-1])

    def may_use_halves(self, context: KernelContext) -> bool:
        """Whether its operands may be rounded to float16, multiplied so, and added so in short
        runs. A pooling may then find its extremes in float16."""
        op, w = self.op, self.w
        if not (context.allows_halves and self.dtype is F32):
            return False
        if not context.storage.fused.beyond_half.isdisjoint((self.x, w, self.biased[0])):
            return False
        if isinstance(op, P.Pool):
            return op.kind in ("min", "max")
        stays_quantized = w.is_constant and is_expanded(w) and not is_widened(w)
        return not (op.is_exact or stays_quantized) and (not w.is_constant or fits_half(fold(w)))

    def position(self, row: Expr) -> P.Index:
        """The batch and spatial coordinates of one of `rows`."""
        return E.unflatten(row, E.exprs(self.y.shape[: 1 + self.rank]))

    def under(self, point: P.Index, taps: P.Index) -> tuple[P.Index, Expr]:
        """The input's batch and spatial coordinates under `taps` of the window at this point of
        the output, and whether they are inside the input."""
        places = [self.window.position(n, point[1 + n], tap) for n, tap in enumerate(taps)]
        valid = E.TRUE
        for place, extent in zip(places, self.x.shape[1:], strict=False):
            valid &= (place >= 0) & (place < extent)
        return (point[0], *places), valid

    def channel(self, position: Expr) -> P.Index:
        """The last coordinates of input or output, for one group or for a depthwise layer."""
        if self.is_pool:
            return (position,)
        return (position, E.ZERO) if self.is_depthwise else (E.ZERO, position)

    @cached_property
    def biased(self) -> tuple[Value, Array | None]:
        """The sum with a constant added to each channel, and that `(G, M)` constant, if the
        epilogue starts so. The sums then start from it, which costs nothing."""
        value, kept = self.y, {*self.group.stored, self.group.result}
        while not self.is_pool and value not in kept:
            readers = [node for node in self.group.nodes if value in node.inputs]
            if len(readers) != 1 or readers[0].output not in self.group.members:
                break
            if not isinstance(readers[0].op, P.Rearrangement):
                bias = self._bias(readers[0], value)
                return (self.y, None) if bias is None else (readers[0].output, bias)
            value = readers[0].output
        return self.y, None

    def _bias(self, node: Node, total: Value) -> Array | None:
        a, b = P.operand(0, self.dtype), P.operand(1, self.dtype)
        others = [x for x in node.inputs if x is not total and x.is_constant]
        if not (isinstance(node.op, P.Map) and node.op.expr in (a + b, b + a) and others):
            return None
        index = P.broadcast_index(self.group.members[node.output], others[0].shape)
        places = by_channel(index, self.y.shape)
        if places is None:
            return None
        return np.broadcast_to(fold(others[0])[places], E.hints(self.y.shape[-2:]))

    def result(self, context: KernelContext, point: P.Index, total: Expr) -> Expr:
        """For a layer inside another's kernel: the element that it hands on. Like the sums that
        `store` takes, `total` includes the bias."""
        assert self.group.result is not None
        return context.evaluate(self.group, self.group.result, point, {self.biased[0]: total})

    def store(self, context: KernelContext) -> Sink:
        return lambda point, total: context.store(point, {self.biased[0]: total})
