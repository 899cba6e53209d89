"""Attention with its projections, masks and caches."""

from __future__ import annotations

from typing import Any

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I32
from edgefuse.errors import ModelError
from edgefuse.expr import Dim
from edgefuse.graph import Value
from edgefuse.importers.expectations import exactly, positive, shape_as, size_in
from edgefuse.importers.onnx.microsoft.quantized import real_product
from edgefuse.importers.onnx.registry import MICROSOFT, Ints, one_of, operator
from edgefuse.importers.onnx.standard.attention import (
    angles_at,
    check_heads,
    extended,
    merge_heads,
    rotary_embedding,
    rotated,
    split_heads,
)
from edgefuse.importers.onnx.standard.convolution import with_bias
from edgefuse.importers.onnx.standard.integers import quantized


def per_entry(x: Value) -> Value:
    """A number for each batch entry, shaped to broadcast against scores."""
    return ops.reshape(ops.cast(x, I32), (x.size, 1, 1, 1))


def _allowed(mask: Value, batch: Dim, keys: Dim) -> Value:
    """A mask is each entry's end, its end and start, or a flag for each key or each pair."""
    if mask.ndim in (2, 3):
        return ops.expand_dims(mask > 0, range(1, 5 - mask.ndim))
    if not any(E.shapes_agree(mask.shape, [n * batch]) for n in (1, 2)):
        raise ModelError(f"a mask of shape {mask.shape} is not supported")
    ends, *starts = ops.unstack(ops.reshape(mask, (1 if E.same(mask.size, batch) else 2, batch)), 0)
    key = ops.iota((1, 1, 1, keys), 3, I32)
    allowed = key < per_entry(ends)
    return allowed & (key >= per_entry(starts[0])) if starts else allowed


def _masked(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    bias: Value | None,
    *,
    mask_filter_value: float = -10000.0,
    scale: float | None = None,
    unidirectional: int = 0,
) -> tuple[Value, Value]:
    """The result with its heads merged, and the scores."""
    (batch, _, queries, _), keys, wide = q.shape, k.shape[2], q.dtype.wide
    biases = [] if bias is None else [ops.cast(bias, wide)]
    if mask is not None:
        allowed = _allowed(mask, batch, keys)
        biases.append(ops.where(allowed, ops.full((), 0, wide), mask_filter_value))
    sight = ops.Sight(keys - queries, ahead=0) if unidirectional else None
    result = ops.attention(q, k, v, masks=biases, sight=sight, scale=scale)
    return ops.cast(merge_heads(result.y), q.dtype), ops.cast(result.masked, q.dtype)


def _self_attention(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
    **options: Any,
) -> tuple[Value, ...]:
    one_of("do_rotary", do_rotary, 0)
    one_of("past_present_share_buffer", past_present_share_buffer, 0)
    widths = qkv_hidden_sizes or [int(projected.shape[-1]) // 3] * 3
    q, k, v = (
        split_heads(x, num_heads)
        for x in ops.split(projected, exactly(3, widths, "hidden sizes"), -1)
    )
    if past is not None:
        k, v = map(extended, exactly(2, ops.unstack(past, 0), "halves of a past"), (k, v))
    y = _masked(q, k, v, mask, bias, **options)[0]
    return (y, ops.stack([k, v], 0)) if E.same_shape(k.shape, v.shape) else (y,)


@operator("Attention", domain=MICROSOFT, attributes_of=(_self_attention, _masked))
def attention(
    x: Value,
    weights: Value,
    bias: Value | None,
    mask: Value | None,
    past: Value | None,
    attention_bias: Value | None,
    **options: Any,
) -> tuple[Value, ...]:
    projected = ops.cast(with_bias(ops.matmul(x, weights, dtype=x.dtype.wide), bias), x.dtype)
    return _self_attention(projected, mask, past, attention_bias, **options)


@operator("QAttention", domain=MICROSOFT, attributes_of=(_self_attention, _masked))
def quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None,
    x_zero: Value | None,
    weight_zero: Value | None,
    past: Value | None,
    **options: Any,
) -> tuple[Value, ...]:
    operands = quantized(x, x_scale, x_zero), quantized(weights, weight_scale, weight_zero, -1)
    projected = ops.cast(real_product(*operands, bias), bias.dtype)
    return _self_attention(projected, mask, past, None, **options)


@operator("MultiHeadAttention", domain=MICROSOFT, attributes_of=_masked)
def multi_head_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    bias: Value | None,
    mask: Value | None,
    attention_bias: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    past_length: Value | None,
    beams: Value | None,
    *,
    num_heads: int,
    **options: Any,
) -> tuple[Value, ...]:
    parts = []
    for x in (query, key, value):
        if x is not None and x.ndim == 5:  # (batch, tokens, heads, parts, size)
            parts += [ops.transpose(part, (0, 2, 1, 3)) for part in ops.unstack(x, 3)]
        elif x is not None:
            parts.append(split_heads(x, num_heads) if x.ndim == 3 else x)
    q, k, v = exactly(3, parts, "tensors of queries, keys and values")
    check_heads(q, k, v, past_key, past_value)
    if bias is not None:
        shifts = ops.split(bias, [num_heads * x.shape[3] for x in parts], 0)
        shifted = [
            x + ops.reshape(y, (num_heads, 1, -1)) for x, y in zip(parts, shifts, strict=True)
        ]
        # Keys and values that come split into heads are a cache, and have their bias already.
        q, k, v = (shifted[0], k, v) if key is not None and key.ndim == 4 else shifted
    if past_length is None or past_key is None or past_value is None:
        present_key, present_value = k, v = extended(past_key, k), extended(past_value, v)
    else:
        start = size_in(past_length)
        beams = beams if q.shape[2] == 1 else None  # ONNX Runtime ignores them for a prompt.
        (k, present_key), (v, present_value) = (
            _in_buffer(past, new, start, beams) for past, new in ((past_key, k), (past_value, v))
        )
    y, scores = _masked(q, k, v, mask, attention_bias, **options)
    return y, present_key, present_value, scores


