"""The conversions of narrow types in integer arithmetic, against ml_dtypes."""

import numpy as np
import pytest

from edgefuse import expr as E
from edgefuse.dtypes import F32, I32, dtype_named, unsigned
from edgefuse.kernel import narrow

FLOATS = ["float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"]
FLOATS += ["float8_e5m2fnuz", "float8_e8m0fnu", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"]
INTEGERS = ["int2", "int4", "uint2", "uint4"]


def every_value(dtype):
    return np.arange(1 << dtype.bits).astype(unsigned(dtype.itemsize).numpy).view(dtype.numpy)


def assert_same(actual, expected):
    with np.errstate(invalid="ignore"):
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize("name", FLOATS + INTEGERS)
def test_decodes_every_value(name):
    dtype = dtype_named(name)
    bits, values = E.var("bits", unsigned(dtype.itemsize)), every_value(dtype)
    decoded = E.evaluate(narrow.decode(bits, dtype), {bits: values.view(bits.dtype.numpy)})
    assert_same(decoded, values)


@pytest.mark.parametrize("name", FLOATS)
def test_encodes_values_ties_and_their_neighbours(name):
    dtype, x = dtype_named(name), E.var("x", F32)
    with np.errstate(all="ignore"):
        exact = np.unique(every_value(dtype).astype(np.float32))
        ties = exact[1:] / 2 + exact[:-1] / 2
        beyond = np.float32([0, -0.0, 1e-45, -1e-45, 3e38, -3e38, np.inf, -np.inf, np.nan])
        near = [np.nextafter(ties, np.float32(side)) for side in (np.inf, -np.inf)]
        data = np.concatenate([exact, ties, *near, exact * np.float32(1.04), beyond])
        expected = data.astype(dtype.numpy)
    assert_same(E.evaluate(narrow.encode(x, dtype), {x: data}).view(dtype.numpy), expected)


@pytest.mark.parametrize("name", INTEGERS)
def test_integers_wrap(name):
    dtype, x, data = dtype_named(name), E.var("x", I32), np.arange(-40, 40, dtype=np.int32)
    encoded = E.evaluate(narrow.encode(x, dtype), {x: data})
    assert_same(encoded.view(dtype.numpy), data.astype(dtype.numpy))
