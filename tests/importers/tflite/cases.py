"""Files that hold many independent cases, one for each output."""

import numpy as np

import edgefuse as ef
from tests.backends import BACKENDS, EVERYTHING
from tests.importers.tflite.oracle import assert_all_match, assert_equals_litert

QUANTIZED = ("uint8", "int8", "int16")
THOROUGH_BACKENDS = [name for name in BACKENDS if EVERYTHING or name in ("reference", "cpu")]
"""Those that get every case."""


def quantization(dtype):
    """What to declare for a tensor of `dtype` whose numbers are only moved."""
    if dtype not in QUANTIZED:
        return {}
    return {"scale": 0.05, "zero_point": {"uint8": 37, "int8": -5, "int16": 0}[dtype]}


def random_input(graph, shape, dtype="float32", low=None, high=None):
    return graph.input(graph.random(shape, dtype, low, high), **quantization(dtype))


def fed(graph, values, dtype="int32"):
    """An input with these values, which the compiler cannot know."""
    return graph.input(np.array(values, dtype))


def moved(graph, operator, inputs, dtype, table=None, **declared):
    """A case whose result is quantized as `random_input` is."""
    return graph.case(operator, inputs, dtype, table, **quantization(dtype), **declared)


def several(graph, operator, inputs, dtypes, table=None, **fields):
    """A case with one result for each of `dtypes`."""
    results = [
        graph.tensor(dtype, name=f"{operator} #{len(graph.graph.tensors)}", **quantization(dtype))
        for dtype in dtypes
    ]
    graph.output(*graph.add(operator, inputs, results, table, **fields))
    return results


def thin_out(graph, backend):
    """By default a GPU gets only the last case of each operator."""
    if backend in THOROUGH_BACKENDS:
        return
    main = graph.graph
    main.outputs = list({graph.name_of(n).split()[0]: n for n in main.outputs}.values())
    live = set(main.outputs)
    for node in main.operators[::-1]:  # A node with a state would run although nothing reads it.
        if node.outputs and live.isdisjoint(node.outputs):
            main.operators.remove(node)
        else:
            live.update(node.inputs)


def assert_cases_equal_litert(graph, backend, **how):
    thin_out(graph, backend)
    assert_equals_litert(graph, backend, **how)


def assert_cases_equal(graph, backend, expected):
    """For operators that LiteRT cannot run. `expected` has the data of each output tensor."""
    actual = ef.load(graph.build(), backend).run(graph.feeds)
    assert_all_match(actual, {graph.name_of(n): expected[n] for n in graph.graph.outputs})


def fresh_feeds(graph, count):
    """The graph's own feeds, and then `count - 1` more with each tensor's elements shuffled."""
    shuffled = [
        {name: graph.rng.permutation(x.ravel()).reshape(x.shape) for name, x in graph.feeds.items()}
        for _ in range(count - 1)
    ]
    return [graph.feeds, *shuffled]