def _in_buffer(buffer: Value, new: Value, start: Dim, beams: Value | None) -> tuple[Value, Value]:
    """For a cache of a fixed length, whose first `start` rows are the past: the rows to attend to,
    and the cache with the `new` rows in it.

    In a beam search, `beams (batch, width, length)` says which beam holds each row of the past.
    """
    end = start + new.shape[2]
    is_alike = E.shapes_agree(ops.with_axis(buffer.shape, 2, 0), ops.with_axis(new.shape, 2, 0))
    if not (is_alike and E.at_most(0, start) and E.at_most(end, buffer.shape[2])):
        raise ModelError(f"a past of {start} and {new.shape[2]} new tokens do not fit {buffer}")
    updated = ops.overwrite_tokens(buffer, new, start)
    if beams is None:
        return ops.narrow(updated, 2, 0, end), updated
    (batch, width, _), past = (
        shape_as(beams, "batch beams length"),
        ops.narrow(updated, 2, 0, start),
    )
    sources = ops.checked_index(ops.slice_axis(beams, 2, 0, start), width, "error")
    sources += ops.iota((batch, 1, 1), 0, sources.dtype) * width
    entries = ops.reshape(sources, (past.shape[0], 1, start, 1))
    past = ops.gather(past, past.shape, [entries], lambda at, n: (n[0], *at[1:]))
    return extended(past, new), updated


@operator("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_keys: Value,
    total_length: Value,
    cos: Value | None,
    sin: Value | None,
    positions: Value | None,
    attention_bias: Value | None,
    sinks: Value | None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float | None = None,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
) -> tuple[Value, Value, Value]:
    counts = [num_heads, kv_num_heads, kv_num_heads]
    if key is None or value is None:
        q, k, v = ops.split(split_heads(query, sum(counts)), counts, 1)
    else:
        q, k, v = map(split_heads, (query, key, value), counts)
    check_heads(past_key, past_value, attention_bias)
    total, queries, wide = size_in(total_length), q.shape[2], q.dtype.wide
    keys = total if past_key is None else ops.cache_length(past_key, total)
    ends = per_entry(last_keys) + 1
    start = (ends - queries) * E.choose(total, "eq", queries, 0, 1)  # A first prompt may be padded.
    ops.check((start < 0) | (ends > keys), "a length in seqlens_k is out of range")
    if do_rotary:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        if positions is None:
            positions = ops.reshape(start, (start.size, 1)) + ops.iota([queries], 0, I32)
        cos, sin = angles_at(positions, cos, sin)
        q, k = (rotated(x, cos, sin, rotary_interleaved) for x in (q, k))
    k, v = (ops.continue_tokens(*pair, start, keys) for pair in ((past_key, k), (past_value, v)))
    behind = local_window_size - 1 if local_window_size >= 0 else None
    sight = ops.Sight(start, behind, ahead=0) if causal else ops.Sight(start, behind, length=ends)
    biases = []
    if attention_bias is not None:
        unused = (0, k.shape[2] - attention_bias.shape[3])
        biases.append(ops.pad(ops.widened(attention_bias), [(0, 0), (0, 0), (0, 0), unused]))
    if sinks is not None:
        sinks = ops.reshape(sinks, [num_heads])
    elif smooth_softmax == 1:
        sinks = ops.full([1], 0, wide)
    y = ops.attention(
        q, k, v, masks=biases, sight=sight, scale=scale, softcap=softcap, sinks=sinks
    ).y
    return ops.cast(merge_heads(y), q.dtype), k, v


@operator("RotaryEmbedding", domain=MICROSOFT)
def rotary(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    one_of("is_packed_batching", is_packed_batching, 0)
    one_of("scale", scale, 1)
    tokens, width = shape_as(x, "batch ... tokens width")[-2:]
    pairs = positive("the number of angles", shape_as(cos, "positions pairs")[-1])
    each = (x.shape[0], tokens)
    has_each = not E.same(positions.size, 1) and E.shapes_agree(positions.shape, each)
    if not has_each and E.agree(positions.size, 1):  # Only the first token's.
        positions = ops.reshape(positions, (1, 1)) + ops.iota([tokens], 0, positions.dtype)
    return rotary_embedding(
        *(x, cos, sin, positions),
        interleaved=interleaved,
        num_heads=num_heads or int(width // (2 * pairs)),
        rotary_embedding_dim=rotary_embedding_dim,
    )
