"""The SPIR-V printer and its part of the legaliser, also for devices that have less."""

import shutil
import struct
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from edgefuse import expr as E
from edgefuse.dtypes import F16, F32, I8, I16, I32, I64, U8, U32, U64
from edgefuse.kernel import ir, rare_functions
from edgefuse.kernel.builder import Builder
from edgefuse.kernel.legalize import legalize
from edgefuse.printers import print_kernel
from edgefuse.printers.spirv import assemble
from tests.gpus import driver_of, kernel_of, run_kernel
from tests.printers.test_c import check_operations, operations_kernel, statements_kernel
from tests.vulkan import BARE, as_if

ITEMS, ROUNDS = 64, 32
RANDOM = np.random.default_rng(0)


def mapped(driver, function, *arrays):
    """`function` of each element, on the device and in NumPy."""
    builder = Builder()
    names = [E.var(f"x{n}", dtype) for n, (dtype, _) in enumerate(arrays)]
    inputs = [ir.Buffer(f"in{n}", x.dtype) for n, x in enumerate(names)]
    result = function(*names)
    out = ir.Buffer("out", result.dtype, writable=True)
    with builder.loop("round", ROUNDS) as round_:
        at = round_ * ITEMS + ir.item_id(0, ITEMS)
        loads = {x: ir.load(buffer, at) for x, buffer in zip(names, inputs, strict=True)}
        builder.store(out, at, E.substitute(result, loads))
    data = [np.resize(np.asarray(x).astype(dtype.numpy), ITEMS * ROUNDS) for dtype, x in arrays]
    found = np.zeros(ITEMS * ROUNDS, result.dtype.numpy)
    run_kernel(driver, kernel_of(builder, (*inputs, out), ITEMS), [*data, found])
    return found, E.evaluate(result, dict(zip(names, data, strict=True)))


@pytest.fixture
def bare():
    return as_if(driver_of("vulkan"), **BARE)


@pytest.mark.parametrize(("dtype", "lanes"), [(I8, 1), (I16, 2), (I64, 2), (U64, 1), (F32, 1)])
def test_operations_on_a_device_that_has_only_words(bare, dtype, lanes):
    check_operations(bare, dtype, lanes)


def any_length(dtype):
    bits = RANDOM.integers(0, 1 << 64, ITEMS * ROUNDS, np.uint64).astype(dtype.numpy)
    return dtype, bits >> RANDOM.integers(0, dtype.bits, len(bits)).astype(dtype.numpy)


@pytest.mark.parametrize("dtype", [I64, U64])
def test_long_integers_in_pairs_of_words(bare, dtype):
    def mixture(a, b):
        rounded = a.cast(F32)
        again = (rounded * 0.5).cast(dtype) + E.bitcast(rounded, U32).cast(dtype)
        return (a / b) ^ E.binary("rem", a, b) * b ^ (a << b) ^ (a >> b) ^ again

    np.testing.assert_array_equal(*mapped(bare, mixture, any_length(dtype), any_length(dtype)))


@pytest.mark.parametrize("double", [False, True])
def test_rescaling_needs_no_long_integers(bare, double):
    shifts = I32, RANDOM.integers(1, 63, ITEMS * ROUNDS)
    multipliers = I32, RANDOM.integers(0, 1 << 31, ITEMS * ROUNDS)

    def scaled(*args):
        return E.rescale(*args, double=double)

    np.testing.assert_array_equal(*mapped(bare, scaled, any_length(I32), multipliers, shifts))


SPECIAL = [0.0, -0.0, 1, -1, 2, -2, 0.5, -3, 89, np.inf, -np.inf, np.nan]


def floats(low, high):
    sizes = np.exp(RANDOM.uniform(np.log(low), np.log(high), ITEMS * ROUNDS))
    return sizes * RANDOM.choice([-1, 1], len(sizes))


