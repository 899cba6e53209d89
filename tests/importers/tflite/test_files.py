"""What a file holds besides its operators."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import edgefuse as ef
from tests.backends import assert_matches
from tests.importers.tflite.builder import options
from tests.importers.tflite.layers import layer_operands
from tests.importers.tflite.oracle import LiteRT, assert_all_match, assert_equals_litert
from tests.importers.tflite.variations import SAME, Cases, sample_on_opencl


def dense_layer(scheme="per-channel", depth=12, units=5):
    graph = Cases()
    *operands, output = layer_operands(graph, scheme, (1, depth), (units, depth))
    graph.case("FULLY_CONNECTED", operands, table=options("FullyConnected"), **output)
    return graph


def test_inputs_are_described_as_in_the_file():
    graph = Cases()
    data = graph.random((1, 3), "int8")
    x = graph.input(data, name="in:0", scale=0.25, zero_point=-7, shapeSignature=[-1, 3])
    graph.case("DEQUANTIZE", [x], "float32")
    model = ef.load(graph.build(), "reference")
    (spec,) = model.inputs
    assert (spec.name, spec.dtype, spec.shape) == ("in:0", np.int8, (None, 3))
    assert (spec.quantization, model.outputs[0].quantization) == ((0.25, -7, None), None)


def test_signatures_choose_a_graph_and_name_its_tensors():
    graph = Cases()
    for part, key, name in [(graph, "encode", "SUB"), (graph.subgraph(), "decode", "DIV")]:
        a, b = (part.input(graph.random((4,))) for _ in range(2))
        y = part.case(name, [a, b], "float32")
        part.signature(key, {"right": b, "left": a}, {"result": y})
    data, feeds = graph.build(), {"left": graph.random((4,)), "right": graph.random((4,))}
    for key in ("encode", "decode"):
        expected = LiteRT(data).interpreter.get_signature_runner(key)(**feeds)
        assert_all_match(ef.load(data, "reference", signature=key).run(feeds), expected)
    with pytest.raises(ef.InputError, match='no signature "other"; it has "encode", "decode"'):
        ef.load(data, "reference", signature="other")


@pytest.mark.parametrize("scheme", ["float", "per-channel", "uint8", "hybrid-per-channel"])
def test_dynamic_shapes(scheme, backend):
    sample_on_opencl(backend, scheme == "per-channel")
    graph = Cases()
    *operands, output = layer_operands(graph, scheme, (1, 6, 6, 3), (4, 3, 3, 3))
    graph.graph.tensors[operands[0]].shapeSignature = [-1, -1, -1, 3]
    window = {"stride_h": 2, "stride_w": 1, "padding": SAME}
    y = graph.add("CONV_2D", operands, graph.tensor(**output), options("Conv2D", **window))
    table = options("Pool2D", filter_height=3, filter_width=2, **window)
    y = graph.add("AVERAGE_POOL_2D", [y], graph.tensor(**output), table)
    table = options("ResizeBilinear", half_pixel_centers=True)
    graph.case("RESIZE_BILINEAR", [y, graph.constant([5, 7])], table=table, **output)
    graph.case("MEAN", [y, graph.constant([1, 2])], table=options("Reducer"), **output)
    ((name, first),) = graph.feeds.items()
    shapes = [(2, 10, 9, 3), (3, 14, 5, 3), *[(1, 7, 1, 3)] * (backend != "opencl")]
    runs = [{name: graph.random(shape, first.dtype.name)} for shape in shapes]
    assert_equals_litert(graph, backend, runs=[graph.feeds, *runs, graph.feeds])


def test_buffers_past_the_flatbuffer():
    graph = dense_layer()
    expected = LiteRT(graph.build()).run(graph.feeds)
    start, tail = 4096, b""
    for buffer in graph.model.buffers[1:]:
        buffer.offset, buffer.size = start + len(tail), buffer.data.size
        tail, buffer.data = tail + buffer.data.tobytes(), None
    data = graph.build().ljust(start, b"\0") + tail
    assert_all_match(ef.load(data, "reference").run(graph.feeds), expected)
    with pytest.raises(ef.ModelError, match="cut short"):
        ef.load(data[:-1], "reference")


def test_old_files_set_only_the_short_operator_code():
    graph = dense_layer()
    graph.model.operatorCodes[0].builtinCode = 0
    assert_equals_litert(graph, "reference")


def test_repeated_names_become_distinct():
    graph = Cases()
    a, b = (graph.tensor("float32", (2,), name="x") for _ in range(2))
    graph.graph.inputs = [a, b]
    graph.case("SUB", [a, b], "float32")
    model = ef.load(graph.build(), "reference")
    (y,) = model.run([np.float32([5, 7]), np.float32([1, 2])]).values()
    assert len({spec.name for spec in model.inputs}) == 2
    assert y.tolist() == [4, 5]


def test_custom_operators_get_their_attributes():
    graph = Cases()
    x, attributes = graph.operand((3,), "float32"), {"gain": 2.5, "mode": "up", "axes": [1, 2]}
    graph.output(
        graph.add("Acme", [x], graph.tensor("float32"), custom=flexbuffers.Dumps(attributes))
    )

    def acme(x, **given):
        assert given == attributes
        return x * given["gain"]

    model = ef.load(graph.build(), "reference", custom_ops={"Acme": acme})
    (y,) = model.run(graph.feeds).values()
    assert model.outputs[0].shape is None
    assert_matches(y, graph.feeds["t0"] * np.float32(2.5))


@pytest.mark.parametrize(
    ("scheme", "width"),
    [
        ("uint8", 1),
        ("per-channel", 1),
        ("hybrid", 1),
        ("int16", 2),
        ("int4", 0.5),
        ("hybrid-int4", 0.5),
        ("int2", 0.3),
    ],
)
def test_quantized_weights_are_no_wider_than_what_they_multiply(scheme, width, kernel_backend):
    plan = ef.load(dense_layer(scheme, 512, 256).build(), kernel_backend).plan
    held = sum(tensor.nbytes for tensor in plan.tensors if tensor.role == "constant")
    assert 0 < held <= 1.1 * width * 512 * 256
