"""Runs ONNX's node tests again with extents of 1, against ONNX Runtime.

    python -m conformance.onnx_unit_extents reference
    python -m conformance.onnx_unit_extents cpu --only affine_grid

An extent of 1 broadcasts, and an operator that squeezes may lose it, yet few node tests have one.
So each test's inputs are cut down in several ways. Wherever ONNX Runtime still runs the model,
edgefuse must give its answer, or else the answer of the standard's own implementation. The exit
status is 1 if it gives neither.
"""

import argparse
import copy
import sys
import warnings
from collections import Counter

import numpy as np
import onnx

import edgefuse as ef
from conformance.onnx_nodes import node_tests, run_case
from tests.backends import assert_matches
from tests.importers.onnx.builder import session, standard

OUTCOMES = ("passed", "invalid", "refused", "wrong")
_RANDOM = {"Bernoulli", "RandomUniformLike", "Dropout"}
_MOST_SIZES = 6
_FORBIDDEN = "do not fit scores", "its axes and sizes must be equally many", "] repeat"
"""Refusals of what the standard forbids, although both oracles let it pass."""


def _is_sizes(x):
    """Whether this input may be a shape, whose entries must shrink with the tensors."""
    return x.dtype == np.int64 and x.ndim == 1 and x.size <= _MOST_SIZES


def _cut(x, chosen, in_sizes):
    if in_sizes and _is_sizes(x):
        return np.array([1 if n > 1 and chosen(at, n) else n for at, n in enumerate(x)], x.dtype)
    return x[tuple(slice(1 if chosen(*axis) else None) for axis in enumerate(x.shape))].copy()


def variants(inputs):
    """The inputs with one extent cut to 1 wherever it appears, or one axis, or every axis."""
    extents = {n for x in inputs for n in (*x.shape, *(x.tolist() if _is_sizes(x) else ()))}
    rules = [lambda at, n, extent=extent: n == extent for extent in sorted(extents)]
    rules += [lambda at, n, axis=axis: at == axis for axis in range(max(x.ndim for x in inputs))]
    rules.append(lambda at, n: True)
    seen = {tuple((x.shape, x.tobytes()) for x in inputs)}
    for rule in rules:
        for cut in (
            [_cut(x, rule, in_sizes=False) for x in inputs],
            [_cut(x, rule, in_sizes=True) for x in inputs],
            [_cut(inputs[0], rule, in_sizes=False), *inputs[1:]],
        ):
            cut = [np.asarray(x) for x in cut]
            if (key := tuple((x.shape, x.tobytes()) for x in cut)) not in seen:
                seen.add(key)
                yield cut


def _without_shapes(model):
    model = copy.deepcopy(model)
    for declared in (*model.graph.input, *model.graph.output):
        declared.type.tensor_type.ClearField("shape")
    del model.graph.value_info[:]
    return model


def _answer(oracle, source, feeds):
    """None if the oracle refuses."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return oracle(source).run(None, feeds)
    except Exception:  # Each oracle has exceptions of its own.
        return None


def _difference(outputs, expected):
    try:
        for actual, wanted in zip(outputs, expected, strict=True):
            assert_matches(actual, wanted, 1e-4 if actual.itemsize > 2 else 2e-3)
    except AssertionError as error:
        return " ".join(str(error).split())[:300] or "another shape or type"
    return None


def run_variant(model, inputs, backend):
    """One of OUTCOMES, and the reason. A variant that an oracle refuses may be invalid."""
    source = model.SerializeToString()
    feeds = {declared.name: x for declared, x in zip(model.graph.input, inputs, strict=True)}
    expected = _answer(session, source, feeds)
    if expected is None:
        return "invalid", ""
    try:
        with ef.load(source, backend, cache=False) as ours:
            outputs = list(ours.run(feeds).values())
    except ef.InternalError as error:
        return "refused", str(error)
    except ef.Error as error:
        forbidden = any(cause in str(error) for cause in _FORBIDDEN)
        invalid = forbidden or _answer(standard, source, feeds) is None
        return "invalid" if invalid else "refused", str(error)
    difference = _difference(outputs, expected)
    if difference and (other := _answer(standard, source, feeds)):
        difference = _difference(outputs, other) and difference
    return ("wrong", difference) if difference else ("passed", "")


def outcomes(only, backend):
    """Each variant's name, outcome and reason, for the tests whose names contain `only`."""
    for case in node_tests():
        inputs = case.data_sets[0][0]
        if (
            only in case.name
            and "expanded" not in case.name
            and inputs
            and all(isinstance(x, np.ndarray | np.generic) for x in inputs)
            and not any(node.op_type in _RANDOM for node in case.model.graph.node)
            and run_case(case, "reference")[0] != "refused"
        ):
            model = _without_shapes(case.model)
            for cut in variants([np.asarray(x) for x in inputs]):
                shapes = [x.tolist() if _is_sizes(x) else x.shape for x in cut]
                yield f"{case.name} {shapes}", *run_variant(model, cut, backend)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backend")
    parser.add_argument("--only", default="", help="run the tests whose names contain this")
    arguments = parser.parse_args()
    counts = Counter()
    for name, outcome, reason in outcomes(arguments.only, arguments.backend):
        counts[outcome] += 1
        if outcome in ("refused", "wrong"):
            print(f"{outcome} {name}: {reason}", flush=True)
    listed = ", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES)
    print(f"onnx {onnx.__version__}, {counts.total()} variants on {arguments.backend}: {listed}")
    return bool(counts["refused"] or counts["wrong"])


if __name__ == "__main__":
    sys.exit(main())
