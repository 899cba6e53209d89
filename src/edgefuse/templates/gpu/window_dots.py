"""Depthwise convolution of bytes with the dot product, on GPUs that multiply integers slowly.

Before, each byte is widened and multiplied:

    for i, j: sums[n, channel] += int(x[row + i, n + j, channel]) * w[i, j, channel]

After, the words of up to four rows are transposed, so that a word holds one channel's column. The
outputs of a run share those columns:

    for at: column[at, channel] = pack(x[row + 0:4, at, channel])
    for j: sums[n, channel] += dot(column[n + j, channel], w[0:4, j, channel])

A weight less its zero point may need nine bits. It is then the sum of a few *planes* of bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import I8, I32, U8, Array
from edgefuse.expr import Expr
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.reference import fold
from edgefuse.templates.constants import pad_axis
from edgefuse.templates.context import KernelContext
from edgefuse.templates.gpu.arithmetic import moved_zero
from edgefuse.templates.gpu.operands import common_width, join
from edgefuse.templates.layer import Layer

LANES = 4
_MOST_TAPS = 49


def suits(context: KernelContext, layer: Layer) -> bool:
    target = context.target
    return (
        target.has_dot4
        and not (target.has_fast_int64 or layer.is_pool)
        and layer.dtype is I32
        and {layer.x.dtype, layer.w.dtype} <= {I8, U8}
        and layer.w.is_constant
        and layer.taps <= _MOST_TAPS
        and common_width(layer.y.shape[-2], LANES) == LANES
        and all(n.lo > 0 for n in E.exprs(layer.x.shape[1:-2]))
    )


def _planes(weights: Array) -> Array:
    planes: list[Array] = []
    while not planes or weights.any():
        planes.append(np.clip(weights, -128, 127))
        weights = weights - planes[-1]
    return np.stack(planes).astype(np.int8)


class WindowDots:
    def __init__(self, context: KernelContext, layer: Layer) -> None:
        self.context, self.layer = context, layer
        self.signs = next(x for x in context.target.dot_signs if x.endswith("s8"))
        held = U8 if self.signs == "u8s8" else I8
        self.flip = 0x80808080 * (held is not layer.x.dtype)
        self.channels, self.width = int(layer.w.shape[0]), layer.window.size[-1]
        data = fold(layer.w).astype(np.int32).reshape(self.channels, -1, self.width) - layer.w_zero
        starts = data.sum((1, 2)) * -moved_zero(layer.x_zero, layer.x.dtype, held)
        self.starts = context.constant("offsets", starts.astype(np.int32), layer.w)
        planes = _planes(pad_axis(data, 1, 4).reshape(self.channels, -1, 4, self.width))
        words = np.ascontiguousarray(planes.transpose(2, 4, 0, 1, 3)).view(np.int32)
        self.weights = context.constant("weights", words, layer.w)
        """By four rows, column, plane and channel."""
        self.planes = len(planes)

    def compute(self, point: P.Index, run: int) -> list[Expr]:
        """The results at `point`, whose channel has four lanes, and at the positions after it."""
        builder, channel = self.context.builder, point[-1]
        totals = [builder.register("total", ir.load(self.starts, channel)) for _ in range(run)]
        rows = list(product(*map(range, self.layer.window.size[:-1])))
        for first, tap in product(range(0, len(rows), 4), range(self.width)):
            number = (first // 4 * self.width + tap) * self.planes
            for n, total in enumerate(totals):
                at = (*point[:-2], point[-2] + n, channel)
                column = _transposed([self._word(at, (*i, tap)) for i in rows[first : first + 4]])
                for plane in range(self.planes):
                    w = ir.load(self.weights, (number + plane) * self.channels + channel)
                    builder.assign(total, ir.dot(total, column, w, self.signs))
        return totals

    def _word(self, point: P.Index, taps: Sequence[int]) -> Expr:
        """Padding is loaded from the nearest pixel and then replaced, which needs no branch."""
        layer, x = self.layer, self.layer.x
        (batch, *place), inside = layer.under(point, E.exprs(taps))
        nearest = (E.clamp(at, 0, n - 1) for at, n in zip(place, x.shape[1:], strict=False))
        loaded = self.context.load(x, (batch, *nearest, point[-1], E.ZERO))
        word = E.bitcast(ir.splat(loaded, LANES), I32)
        return E.select(inside, word, (layer.x_zero & 0xFF) * 0x01010101) ^ self.flip


def _transposed(words: Sequence[Expr]) -> Expr:
    """Four words, of which the nth has the nth byte of each of `words`. If those are fewer than
    four, the last is repeated."""
    table = join([E.bitcast(word, I8) for word in words])
    picks = [min(row, len(words) - 1) * 4 + n for n in range(4) for row in range(4)]
    return E.bitcast(ir.shuffle(table, picks), I32)
