"""When a CUDA kernel may start before the one that it follows has ended."""

import pytest

launches = pytest.importorskip("edgefuse.runtime.cuda.launches")


@pytest.mark.parametrize(
    ("running", "first_resident", "groups", "second_resident", "expected"),
    [
        (108, 1, 96, 4, 4),  # The 24 idle units take four each.
        (132, 1, 96, 4, 1),
        (108, 1, 24, 4, 1),
        (5000, 2, 96, 4, 1),
        (128, 1, 750, 32, 32 / 6),
        (100, 8, 100, 2, 1),
    ],
)
def test_idle_units_take_more_than_their_share(
    running, first_resident, groups, second_resident, expected
):
    first, second = (launches.Kernel(None, None, 132, n) for n in (first_resident, second_resident))
    assert launches.crowding(first, running, second, groups) == pytest.approx(expected)
