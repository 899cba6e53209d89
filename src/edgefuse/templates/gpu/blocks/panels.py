"""Block-quantized weights as a GPU reads them.

A *panel* is eight columns, and a *step* is 32 codes of a column, or 16 where blocks are not a
multiple of 32. Memory runs over panels, steps, the columns of a panel and the words of a step. So
eight neighbouring work-items read one stretch, whether each takes a whole step or, as for a tensor
core, a quarter of one.

Within a word the codes are dealt out over the bytes, so that one shift and one mask give a *quad*:
four consecutive codes, each in a byte of its own.

    in the file:  7 6 | 5 4 | 3 2 | 1 0        here:  7 3 | 6 2 | 5 1 | 4 0
"""

from __future__ import annotations

from functools import cache

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import BF16, F16, F32, I32, Array
from edgefuse.expr import Expr
from edgefuse.graph import Node
from edgefuse.kernel import ir
from edgefuse.templates.blocks import Blocks, Weights
from edgefuse.templates.constants import pad_axis
from edgefuse.templates.context import KernelContext

PANEL = 8


def step_of(blocks: Blocks) -> int:
    return 16 if blocks.block % 32 else 32


@cache
def _dealt_halves(bits: int) -> Array:
    """For each low half of a word, its codes in their new places."""
    halves = np.arange(1 << 16, dtype=np.uint32)
    codes = [(halves >> n * bits) % (1 << bits) for n in range(16 // bits)]
    return np.asarray(sum(code << n % 4 * 8 + n // 4 * bits for n, code in enumerate(codes)))


def _dealt(codes: Array, bits: int) -> Array:
    if bits == 8:
        return np.ascontiguousarray(codes).view(np.uint32)
    halves = _dealt_halves(bits).take(np.ascontiguousarray(codes).view(np.uint16))
    return np.asarray(halves[:, ::2] | halves[:, 1::2] << 4)


def _by_panel(data: Array, inner: int = 1) -> Array:
    padded = pad_axis(data, 0, PANEL)
    return padded.reshape(len(padded) // PANEL, PANEL, -1, inner).swapaxes(1, 2)


def _narrowest(scales: Array) -> Array:
    with np.errstate(over="ignore"):
        narrowed = (scales.astype(dtype.numpy) for dtype in (BF16, F16))
        return next((x for x in narrowed if np.array_equal(x.astype(np.float32), scales)), scales)


class Panels:
    def __init__(self, context: KernelContext, blocks: Blocks, node: Node) -> None:
        weights, self.blocks, self.output = Weights.of(node), blocks, node.output
        self.step = step_of(blocks)
        self.steps, self.words = blocks.depth // self.step, self.step * blocks.bits // 32
        self.quads = 8 // blocks.bits
        """In a word."""
        self._offset = 128 * (blocks.is_integer and blocks.bits == 8)
        """Integer products take signed bytes, so whole bytes and their zero points are lowered."""
        words = _dealt(weights.codes, blocks.bits) ^ np.uint32(self._offset * 0x01010101)
        codes = _by_panel(words.view(np.int32), self.words)
        self._codes = context.constant("codes", codes, weights.source)
        scales, zeros = _by_panel(_narrowest(weights.scales)), weights.zeros
        self._scales = context.constant("scales", scales, node.inputs[2])
        self._zeros: ir.Buffer | int = (
            zeros
            if isinstance(zeros, int)
            else context.constant("zeros", _by_panel(zeros), node.inputs[3])
        )

    def codes(self, panel: Expr, lane: Expr, step: Expr, word: Expr) -> Expr:
        at = (panel * self.steps + step) * PANEL + lane
        return ir.load(self._codes, at * self.words + word)

    def quad(self, words: Expr, number: E.Operand) -> Expr:
        """One quad of each word."""
        bits = self.blocks.bits
        if bits == 8:
            return words
        return (words >> (E.as_expr(number) * bits).cast(I32)) & ((1 << bits) - 1) * 0x01010101

    def scale(self, panel: Expr, lane: Expr, step: Expr) -> Expr:
        return ir.load(self._scales, self._block(panel, lane, step)).cast(F32)

    def zero(self, panel: Expr, lane: Expr, step: Expr) -> Expr:
        """An int32, unless the file has floats."""
        if isinstance(self._zeros, int):
            return E.const(self._zeros - self._offset, I32)
        zero = ir.load(self._zeros, self._block(panel, lane, step))
        return zero if zero.dtype is F32 else zero.cast(I32) - self._offset

    def _block(self, panel: Expr, lane: Expr, step: Expr) -> Expr:
        block = step // (self.blocks.block // self.step)
        return (panel * self.blocks.count + block) * PANEL + lane
