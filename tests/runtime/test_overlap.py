"""Which of many arrays share bytes, against NumPy's answer for each two."""

from itertools import combinations

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from edgefuse.runtime import overlap
from tests.api.devices import count_calls

WHOLE = np.zeros((6, 8), np.int16)
VIEWS = st.tuples(st.slices(6), st.slices(8), st.booleans()).map(
    lambda cut: WHOLE[cut[:2]].T if cut[2] else WHOLE[cut[:2]]
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(VIEWS, max_size=6), st.integers(0, 6))
def test_every_overlap_is_found(views, written):
    pairs = combinations(range(len(views)), 2)
    expected = [(m, n) for m, n in pairs if m < written and np.shares_memory(views[m], views[n])]
    assert sorted(overlap.overlapping(views, written)) == expected


def test_parts_that_lie_apart_are_not_compared(monkeypatch):
    compared = count_calls(monkeypatch, overlap, "overlap")
    rows = list(np.zeros((100, 4), np.float32))
    assert list(overlap.overlapping([*rows, rows[40][1:]], 100)) == [(40, 100)]
    assert len(compared) == 1


def test_views_are_apart_only_if_their_owners_differ():
    a, b = np.zeros(8), np.zeros(8)
    assert overlap.overlapping([a[1:], b[1:]], 2) == []
    assert overlap.overlapping([a[1:][2:], b, a], 1) == [(0, 2)]
    assert overlap.overlapping([np.frombuffer(a.data)[1:], a], 1) == [(0, 1)]
