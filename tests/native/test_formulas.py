"""Native sizes, against Python's integers and NumPy's floats."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgefuse import expr as E
from edgefuse.dtypes import BOOL, F32, F64, I8, I32, I64, INDEX
from edgefuse.native.formulas import Formulas

A, B = (E.var(name, bounds=(-1000, 1000)) for name in "ab")
seeded = settings(derandomize=True, deadline=None, max_examples=300)


def through(dtype, function):
    return lambda x, y: function(x.cast(dtype), y.cast(dtype)).cast(I64).cast(INDEX)


def rounded(name, dtype):
    return through(dtype, lambda x, y: E.unary(name, x / 4 - y * 0.3))


JOINS = [
    lambda x, y: x + y * 3,
    lambda x, y: x - y,
    lambda x, y: E.clamp(x, -999, 999) * E.clamp(y, -999, 999),
    lambda x, y: x // E.maximum(y, 1),
    lambda x, y: x % E.maximum(y, 1),
    lambda x, y: x // 7 + y % 5,
    E.minimum,
    E.maximum,
    lambda x, y: E.select((x < y) ^ x.eq(3) | ~(y <= 0) & (x >= 9), x, -y),
    *(through(dtype, lambda x, y: x / y) for dtype in (I32, I64)),
    through(I64, lambda x, y: E.binary("rem", x, y) + abs(y)),
    through(I8, lambda x, y: x * y - x),
    through(F32, lambda x, y: E.unary("sqrt", abs(x)) * 10 + E.minimum(x, -y)),
    through(F32, lambda x, y: (x <= y * 0.5).cast(F32) + x.cast(BOOL).cast(F32)),
    *(rounded(n, t) for n in ("floor", "ceil", "trunc", "rint", "round") for t in (F32, F64)),
]
SIZES = st.recursive(
    st.sampled_from([A, B, A + 2, B * 2 - 1]),
    lambda parts: st.builds(lambda join, x, y: join(x, y), st.sampled_from(JOINS), parts, parts),
    max_leaves=6,
)
VALUES = st.integers(-1000, 1000) | st.integers(-2, 2)


def native(x, a, b):
    formulas = Formulas([A, B])
    register = formulas.register(x)
    return int(formulas.at([a, b])[register.number])


@seeded
@given(SIZES, VALUES, VALUES)
def test_every_operation(x, a, b):
    assert native(x, a, b) == E.evaluate_size(x, {A: a, B: b})


@pytest.mark.parametrize("size", [A * A * B * B, (A - 2) * (B - 2) * A * B * 4])
def test_a_size_that_overflows_stays_too_large(size):
    assert native(size, 2**31 - 1, 2**31 - 1) == 2**63 - 1


@seeded
@given(st.lists(st.integers(0, 3000), min_size=1, max_size=8), st.sampled_from([3072, 1 << 62]))
def test_first_fit_takes_the_lowest_place_that_is_free(lengths, cap):
    """Every other tensor is a rival, so that gaps open."""
    formulas, ranges = Formulas([A]), []
    for n, nbytes in enumerate(lengths):
        start = formulas.first_fit(formulas.constant(nbytes), ranges[n % 2 :: 2][::-1], cap)
        formulas.variable(name := E.var(f"start{n}"), start)
        ranges.append((start, formulas.register(name + nbytes)))
    registers = formulas.at([0])
    placed = [(registers[start.number], registers[end.number]) for start, end in ranges]
    for n, (start, end) in enumerate(placed):
        taken, nbytes = np.zeros(40_000, bool), end - start
        for low, high in placed[:n][n % 2 :: 2]:
            taken[low:high] = True
        places = range(0, len(taken), 64 if nbytes >= 1024 else 16)
        free = (at for at in places if at % cap + nbytes <= cap and not taken[at:][:nbytes].any())
        assert start == next(free)
