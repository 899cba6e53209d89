"""Attention and rotary embedding.

Attention is a product, a softmax and a product, which fusion joins into one kernel. It is spelled
so that the kernel can tell which heads share their keys, and which keys a query cannot see.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from edgefuse import expr as E
from edgefuse.dtypes import BOOL, I32
from edgefuse.errors import ModelError
from edgefuse.expr import Dim, Expr
from edgefuse.graph import Value, apply, as_value
from edgefuse.graph import primitives as P
from edgefuse.operators.convolution import matmul
from edgefuse.operators.elementwise import cast, equal, generate, unary, where, widened
from edgefuse.operators.movement import (
    broadcast_to,
    concat,
    expand_dims,
    flip,
    reshape,
    split,
    transpose,
)
from edgefuse.operators.reduction import reduce


@dataclass(frozen=True)
class Sight:
    """The keys that a query sees, by position. A tensor holds a number for each batch entry."""

    first: Value | Dim = 0
    """Where the first query stands among the keys."""
    behind: int | None = None
    """How many keys before its own a query sees. None is all of them."""
    ahead: int | None = None
    """How many keys after its own. It is 0 in causal attention."""
    length: Value | None = None
    """How many of the keys are not padding."""


class Attended(NamedTuple):
    """The result, and the scores at each stage."""

    y: Value
    scaled: Value
    capped: Value
    masked: Value
    probabilities: Value


def attention(
    q: Value,
    k: Value,
    v: Value,
    *,
    masks: Sequence[Value] = (),
    sight: Sight | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: Value | None = None,
    zero_if_blind: bool = False,
) -> Attended:
    """Of `(batch, heads, tokens, size)` tensors, in their wide type. Consecutive heads of queries
    may share one head of keys and values.

    A float mask is added to the scores, and a bool mask is true for the keys that are seen.
    `sinks` has a score for each head, which takes part in the softmax and has no value. A query
    that sees no key gives NaN, or zeros with `zero_if_blind`.
    """
    q, k, v = map(widened, (q, k, v))
    k, v = _shared(k, q.shape[1]), _shared(v, q.shape[1])
    size = q.shape[3]
    if not E.at_most(1, size):
        raise ModelError(f"the size of a head must be positive, not {size}")
    default = size**-0.5 if isinstance(size, int) else 1 / unary("sqrt", as_value(size, q.dtype))
    scaled = matmul(q, transpose(k, (0, 1, 3, 2))) * (scale or default)
    masked = capped = unary("tanh", scaled / softcap) * softcap if softcap > 0 else scaled
    if biases := [cast(mask, q.dtype) for mask in masks if mask.dtype is not BOOL]:
        masked += functools.reduce(Value.__add__, biases)
    for mask in masks:
        masked = where(mask, masked, -math.inf) if mask.dtype is BOOL else masked
    if not E.shapes_agree(masked.shape, scaled.shape):
        raise ModelError(f"the masks {list(masks)} do not fit scores of shape {scaled.shape}")
    if sight is not None:
        masked = _within(sight, masked)

    peak = reduce("max", masked, [3])
    powers = unary("exp", masked - peak)
    total = reduce("add", powers, [3])
    if sinks is not None:
        total += unary("exp", reshape(cast(sinks, q.dtype), (-1, 1, 1)) - peak)
    probabilities = powers * (1 / total)
    if zero_if_blind:
        probabilities = where(equal(peak, -math.inf), 0, probabilities)
    return Attended(matmul(probabilities, v), scaled, capped, masked, probabilities)


def _shared(x: Value, heads: Dim) -> Value:
    """Keys or values, with each head repeated for the query heads that share it."""
    batch, own, *rest = x.shape
    if not (E.at_most(1, own) and E.agree(heads % own, 0)):
        raise ModelError(f"{heads} query heads cannot share {own} key heads")
    copies = broadcast_to(expand_dims(x, [2]), (batch, own, heads // own, *rest))
    return reshape(copies, (batch, heads, *rest))


def _within(sight: Sight, scores: Value) -> Value:
    """One `Map` of the scores and their coordinates, so that no mask can come to be stored."""
    query, key = (axis.cast(I32) for axis in P.axes_of(scores.shape)[2:])

    def per_entry(x: Value | Dim) -> Value:
        if not isinstance(x, Value):
            return as_value(x, I32)
        if not E.either((x.size, "eq", scores.shape[0]), (x.size, "eq", 1)):
            raise ModelError(f"{x.size} lengths do not fit a batch of {scores.shape[0]}")
        return reshape(cast(x, I32), (x.size, 1, 1, 1))

    def hide(score: Expr, first: Expr, length: Expr | None = None) -> Expr:
        seen = E.TRUE if length is None else key < length
        if sight.ahead is not None:
            seen &= key - (query + first) <= min(sight.ahead, I32.highest)
        if sight.behind is not None:
            seen &= query + first - key <= min(sight.behind, I32.highest)
        return E.select(seen, score, -math.inf)

    numbers = [per_entry(x) for x in (sight.first, sight.length) if x is not None]
    return apply(hide, scores, *numbers)


def rotate(x: Value, cos: Value, sin: Value, *, interleaved: bool) -> Value:
    """Rotary embedding: turns pairs among the first features of `x`, and keeps the rest.

    The tables broadcast against `x`, and have an entry for each feature that turns. A pair is two
    neighbors if `interleaved`, and else one feature from each half.
    """
    pairs = cos.shape[-1] // 2
    axis, halves = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    turned, rest = split(widened(x), [2 * pairs, x.shape[-1] - 2 * pairs], -1)
    own, cos, sin = (reshape(widened(y), (*y.shape[:-1], *halves)) for y in (turned, cos, sin))
    signs = generate((2, 1)[:-axis], lambda half, *_: (2 * half - 1).cast(own.dtype))
    own = apply(lambda a, b, c, s, k: a * c + b * (s * k), own, flip(own, [axis]), cos, sin, signs)
    return cast(concat([reshape(own, turned.shape), rest], -1), x.dtype)


def for_both_of_a_pair(table: Value, *, interleaved: bool) -> Value:
    """A table with an entry for each pair of features, as `rotate` takes it."""
    *leading, pairs = table.shape
    axis, halves = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    both = broadcast_to(expand_dims(table, [axis]), (*leading, *halves))
    return reshape(both, (*leading, 2 * pairs))
