"""Cutting a model into stages changes none of its answers."""

from dataclasses import replace

import numpy as np
import pytest

from edgefuse import operators as ops
from edgefuse.compiler.partition import partition
from edgefuse.compiler.schedule import Sample
from edgefuse.compiler.tracing import trace_fixed
from edgefuse.dtypes import F32, F64, I32
from edgefuse.options import Options
from edgefuse.passes import simplify
from edgefuse.reference import run_graph
from edgefuse.target import REFERENCE
from tests.graphs import FunctionFile, load_function

# A quarter of these fall just short of their whole number when multiplied by 1 / 41.
WHOLE = np.arange(1, 200, dtype=np.int32)
X = WHOLE.astype(np.float32) * 41


def through_the_host(x):
    (y,) = ops.host("identity", lambda y: [y], [x / 41], [(x.shape, F32)])
    return ops.cast(y, I32)


def through_a_variable(x):
    kept = ops.variable("kept", np.zeros_like(X))
    before, kept.value = kept.value, x / 41
    return ops.cast(before, I32)


def through_a_loop(x):
    (y,), _ = ops.loop(lambda _, carried: ([carried[0] / 41], []), [x], count=1)
    return ops.cast(y, I32)


@pytest.mark.parametrize("function", [through_the_host, through_a_variable, through_a_loop])
def test_a_quotient_that_is_handed_on_is_exact(function):
    model = load_function(function, [X], "cpu")
    model.run([X])
    np.testing.assert_array_equal(model.run([X])["y0"], WHOLE)


def test_a_quotient_that_goes_to_another_device_is_exact():
    file = FunctionFile(lambda x: ops.cast(ops.cast(x / 41, F64), I32), [X])
    schedule = trace_fixed(file, Sample({"x0": (F32, X.shape)}))
    targets = [replace(REFERENCE, has_float64=False), REFERENCE]
    first, second = partition(schedule, targets).stages
    quotients = run_graph(simplify(first.work, REFERENCE, Options()), [X])
    np.testing.assert_array_equal(run_graph(second.work, quotients)[0], WHOLE)
