"""Interning, on which every `is` between expressions rests."""

import sys
from concurrent.futures import ThreadPoolExecutor

from edgefuse import expr as E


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