@pytest.mark.parametrize("name", rare_functions.FUNCTIONS)
def test_functions_are_within_a_few_units_in_the_last_place(bare, name):
    x = np.concatenate([floats(1e-30, 1e38)[:600], floats(0.05, 100)])
    if name in ("pow", "atan2", "rem"):
        pairs = np.meshgrid(SPECIAL, SPECIAL)
        y = floats(1e-3, 12) if name == "pow" else floats(1e-6, 1e6)
        arrays = [
            (F32, np.append(special, rest)) for special, rest in zip(pairs, (x, y), strict=True)
        ]
        found, expected = mapped(bare, lambda a, b: E.binary(name, a, b), *arrays)
    else:
        found, expected = mapped(bare, lambda a: E.unary(name, a), (F32, np.append(SPECIAL, x)))
    tolerance = {"rem": 0, "pow": 1e-6}.get(name, 6e-7)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=2.0**-126)


@pytest.mark.parametrize("changes", [{}, BARE])
def test_halves_are_rounded_to_the_nearest(changes):
    halves = RANDOM.integers(0, 0x7C00, 500).astype(np.uint16)
    ties = (halves.view(np.float16).astype(float) + (halves + 1).view(np.float16)) / 2
    x = F32, np.concatenate([SPECIAL, ties, floats(1e-8, 1e5)])
    driver = as_if(driver_of("vulkan"), **changes)
    np.testing.assert_array_equal(*mapped(driver, lambda a: a.cast(F16), x))


@pytest.mark.parametrize("space", ["local", "private"])
def test_an_array_holds_values_of_any_type(space):
    builder, out = Builder(), ir.Buffer("out", U8, writable=True)
    array, item = builder.array("mixed", F32, 16, space), ir.item_id(0, 2)
    first = item * 32 if space == "local" else E.ZERO
    builder.store(array, first // 4 + E.lane(4), (item * 4 + E.lane(4)).cast(I32))
    builder.store(array, first // 8 + 2, E.const(-2, I64))
    builder.store(array, first // 2 + 12 + E.lane(4), E.const(-3, I16))
    builder.store(array, first + 1, E.const(7, U8))
    with builder.loop("byte", 32) as n:
        builder.store(out, item * 32 + n, ir.load(array, first + n, dtype=U8))
    found = np.zeros(64, np.uint8)
    run_kernel(driver_of("vulkan"), kernel_of(builder, (out,), 2), [found])
    rows = (struct.pack("4iq4h", n + 7 * 256, n + 1, n + 2, n + 3, -2, *[-3] * 4) for n in (0, 4))
    assert found.tobytes() == b"".join(rows)


def test_a_kernel_takes_more_buffers_than_can_be_pushed():
    builder, inputs = Builder(), [ir.Buffer(f"in{n}", I32) for n in range(20)]
    out = ir.Buffer("out", I32, writable=True)
    for n, buffer in enumerate(inputs):
        builder.store(out, n, ir.load(buffer, 0))
    found, arrays = np.zeros(20, np.int32), [np.int32([n * n]) for n in range(20)]
    run_kernel(driver_of("vulkan"), kernel_of(builder, (*inputs, out)), [*arrays, found])
    assert found.tolist() == [n * n for n in range(20)]


@pytest.mark.parametrize("changes", [{}, BARE])
def test_the_source_is_what_spirv_as_reads(changes):
    if not shutil.which("spirv-as"):
        pytest.skip("spirv-tools is not installed")
    target = replace(driver_of("vulkan").target, **changes)
    kernels = [operations_kernel(dtype, 2, target)[0] for dtype in (I8, I64, F32)]
    for kernel in (*kernels, statements_kernel()):
        source = print_kernel(legalize(kernel, target), target).source
        listings = [
            tool("spirv-dis", "--no-header", given=words)
            for words in (tool("spirv-as", "-o", "-", given=source.encode()), assemble(source))
        ]
        assert renumbered(listings[0]) == renumbered(listings[1])
        tool("spirv-val", "--target-env", "vulkan1.1", given=assemble(source))


def tool(*words, given):
    return subprocess.run([*words, "-"], input=given, stdout=subprocess.PIPE, check=True).stdout


def renumbered(listing):
    numbers = {}
    return [numbers.setdefault(x, len(numbers)) if x[:1] == b"%" else x for x in listing.split()]
