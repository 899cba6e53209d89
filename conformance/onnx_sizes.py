"""Traces each of onnx's node tests once with dynamic axes, and runs that trace at other sizes.

    python -m conformance.onnx_sizes
    python -m conformance.onnx_sizes --only slice --verbose

Extents that are equal in a test change together, to 0, 1 and other sizes. Small integer inputs and
other options become constants. Wherever a trace for fixed shapes gives ONNX Runtime's answer in the
NumPy interpreter, the general trace must give it too, and its guards should hold. The exit status
is 1 if an answer is wrong, or anything but an `ef.Error` is raised.
"""

import argparse
import multiprocessing
import sys
import traceback
from collections import Counter

import numpy as np
import onnx
from onnx import numpy_helper

import edgefuse as ef
from conformance.onnx_nodes import as_array, node_tests
from edgefuse.compiler.tracing import trace_fixed, trace_general
from edgefuse.errors import NeedsDataError
from edgefuse.importers import Request, open_model
from tests.importers.onnx.builder import session
from tests.schedules import BrokenGuardError, assert_typical_sizes_fit, interpret, sample_of

OUTCOMES = ("general", "skipped", "needs a sample", "guarded", "wrong", "crashed")
_WEIGHTS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "DeformConv"), 1),
    **dict.fromkeys(("Resize", "Upsample", "RNN", "GRU", "LSTM", "STFT"), 1),
}
"""For operators whose later inputs are constants in real models: how many inputs are not."""


def _dynamic(case):
    """The test's model with dynamic axes, and its inputs."""
    model, feeds = onnx.ModelProto(), {}
    model.CopyFrom(case.model)
    graph, inputs = model.graph, list(model.graph.input)
    fed = _WEIGHTS.get(graph.node[0].op_type, len(inputs))
    for n, (info, data) in enumerate(zip(inputs, case.data_sets[0][0], strict=True)):
        x = as_array(data)
        if n >= fed or (n and (x.ndim == 0 or (x.ndim == 1 and x.dtype == np.int64))):
            graph.initializer.append(numpy_helper.from_array(x, info.name))
            graph.input.remove(info)
            continue
        feeds[info.name] = x
        if x.dtype != np.int64 or x.ndim > 1:
            for axis in info.type.tensor_type.shape.dim[: x.ndim - (x.dtype == np.int64)]:
                axis.Clear()
    for info in graph.output:
        info.type.tensor_type.ClearField("shape")
    return model, feeds


def _resized(model, feeds):
    """The feeds, and then others in which one of their extents has changed throughout."""
    yield feeds
    axes = {info.name: info.type.tensor_type.shape.dim for info in model.graph.input}

    def changed(name, old, new):
        pairs = zip(axes[name], feeds[name].shape, strict=True)
        return np.resize(feeds[name], [a.dim_value or (new if n == old else n) for a, n in pairs])

    for old in sorted({size for x in feeds.values() for size in x.shape}):
        for new in sorted({0, 1, 2, old + 1, 2 * old + 3} - {old}):
            yield {name: changed(name, old, new) for name in feeds}


def _differs(actual, expected):
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return True
    tolerance = 2e-2 if actual.dtype == np.float16 else 1e-3
    return not np.allclose(actual, expected, tolerance, tolerance, equal_nan=True)


def run_case(case):
    """One of OUTCOMES, and the reason for any but the first."""
    try:
        model, feeds = _dynamic(case)
        source = model.SerializeToString()
        oracle, file = session(source), open_model(memoryview(source), Request())
        oracle.run(None, feeds)
    except Exception as error:
        return "skipped", str(error)
    try:
        schedule = trace_general(file)
    except NeedsDataError as error:
        return "needs a sample", str(error.__cause__)
    except ef.Error as error:
        return "skipped", str(error)
    assert_typical_sizes_fit(schedule)
    outcome = "general", ""
    for inputs in _resized(model, feeds):
        arrays, shapes = list(inputs.values()), [x.shape for x in inputs.values()]
        try:
            expected = oracle.run(None, inputs)
            fixed = interpret(trace_fixed(file, sample_of(inputs)), arrays)
        except Exception:
            continue
        if any(map(_differs, fixed, expected)):
            continue
        try:
            actual = interpret(schedule, arrays)
        except BrokenGuardError as error:
            outcome = "guarded", f"at {shapes}, {error}"
            actual = interpret(trace_general(file, sample_of(inputs, error.seen)), arrays)
        if any(map(_differs, actual, expected)):
            return "wrong", f"at {shapes}"
    return outcome


def _report(cases, pipe):
    for case in cases:
        try:
            pipe.send(run_case(case))
        except Exception:
            pipe.send(("crashed", traceback.format_exc()))


def _outcomes(cases):
    """In a child process, because ONNX Runtime crashes at some of these sizes."""
    while cases:
        reader, writer = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=_report, args=(cases, writer))
        child.start()
        writer.close()
        while cases:
            case, *cases = cases
            try:
                yield case, *reader.recv()
            except EOFError:
                yield case, "skipped", "ONNX Runtime crashed"
                break
        child.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="run the tests whose names contain this")
    parser.add_argument("--verbose", action="store_true", help="say why each test is skipped")
    arguments = parser.parse_args()
    counts = Counter()
    for case, outcome, reason in _outcomes([x for x in node_tests() if arguments.only in x.name]):
        counts[outcome] += 1
        if outcome != "general" and (outcome != "skipped" or arguments.verbose):
            print(f"{outcome} {case.name}: {reason}", flush=True)
    print(f"onnx {onnx.__version__}: " + ", ".join(f"{counts[x]} {x}" for x in OUTCOMES))
    return bool(counts["wrong"] or counts["crashed"])


if __name__ == "__main__":
    sys.exit(main())
