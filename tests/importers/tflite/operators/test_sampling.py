"""Random numbers: the same streams as LiteRT's, run after run."""

import numpy as np

import edgefuse as ef
from tests.importers.tflite.builder import GraphBuilder, options
from tests.importers.tflite.cases import assert_cases_equal_litert, fed


def test_seeded_streams(backend):
    g = GraphBuilder()
    for seeds, shape in (((-3, 1 << 40), [8]), ((7, 0), [3, 2, 1])):
        table = options("Random", seed=seeds[0], seed2=seeds[1])
        g.case("RANDOM_UNIFORM", [g.constant([*shape, 5])], "float32", table)
        g.case("RANDOM_STANDARD_NORMAL", [g.constant(shape)], "float32", table)
        logits = g.random((3, 6))
        logits[0, 2], logits[1, 5] = -np.inf, np.nan
        dtype = "int64" if seeds[1] else "int32"
        g.case("MULTINOMIAL", [g.input(logits), g.constant(21)], dtype, table)
    assert_cases_equal_litert(g, backend, runs=[g.feeds] * 3)


def test_bit_generators(backend):
    g = GraphBuilder()
    for algorithm, words, dtype in ((0, 2, "uint32"), (1, 3, "uint64"), (2, 2, "int32")):
        state = fed(g, [0x123456789ABCDEF, (1 << 32) - 2, 99][:words], "uint64")
        results = [
            g.tensor("uint64", (words,), name=f"state {algorithm}"),
            g.tensor(dtype, (3, 5), name=f"bits {algorithm}"),
        ]
        table = options("StablehloRngBitGenerator", algorithm=algorithm)
        g.output(*g.add("STABLEHLO_RNG_BIT_GENERATOR", [state], results, table))
    assert_cases_equal_litert(g, backend)


def test_without_seeds_each_node_and_run_differs():
    g = GraphBuilder()
    for _ in range(2):
        g.case("RANDOM_UNIFORM", [g.constant([1000])], "float32", options("Random"))
    model = ef.load(g.build(), "reference")
    draws = np.array([y for _ in range(2) for y in model.run({}).values()])
    assert np.abs(np.corrcoef(draws) - np.eye(4)).max() < 0.15
    assert np.abs(draws.mean(1) - 0.5).max() < 0.05
