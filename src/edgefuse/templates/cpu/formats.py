"""How a layer's operands are held for the processor's best multiply instruction."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import I8, I16, I32, U8, Array, DType
from edgefuse.expr import Expr
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.reference import fold
from edgefuse.target import Target
from edgefuse.templates.layer import Layer

Dot = Literal["s8s8", "u8s8", "s16s16"]


@dataclass(frozen=True)
class OperandFormat:
    """Operands are held as `x - x_shift` and `w - w_shift`, `pack` of them to a lane.

    `x_zero` and `w_zero` are the zero points that remain. With `n` terms, the wanted sum is
    `sum(x * w) - x_zero * sum(w) + n * x_zero * w_zero - w_zero * sum(x)`, of which only the
    first and last parts are not constants.
    """

    total: DType
    x_type: DType
    w_type: DType
    dot: Dot | None = None
    x_shift: int = 0
    w_shift: int = 0
    x_zero: int = 0
    w_zero: int = 0
    paired: bool = False
    """Whether two rows are multiplied at once, eight terms deep."""

    @property
    def pack(self) -> int:
        return (4 << self.paired) // self.x_type.itemsize if self.dot else 1

    def input(self, x: Expr) -> Expr:
        return _shifted(x, self.x_shift, self.x_type)

    def weight(self, w: Expr) -> Expr:
        return _shifted(w, self.w_shift, self.w_type)

    def weights(self, w: Array) -> Array:
        shifted = w.astype(self.total.numpy) - self.w_shift if self.w_shift else w
        return shifted.astype(self.w_type.numpy, copy=False)

    def start(self, weights: Array, bias: Array | None) -> Array | None:
        """What the sums start from, for `weights (G, M, ...)` in this format."""
        if not self.x_zero:
            return bias
        terms = weights.reshape(*weights.shape[:2], -1)
        known = self.x_zero * (terms.shape[-1] * self.w_zero - terms.sum(-1, dtype=np.int64))
        return np.asarray(known if bias is None else known + bias).astype(self.total.numpy)

    def words(self, x: Expr) -> Expr:
        """Loaded operands as what `accumulate` takes: one lane for each `pack` of them."""
        return E.bitcast(x, I32) if self.dot else x.cast(self.total)

    def accumulate(self, total: Expr, x: Expr, w: Expr) -> Expr:
        if self.dot == "s8s8":  # Only the last operand can be one lane of a register.
            return ir.dot(total, w, x, self.dot)
        return ir.dot(total, x, w, self.dot) if self.dot else E.fma(x, w, total)


def _shifted(x: Expr, shift: int, dtype: DType) -> Expr:
    if not shift:
        return x.cast(dtype)
    # A value that was just narrowed is still at hand in 32 bits; a loaded one is cheapest as it is.
    wide = I32 if x.op == "cast" and dtype.bits < 32 else dtype
    return (x.cast(wide) + -shift).cast(dtype)


def _fits(low: int, high: int, zero: int, dtype: DType) -> bool:
    return bool(dtype.lowest <= low - zero and high - zero <= dtype.highest)


def choose_format(layer: Layer, target: Target, *, packed: bool) -> OperandFormat:
    """`packed` says that the weights are constants, laid out before the run."""
    op, total = layer.op, layer.dtype
    if not isinstance(op, P.Contract) or total.is_float:
        return OperandFormat(total, total, total)
    x, w = layer.x.dtype, layer.w.dtype
    low, high = int(w.lowest), int(w.highest)
    if packed:
        data = fold(layer.w)
        low, high = int(data.min()), int(data.max())
    if packed and total is I32 and target.has_dot4 and x.bits == w.bits == 8:
        centred = _fits(low, high, op.w_zero, I8)
        if centred or not layer.is_depthwise:
            unsigned = target.dot4 == "u8s8"
            x_type = U8 if unsigned else I8
            x_shift = int(x.lowest - x_type.lowest)
            w_shift = op.w_zero if centred else int(w.lowest - I8.lowest)
            zeros = op.x_zero - x_shift, op.w_zero - w_shift
            paired = target.has_feature("i8mm") and not layer.is_depthwise
            dot: Dot = "u8s8" if unsigned else "s8s8"
            return OperandFormat(total, x_type, I8, dot, x_shift, w_shift, *zeros, paired)
    short = _fits(int(x.lowest), int(x.highest), op.x_zero, I16) and _fits(
        low, high, op.w_zero, I16
    )
    held = I16 if short and total.bits >= 16 else total
    pairs = short and packed and total is I32 and target.has_feature("sse2")
    return OperandFormat(total, held, held, "s16s16" if pairs else None, op.x_zero, op.w_zero)
