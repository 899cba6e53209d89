"""Pools and norms over images with channels innermost, alone and gathered by the layer before."""

import numpy as np
import pytest

from edgefuse import operators as ops
from edgefuse.dtypes import I32
from tests.backends import assert_matches
from tests.graphs import load_function, noise, run_function
from tests.templates.cpu.processors import driver_for
from tests.templates.cpu.test_channelwise import check, conv, guarded, pool

F32, U8 = np.float32, np.uint8


def pixel_axes(x):
    return list(range(1, x.ndim - 1))


def in_groups(size, function):
    def grouped(x):
        y = ops.reshape(x, (*x.shape[:-1], x.shape[-1] // size, size))
        y = function(y, [*pixel_axes(x), x.ndim])
        return ops.reshape(y, (*y.shape[:-2], -1))

    return grouped


def group_norm(size):
    return in_groups(size, lambda y, axes: ops.normalize(y, axes, 1e-5))


def two_passes(y, axes):
    peak = ops.reduce("max", y, axes)
    return (y - peak) / ops.reduce("add", (y - peak) * y, axes)


def excited(x):
    return x * ops.mean(x, pixel_axes(x))


def summed(x):
    return ops.reduce("add", ops.cast(x, I32) - 3, pixel_axes(x))


def both(x):
    return ops.reduce("max", x, pixel_axes(x)) + ops.reduce("add", x * x, pixel_axes(x))


def after(layer, function):
    return lambda x: function(layer(x))


def pointwise(x):
    return ops.reshape(conv(8, 1, 1, outputs=24)(x), (*x.shape[:-1], 24))


def flipped(x):
    """Its pixels are not where the layer before has put them."""
    return ops.reduce("add", ops.flip(x, [0, 1]), [1, 2])


def by_range(x):
    low, high = (ops.reduce(kind, x, range(x.ndim)) for kind in ("min", "max"))
    return (x - low) / (high - low)


ALONE = {
    "a whole tensor": (by_range, F32, (2, "m", "n", 96)),
    "wide groups alone": (group_norm(32), F32, (2, "m", "n", 64)),
    "pairs": (group_norm(2), F32, (2, "m", "n", 22)),
    "tens": (group_norm(10), F32, (1, "m", "n", 70)),
    "instances": (group_norm(1), F32, (3, "m", "n", 19)),
    "a line": (group_norm(3), F32, ("m", "n", 12)),
    "two passes": (in_groups(4, two_passes), F32, (2, "m", "n", 20)),
    "peaks of groups": (in_groups(3, lambda y, a: ops.reduce("max", y, a)), U8, (2, "m", "n", 9)),
    "two at once": (both, F32, (2, "m", "n", 37)),
    "after a flip": (after(pool("max", 3, 3), flipped), F32, (2, "m", "n", 16)),
}
GATHERED = {
    "a whole layer": (after(conv(8, 1, 1, outputs=32), by_range), F32, (2, "m", "n", 8)),
    "depthwise": (after(conv(1, 3, 3), excited), F32, (2, "m", "n", 24)),
    "chain": (after(after(pointwise, conv(1, 3, 3)), excited), F32, (3, "m", "n", 8)),
    "bytes": (after(conv(1, 3, 3), summed), U8, (2, "m", "n", 19)),
    "pointwise": (after(pointwise, group_norm(3)), F32, (2, "m", "n", 8)),
    "squares": (after(conv(32, 3, 3), group_norm(2)), F32, (2, "m", "n", 32)),
    "narrow groups": (after(conv(4, 3, 3), excited), F32, (2, "m", "n", 20)),
    "wide groups": (after(conv(8, 3, 3), both), F32, (2, "m", "n", 24)),
    "lines": (after(conv(6, 5, outputs=12), group_norm(2)), F32, ("m", "n", 6)),
}
CASES = ALONE | GATHERED
TYPICAL = (21, 53)


def array_for(name, sizes):
    _, dtype, shape = CASES[name]
    return noise(*(dict(zip("mn", sizes, strict=True)).get(n, n) for n in shape), dtype=dtype)


def sources(model):
    ((program, _),) = model.compiled.values()
    return "".join(code.source for code in program.codes)


@pytest.mark.parametrize("name", CASES)
def test_fixed_and_varying_sizes(name):
    function, _, shape = CASES[name]
    fixed, varying = guarded(function), guarded(function, [shape])
    check(fixed, function, array_for(name, TYPICAL))
    assert "; join of" in sources(fixed)
    assert ("with statistics" in sources(fixed)) == (name in GATHERED)
    for sizes in (TYPICAL, (3, 2), (64, 64), (131, 70), (4, 1000)):
        check(varying, function, array_for(name, sizes))
    assert "; join of" in sources(varying)


@pytest.mark.parametrize("cpu", ["x86-64-v4", "cortex-a76"])
def test_other_processors(cpu, tmp_path):
    def function(*inputs):
        return [case[0](x) for case, x in zip(CASES.values(), inputs, strict=True)]

    arrays = [array_for(name, (5, 37)) for name in CASES]
    model = load_function(function, arrays, driver_for(cpu, tmp_path), threads=1)
    expected = run_function(function, arrays, "reference")
    for actual, wanted in zip(model.run(arrays).values(), expected, strict=True):
        assert_matches(actual, wanted)


@pytest.mark.parametrize("name", ["depthwise", "pointwise", "narrow groups"])
def test_the_threads_change_no_bit(name):
    function, x = CASES[name][0], array_for(name, (40, 53))
    one, five = (run_function(function, [x], "cpu", threads=n)[0] for n in (1, 5))
    np.testing.assert_array_equal(one, five)


def test_a_variance_keeps_its_digits_beside_a_large_mean():
    x = noise(1, 300, 300, 8) + F32(1000)
    groups = x.astype(np.float64).reshape(-1, 4, 2)
    centred = groups - groups.mean((0, 2), keepdims=True)
    expected = centred / np.sqrt(centred.var((0, 2), keepdims=True) + 1e-5)
    (actual,) = run_function(group_norm(2), [x], "cpu")
    assert_matches(actual, expected.astype(F32).reshape(x.shape))


@pytest.mark.parametrize("odd", [np.nan, np.inf])
def test_an_odd_value_reaches_just_its_own_group(odd):
    x = array_for("pairs", TYPICAL)
    x[1, 0, 0, 5] = odd
    (y,) = run_function(group_norm(2), [x], "cpu")
    expected = np.zeros(x.shape, bool)
    expected[1, ..., 4:6] = True
    np.testing.assert_array_equal(np.isnan(y), expected)


def test_an_image_without_pixels_has_sums_of_zero():
    function, _, shape = CASES["bytes"]
    model = guarded(function, [shape])
    (y,) = model.run([array_for("bytes", (0, 7))]).values()
    assert_matches(y, np.zeros((2, 1, 1, 19), np.int32))
