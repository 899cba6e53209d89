"""Attention, spelled as a product, a softmax and a product, so that it runs as one kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import BOOL, I32, DType
from edgefuse.errors import ModelError
from edgefuse.expr import Dim
from edgefuse.graph import Value, as_value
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


def per_entry(x: Value) -> Value:
    """A number for each batch entry, shaped to broadcast against scores."""
    return ops.reshape(ops.cast(x, I32), (x.size, 1, 1, 1))


def key_numbers(keys: Dim) -> Value:
    return ops.iota((1, 1, 1, keys), 3, I32)


def distances(queries: Dim, keys: Dim, offset: Value | Dim) -> Value:
    """How far each key lies behind each query, when the first query is at key `offset`."""
    return ops.iota((1, 1, queries, 1), 2, I32) + offset - key_numbers(keys)


def penalty(allowed: Value, dtype: DType, amount: float = -math.inf) -> Value:
    return ops.where(allowed, ops.full((), 0, dtype), amount)


def _shared(x: Value, heads: Dim) -> Value:
    """Keys or values, with each head repeated for the query heads that share it."""
    batch, own, *rest = x.shape
    if not (E.at_most(1, own) and E.agree(heads % own, 0)):
        raise ModelError(f"{heads} query heads cannot share {own} key heads")
    copies = ops.broadcast_to(ops.expand_dims(x, [2]), (batch, own, heads // own, *rest))
    return ops.reshape(copies, (batch, heads, *rest))


def attend(
    q: Value, k: Value, v: Value, biases: Sequence[Value], scale: float | None, softcap: float = 0.0
) -> tuple[Value, list[Value]]:
    """The result, and the scores at each stage: scaled, capped, biased, and as probabilities."""
    q, k, v = map(ops.widened, (q, k, v))
    k, v = _shared(k, q.shape[1]), _shared(v, q.shape[1])
    size = positive("the size of a head", q.shape[3])
    default = (
        size**-0.5 if isinstance(size, int) else 1 / ops.unary("sqrt", as_value(size, q.dtype))
    )
    scaled = ops.matmul(q, ops.transpose(k, (0, 1, 3, 2))) * (scale or default)
    capped = ops.unary("tanh", scaled / softcap) * softcap if softcap > 0 else scaled
    biased = capped + functools.reduce(Value.__add__, biases) if biases else capped
    if not E.shapes_agree(biased.shape, scaled.shape):
        raise ModelError(f"the masks {list(biases)} do not fit scores of shape {scaled.shape}")
    probabilities = ops.softmax(biased)
    return ops.matmul(probabilities, v), [scaled, capped, biased, probabilities]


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
    merged, wide = q.ndim == 3, q.dtype.wide
    if merged:
        q, k, v = split_heads(q, q_num_heads), *(split_heads(x, kv_num_heads) for x in (k, v))
    check_heads(q, k, v)
    k, v = extended(past_key, k), extended(past_value, v)
    queries, keys = q.shape[2], k.shape[2]
    biases = []
    if not q.dtype.is_float:
        raise ModelError(f"its queries must be floats, not {q.dtype}")
    if mask is not None:
        bias = penalty(mask, wide) if mask.dtype is BOOL else ops.cast(mask, wide)
        if opset >= 24 and bias.ndim:  # Before 24, a last axis of one broadcasts.
            short = [*[(0, 0)] * (bias.ndim - 1), (0, keys - bias.shape[-1])]
            bias = ops.pad(bias, short, -math.inf)
        biases.append(bias)
    offset: Value | Dim = 0 if past_key is None else past_key.shape[2]
    if lengths is not None:
        offset = per_entry(lengths) - queries
        biases.append(penalty(key_numbers(keys) < per_entry(lengths), wide))
    behind, ahead = distances(queries, keys, offset), 0 if is_causal else right_window_size
    if ahead >= 0:
        biases.append(penalty(behind >= -min(ahead, I32.highest), wide))
    if left_window_size >= 0:
        biases.append(penalty(behind <= min(left_window_size, I32.highest), wide))
    y, scores = attend(q, k, v, biases, scale, softcap)
    if mask is not None or lengths is not None or left_window_size >= 0:
        # A query that may see no key gives zeros, where the softmax gives NaN.
        sees = ops.reduce(
            "max", ~ops.equal(functools.reduce(Value.__add__, biases), -math.inf), [-1]
        )
        y, scores[3] = ops.where(sees, y, 0), ops.where(sees, scores[3], 0)
    y = ops.cast(merge_heads(y) if merged else y, q.dtype)
    return y, k, v, ops.cast(scores[qk_matmul_output_mode], q.dtype)


def rotated(x: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """Rotates the first pairs of features of each head, by angles `(batch, tokens, pairs)`."""
    pairs, leading = cos.shape[-1], x.shape[:-1]
    cos, sin = (ops.expand_dims(ops.widened(y), [1]) for y in (cos, sin))
    turned, rest = ops.split(ops.widened(x), [2 * pairs, x.shape[-1] - 2 * pairs], -1)
    axis, halves = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    a, b = ops.unstack(ops.reshape(turned, (*leading, *halves)), axis)
    turned = ops.reshape(ops.stack([a * cos - b * sin, a * sin + b * cos], axis), turned.shape)
    return ops.cast(ops.concat([turned, rest], -1), x.dtype)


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
        cos, sin = (ops.take(table, positions, 0, negative="error") for table in (cos, sin))
    if not E.at_most(pairs, shape_as(cos, "... pairs")[-1]):
        raise ModelError(f"angles of shape {cos.shape} are too few for {pairs} pairs of features")
    cos, sin = (ops.slice_axis(table, -1, 0, pairs) for table in (cos, sin))
    y = rotated(heads, cos, sin, interleaved)
    return merge_heads(y) if x.ndim == 3 else y
