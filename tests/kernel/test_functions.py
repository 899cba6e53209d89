"""The vector forms of float32 functions, against float64."""

import math

import numpy as np
import pytest

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32
from edgefuse.kernel.functions import FUNCTIONS, exp_up_to_one
from tests.graphs import run_function

EXACT = {"erf": np.vectorize(math.erf), "sigmoid": lambda x: 1 / (1 + np.exp(-x))}


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "pow"])
def test_is_within_a_few_units_in_the_last_place(name):
    rng, x = np.random.default_rng(0), E.var("x", F32)
    anywhere = rng.integers(0, 1 << 32, 20_000).astype(np.uint32).view(np.float32)
    edges = [0, -0.0, 1, -1, 88.7, 88.8, -87.3, -104, np.inf, -np.inf, np.nan]
    edges += [*np.linspace(88.7228, 88.7229, 30), *np.linspace(-87.3366, -87.3365, 30)]
    with np.errstate(all="ignore"):
        data = np.concatenate(
            [anywhere, rng.uniform(-5, 5, 20_000), rng.uniform(-90, 90, 5_000), edges]
        ).astype(np.float32)
        exact = (EXACT.get(name) or getattr(np, name))(data.astype(np.float64))
        expected = exact.astype(np.float32)
    actual = E.evaluate(FUNCTIONS[name](x), {x: data})
    tiny = 2 * np.finfo(np.float32).tiny  # Subnormal results may be zero.
    np.testing.assert_allclose(actual, expected, rtol=4 * np.finfo(np.float32).eps, atol=tiny)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_a_sine_is_accurate_next_to_its_zeros(name):
    """Among these is the float32 that comes nearest of all to a multiple of pi / 2."""
    x, near = E.var("x", F32), np.arange(200_000) * (np.pi / 2)
    data = np.float32([*near, -0.0, 1e-45, 16367173 * 2.0**72, 16367173 * 2.0**73])
    actual = E.evaluate(FUNCTIONS[name](x), {x: data})
    expected = getattr(np, name)(data.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(actual, expected, rtol=2 * np.finfo(np.float32).eps)
    np.testing.assert_array_equal(np.signbit(actual), np.signbit(expected))
    assert actual[0] == expected[0]


def powers_on_the_processor(x, y):
    arrays = [np.float32(a).ravel() for a in np.broadcast_arrays(x, y)]
    (actual,) = run_function(lambda a, b: ops.binary("pow", a, b), arrays, "cpu")
    with np.errstate(all="ignore"):
        return actual, np.power(*np.float64(arrays)).astype(np.float32)


def test_a_power_is_within_one_unit_in_the_last_place():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 1 << 31, 40_000).astype(np.uint32).view(np.float32)
    x[::2] = rng.uniform(0.99, 1.01, 20_000)
    with np.errstate(all="ignore"):
        y = rng.uniform(-155, 135, len(x)) / np.log2(np.float64(x))
        actual, expected = powers_on_the_processor(x, y)
    np.testing.assert_allclose(actual, expected, rtol=np.finfo(np.float32).eps, atol=1.5e-45)


def test_whole_powers_and_special_ones_are_exact():
    special = [0, 1, 2, 4, 2.0**-140, 2.0**100, np.inf]
    x = np.array([*special, *np.negative(special), -0.0, np.nan, 3, -5, 7, 9])[:, None]
    y = [0, 1, -1, 2, -2, 3, 5, 7, 0.5, 1.5, 2**24 + 2, -1e30, np.inf, -np.inf, np.nan]
    actual, expected = powers_on_the_processor(x, y)
    np.testing.assert_array_equal(actual, expected)
    assert np.array_equal(*(np.signbit(a[~np.isnan(a)]) for a in (actual, expected)))


def test_the_power_of_a_softmax_has_the_bits_of_exp():
    data = np.float32([*np.linspace(-90, 0, 50_000), -0.0, -np.inf, np.nan, -1e30, -87.3365])
    x = E.var("x", F32)
    actual, expected = (E.evaluate(f(x), {x: data}) for f in (exp_up_to_one, FUNCTIONS["exp"]))
    np.testing.assert_array_equal(actual, expected)
