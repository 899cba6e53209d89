"""How a layer's operands are held for the processor's best multiply instruction."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import F16, F32, I8, I16, I32, U8, Array, DType
from edgefuse.expr import Expr
from edgefuse.graph import primitives as P
from edgefuse.kernel import halves, ir
from edgefuse.reference import fold
from edgefuse.target import Target
from edgefuse.templates.context import KernelContext
from edgefuse.templates.layer import Layer

Dot = Literal["s8s8", "u8s8", "s16s16", "long", "long_pairs"]
"""The last two are for NEON without `sdot`. They multiply bytes into 16 bits, and `long_pairs` adds
two such products before it widens them. The first two bytes of four words lie together, and then
the last two."""
HALF_RUN = 144
"""About the most terms that are added up in float16, before their sum joins a float32 one.

Joining takes as long as nine terms, and the error grows with the root of this number.
"""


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
    joined: int = 1
    """How many vectors of sums go through the epilogue as one, to fill a vector once narrowed."""

    @property
    def pack(self) -> int:
        return (4 << self.paired) // self.x_type.itemsize if self.dot else 1

    @property
    def is_long(self) -> bool:
        return self.dot in ("long", "long_pairs")

    @property
    def remark(self) -> str:
        """For a kernel's comment."""
        return " in halves" if self.total is F16 else ""

    def lanes(self, target: Target) -> int:
        """The sums in a register."""
        size = 2 if self.total is F16 else max(self.total.itemsize, 4)
        return max(target.vector_bytes // size, 1)

    def span(self, target: Target) -> int:
        """The channels that a layer of `bands` takes at once."""
        return target.lanes * (2 if self.total is F16 else self.joined)

    def result(self, total: Expr) -> Expr:
        """Finished sums, in the layer's own type."""
        return halves.roundable(total) if self.total is F16 else total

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

    def broadcast(self, words: Expr, n: int, lanes: int) -> Expr:
        """One of the input's words, for every column of a vector."""
        if self.is_long:
            picks = [2 * n + half for half in (0, 1) for _ in range(lanes)]
            return E.bitcast(ir.shuffle(E.bitcast(words, I16), picks), I32)
        # Widening comes last, where it can be part of the multiply.
        return ir.splat(ir.shuffle(words, [n]), lanes).cast(self.total)

    def accumulate(self, total: Expr, x: Expr, w: Expr) -> Expr:
        if self.dot == "long" or self.dot == "long_pairs":
            low, high = (ir.long_multiply(_half(x, n), _half(w, n)) for n in (0, 1))
            if self.dot == "long":
                return ir.pinned(ir.pinned(total + ir.pair_sums(low)) + ir.pair_sums(high))
            return ir.pinned(total + ir.pair_sums(low + high))
        if self.dot == "s8s8":  # Only the last operand can be one lane of a register.
            return ir.dot(total, w, x, self.dot)
        return ir.dot(total, x, w, self.dot) if self.dot else E.fma(x, w, total)


FLOATS, HALVES = (OperandFormat(dtype, dtype, dtype) for dtype in (F32, F16))


def _half(words: Expr, n: int) -> Expr:
    """The first or the last eight bytes."""
    source = words.args[0] if words.op == "bitcast" else words
    if source.op == "shuffle" and source.dtype is I16:
        words = ir.pinned(ir.shuffle(source.args[0], [source.attr[4 * n]] * 8))
    return ir.shuffle(E.bitcast(words, I8), range(8 * n, 8 * n + 8))


def _shifted(x: Expr, shift: int, dtype: DType) -> Expr:
    if not shift:
        return halves.narrowed(x) if dtype is F16 else x.cast(dtype)
    # A value that was just narrowed is still at hand in 32 bits; a loaded one is cheapest as it is.
    wide = I32 if x.op == "cast" and dtype.bits < 32 else dtype
    return (x.cast(wide) + -shift).cast(dtype)


def _fits(low: int, high: int, zero: int, dtype: DType) -> bool:
    return bool(dtype.lowest <= low - zero and high - zero <= dtype.highest)


def format_in(context: KernelContext, layer: Layer, *, packed: bool) -> OperandFormat:
    """As `choose_format`, or in halves where the kernel may use those."""
    is_short = not layer.is_depthwise or layer.is_pool or layer.taps <= HALF_RUN
    if packed and is_short and layer.may_use_halves(context):
        return HALVES
    if context.allows_halves and layer.dtype is F32 and not layer.is_depthwise:
        return replace(FLOATS, joined=2)  # Two vectors of results make one of halves.
    return choose_format(layer, context.target, packed=packed)


def may_read_in_place(context: KernelContext, layer: Layer, format: OperandFormat) -> bool:
    """Whether a product needs no copy of an input that is in memory in the format's type."""
    if not layer.is_pointwise or format.total.is_float:
        return layer.is_pointwise
    # Bytes are loaded a vector at a time, and only scratch may be read past its end.
    *outer, channels = layer.x.shape
    is_plain = format.dot and format.x_type is I8 and not format.w_zero
    if not is_plain or E.as_expr(channels % 16) is not E.ZERO:
        return False
    return ir.is_dense(context.load(layer.x, (*P.axes_of(tuple(outer)), E.lane(16))))


def choose_format(layer: Layer, target: Target, *, packed: bool) -> OperandFormat:
    """`packed` says that the weights are constants, laid out before the run."""
    op, total, neon = layer.op, layer.dtype, target.has_feature("neon")
    joined = 2 if neon and total.is_integer and total.bits <= 32 else 1
    if not isinstance(op, P.Contract) or total.is_float:
        return OperandFormat(total, total, total, joined=joined)
    x, w = layer.x.dtype, layer.w.dtype
    low, high = int(w.lowest), int(w.highest)
    if packed:
        data = fold(layer.w)
        low, high = int(data.min()), int(data.max())
    if packed and total is I32 and (target.has_dot4 or neon) and x.bits == w.bits == 8:
        centred, unsigned = _fits(low, high, op.w_zero, I8), target.dot4 == "u8s8"
        x_type = U8 if unsigned else I8
        x_shift = int(x.lowest - x_type.lowest)
        dot: Dot | None = "u8s8" if unsigned else "s8s8" if target.has_dot4 else None
        if neon and layer.is_depthwise:  # `ByteDepthwise` cuts its weights into bytes.
            shifts = x_shift, op.w_zero, op.x_zero - x_shift
            return OperandFormat(total, x_type, I16, dot, *shifts, joined=joined)
        if centred or not layer.is_depthwise:
            w_shift = op.w_zero if centred else int(w.lowest - I8.lowest)
            zeros = op.x_zero - x_shift, op.w_zero - w_shift
            if dot is None:  # Only two products of -128 and -128 would overflow 16 bits.
                lowest = (data == w_shift - 128).reshape(*data.shape[:2], -1)
                dot = "long" if lowest.sum(-1).max() > 1 else "long_pairs"
            paired = target.has_feature("i8mm")
            return OperandFormat(total, x_type, I8, dot, x_shift, w_shift, *zeros, paired, joined)
    short = _fits(int(x.lowest), int(x.highest), op.x_zero, I16) and _fits(
        low, high, op.w_zero, I16
    )
    held = I16 if short and total.bits >= 16 else total
    pairs = short and packed and total is I32 and target.has_feature("sse2")
    dot = "s16s16" if pairs else None
    return OperandFormat(total, held, held, dot, op.x_zero, op.w_zero, joined=joined)
