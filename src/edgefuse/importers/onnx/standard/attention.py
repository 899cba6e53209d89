"""Attention and rotary embedding, and the layout of heads that Microsoft's operators share."""

from __future__ import annotations

import math

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import BOOL, I64
from edgefuse.errors import ModelError
from edgefuse.expr import Dim
from edgefuse.graph import Value
from edgefuse.importers.expectations import positive, shape_as
from edgefuse.importers.onnx.registry import one_of, operator


def split_heads(x: Value, heads: Dim) -> Value:
    """`(batch, tokens, heads * size)` to `(batch, heads, tokens, size)`."""
    batch, tokens, width = shape_as(x, "batch tokens width")
    positive("the number of heads", heads)
    return ops.transpose(ops.reshape(x, (batch, tokens, heads, width // heads)), (0, 2, 1, 3))


def merge_heads(x: Value) -> Value:
    batch, heads, tokens, size = x.shape
    return ops.reshape(ops.transpose(x, (0, 2, 1, 3)), (batch, tokens, heads * size))


def check_heads(*tensors: Value | None) -> None:
    for x in tensors:
        if x is not None:
            shape_as(x, "batch heads tokens size")


def extended(past: Value | None, x: Value) -> Value:
    return x if past is None else ops.concat([past, x], 2)


@operator("Attention", since=23)
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    lengths: Value | None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    opset: int,
) -> tuple[Value, ...]:
    one_of("qk_matmul_output_mode", qk_matmul_output_mode, 0, 1, 2, 3)
    merged = q.ndim == 3
    if merged:
        q, k, v = split_heads(q, q_num_heads), *(split_heads(x, kv_num_heads) for x in (k, v))
    check_heads(q, k, v)
    k, v = extended(past_key, k), extended(past_value, v)
    if not q.dtype.is_float:
        raise ModelError(f"its queries must be floats, not {q.dtype}")
    if mask is not None and opset >= 24 and mask.ndim:  # Before 24, a last axis of one broadcasts.
        short = [*[(0, 0)] * (mask.ndim - 1), (0, k.shape[2] - mask.shape[-1])]
        if mask.dtype is BOOL:
            mask = ops.pad(mask, short, False)
        else:
            mask = ops.pad(ops.cast(mask, q.dtype.wide), short, -math.inf)
    past = 0 if past_key is None else past_key.shape[2]
    sight = ops.Sight(
        first=past if lengths is None else lengths - q.shape[2],
        behind=left_window_size if left_window_size >= 0 else None,
        ahead=0 if is_causal else right_window_size if right_window_size >= 0 else None,
        length=lengths,
    )
    y, *scores = ops.attention(
        *(q, k, v),
        masks=[] if mask is None else [mask],
        sight=sight,
        scale=scale,
        softcap=softcap,
        zero_if_blind=mask is not None or lengths is not None or left_window_size >= 0,
    )
    y = ops.cast(merge_heads(y) if merged else y, q.dtype)
    return y, k, v, ops.cast(scores[qk_matmul_output_mode], q.dtype)


def angles_at(positions: Value, cos: Value, sin: Value) -> tuple[Value, Value]:
    """The tables have a row for each position that the model can take."""
    if not (cos.ndim and positions.dtype.is_integer and E.shapes_agree(cos.shape, sin.shape)):
        raise ModelError(f"cannot look up positions {positions} in angles {cos} and {sin}")
    length, wide = cos.shape[0], ops.cast(positions, I64)
    limit = f" of {length:,} tokens" if isinstance(length, int) else ""
    ops.check((wide < 0) | (wide >= length), f"a position is outside the context length{limit}")
    return ops.take(cos, wide, 0, negative="clamp"), ops.take(sin, wide, 0, negative="clamp")


def rotated(x: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """Rotates the first pairs of features of each head, by angles `(batch, tokens, pairs)`."""
    cos, sin = (
        ops.for_both_of_a_pair(ops.expand_dims(table, [1]), interleaved=bool(interleaved))
        for table in (cos, sin)
    )
    return ops.rotate(x, cos, sin, interleaved=bool(interleaved))


@operator("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = split_heads(x, num_heads) if x.ndim == 3 else x
    check_heads(heads)
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    if positions is not None:
        cos, sin = angles_at(positions, cos, sin)
    if not E.at_most(pairs, shape_as(cos, "... pairs")[-1]):
        raise ModelError(f"angles of shape {cos.shape} are too few for {pairs} pairs of features")
    cos, sin = (ops.slice_axis(table, -1, 0, pairs) for table in (cos, sin))
    y = rotated(heads, cos, sin, interleaved)
    return merge_heads(y) if x.ndim == 3 else y
