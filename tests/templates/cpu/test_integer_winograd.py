"""Winograd's method in integers gives the reference's bits, at the edges of its ranges."""

import numpy as np
import pytest

from edgefuse import operators as ops
from edgefuse.dtypes import U8
from edgefuse.graph import constant
from tests.graphs import load_function, noise
from tests.templates.cpu import cases
from tests.templates.cpu.processors import driver_for
from tests.templates.cpu.test_neon import check, source

pytestmark = pytest.mark.parametrize("cpu", ["cortex-a53", "x86-64-v2", "x86-64-v3", "x86-64-v4"])


def test_winograd_is_exact_for_bytes_and_refuses_what_would_overflow(cpu, tmp_path):
    signs = np.array([1, 1, -1, -1, 1, 1])  # Those of the first and last rows of the transform.
    image = np.resize(signs, 14)[:, None] * np.resize(signs, 19) > 0
    x = cases.image(14, 19, 43 + (cpu != "cortex-a53"), U8, batch=2)
    x[0] = 255 * image[..., None]
    w = noise(45, 3, 3, x.shape[-1], dtype=np.uint8)
    w[0], w[1] = 255, 0

    def function(x):
        return [
            ops.conv(x, constant(w), x_zero=255, w_zero=28, padding="same"),
            ops.conv(x, constant(w), x_zero=0, w_zero=27),
            cases.quantized(x, 36, 3, w_zero=131, relu=False),
        ]

    model = load_function(function, [x], driver_for(cpu, tmp_path), threads=1)
    assert sorted(k.name for k in model.plan.kernels) == ["conv", "winograd", "winograd"]
    check(cpu, tmp_path, function, [x])


@pytest.mark.parametrize(("inputs", "name"), [(114, "winograd"), (116, "conv")])
def test_winograd_takes_only_integer_sums_that_fit_26_bits(inputs, name, cpu, tmp_path):
    def function(x):
        return [ops.conv(x, constant(np.full((24, 3, 3, inputs), 127, np.int8)), x_zero=-128)]

    arrays = [np.full((1, 10, 10, inputs), 127, np.int8)]
    assert f"@{name}" in source(cpu, function, arrays)
    check(cpu, tmp_path, function, arrays)
