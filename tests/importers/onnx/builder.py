"""Writes small ONNX models, and holds edgefuse's answers against ONNX Runtime's."""

import itertools
from functools import partial

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import edgefuse as ef
from edgefuse.compiler.schedule import Sample
from edgefuse.compiler.tracing import trace_fixed
from edgefuse.dtypes import dtype_of
from edgefuse.importers import Request, open_model
from tests.backends import assert_matches

MICROSOFT = "com.microsoft"
_numbers = itertools.count()


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def integers(dtype, *shape, seed=0, low=None, high=None):
    limits = np.iinfo(dtype)
    low, high = limits.min if low is None else low, limits.max if high is None else high
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, dtype, endpoint=True)


def seven_bits(*shape):
    """Weights whose products with bytes ONNX Runtime sums without saturating, with or without VNNI.

    Its setting for that acts only in its optimizer.
    """
    return integers(np.int8, *shape, low=-64, high=63)


class Graph:
    """`graph.Conv(x, weights, pads=...)` adds a node. Inputs are names, constants or None."""

    def __init__(self, opset=21):
        self.opset = opset
        self.nodes, self.inputs, self.constants, self.feeds = [], [], [], {}

    def __getattr__(self, op_type):
        return partial(self.node, op_type)

    def node(self, op_type, *inputs, outputs=1, **attributes):
        results = [f"{op_type}{next(_numbers)}" for _ in range(outputs)]
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op_type, names, results, **attributes))
        return results[0] if outputs == 1 else results

    def microsoft(self, op_type, *inputs, **attributes):
        return self.node(op_type, *inputs, domain=MICROSOFT, **attributes)

    def constant(self, data):
        if data is None:
            return ""
        array = np.asarray(data)
        if array.dtype == np.float64 and not isinstance(data, np.ndarray):
            array = array.astype(np.float32)
        self.constants.append(numpy_helper.from_array(array, f"constant{next(_numbers)}"))
        return self.constants[-1].name

    def input(self, example, shape=...):
        """An input that is fed `example`. Its declared shape is the example's by default."""
        name, example = f"input{next(_numbers)}", np.asarray(example)
        code = helper.np_dtype_to_tensor_dtype(example.dtype)
        shape = example.shape if shape is ... else shape
        self.inputs.append(helper.make_tensor_value_info(name, code, shape))
        self.feeds[name] = example
        return name

    def parameter(self):
        """An input of a sub-graph."""
        self.inputs.append(helper.make_empty_tensor_value_info(f"parameter{next(_numbers)}"))
        return self.inputs[-1].name

    def proto(self, *outputs):
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        return helper.make_graph(self.nodes, "graph", self.inputs, results, self.constants)

    def model(self, *outputs, domains=(), **options):
        opsets = [("", self.opset), *((domain, 1) for domain in (MICROSOFT, *domains))]
        imports = [helper.make_opsetid(*entry) for entry in opsets]
        graph = self.proto(*outputs)
        return helper.make_model(graph, opset_imports=imports, ir_version=10, **options)

    def file(self, *outputs, **options):
        return self.model(*outputs, **options).SerializeToString()

    def check(self, backend, *outputs, oracle=None, tolerance=1e-4):
        return check(self.file(*outputs), backend, self.feeds, oracle=oracle, tolerance=tolerance)


def session(source, *, optimize=False, saved_as=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    # Without this, processors that lack VNNI saturate pairs of uint8 by int8 products.
    options.add_session_config_entry("session.x64quantprecision", "1")
    levels = onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = (
        levels.ORT_ENABLE_EXTENDED if optimize else levels.ORT_DISABLE_ALL
    )
    options.optimized_model_filepath = str(saved_as or "")
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def optimized(source):
    """An oracle that runs QDQ patterns as their QLinear forms."""
    return session(source, optimize=True)


def standard(source):
    """The standard's own implementation, for where ONNX Runtime departs from it."""
    return ReferenceEvaluator(source)


def check(source, backend, *feeds, oracle=None, tolerance=1e-4):
    """Runs the model on each of `feeds` in turn, and returns it."""
    model, expected = ef.load(source, backend, cache=False), (oracle or session)(source)
    for feed in feeds:
        results = model.run(feed)
        for (name, actual), wanted in zip(results.items(), expected.run(None, feed), strict=True):
            try:
                assert_matches(actual, wanted, tolerance)
            except AssertionError as error:
                raise AssertionError(f"output {name}: {error}") from None
    return model


def traced(source, feeds):
    """The model's stages, before any is compiled."""
    types = {name: (dtype_of(x.dtype), x.shape) for name, x in feeds.items()}
    file = open_model(memoryview(source), Request())
    return trace_fixed(file, Sample(types, feeds)).stages
