from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgefuse.memory.planner import Packer, live_bytes


def assert_apart(lifetimes, sizes, offsets):
    """Step by step, so that it shares no reasoning with the planner."""
    alive = {}
    for n, (first, last) in enumerate(lifetimes):
        for step in range(first, last + 1):
            alive.setdefault(step, []).append((offsets[n], offsets[n] + sizes[n]))
    for spans in alive.values():
        spans = sorted(span for span in spans if span[0] < span[1])
        assert all(a[1] <= b[0] for a, b in pairwise(spans))


tensors = st.lists(
    st.tuples(st.integers(0, 12), st.integers(0, 5), st.integers(0, 5000), st.integers(0, 5000)),
    max_size=25,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(tensors, st.sampled_from([5056, 8192, 1 << 62]))
def test_live_tensors_never_overlap(tensors, cap):
    lifetimes = [(first, first + length) for first, length, _, _ in tensors]
    packer = Packer(lifetimes, cap)
    for sizes in ([t[2] for t in tensors], [t[3] for t in tensors]):
        offsets = packer.offsets(sizes)
        assert_apart(lifetimes, sizes, offsets)
        for at, nbytes in zip(offsets, sizes, strict=True):
            assert at % cap + nbytes <= cap
            assert nbytes < 16 or at % 16 == 0


def random_tensors(count, longest, seed=0):
    rng = np.random.default_rng(seed)
    lifetimes = [(n, n + int(rng.integers(1, longest))) for n in range(count)]
    return lifetimes, (rng.integers(1, 1000, count) * 256).tolist()


@pytest.mark.parametrize("cap", [1 << 20, 1 << 62])
def test_crowded_lifetimes(cap):
    lifetimes, sizes = random_tensors(400, 300)
    offsets = Packer(lifetimes, cap).offsets(sizes)
    assert_apart(lifetimes, sizes, offsets)
    assert all(at % cap + nbytes <= cap for at, nbytes in zip(offsets, sizes, strict=True))


def test_ten_thousand_tensors():
    lifetimes, sizes = random_tensors(10_000, 8)
    offsets = Packer(lifetimes).offsets(sizes)
    assert_apart(lifetimes, sizes, offsets)
    assert max(map(sum, zip(offsets, sizes, strict=True))) <= 1.1 * max(
        live_bytes(lifetimes, sizes)
    )


def test_a_chain_needs_only_its_widest_pair():
    sizes = [64 * n for n in (3, 9, 2, 8, 7, 1, 9, 4)]
    offsets = Packer([(n, n + 1) for n in range(len(sizes))]).offsets(sizes)
    assert max(map(sum, zip(offsets, sizes, strict=True))) == 64 * 15
