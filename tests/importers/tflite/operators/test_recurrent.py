"""LSTM, RNN and SVDF. Each file runs several times, so that the state is checked too."""

import numpy as np
import pytest

import edgefuse as ef
from tests.backends import BACKENDS
from tests.importers.tflite.builder import GraphBuilder, options
from tests.importers.tflite.cases import THOROUGH_BACKENDS, assert_cases_equal_litert, fresh_feeds
from tests.importers.tflite.oracle import LiteRT, assert_all_match

BATCH, STEPS, FEATURES, CELLS = 2, 3, 5, 8
RELU, RELU6, TANH = 1, 3, 4
HYBRID_TOLERANCE = 5e-2
VARIANTS = ["", "coupled peephole", "peephole projection clip", "norm coupled projection", "norm"]
FEWER_ON_GPUS = [
    (backend, kind)
    for backend in BACKENDS
    for kind in ("float", "hybrid")
    if kind == "float" or backend in THOROUGH_BACKENDS
]


def matrix(g, kind, *shape):
    if kind == "float":
        return g.constant(g.random(shape, "float32", -0.6, 0.6))
    return g.constant(g.random(shape, "int8", -127, 127), scale=g.rng.uniform(0.002, 0.006))


def sequence(g, time_major, dtype="float32", **declared):
    shape = (STEPS, BATCH, FEATURES) if time_major else (BATCH, STEPS, FEATURES)
    return g.input(g.random(shape, dtype), **declared)


def for_gates(variant, make):
    return [None if n == 0 and "coupled" in variant else make() for n in range(4)]


def lstm_weights(g, kind, variant):
    """Inputs 1 to 17 of an LSTM, and the width of its output."""
    width = 6 if "projection" in variant else CELLS

    def bias(size):
        if kind == "integer":
            return g.constant(g.random((size,), "int32", -3000, 3000), scale=1e-4)
        return g.constant(g.random((size,), "float32", -0.5, 0.5))

    def peephole():
        if kind == "integer":
            return g.constant(g.random((CELLS,), "int16", -32767, 32767), scale=2e-5)
        return matrix(g, kind, CELLS)

    def recurrent():
        return matrix(g, "float", CELLS) if "diagonal" in variant else matrix(g, kind, CELLS, width)

    return [
        *for_gates(variant, lambda: matrix(g, kind, CELLS, FEATURES)),
        *for_gates(variant, recurrent),
        *(for_gates(variant, peephole)[:3] if "peephole" in variant else [None] * 3),
        *for_gates(variant, lambda: bias(CELLS)),
        *([matrix(g, kind, width, CELLS), bias(width)] if width != CELLS else [None] * 2),
    ], width


def lstm_options(name, variant, activation=TANH, **fields):
    clips = {"cell_clip": 0.7, "proj_clip": 0.3} if "clip" in variant else {}
    return options(name, fused_activation_function=activation, **clips, **fields)


def float_state(g, *widths):
    return [g.variable("float32", (BATCH, width)) for width in widths]


def check(g, backend, kind):
    tolerance = HYBRID_TOLERANCE if kind == "hybrid" else 1e-4
    assert_cases_equal_litert(g, backend, runs=fresh_feeds(g, 3), tolerance=tolerance)


