"""Matrix products."""

from __future__ import annotations

from edgefuse import operators as ops
from edgefuse.dtypes import F32
from edgefuse.errors import ModelError
from edgefuse.graph import Value
from edgefuse.importers.onnx.registry import operator


@operator("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return ops.matmul(a, b, dtype=a.dtype)


def gemm_operands(a: Value, b: Value, flip_a: int, flip_b: int) -> tuple[Value, Value]:
    if (a.ndim, b.ndim) != (2, 2):
        raise ModelError(f"it multiplies matrices, not shapes {a.shape} and {b.shape}")
    return ops.transpose(a) if flip_a else a, ops.transpose(b) if flip_b else b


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
