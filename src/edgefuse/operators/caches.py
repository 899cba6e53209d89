"""Writing new tokens into a key-value cache of shape `(batch, heads, tokens, size)`."""

from __future__ import annotations

from edgefuse.dtypes import I32
from edgefuse.errors import ModelError
from edgefuse.expr import Dim, at_most, larger, select, shapes_agree
from edgefuse.graph import Value, apply, as_value, current_trace
from edgefuse.graph.primitives import axes_of
from edgefuse.operators.elementwise import full
from edgefuse.operators.indexing import scatter
from edgefuse.operators.movement import pad, with_axis


def overwrite_tokens(cache: Value, new: Value, start: Value | Dim) -> Value:
    """`cache` with `new` from token `start` on, which may differ between the batch's entries.

    The caller has checked that they fit.
    """
    return scatter(
        cache,
        new,
        [as_value(start, I32)],
        lambda at, first: (*at[:2], at[2] + first[0], at[3]),
        unique=True,
    )


def cache_length(past: Value, tokens: Dim) -> Dim:
    """Of a cache that is to hold `tokens`. It grows, unless it is state of a fixed length."""
    declared = current_trace().fed_back.get(past)
    if not (declared and isinstance(declared[2], int)):
        return larger(tokens, past.shape[2])
    if not at_most(tokens, past.shape[2]):
        raise ModelError(f"{tokens} tokens do not fit a cache of {declared[2]}")
    return past.shape[2]


def continue_tokens(past: Value | None, new: Value, start: Value, length: Dim) -> Value:
    """A cache of `length` tokens: the past up to each entry's `start`, then `new`, then zeros.

    If the model feeds the cache back to itself, old tokens stay in place of those zeros. They do
    so too in a runtime that is given one buffer for the past and the present.
    """
    if past is None:
        return overwrite_tokens(full(with_axis(new.shape, 2, length), 0, new.dtype), new, start)
    if not shapes_agree(*(with_axis(x.shape, 2, 0) for x in (past, new))):
        raise ModelError(f"cannot add {new} to a cache {past}")
    cache = pad(past, [(0, 0), (0, 0), (0, length - past.shape[2]), (0, 0)])
    if past not in current_trace().fed_back:
        token = axes_of(cache.shape)[2].cast(I32)
        cache = apply(lambda old, first: select(token < first, old, 0), cache, start)
    return overwrite_tokens(cache, new, start)
