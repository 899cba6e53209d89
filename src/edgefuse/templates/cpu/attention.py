"""Attention on a processor: which chains it takes, and which kernels run at which sizes.

Before, three kernels pass the scores of every head through memory:

    for head, query, key: s[head, query, key] = dot(q[head, query], k[head, key])
    for head, query: p[head, query] = softmax(s[head, query])
    for head: y[head] = p[head] @ v[head]

After, only a few rows of scores for a few hundred keys exist at a time:

    if queries <= 3: attention_spans        # reads the keys and values where they are
    else: attention_blocks                  # copies them into panels for register tiles
"""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.fusion import Group
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.templates.attention import Chain, is_softmax
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu import product_rows
from edgefuse.templates.cpu.attention_blocks import Blocks
from edgefuse.templates.cpu.attention_rows import Softmax
from edgefuse.templates.cpu.attention_spans import MOST_QUERIES, Spans
from edgefuse.templates.layer import Layer
from edgefuse.templates.links import is_attention


def accepts(first: Group, second: Group, tensor: Value) -> bool:
    if not is_attention(first, second, tensor):
        return False
    if isinstance(second.op, P.Reduce):
        many = E.as_expr(first.domain[0]).hi > MOST_QUERIES
        return product_rows.suits(first, second, tensor) and (
            many or (len(second.stored) == 1 and is_softmax(second, second.stored[0]))
        )
    sizes = Layer(first.chain()[0]).depth, second.domain[-1]
    return all(isinstance(size, int) for size in sizes) and is_softmax(first, tensor)


def emit(context: KernelContext) -> None:
    if isinstance(context.group.op, P.Reduce):
        product_rows.ProductRows(context).emit()
        return
    chain = Chain(context)
    softmax, few = Softmax(context, chain), E.as_expr(chain.queries) <= MOST_QUERIES
    for template, when in ((Spans, few), (Blocks, ~few)):
        if when is not E.FALSE:
            with context.only_when(when):
                template(softmax).emit()
