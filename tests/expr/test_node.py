"""Interning, on which every `is` between expressions rests."""

import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

from edgefuse import expr as E
from edgefuse.dtypes import F32
from edgefuse.expr import node


def test_threads_get_the_same_node_for_the_same_expression():
    def build(_):
        return [E.var(f"shared{n}") for n in range(5000)]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            first, *others = pool.map(build, range(4))
    finally:
        sys.setswitchinterval(interval)
    assert all(nodes == first for nodes in others)


def test_unused_expressions_are_freed_and_used_ones_stay_the_same():
    kept, chain = E.var("kept", F32) + 1, E.var("root", F32)
    root = weakref.ref(chain)
    for _ in range(100):
        chain = -chain
    del chain
    for n in range(node._interned._limit + 1):
        E.var(f"passing{n}")
    assert root() is None
    assert E.var("kept", F32) + 1 is kept
