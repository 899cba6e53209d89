"""Layer norms with the sums before them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from edgefuse import operators as ops
from edgefuse.dtypes import F32, I32
from edgefuse.errors import ModelError
from edgefuse.graph import Value
from edgefuse.importers.onnx.registry import MICROSOFT, operator
from edgefuse.importers.onnx.standard.integers import quantized
from edgefuse.importers.onnx.standard.normalization import layer_normalization, rms_normalization


def _total(x: Value, skip: Value, bias: Value | None) -> Value:
    total = ops.widened(x) + ops.widened(skip)
    return total if bias is None else total + ops.widened(bias)


@operator("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None,
    bias: Value | None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = _total(x, skip, bias)
    y, mean, inverse = layer_normalization(total, scale, shift, epsilon=epsilon)
    return ops.cast(y, x.dtype), mean, inverse, ops.cast(total, x.dtype)


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(
    x: Value, skip: Value, scale: Value, bias: Value | None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = _total(x, skip, bias)
    y, inverse = rms_normalization(total, scale, epsilon=epsilon)
    return y, ops.full(inverse.shape, 0, F32), inverse, ops.cast(total, x.dtype)


def _embedded(
    tables: Sequence[Value | None],
    numbers: Sequence[Value | None],
    real: Callable[[int, Value], Value],
) -> Value:
    """The sum of the rows for each token's word, position and segment."""
    words, positions, segments = numbers
    if words is None or words.ndim != 2 or (segments is None) != (tables[2] is None):
        raise ModelError("it takes a matrix of tokens, and segments only with their table")
    positions = ops.iota(words.shape, 1, I32) if positions is None else positions
    rows = [
        real(n, ops.take(table, index, 0, negative="error"))
        for n, (table, index) in enumerate(zip(tables, (words, positions, segments), strict=True))
        if table is not None and index is not None
    ]
    return sum(rows[1:], rows[0])


def _lengths(words: Value, mask: Value | None) -> Value:
    if mask is None:
        return ops.full(words.shape[:1], 0, I32)
    return ops.reduce("add", ops.cast(ops.equal(mask, 1), I32), [1], keepdims=False)


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(
    words: Value,
    segments: Value | None,
    word_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None,
    positions: Value | None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, Value, Value]:
    tables, dtype = (word_table, position_table, segment_table), word_table.dtype
    total = _embedded(tables, (words, positions, segments), lambda _, rows: ops.widened(rows))
    y = layer_normalization(total, scale, shift, epsilon=epsilon)[0]
    return ops.cast(y, dtype), _lengths(words, mask), ops.cast(total, dtype)


@operator("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_norm(
    words: Value,
    segments: Value | None,
    word_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None,
    *scales_and_zeros: Value | None,
    epsilon: float = 1e-12,
) -> tuple[Value, Value]:
    def real(position: int, x: Value) -> Value:
        return quantized(x, scales_and_zeros[position], scales_and_zeros[5 + position]).real()

    total = _embedded((word_table, position_table, segment_table), (words, None, segments), real)
    y = layer_normalization(total, real(3, scale), real(4, shift), epsilon=epsilon)[0]
    return y, _lengths(words, mask)