@pytest.mark.parametrize(("backend", "kind"), FEWER_ON_GPUS, indirect=["backend"])
def test_lstm(backend, kind):
    g = GraphBuilder()
    for n, variant in enumerate(["diagonal", *reversed(VARIANTS)]):
        weights, width = lstm_weights(g, kind, variant)
        norms = [None] * 4
        if "norm" in variant:
            norms = for_gates(variant, lambda: matrix(g, "float", CELLS))
        shared = {"activation": RELU6 if n == 3 else TANH, "asymmetric_quantize_inputs": n % 2}
        inputs = [sequence(g, n % 3 == 1), *weights, *float_state(g, width, CELLS), *norms]
        table = lstm_options("UnidirectionalSequenceLSTM", variant, time_major=n % 3 == 1, **shared)
        table.diagonalRecurrentTensors = variant == "diagonal"
        g.case("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, "float32", table, label=variant)
        if n in (2, 3):
            x = g.input(g.random((BATCH, FEATURES)))
            inputs = [x, *weights, *float_state(g, width, CELLS), *norms]
            g.case(
                "LSTM", inputs, "float32", lstm_options("LSTM", variant, **shared), label=variant
            )
    check(g, backend, kind)


def add_integer_lstm(g, operator, variant, cell_exponent, time_major=False, hidden_zero=11):
    weights, width = lstm_weights(g, "integer", variant)
    output = {"scale": 1 / 140, "zero_point": -7}
    state = [
        g.variable("int8", (BATCH, width), **output),
        g.variable("int16", (BATCH, CELLS), scale=2.0**cell_exponent),
    ]
    norms = [None] * 4
    if "norm" in variant:
        norms = for_gates(
            variant, lambda: g.constant(g.random((CELLS,), "int16", 1, 32767), scale=4e-5)
        )
    hidden = output if width == CELLS else {"scale": 1 / 150, "zero_point": hidden_zero}
    intermediates = [g.tensor("int16", (0,), scale=g.rng.uniform(2e-4, 4e-4)) for _ in range(4)]
    intermediates.append(g.tensor("int8", (0,), **hidden))
    source = {"scale": 0.02, "zero_point": 13}
    if operator == "LSTM":
        x = g.input(g.random((BATCH, FEATURES), "int8"), **source)
        table = lstm_options("LSTM", variant)
    else:
        x = sequence(g, time_major, "int8", **source)
        table = lstm_options("UnidirectionalSequenceLSTM", variant, time_major=time_major)
    y = g.tensor("int8", name=f"{operator} {variant}", **output)
    g.output(g.add(operator, [x, *weights, *state, *norms], y, table, intermediates=intermediates))
    return state


def test_integer_lstm(backend):
    g = GraphBuilder()
    for n, variant in enumerate(reversed(VARIANTS)):
        add_integer_lstm(g, "UNIDIRECTIONAL_SEQUENCE_LSTM", variant, -9 - n, n % 2 == 0)
    add_integer_lstm(g, "LSTM", "norm peephole projection", -11)
    check(g, backend, "integer")


def test_hidden_values_that_saturate_before_a_projection(backend):
    g = GraphBuilder()
    add_integer_lstm(g, "LSTM", "projection", -11, hidden_zero=-128)
    add_integer_lstm(g, "UNIDIRECTIONAL_SEQUENCE_LSTM", "projection", -11, hidden_zero=100)
    check(g, backend, "integer")


@pytest.mark.parametrize("cell_exponent", [-15, -13, -11, -10, -9])
def test_the_int16_cell_state_stays_exact_over_many_runs(cell_exponent):
    """The int8 output hides a last bit that is wrong in a table, and the cell state does not."""
    g = GraphBuilder(-cell_exponent)
    for variant in VARIANTS:
        g.output(add_integer_lstm(g, "UNIDIRECTIONAL_SEQUENCE_LSTM", variant, cell_exponent)[1])
    oracle, model = LiteRT(g.build()), ef.load(g.build(), "reference")
    for feeds in fresh_feeds(g, 4):
        assert_all_match(model.run(feeds), oracle.run(feeds))


def add_both_directions(g, operator, inputs, table):
    count = 1 if table.mergeOutputs else 2
    names = [f"{operator} #{len(g.graph.tensors) + n}" for n in range(count)]
    g.output(*g.add(operator, inputs, [g.tensor("float32", name=name) for name in names], table))


@pytest.mark.parametrize(("backend", "kind"), FEWER_ON_GPUS, indirect=["backend"])
def test_bidirectional_lstm(backend, kind):
    g = GraphBuilder()
    for n, variant in enumerate(VARIANTS[2::-1]):
        (forward, width), (backward, _) = (lstm_weights(g, kind, variant) for _ in range(2))
        # LiteRT reads outside its state where batch-major outputs are merged.
        merged = n != 1
        second, auxiliary = sequence(g, merged) if n < 2 else None, [None] * 8
        if n == 0:
            auxiliary = [matrix(g, kind, CELLS, FEATURES) for _ in range(8)]
        state = float_state(g, width, CELLS, width, CELLS)
        table = lstm_options(
            "BidirectionalSequenceLSTM", variant, time_major=merged, merge_outputs=merged
        )
        inputs = [sequence(g, merged), *forward, *backward, *state, second, *auxiliary]
        add_both_directions(g, "BIDIRECTIONAL_SEQUENCE_LSTM", inputs, table)
    check(g, backend, kind)


@pytest.mark.parametrize(("backend", "kind"), FEWER_ON_GPUS, indirect=["backend"])
def test_rnn(backend, kind):
    g = GraphBuilder()

    def layer():
        weights = [matrix(g, kind, CELLS, depth) for depth in (FEATURES, CELLS)]
        return [*weights, matrix(g, "float", CELLS), *float_state(g, CELLS)]

    for n, activation in enumerate((RELU, 0, TANH)):
        shared = {"fused_activation_function": activation, "asymmetric_quantize_inputs": n == 1}
        x = g.input(g.random((BATCH, FEATURES)))
        g.case("RNN", [x, *layer()], "float32", options("RNN", **shared))
        shared["time_major"] = n == 1
        inputs = [sequence(g, n == 1), *layer()]
        g.case("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, "float32", options("SequenceRNN", **shared))
        # With hybrid weights, LiteRT runs a time-major sequence of n steps n times over, and
        # feeds the backward direction of a batch-major one from the forward input.
        time_major = shared["time_major"] = n == 1 and kind == "float"
        auxiliary = [matrix(g, kind, CELLS, FEATURES) if n == 0 else None for _ in range(2)]
        second = sequence(g, time_major) if n == 0 or time_major else None
        inputs = [sequence(g, time_major), *layer(), *layer(), second, *auxiliary]
        table = options("BidirectionalSequenceRNN", merge_outputs=n != 1, **shared)
        add_both_directions(g, "BIDIRECTIONAL_SEQUENCE_RNN", inputs, table)
    check(g, backend, kind)


@pytest.mark.parametrize("kind", ["float", "hybrid", "integer"])
def test_svdf(backend, kind):
    g = GraphBuilder()
    for rank, memory in ((1, 1), (1, 3), (2, 2)):
        filters, table = 4 * rank, options("SVDF", rank=rank, fused_activation_function=RELU)
        features = matrix(g, kind, filters, FEATURES)
        if kind != "integer":
            x, bias = g.input(g.random((BATCH, FEATURES))), matrix(g, "float", 4)
            inputs = [x, features, matrix(g, kind, filters, memory), bias if rank == 2 else None]
            g.case("SVDF", [*inputs, *float_state(g, filters * memory)], "float32", table)
            continue
        inputs = [
            g.input(g.random((BATCH, FEATURES), "int8"), scale=0.02, zero_point=9),
            features,
            g.constant(g.random((filters, memory), "int16", -500, 500), scale=0.002),
            g.constant(g.random((4,), "int32"), scale=2e-7),
            g.variable("int16", (BATCH, filters * memory), scale=1e-4),
        ]
        g.case("SVDF", inputs, "int8", table, scale=0.03, zero_point=-20)
    check(g, backend, kind)


def test_reset_forgets_the_state(backend):
    g = GraphBuilder()
    add_integer_lstm(g, "UNIDIRECTIONAL_SEQUENCE_LSTM", "", -13)
    model = ef.load(g.build(), backend)
    (first,), (second,) = (model.run(g.feeds).values() for _ in range(2))
    assert not np.array_equal(first, second)
    model.reset()
    np.testing.assert_array_equal(*model.run(g.feeds).values(), first)


def test_a_cell_scale_that_is_no_power_of_two_is_refused():
    g = GraphBuilder()
    add_integer_lstm(g, "LSTM", "", -11.5)
    with pytest.raises(ef.ModelError, match="power of two"):
        ef.load(g.build(), "reference").run(g.feeds)
