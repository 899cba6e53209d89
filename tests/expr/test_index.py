"""Simplified index arithmetic against the same arithmetic in NumPy."""

import operator
import random

import numpy as np
import pytest

from edgefuse import expr as E
from edgefuse.dtypes import INDEX


class Space:
    """A few variables, some under symbolic extents, at random points of their ranges."""

    def __init__(self, seed):
        self.rng, points = random.Random(seed), np.random.default_rng(seed)
        self.extents = [(E.const(n), np.full(200, n)) for n in self.rng.sample(range(2, 13), 3)]
        if seed % 2:
            for name in ("s0", "s1"):
                symbol = E.var(name, bounds=(2, (1 << 31) - 1))
                self.extents.append((symbol, points.integers(2, 9, 200)))
        self.values = {x: data for x, data in self.extents if not x.is_const}
        for n, (extent, data) in enumerate(self.extents):
            self.values[E.coordinate(f"i{n}", extent)] = points.integers(0, data)

    def extent(self):
        (a, x), (b, y) = self.rng.choices(self.extents, k=2)
        return self.rng.choice([(a, x), (a, x), (a * b, x * y), (a + 1, x + 1), (a - 1, x - 1)])

    def term(self, depth):
        """An expression, and what it comes to at each point."""
        rng = self.rng
        if not depth:
            number = rng.randint(-9, 9)
            return rng.choice([*self.values.items(), (E.const(number), np.full(200, number))])
        (a, x), (b, y) = self.term(depth - 1), self.term(rng.randrange(depth))
        d, z = self.extent()
        match rng.randrange(9):
            case 0 | 1:
                return a * d + b, x * z + y
            case 2:
                return a - b, x - y
            case 3 | 4:
                return a // d, x // z
            case 5:
                return a % d, x % z
            case 6:
                return E.linear([a // d, a % d, b], [d, E.ONE, d]), x + y * z
            case 7:
                return E.minimum(a, b), np.minimum(x, y)
        return E.maximum(a, b), np.maximum(x, y)

    def at_points(self, x):
        return np.broadcast_to(E.evaluate(x, self.values), 200)


@pytest.mark.parametrize("first", range(0, 1200, 300))
def test_simplifying_keeps_values_within_their_bounds(first):
    for seed in range(first, first + 300):
        space = Space(seed)
        x, expected = space.term(space.rng.randint(1, 4))
        np.testing.assert_array_equal(space.at_points(x), expected, f"{seed}: {x}")
        assert x.lo <= expected.min() and expected.max() <= x.hi, (seed, x)
        scalars = {name: int(data[0]) for name, data in space.values.items()}
        assert E.evaluate_size(x, scalars) == expected[0], (seed, x)


def test_comparisons_are_decided_only_where_they_always_hold():
    for seed in range(600):
        space = Space(seed)
        a, x = space.term(space.rng.randint(0, 3))
        for b, y in (space.term(1), space.extent()):
            for compare in (operator.lt, operator.ge):
                np.testing.assert_array_equal(space.at_points(compare(a, b)), compare(x, y), seed)
            np.testing.assert_array_equal(space.at_points(a.eq(b)), x == y, seed)


def test_substitution_agrees_with_evaluation():
    for seed in range(300):
        space = Space(seed)
        x, expected = space.term(3)
        known = {name: E.const(data[0]) for name, data in space.values.items()}
        assert E.substitute(x, known) is E.const(expected[0]), (seed, x)


@pytest.mark.parametrize("width", [E.const(7), E.var("s0", INDEX, bounds=(2, 1 << 30))])
def test_a_reshape_and_its_inverse_leave_no_division(width):
    shape = (E.const(3), width, E.const(10))
    index = tuple(E.coordinate(f"i{n}", extent) for n, extent in enumerate(shape))
    assert E.unflatten(E.flatten(index, shape), shape) == index
    position = E.coordinate("at", width * 30)
    assert E.flatten(E.unflatten(position, shape), shape) is position
