"""LiteRT's reference kernels, which give every expected value."""

from ai_edge_litert.interpreter import Interpreter, OpResolverType

import edgefuse as ef
from tests.backends import assert_matches


class LiteRT:
    """A model in LiteRT. Like an edgefuse model, it keeps its state between runs."""

    def __init__(self, data, *, reference=True, every_layer=False, xnnpack=False):
        """Only `xnnpack` has MediaPipe's custom operators."""
        resolver = "BUILTIN_REF" if reference else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
        resolver = "BUILTIN" if xnnpack else resolver
        self.interpreter = Interpreter(
            model_content=data,
            experimental_op_resolver_type=OpResolverType[resolver],
            experimental_preserve_all_tensors=every_layer,
            num_threads=1,
        )
        self.interpreter.allocate_tensors()

    def run(self, feeds, names=None):
        """The outputs by name, or the tensors `names`."""
        interpreter = self.interpreter
        inputs = interpreter.get_input_details()
        resized = [d for d in inputs if tuple(d["shape"]) != feeds[d["name"]].shape]
        for detail in resized:
            interpreter.resize_tensor_input(detail["index"], feeds[detail["name"]].shape)
        if resized:
            interpreter.allocate_tensors()
        for detail in inputs:
            interpreter.set_tensor(detail["index"], feeds[detail["name"]])
        interpreter.invoke()
        if names is None:
            wanted = interpreter.get_output_details()
        else:
            known = {detail["name"]: detail for detail in interpreter.get_tensor_details()}
            wanted = [known[name] for name in names]
        return {detail["name"]: interpreter.get_tensor(detail["index"]) for detail in wanted}


def assert_all_match(actual, expected, tolerance=1e-4):
    """Compares two dicts of outputs, and names every one that differs."""
    assert list(actual) == list(expected)
    failures = []
    for name in expected:
        try:
            assert_matches(actual[name], expected[name], tolerance)
        except AssertionError as error:
            failures.append(f"{name}: {' '.join(str(error).split())[:300]}")
    assert not failures, f"{len(failures)} of {len(expected)} differ:\n" + "\n".join(failures)


def assert_equals_litert(graph, backend, *, runs=None, tolerance=1e-4, **kernels):
    """Runs a `GraphBuilder`'s file in both, on its own feeds or on each dict of `runs` in turn."""
    data = graph.build()
    oracle, model = LiteRT(data, **kernels), ef.load(data, backend)
    for feeds in runs or [graph.feeds]:
        assert_all_match(model.run(feeds), oracle.run(feeds), tolerance)
