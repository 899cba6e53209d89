"""Weights are held once: for tied layers, and for the programs of different sizes."""

import numpy as np
import pytest

from edgefuse import operators as ops
from edgefuse.compiler.pipeline import compile_graph
from edgefuse.compiler.tracing import trace_general
from edgefuse.dtypes import BF16, F32
from edgefuse.graph import constant
from edgefuse.options import Options
from edgefuse.target import NAMED
from tests.backends import assert_matches
from tests.graphs import FunctionFile, load_function, noise
from tests.templates.cpu import cases
from tests.templates.cpu.processors import driver_for

WORDS, DEPTH = 2003, 160
TARGETS = ["x86-64-v3", "x86-64-v4", "cortex-a76"]


def held(function, x, shape, target):
    """The bytes of each different constant."""
    graph = trace_general(FunctionFile(function, [x], [shape])).stages[0].work
    program = compile_graph(graph, NAMED[target], Options())
    return {program.digests[n]: data.nbytes for n, data in program.constants.items()}


def tied(dtype, *, copied):
    """A model, its table as it is stored, and as floats."""
    data, scale = noise(WORDS, DEPTH, dtype=dtype), np.float32(0.25 if dtype is np.int8 else 1)

    def widened(array):
        return constant(array) if dtype is np.float32 else ops.cast(constant(array), F32) * scale

    def function(tokens):
        table = widened(data)
        head = widened(data.T.copy()) if copied else ops.transpose(table)
        return ops.matmul(ops.softmax(ops.take(table, tokens, 0, negative="clamp")), head)

    return function, data, data.astype(np.float64) * scale


@pytest.mark.parametrize("rows", ["tokens", 1, 20])
@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_a_tied_table_is_held_once(dtype, copied, rows):
    function, data, table = tied(dtype, copied=copied)
    tokens = np.linspace(WORDS - 1, 0, 1 if rows == 1 else 20).astype(np.int32)
    for target in TARGETS:
        assert sum(held(function, tokens, (rows,), target).values()) < 1.1 * data.nbytes
    model = load_function(function, [tokens], "cpu", declared=[(rows,)])
    powers = np.exp(table[tokens])
    expected = powers / powers.sum(1, keepdims=True) @ table.T
    assert_matches(model.run([tokens])["y0"], expected.astype(np.float32))


@pytest.mark.parametrize(
    ("rows", "target"), [(1, "x86-64-v4"), (16, "x86-64-v4"), *((126, name) for name in TARGETS)]
)
def test_a_fixed_program_packs_large_weights_as_the_general_one_does(rows, target):
    def function(x):
        return ops.matmul(x, constant(noise(384, 1536)))

    general, fixed = (held(function, noise(1), (n, 384), target) for n in ("tokens", rows))
    assert fixed == general


@pytest.mark.parametrize(
    "function", [cases.dequantized_matmul, cases.dequantized_columns, cases.dequantized_blocks]
)
def test_one_row_and_many_read_the_same_quantized_weights(function):
    nbytes = sum(held(function, noise(1), ("tokens", 352), "x86-64-v4").values())
    assert 403 * 352 <= nbytes < 1.3 * 403 * 352


def decoder(table):
    def function(tokens):
        rows = ops.take(constant(table), tokens, 0, negative="clamp")
        return ops.matmul(rows, constant(table.T.copy()))

    return function


@pytest.mark.parametrize(
    ("saved_as", "cpu"),
    [(np.float16, None), (BF16.numpy, None), (np.float16, "x86-64-v3"), (BF16.numpy, "x86-64-v2")],
)
def test_weights_that_were_saved_in_16_bits_are_held_so(saved_as, cpu, tmp_path):
    table = noise(WORDS, DEPTH).astype(saved_as).astype(np.float32)
    tokens = np.linspace(WORDS - 1, 0, 19).astype(np.int32)
    for target in TARGETS:
        assert sum(held(decoder(table), tokens, ("n",), target).values()) < 0.55 * table.nbytes
    driver = driver_for(cpu, tmp_path) if cpu else "cpu"
    model = load_function(decoder(table), [tokens], driver, declared=[("n",)], threads=2)
    for count in (1, 2, 5, 19):
        expected = table[tokens[:count]].astype(np.float64) @ table.T
        assert_matches(model.run([tokens[:count]])["y0"], expected.astype(np.float32))


@pytest.mark.parametrize("saved_as", [np.float16, BF16.numpy])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_table_that_is_only_gathered_is_held_in_16_bits_too(saved_as, axis):
    table, tokens = noise(WORDS, DEPTH).astype(saved_as).astype(np.float32), np.int32([159, 0, 7])

    def function(tokens):
        return ops.take(constant(table), tokens, axis, negative="clamp")

    assert sum(held(function, tokens, ("n",), "x86-64-v3").values()) == table.nbytes // 2
    model = load_function(function, [tokens], "cpu", declared=[("n",)])
    np.testing.assert_array_equal(model.run([tokens])["y0"], table.take(tokens, axis))


@pytest.mark.parametrize("odd", [1 + 2.0**-12, 1e-9, 1e5, np.nan])
def test_one_weight_that_16_bits_would_change_keeps_all_in_32(odd):
    table = noise(WORDS, DEPTH).astype(np.float16).astype(np.float32)
    table[-1, -1] = odd
    tokens = np.zeros(1, np.int32)
    assert min(held(decoder(table), tokens, ("n",), "x86-64-v4").values()) >= table.nbytes
