"""Planes, groups, three dimensions, sorting and strided loads, between guard pages."""

import math

import numpy as np
import pytest

from edgefuse import operators as ops
from edgefuse.dtypes import I32
from edgefuse.graph import constant
from edgefuse.options import Options
from tests.backends import assert_matches
from tests.graphs import load_function, noise, run_function
from tests.isolation import GuardedDriver, IsolatedModel
from tests.templates.cpu.processors import driver_for

F32, I8, U8 = np.float32, np.int8, np.uint8


def pool(kind, *size, **options):
    return lambda x: ops.pool(kind, x, size, **{"padding": "same", **options})


def conv(group, *size, outputs=None, **options):
    def function(x):
        channels, is_float = x.shape[-1], x.dtype.is_float
        w = constant(noise(outputs or channels, *size, group, dtype=x.dtype.numpy))
        zeros = {} if is_float else {"x_zero": 37, "w_zero": 5}
        y = ops.conv(x, w, groups=channels // group, **{"padding": "same", **zeros, **options})
        return y + constant(noise(y.shape[-1], dtype=y.dtype.numpy))

    return function


def in_planes(function):
    return lambda x: ops.channels_first(function(ops.channels_last(x)))


def summed(x):
    return ops.reduce("add", x, [1, 2])


def reflected(x):
    return ops.pad_from_border(x, [(0, 0), (3, 6)], "reflect")


def by_own_signs(x):
    """Each element's place along the last axis comes from the data."""
    places = ops.cast(ops.clip(abs(x) * 9, 0, x.shape[-1] - 1), I32)
    return ops.gather(x, x.shape, [places], lambda at, n: (*at[:-1], n[0]))


def warped(x):
    """Every plane is read at the same places, which come from the first."""
    places = ops.cast(ops.narrow(x, 0, 0, 1) * 9, I32)
    return ops.gather(x, x.shape, [places, places + 2], lambda at, n: (at[0], *n))


def as_planes(x):
    return ops.channels_first(ops.relu(x))


# Each has the words that its kernel's comment has on AVX2. The axes `m` and `n` vary.
CASES = {
    "wide pool": ("by planes", pool("max", 5, 13), F32, (2, "m", "n", 1)),
    "pool of bytes": ("by planes", pool("min", 3, 3, stride=(2, 2)), I8, (1, "m", "n", 3)),
    "pooled line": ("by planes", in_planes(pool("add", 4, dilation=(3,))), F32, ("m", 9, "n")),
    "pooled volume": (
        "by planes",
        in_planes(pool("max", 2, 3, 2, stride=(2, 1, 2), padding="valid")),
        F32,
        (1, 9, 5, "m", "n"),
    ),
    "planes": ("by planes", in_planes(conv(1, 5, 3, stride=(2, 3))), F32, (2, 9, "m", "n")),
    "tall planes": ("by planes", conv(1, 11, 2, dilation=(2, 1)), U8, (1, "m", "n", 2)),
    "deep planes": ("by planes", in_planes(conv(1, 3, 3, 3)), F32, (1, 9, 4, "m", "n")),
    "depthwise line": ("runs of", conv(1, 7, stride=(2,)), F32, ("m", "n", 21)),
    "depthwise volume": ("runs of", conv(1, 3, 2, 3), U8, (1, 3, "m", "n", 9)),
    "pool of channels": ("runs of", pool("max", 2, 3, 3), F32, (1, 3, "m", "n", 11)),
    "groups of four": ("runs of", conv(4, 3, 3, dilation=(1, 2)), F32, (1, "m", "n", 20)),
    "groups of eight": ("in each group", conv(8, 3, 3, stride=(1, 2)), F32, (2, "m", "n", 24)),
    "uneven groups": ("in each group", conv(7, 5, outputs=38, dilation=(3,)), F32, ("m", "n", 14)),
    "dilated squares": ("squares of", conv(72, 3, 3, dilation=(3, 3)), F32, (2, "m", "n", 72)),
    "gathered": ("map", by_own_signs, F32, ("m", "n", 19)),
    "warped planes": ("map over 1x", warped, F32, (3, "m", "n")),
    "repeated lines": ("copy over 9x1x21", lambda x: ops.tile(x, [1, 11, 3]), F32, ("m", 1, 7)),
    "a lower last tile": ("tiles of 4x24", conv(24, 3, 3, outputs=48), F32, (2, "n", 7, 24)),
    "a lower tile of bytes": ("conv 3x3", conv(9, 3, 3, outputs=16), U8, (1, "n", 13, 9)),
    "patches": ("conv of", conv(3, 4, 4, outputs=130, stride=(4, 4)), F32, (1, "m", "n", 3)),
    "planes a page apart": ("in tiles of 8x8", as_planes, F32, (1, "m", 1024, 21)),
    "volume": ("conv 3x3", conv(3, 3, 3, 3, outputs=10, stride=(2, 1, 1)), U8, (2, 5, "m", "n", 3)),
    "sums of planes": ("rows", in_planes(summed), F32, (2, 9, "m", "n")),
    "sums across groups": ("rows", lambda x: ops.reduce("add", x, [0, 2]), F32, ("m", "n", 4)),
    "short softmax": ("8 at once", lambda x: ops.softmax(x, 2), F32, ("m", "n", 37)),
    "short norm": ("8 at once", lambda x: ops.normalize(x, [2], 1e-5), F32, ("m", "n", 24)),
    "reflected": ("map", reflected, F32, ("n", 77)),
    "strides": ("map", lambda x: math.prod(ops.unstack(x, 2)), F32, ("m", "n", 3)),
}
TYPICAL = (9, 53)


def array_for(name, sizes):
    *_, dtype, shape = CASES[name]
    return noise(*(dict(zip("mn", sizes, strict=True)).get(n, n) for n in shape), dtype=dtype)


def guarded(function, declared=None):
    target = driver_for("x86-64-v3", None).target
    drivers = [GuardedDriver(target, at_end=at_end) for at_end in (True, False)]
    return IsolatedModel(function, drivers, Options(threads=3), declared)


def check(model, function, x):
    (expected,) = run_function(function, [x], "reference")
    assert_matches(*model.run([x]).values(), expected)


@pytest.mark.parametrize("name", CASES)
def test_fixed_and_varying_sizes(name):
    words, function, _, shape = CASES[name]
    fixed, varying = guarded(function), guarded(function, [shape])
    check(fixed, function, array_for(name, TYPICAL))
    ((program, _),) = fixed.compiled.values()
    assert any(words in code.source for code in program.codes)
    for sizes in (TYPICAL, (3, 2), (131, 70), (4, 1000)):
        check(varying, function, array_for(name, sizes))


@pytest.mark.parametrize("cpu", ["x86-64-v4", "cortex-a76"])
def test_other_processors(cpu, tmp_path):
    def function(*inputs):
        return [case[1](x) for case, x in zip(CASES.values(), inputs, strict=True)]

    arrays = [array_for(name, (5, 37)) for name in CASES]
    model = load_function(function, arrays, driver_for(cpu, tmp_path), threads=1)
    expected = run_function(function, arrays, "reference")
    for actual, wanted in zip(model.run(arrays).values(), expected, strict=True):
        assert_matches(actual, wanted)


@pytest.mark.parametrize("name", ["wide pool", "groups of four"])
def test_a_nan_reaches_just_its_own_outputs(name):
    function, x = CASES[name][1], array_for(name, TYPICAL)
    x[0, 4, 20, 0] = np.nan
    check(load_function(function, [x], "cpu"), function, x)


def with_ties(dtype, *shape):
    x = noise(*shape, dtype=dtype)
    if x.dtype.kind != "f":
        ends = np.iinfo(dtype).min, np.iinfo(dtype).max, 0
    else:
        ends = np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0
    places = np.random.default_rng(0).integers(0, 4 * len(ends), shape)
    return np.where(places < len(ends), np.array(ends, dtype)[places % len(ends)], x)


@pytest.mark.parametrize("dtype", [F32, np.float64, I8, np.uint16, np.int64])
@pytest.mark.parametrize("descending", [False, True])
def test_sorts_and_selections_are_stable(dtype, descending):
    def function(x):
        return [ops.argsort(x, 1, descending=descending, count=k) for k in (None, 3, 9)]

    model = guarded(function, [(19, "n")])
    for length in (300, 9, 127, 128):
        x = with_ties(dtype, 19, length)
        x[0] = x[0, 0]
        ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
        order = np.argsort(-ranks if descending else ranks, axis=1, kind="stable").astype(np.int32)
        for y, count in zip(model.run([x]).values(), (length, 3, 9), strict=True):
            assert_matches(y, order[:, :count])
