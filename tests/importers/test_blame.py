"""An error says who is at fault: the file, the caller's function, or edgefuse."""

import numpy as np
import pytest

import edgefuse as ef
from edgefuse.dtypes import F32
from edgefuse.graph import Value, apply, model_node
from edgefuse.importers.onnx.tracer import Tracer
from edgefuse.importers.tflite.registry import known_operators
from tests.importers.onnx.builder import Graph
from tests.importers.tflite.variations import Cases


def negation():
    g = Graph()
    return g.file(g.Neg(g.input(np.zeros(3, np.float32))))


@pytest.mark.parametrize("kind", [AttributeError, TypeError, KeyError, AssertionError])
def test_a_bug_in_an_importer_is_not_blamed_on_the_file(monkeypatch, kind):
    def buggy(*arguments):
        raise kind("oops")

    monkeypatch.setattr(Tracer, "_attributes", buggy)
    message = rf"\(Neg\): {kind.__name__}: .*oops.* a fault in edgefuse"
    with pytest.raises(ef.InternalError, match=message) as caught:
        ef.load(negation(), "reference")
    assert isinstance(caught.value, ef.Error) and not isinstance(caught.value, ef.ModelError)
    assert isinstance(caught.value.__cause__, kind)


IMAGE, SCALAR = np.zeros((1, 4, 2, 2), np.float32), np.float32(0)
ONNX_MISTAKES = [
    ("SpaceToDepth", [IMAGE], {"blocksize": 0}, "blocksize must be positive, not 0"),
    ("DepthToSpace", [IMAGE[0]], {"blocksize": 2}, r"must have the shape \(N, C, H, W\)"),
    ("Trilu", [SCALAR], {}, r"must have the shape \(\.\.\., rows, columns\)"),
    ("TopK", [IMAGE, [1, 1]], {"outputs": 2}, "must hold one number"),
    ("Pad", [IMAGE, [0] * 8, IMAGE], {}, "must hold one number"),
    ("Slice", [IMAGE, [0, 0], [1]], {}, "must be equally many, not 2, 2, 1, 2"),
    ("Conv", [IMAGE, IMAGE], {"pads": [1, 1, 1]}, "a start and an end for each axis"),
    ("ConvTranspose", [IMAGE, IMAGE], {"strides": [1]}, "must be equally many"),
    ("Reshape", [IMAGE[0, 0, 0], [2, 0]], {}, "stands for an axis"),
    ("ScatterElements", [IMAGE[0, 0], [[0, 0]], IMAGE], {}, "do not fit"),
    ("Add", [IMAGE, np.int32(1)], {}, "operands have different types"),
    ("Crop", [IMAGE], {"border": [0, 0, 0, 0], "scale": [3, 1]}, "do not fit"),
    ("ImageScaler", [IMAGE], {"bias": [1.0]}, "1 biases for 4 channels"),
    ("AffineGrid", [IMAGE[0, :2], [2, 1, 3, 3]], {}, "do not fit"),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "cause"), ONNX_MISTAKES)
def test_a_mistake_in_an_onnx_node_is_the_files(op_type, inputs, attributes, cause):
    g = Graph()
    results = g.node(op_type, g.input(inputs[0]), *inputs[1:], **attributes)
    with pytest.raises(ef.ModelError, match=f"{op_type}.*{cause}"):
        ef.load(g.file(results if isinstance(results, str) else results[0]), "reference")


@pytest.mark.parametrize(
    ("operator", "count", "cause"),
    [
        ("ABS", 2, "it has 2 inputs, and takes 1"),
        ("TRANSPOSE", 1, r"input 1 \(order\) is missing"),
        ("STABLEHLO_ADD", 3, "it has 3 inputs, and takes 2"),
        ("READ_VARIABLE", 1, r"input 0 \(name\) is of the wrong kind"),
        ("DEPTH_TO_SPACE", 1, "the block size must be positive"),
    ],
)
def test_a_mistake_in_a_tflite_node_is_the_files(operator, count, cause):
    g = Cases()
    g.case(operator, [g.input(IMAGE)] * count, "float32")
    with pytest.raises(ef.ModelError, match=cause):
        ef.load(g.build(), "reference")


def test_a_fused_clip_needs_its_limits():
    g = Graph()
    y = g.microsoft("FusedConv", g.input(IMAGE), IMAGE, activation="Clip")
    with pytest.raises(ef.ModelError, match="0 limits of Clip"):
        ef.load(g.file(y), "reference")


def test_a_recurrent_layer_needs_its_state():
    g, square = Cases(), np.ones((2, 2), np.float32)
    g.case("RNN", [g.input(square), g.constant(square), g.constant(square)], "float32")
    with pytest.raises(ef.ModelError, match="input 4 is missing"):
        ef.load(g.build(), "reference")


def test_too_many_axes_from_data_are_refused():
    g, axes = Graph(), np.zeros(1025, np.int64)
    source = g.file(g.ReduceSum(g.input(IMAGE), g.input(axes)))
    with pytest.raises(ef.ModelError, match="1,025 sizes or axes come from data"):
        ef.load(source, "reference").run(g.feeds)


def test_a_loop_cannot_leave_an_input_out():
    with pytest.raises(ef.ModelError, match=r"input 1 \(first\) is missing"):
        known_operators()["WHILE"].check_inputs([Value((), F32), None])


def test_a_bug_inside_an_expression_is_not_taken_for_a_mismatch_of_types():
    with pytest.raises(ef.InternalError, match="TypeError"), model_node("n", "Neg"):
        apply(len, Value((3,), F32))


def test_a_bug_in_a_custom_operator_is_not_blamed_on_edgefuse():
    with pytest.raises(ef.ModelError, match=r"\(Neg\): its function in custom_ops raised Attr"):
        ef.load(negation(), "reference", custom_ops={"Neg": lambda x: x.misspelt})
