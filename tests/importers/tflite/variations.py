"""Tests of an operator over its types and options, with seeded quantization.

@cases(dtype=QUANTIZED)
def test_tanh(graph, dtype):
    graph.case("TANH", [graph.every_level(dtype)], dtype, scale=1 / 128)
"""

import itertools

import numpy as np
import pytest

from tests.backends import EVERYTHING
from tests.importers.tflite.builder import GraphBuilder
from tests.importers.tflite.cases import assert_cases_equal_litert

BYTES = ["uint8", "int8"]
QUANTIZED = [*BYTES, "int16"]
ACTIVATIONS = range(4)
"""None, ReLU, ReLU from -1 to 1, and ReLU6."""
SAME, VALID = 0, 1


class Cases(GraphBuilder):
    def quantization(self, dtype, reach=4.0):
        """Seeded parameters that cover about `-reach` to `reach`; none for other types."""
        if dtype not in QUANTIZED:
            return {}
        info = np.iinfo(dtype)
        scale = 2 * reach / (info.max - info.min) * self.rng.uniform(0.6, 1.4)
        offset = 0 if dtype == "int16" else info.min + self.rng.integers(64, 192)
        return {"scale": scale, "zero_point": offset}

    def operand(self, shape, dtype, low=None, high=None, **declared):
        """A seeded input, with seeded quantization where its type has any."""
        declared = declared or self.quantization(dtype)
        return self.input(self.random(shape, dtype, low, high), **declared)

    def every_level(self, dtype, low=None, **declared):
        """An input with each value of a quantized type from `low` up, or with seeded floats."""
        if dtype not in QUANTIZED:
            return self.operand((999,), dtype, -8, 8)
        info = np.iinfo(dtype)
        levels = np.arange(info.min if low is None else low, info.max + 1).astype(dtype)
        return self.input(levels, **(declared or self.quantization(dtype)))

    def parameters_of(self, tensor):
        found = self.graph.tensors[tensor].quantization
        return {"scale": found.scale[0], "zero_point": found.zeroPoint[0]} if found else {}

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]


def sample_on_opencl(backend, chosen, slow=("opencl",)):
    """PoCL takes long over each kernel, so a default run gives it only the chosen tests."""
    if backend in slow and not chosen and not EVERYTHING:
        pytest.skip(f"set EDGEFUSE_TEST_EVERYTHING=1 to build these kernels with {backend}")


def cases(tolerance=1e-4, kernels=None, **axes):
    """A test from a function that fills a model, for each backend and combination of `axes`."""
    combinations = list(itertools.product(*axes.values()))
    names = ["-".join(map(str, values)) or "all" for values in combinations]

    def decorate(fill):
        @pytest.mark.parametrize("values", combinations, ids=names)
        def test(values, backend):
            sample_on_opencl(backend, combinations.index(values) % 5 == min(2, len(names) - 1))
            graph = Cases()
            fill(graph, *values)
            assert_cases_equal_litert(graph, backend, tolerance=tolerance, **(kernels or {}))

        return test

    return decorate
