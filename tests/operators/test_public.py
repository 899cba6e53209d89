"""The arguments of `ef.ops`."""

import numpy as np
import pytest

import edgefuse as ef


@pytest.mark.parametrize("value", [np.float32(2.5), np.uint8(128)])
def test_pad_takes_a_numpy_scalar(value):
    b, x = ef.Builder(), np.arange(3, dtype=value.dtype)
    b.output("y", ef.ops.pad(b.input("x", x.shape, x.dtype), [(1, 2)], value=value))
    y = ef.load(b.graph(), "reference").run([x])["y"]
    np.testing.assert_array_equal(y, np.pad(x, (1, 2), constant_values=value), strict=True)


def test_dequantize_refuses_floats_rather_than_truncate_them():
    with pytest.raises(ef.InputError, match="takes integers, not float32"):
        ef.ops.dequantize(ef.Builder().input("x", (3,)), scale=0.5)
