"""Runs the node tests of the installed `onnx` package on one backend, and prints the counts.

    python conformance/onnx_nodes.py cpu
    python conformance/onnx_nodes.py opencl --only resize --verbose

A test passes within the tolerances of onnx's own runner. One that misses them only by the last bits
of its largest numbers is counted apart, as inexact. The exit status is 1 if any test gives a wrong
answer, or meets an `ef.InternalError` or an exception that is no `ef.Error`.
"""

import argparse
import functools
import sys
import traceback
import warnings
from collections import Counter

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper

import edgefuse as ef

OUTCOMES = ("passed", "refused", "inexact", "wrong", "crashed")
_RANDOM = ("Bernoulli", "RandomUniformLike")


@functools.cache
def node_tests():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():  # The expected values overflow and divide by zero on purpose.
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def as_array(data):
    return numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.asarray(data)


def _compare(case, actual, expected, last_bits):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
        f"{actual.dtype}{actual.shape} in place of {expected.dtype}{expected.shape}"
    )
    if any(node.op_type in _RANDOM for node in case.model.graph.node):
        return
    if "float" not in expected.dtype.name:
        np.testing.assert_array_equal(actual, expected)
        return
    # These are the tolerances of onnx's own test runner.
    rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
    step = float(ml_dtypes.finfo(expected.dtype).eps) if last_bits and expected.itemsize > 1 else 0
    with np.errstate(invalid="ignore"):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    noise = step * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=max(case.atol, noise))


def run_case(case, backend):
    """One of OUTCOMES, and the reason for any but the first."""
    try:
        with ef.load(case.model.SerializeToString(), backend, cache=False) as model:
            results = [model.run([as_array(x) for x in inputs]) for inputs, _ in case.data_sets]
    except ef.InternalError:
        return "crashed", traceback.format_exc()
    except ef.Error as error:
        return "refused", str(error)
    except Exception:
        return "crashed", traceback.format_exc()
    outcome = "passed", ""
    for failure in ("inexact", "wrong"):
        try:
            for outputs, (_, expected) in zip(results, case.data_sets, strict=True):
                for actual, data in zip(outputs.values(), expected, strict=True):
                    _compare(case, actual, as_array(data), last_bits=failure == "wrong")
        except AssertionError as error:
            outcome = failure, str(error)
        else:
            break
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backend")
    parser.add_argument("--only", default="", help="run the tests whose names contain this")
    parser.add_argument("--verbose", action="store_true", help="say why each test is refused")
    arguments = parser.parse_args()
    counts = Counter()
    for case in node_tests():
        if arguments.only in case.name:
            outcome, reason = run_case(case, arguments.backend)
            counts[outcome] += 1
            if outcome != "passed" and (outcome != "refused" or arguments.verbose):
                print(f"{outcome} {case.name}: {reason}", flush=True)
    listed = ", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES)
    print(f"onnx {onnx.__version__}, {counts.total()} tests on {arguments.backend}: {listed}")
    return bool(counts["wrong"] or counts["crashed"])


if __name__ == "__main__":
    sys.exit(main())
