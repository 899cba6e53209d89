"""Matrix products and determinants."""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32, I32
from edgefuse.errors import ModelError
from edgefuse.graph import Value
from edgefuse.importers.expectations import shape_as
from edgefuse.importers.onnx.registry import operator
from edgefuse.operators.control import Results


@operator("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return ops.matmul(a, b, dtype=a.dtype)


def gemm_operands(a: Value, b: Value, flip_a: int, flip_b: int) -> tuple[Value, Value]:
    if b.ndim != 2:
        raise ModelError(f"its second input must be a matrix, not of shape {b.shape}")
    a = ops.move_axis(a, -1, -2) if flip_a and a.ndim > 1 else a
    return a, ops.transpose(b) if flip_b else b


@operator("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    wide = a.dtype.wide
    y = ops.matmul(*gemm_operands(a, b, transA, transB), dtype=wide)
    whole = float(alpha).is_integer() and float(beta).is_integer()
    wide = wide if wide.is_float or whole else F32
    y = ops.cast(y, wide) * alpha
    if c is not None and beta:
        ops.broadcast_to(c, y.shape)  # Only to check that `c` does not enlarge the result.
        y = y + ops.cast(c, wide) * beta
    return ops.cast(y, a.dtype)


@operator("Det")
def determinant(x: Value) -> Value:
    """By Gaussian elimination. Each step swaps in the row with the largest pivot."""
    *batch, order, columns = shape_as(x, "... rows columns")
    if not E.agree(order, columns):
        raise ModelError(f"matrices of shape {x.shape} are not square")
    rows = ops.iota(x.shape, -2, I32)

    def eliminate(step: Value, state: Sequence[Value]) -> Results:
        matrix, product = state

        def line(y: Value, axis: int) -> Value:
            return ops.take(y, ops.reshape(step, [1]), axis, negative="clamp")

        best = ops.arg_extreme(
            "max", ops.where(rows < step, -1, abs(line(matrix, -1))), -2, dtype=I32
        )
        source = ops.where(
            ops.equal(rows, step), best, ops.where(ops.equal(rows, best), step, rows)
        )
        matrix = ops.take_along(matrix, ops.broadcast_to(source, x.shape), -2, negative="clamp")
        pivot = line(line(matrix, -2), -1)
        factors = ops.where((rows > step) & ~ops.equal(pivot, 0), line(matrix, -1) / pivot, 0)
        product *= ops.where(ops.equal(best, step), pivot, -pivot)
        return [matrix - factors * line(matrix, -2), product], []

    first = [ops.widened(x), ops.full((*batch, 1, 1), 1, x.dtype.wide)]
    (_, product), _ = ops.loop(eliminate, first, count=order)
    return ops.cast(ops.reshape(product, batch), x.dtype)
