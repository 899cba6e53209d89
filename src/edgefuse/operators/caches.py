"""Writing new tokens into a key-value cache of shape `(batch, heads, tokens, size)`."""

from __future__ import annotations

from edgefuse.dtypes import I32
from edgefuse.errors import ModelError
from edgefuse.expr import Dim, shapes_agree
from edgefuse.graph import Value, as_value, current_trace
from edgefuse.operators.elementwise import full, iota, where
from edgefuse.operators.indexing import gather, scatter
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


def continue_tokens(past: Value | None, new: Value, start: Value, length: Dim) -> Value:
    """A cache of `length` tokens: the past up to each entry's `start`, then `new`, then zeros.

    If the model feeds the cache back to itself, old tokens stay in place of those zeros. They do
    so too in a runtime that is given one buffer for the past and the present.
    """
    if past is not None and not shapes_agree(*(with_axis(x.shape, 2, 0) for x in (past, new))):
        raise ModelError(f"cannot add {new} to a cache {past}")
    if past is not None and past in current_trace().fed_back:
        longer = pad(past, [(0, 0), (0, 0), (0, length - past.shape[2]), (0, 0)])
        return overwrite_tokens(longer, new, start)
    shape = with_axis(new.shape, 2, length)
    offset = iota(shape, 2, I32) - start
    rows = gather(new, shape, [offset], lambda at, n: (*at[:2], n[0], at[3]))
    cache = where((offset >= 0) & (offset < new.shape[2]), rows, full((), 0, new.dtype))
    if past is None:
        return cache
    return where(offset < 0, gather(past, shape, [], lambda at, _: at), cache)
