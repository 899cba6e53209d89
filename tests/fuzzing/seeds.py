"""Small models for the fuzzer to start from, by format."""

import contextlib
import copy
import io
import multiprocessing
import os
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnx.parser
import pytest
from ai_edge_litert import schema_py_generated as schema

import edgefuse as ef
from edgefuse import importers
from edgefuse.exporters.tosa import export
from tests.importers.tflite.builder import options, serialize
from tests.importers.tflite.layers import layer_operands
from tests.importers.tflite.variations import Cases

FORMATS = "tflite", "circle", "onnx", "tosa"
_LARGEST = 8192
_TESTS = (
    *("tflite/operators", "tflite/test_sparsity.py", "circle"),
    *("onnx/test_operators.py", "onnx/test_microsoft.py", "onnx/test_quantization.py"),
)
_ONNX_NETWORK = """
<ir_version: 9, opset_import: ["" : 19]>
network (float[1, 2, 6, 6] x, int64[2] picks) => (float[2, 9] y)
<float[3, 2, 1, 1] w = {1, 2, 3, 4, 5, 6}, int64[2] shape = {3, -1}>
{
    convolved = Conv <strides = [1, 1], pads = [0, 0, 0, 0], group = 1> (x, w)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (convolved)
    rows = Reshape (pooled, shape)
    picked = Gather <axis = 0> (rows, picks)
    y = Softmax <axis = -1> (picked)
}
"""


def _network(scheme):
    graph, window = Cases(), {"stride_h": 2, "stride_w": 1}
    *operands, output = layer_operands(graph, scheme, (1, 6, 5, 2), (3, 3, 2, 2))
    y = graph.add("CONV_2D", operands, graph.tensor(**output), options("Conv2D", **window))
    table = options("Pool2D", filter_height=2, filter_width=2, **window)
    y = graph.add("MAX_POOL_2D", [y], graph.tensor(**output), table)
    y = graph.add("RESHAPE", [y, graph.constant([-1, 3])], graph.tensor(**output))
    graph.case("CONCATENATION", [y, y], table=options("Concatenation", axis=1), **output)
    return serialize(graph.model, defaults=True)


def _opened(data):
    return importers.open_model(memoryview(data), importers.Request())


def _as_circle(data):
    return data[:4] + b"CIR0" + data[8:]


def _as_tosa(models):
    for data in models:
        with contextlib.suppress(ef.Error):
            yield export(_opened(data))


def few_seeds():
    """One or two little networks in each format."""
    networks = [_network("float"), _network("per-channel")]
    return {
        "tflite": networks,
        "circle": [_as_circle(data) for data in networks],
        "onnx": [onnx.parser.parse_model(_ONNX_NETWORK).SerializeToString()],
        "tosa": list(_as_tosa(networks)),
    }


def _last_cases(data):
    """A model of many independent cases, as one model for the last case of each operator."""
    whole = schema.ModelT.InitFromPackedBuf(data)
    main = whole.subgraphs[0]
    if len(whole.subgraphs) > 1 or not all(len(node.outputs) for node in main.operators):
        yield data
        return
    for last in {
        whole.operatorCodes[n.opcodeIndex].builtinCode: n for n in main.operators
    }.values():
        nodes, live = [], set(last.outputs)
        for node in reversed(main.operators):
            if not live.isdisjoint(node.outputs):
                nodes.insert(0, copy.copy(node))
                live.update(
                    node.inputs,
                    node.outputs,
                    [] if node.intermediates is None else node.intermediates,
                )
        place = {old: new for new, old in enumerate(sorted(live - {-1}))} | {-1: -1}
        tensors = [copy.copy(main.tensors[old]) for old in place if old >= 0]
        model = schema.ModelT(
            version=3,
            operatorCodes=[whole.operatorCodes[node.opcodeIndex] for node in nodes],
            buffers=[whole.buffers[0], *(whole.buffers[tensor.buffer] for tensor in tensors)],
        )
        for n, tensor in enumerate(tensors, 1):
            tensor.buffer = n
        for n, node in enumerate(nodes):
            node.opcodeIndex = n
            for field in ("inputs", "outputs", "intermediates"):
                if getattr(node, field) is not None:
                    setattr(node, field, [place[old] for old in getattr(node, field)])
        inputs = [place[old] for old in main.inputs if old in place]
        model.subgraphs = [schema.SubGraphT(tensors, inputs, nodes[-1].outputs, nodes)]
        yield serialize(model, defaults=True)


def _node_tests():
    """ONNX's own tests. Inputs after the first become constants, for many are sizes and axes."""
    from conformance.onnx_nodes import node_tests

    for case in node_tests():
        model, (inputs, _) = copy.deepcopy(case.model), case.data_sets[0]
        if "expanded" not in case.name and all(
            isinstance(x, np.ndarray | np.generic) for x in inputs
        ):
            for declared, x in zip(model.graph.input[1:], inputs[1:], strict=True):
                model.graph.initializer.append(
                    onnx.numpy_helper.from_array(np.asarray(x), declared.name)
                )
            del model.graph.input[1:]
            yield model.SerializeToString()


def _conformance_tests():
    """Arm's, where the folder of real models has them."""
    if "EDGEFUSE_MODELS" in os.environ:
        with tarfile.open(
            Path(os.environ["EDGEFUSE_MODELS"], "tosa/conformance_int.tar.xz")
        ) as archive:
            yield from (archive.extractfile(m).read() for m in archive if m.name.endswith(".tosa"))


def _models_that_tests_load():
    loaded, identify = {}, importers.importer_for

    def record(data, name):
        package = identify(data, name)
        loaded[bytes(data)] = package
        return package

    folder = Path(__file__).parents[1] / "importers"
    tests = [str(folder / name) for name in _TESTS]
    os.environ["EDGEFUSE_TEST_BACKENDS"] = "reference"
    with (
        mock.patch.object(importers, "importer_for", record),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        pytest.main([*tests, "-q"])
    return loaded


def _is_good_seed(data, largest=_LARGEST):
    try:
        return len(data) <= largest and bool(_opened(data))
    except ef.Error:
        return False


def _collect(folder):
    found = few_seeds()
    found["onnx"] += _node_tests()
    found["tosa"] += _conformance_tests()
    for data, kind in _models_that_tests_load().items():
        if kind != "tflite":
            found[kind].append(data)
        elif _is_good_seed(data, 64 * _LARGEST):
            found[kind] += _last_cases(data)
    found["tflite"] = list(filter(_is_good_seed, found["tflite"]))
    found["tosa"] += _as_tosa(found["tflite"])
    found["circle"] += map(_as_circle, found["tflite"][::20])
    folder.mkdir(parents=True)
    for kind, models in found.items():
        for n, data in enumerate(filter(_is_good_seed, dict.fromkeys(models))):
            (folder / f"{n:05}.{kind}").write_bytes(data)


def many_seeds(folder):
    """The models in `folder`. A new one is first filled from the tests of every operator."""
    if not folder.exists():
        collector = multiprocessing.get_context("spawn").Process(target=_collect, args=[folder])
        collector.start()
        collector.join()
        if collector.exitcode:
            raise SystemExit("the seeds could not be collected")
    return {
        kind: [path.read_bytes() for path in sorted(folder.glob(f"*.{kind}"))] for kind in FORMATS
    }
