"""Products with block-quantized weights: what their templates share, and a plain kernel.

Before, the weights are expanded to floats, and then multiplied:

    for n, k: w[n, k] = (code[n, k] - zero[n, k // 32]) * scale[n, k // 32]
    for m, n, k: y[m, n] += x[m, k] * w[n, k]

After, each code is unpacked as it is used, and the scale is applied once for a block:

    for m, n, b:
        for k in block b: part += x[m, k] * (code[n, k] - zero[n, b])
        y[m, n] += part * scale[n, b]
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import F32, I8, I32, Array
from edgefuse.expr import Expr
from edgefuse.fusion import Group
from edgefuse.graph import Node, Value
from edgefuse.graph import primitives as P
from edgefuse.kernel import ir
from edgefuse.reference import fold
from edgefuse.templates.context import KernelContext
from edgefuse.templates.sweep import sweep


class Blocks:
    """The sizes of a group's products. There may be two, of one input and with equal shapes."""

    def __init__(self, group: Group) -> None:
        op, node = group.op, group.anchors[0]
        assert isinstance(op, P.BlockProduct)
        self.bits, self.block, self.rounds_input = op.bits, op.block, op.rounds_input
        self.x, self.rows = node.inputs[0], node.output.shape[0]
        self.columns, self.count = map(int, node.inputs[2].shape)
        """The outputs in a row, and the blocks in the depth."""
        self.depth = self.count * self.block
        self.is_integer = op.rounds_input or self.x.dtype is I8
        """Whether the input is multiplied as int8."""


@dataclass(frozen=True)
class Weights:
    """The data of one product's constants."""

    source: Value
    codes: Array
    """uint8 `(columns, depth * bits / 8)`."""
    scales: Array
    """float32 `(columns, blocks)`."""
    zeros: Array | int
    """uint8 or float32 `(columns, blocks)`, or the one integer that they all are."""

    @staticmethod
    def of(node: Node) -> Weights:
        codes, scales, zeros = map(fold, node.inputs[1:])
        is_uniform = zeros.dtype == np.uint8 and zeros.min() == zeros.max()
        return Weights(node.inputs[1], codes, scales, int(zeros.flat[0]) if is_uniform else zeros)


def steps_per_unit(reach: Expr) -> Expr:
    """The factor that takes a block whose largest magnitude is `reach` to int8."""
    return E.select(reach > P.LEAST_REACH, 127 / reach, 0)


def emit_blocks(context: KernelContext) -> None:
    blocks = Blocks(context.group)
    element, step_of = _input(context, blocks)
    products = {node.output: _product(context, blocks, node) for node in context.group.anchors}

    def body(point: P.Index) -> None:
        row, column = point
        totals = {
            y: product(column, lambda k: element(row, k), lambda b: step_of(row, b))
            for y, product in products.items()
        }
        context.store(point, totals)

    sweep(context, "blocks", context.group.domain, body, cost=2 * blocks.depth)


_Reader = Callable[[Expr, Expr], Expr]
_Line = Callable[[Expr], Expr]


def _input(context: KernelContext, blocks: Blocks) -> tuple[_Reader, _Reader]:
    """Readers of an element and of a block's step. A kernel of its own rounds the input."""
    x, size = blocks.x, blocks.block
    if not blocks.rounds_input:
        return lambda row, k: context.load(x, (row, k)), lambda *_: E.const(1, F32)
    rounded = context.scratch("rounded", I8, x.size)
    steps = context.scratch("steps", F32, blocks.rows * blocks.count)

    def body(point: P.Index) -> None:
        builder, (row, block) = context.builder, point
        reach = builder.register("reach", E.const(0, F32))
        with builder.loop("k", size) as k:
            builder.assign(reach, E.maximum(reach, abs(context.load(x, (row, block * size + k)))))
        factor = builder.let("factor", steps_per_unit(reach))
        builder.store(steps, row * blocks.count + block, reach / 127)
        with builder.loop("k", size) as k:
            whole = E.unary("rint", context.load(x, (row, block * size + k)) * factor)
            builder.store(rounded, row * blocks.depth + block * size + k, whole.cast(I8))

    sweep(context, "round_blocks", (blocks.rows, blocks.count), body, cost=4 * size)
    return (
        lambda row, k: ir.load(rounded, row * blocks.depth + k),
        lambda row, block: ir.load(steps, row * blocks.count + block),
    )


def _product(
    context: KernelContext, blocks: Blocks, node: Node
) -> Callable[[Expr, _Line, _Line], Expr]:
    """Neighbouring columns are neighbours in memory, for a GPU's work-items to read together."""
    weights, columns, bits = Weights.of(node), blocks.columns, blocks.bits
    words = np.ascontiguousarray(weights.codes).view(np.int32)
    codes = context.constant("codes", words.T, weights.source)
    scales = context.constant("scales", weights.scales.T, node.inputs[2])
    zeros = weights.zeros
    points = zeros if isinstance(zeros, int) else context.constant("zeros", zeros.T, node.inputs[3])
    dtype = I32 if blocks.is_integer else F32
    per_word = 32 // bits
    per_block = blocks.block // per_word

    def product(column: Expr, element: _Line, step_of: _Line) -> Expr:
        builder = context.builder
        total = builder.register("total", E.const(0, F32))
        with builder.loop("block", blocks.count) as block:
            at = block * columns + column
            zero = E.const(points, I32) if isinstance(points, int) else ir.load(points, at)
            zero = builder.let("zero", zero.cast(dtype))
            part = builder.register("part", E.const(0, dtype))
            with builder.loop("word", per_block) as n:
                number = block * per_block + n
                word = builder.let("word", ir.load(codes, number * columns + column))
                for place in range(per_word):
                    code = (word >> (place * bits)) & ((1 << bits) - 1)
                    x = element(number * per_word + place).cast(dtype)
                    builder.assign(part, E.fma(x, code.cast(dtype) - zero, part))
            scale = ir.load(scales, at) * step_of(block)
            builder.assign(total, E.fma(part.cast(F32), scale, total))
        return builder.let("result", total)

    return product
