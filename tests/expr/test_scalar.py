"""Simplified operations on data against the same operations, unsimplified, in NumPy."""

import random
from fractions import Fraction
from math import floor

import numpy as np
import pytest

from edgefuse import expr as E
from edgefuse.dtypes import F32, I8, I16, I32, I64, U8, U32, U64
from edgefuse.expr.evaluate import apply_numpy

TYPES = (I8, U8, I16, I32, U32, I64, U64, F32)


def edge_values(dtype):
    if dtype.is_float:
        numbers = [0, 1, -1, 0.5, 2, 3, -2.5, 1e-40, 3e38, np.inf, -np.inf, np.nan]
        return np.array(numbers, dtype.numpy)
    small = np.array([0, 1, -1, 2, 3, 7, 8, 31, 100, -100]).astype(dtype.numpy)
    return np.concatenate([small, np.array([dtype.lowest, dtype.highest], dtype.numpy)])


def term(rng, dtype, depth, values):
    """A simplified expression of `dtype`, and the data that its steps give one by one."""
    if not depth:
        if rng.random() < 0.4:
            number = rng.choice(edge_values(dtype))
            return E.const(number, dtype), np.full(64, number)
        name = E.var(f"x{rng.randrange(2)}", dtype)
        data = np.array(rng.choices(edge_values(dtype), k=64))
        return name, values.setdefault(name, data)
    if rng.random() < 0.25:
        a, x = term(rng, rng.choice(TYPES[:-1]), depth - 1, values)
        return a.cast(dtype), x.astype(dtype.numpy)
    (a, x), (b, y) = (term(rng, dtype, n, values) for n in (depth - 1, rng.randrange(depth)))
    bitwise = [] if dtype.is_float else ["and", "or", "xor", "shl", "shr"]
    op = rng.choice(["add", "sub", "mul", "div", "rem", "min", "max", "abs", "neg", "if", *bitwise])
    if op == "if":
        test = rng.choice(["lt", "le", "eq"])
        holds = {"lt": x < y, "le": x <= y, "eq": x == y}[test]
        return E.select(E.compare(test, a, b), b, a), np.where(holds, y, x)
    if op in ("abs", "neg"):
        return E.unary(op, a), apply_numpy(op, dtype, None, [x])
    if op == "div" and dtype.is_float:  # The sign of a zero is not kept.
        b, y = abs(b), abs(y)
    return E.binary(op, a, b), apply_numpy(op, dtype, None, [x, y])


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_simplifying_keeps_values_within_their_bounds(dtype):
    for seed in range(250):
        values = {}
        x, expected = term(random.Random(seed), dtype, 1 + seed % 4, values)
        actual = np.broadcast_to(E.evaluate(x, values), 64)
        np.testing.assert_array_equal(actual, expected, f"{seed}: {x}")
        if dtype.is_integer:
            assert x.lo <= int(expected.min()) and int(expected.max()) <= x.hi, (seed, x)


@pytest.mark.parametrize("double", [False, True])
def test_rescale_rounds_as_stated(double):
    rng = random.Random(0)
    for _ in range(500):
        shift = rng.randint(31, 42)
        multiplier = rng.choice([1 << 30, rng.randrange(1 << 30, 1 << 31)])
        x = rng.randint(-40, 40) << rng.randrange(12)
        expected = floor(Fraction(x * multiplier, 1 << shift) + Fraction(1, 2))
        if double:
            high = floor(Fraction(x * multiplier, 1 << 31) + Fraction(1, 2))
            size = floor(Fraction(abs(high), 1 << (shift - 31)) + Fraction(1, 2))
            expected = size if high >= 0 else -size
        assert E.rescale(E.const(x, I32), multiplier, shift, double=double).value == expected
