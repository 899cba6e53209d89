"""The ways that a GPU multiplies and adds, and which of them a contraction may use.

Each consumes *chunks*: runs of consecutive elements along the summed axis, which for all but wide
types are the four words of one vector load.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import F16, F32, I8, I32, U8, Array, DType
from edgefuse.options import Options
from edgefuse.target import Target, gpus
from edgefuse.target.capabilities import DotSigns
from edgefuse.templates.constants import fits_half
from edgefuse.templates.layer import Layer


@dataclass(frozen=True)
class Arithmetic:
    name: str
    element: DType
    total: DType
    signs: DotSigns = "s8s8"
    """Which of the input's bytes and the weights' an integer instruction takes as unsigned."""

    @property
    def bytes(self) -> tuple[DType, DType]:
        """`signs`, as the two types."""
        return U8 if self.signs.startswith("u8") else I8, U8 if self.signs.endswith("u8") else I8

    @property
    def chunk(self) -> int:
        """Elements in a chunk."""
        return max(4, 16 // self.element.itemsize)

    @property
    def is_matrix(self) -> bool:
        """Whether a warp of 32 work-items multiplies as one, on a tensor core."""
        return self.name.startswith("mma")

    @property
    def is_packed(self) -> bool:
        """Whether the instruction takes a chunk as raw words."""
        return self.name != "fma"


DOT4 = Arithmetic("dot4", I8, I32)
HALF_FMA = Arithmetic("half fma", F16, F32)
"""Multiplies an input by the weights of two columns. Its sums join `total` after a few steps."""
MMA_S8 = Arithmetic("mma.s8", I8, I32)
MMA_F16 = Arithmetic("mma.f16", F16, F32)
MMA_TF32 = Arithmetic("mma.tf32", F32, F32)
TF32_NUDGE = 1 + 0.72 * 2.0**-11
"""Tensor cores cut a float short. Growing it first by half a step, on average, rounds it."""

HALF_TERMS = 64
"""The most terms that are added up in float16."""
_FEWEST_MATRIX_ROWS = 4


def choose_arithmetic(
    layer: Layer,
    target: Target,
    options: Options,
    *,
    halves: bool,
    packs: bool,
    sums_halves: bool = False,
) -> Arithmetic:
    """`halves` says that both operands may be float16; `packs`, that the weights are known;
    `sums_halves`, that short sums may be float16 too.

    It is one choice for every size, so that a product's tiles share their weights and accuracy.
    """
    x, w, total, rows = layer.x, layer.w, layer.dtype, E.as_expr(layer.rows).hi
    shapes = target.matrix_shapes if rows >= _FEWEST_MATRIX_ROWS else ()
    if total is F32 and gpus.MMA_FLOAT16 in shapes and halves:
        return MMA_F16
    may_round = options.fast_math or options.precision == "fp16"
    if total is F32 and gpus.MMA_TF32 in shapes and may_round:
        return MMA_TF32
    if sums_halves and halves and packs:
        return HALF_FMA
    if total is I32 and target.has_dot4 and {x.dtype, w.dtype} <= {I8, U8}:
        kinds = [replace(DOT4, signs=signs) for signs in target.dot_signs]
        for kind in sorted(kinds, key=lambda kind: _extra_work(layer, kind)):
            # The input's zero point multiplies the sum of the weights, which only constants have.
            if packs or not moved_zero(layer.x_zero, x.dtype, kind.bytes[0]):
                return MMA_S8 if gpus.MMA_INT8 in shapes else kind
    return Arithmetic("fma", total if total.itemsize >= 4 else I32, total)


def _extra_work(layer: Layer, dot: Arithmetic) -> int:
    """Moving the input costs an instruction a word, and so does a zero point in the weights."""
    x, w = dot.bytes
    return (x is not layer.x.dtype) + bool(moved_zero(layer.w_zero, layer.w.dtype, w))


def moved_zero(zero: int, before: DType, after: DType) -> int:
    """A zero point, once bytes have been moved by 128 into the range of the other type."""
    return zero + int(after.lowest - before.lowest)


def rounded_to_tf32(data: Array) -> Array:
    bits = np.ascontiguousarray(data, np.float32).view(np.uint32)
    return np.where(np.isfinite(data), (bits + 0x1000) >> 13 << 13, bits).view(np.float32)


def as_half(data: Array, options: Options) -> Array | None:
    """Weights as float16: if that loses nothing or, at that precision, only their last bits."""
    if data.dtype != np.float32:
        return None
    with np.errstate(all="ignore"):
        if options.precision != "fp16":
            sample = data.flat[:64]
            if not np.array_equal(sample.astype(np.float16), sample):
                return None
            half = data.astype(np.float16)
            return half if np.array_equal(half, data) else None
        return data.astype(np.float16) if fits_half(data) else None
