"""Damaged and unsupported files get an error that names the cause, before any code is made."""

import numpy as np
import pytest

import edgefuse as ef
from edgefuse.importers import circle  # noqa: F401  (it adds to the table of operators)
from tests.importers.tflite.builder import options
from tests.importers.tflite.layers import layer_operands
from tests.importers.tflite.oracle import LiteRT
from tests.importers.tflite.variations import Cases

INPUT, WEIGHTS, BIAS, OUTPUT = range(4)


def change(find, **fields):
    return lambda model: vars(find(model)).update(fields)


def graph_of(model):
    return model.subgraphs[0]


def node(model):
    return graph_of(model).operators[0]


def tensor(position):
    return lambda model: graph_of(model).tensors[position]


def parameters(position):
    return lambda model: tensor(position)(model).quantization


def window(model):
    return node(model).builtinOptions


DAMAGE = [
    (change(lambda model: model, version=4), "schema version 4"),
    (change(lambda model: model, subgraphs=[]), "no graph"),
    (change(graph_of, outputs=[9]), "tensor 9, and has only 4"),
    (change(graph_of, inputs=[]), "before anything has computed it"),
    (change(node, opcodeIndex=3), "operator code 3"),
    (change(node, inputs=[-2, WEIGHTS, BIAS]), "tensor -2"),
    (change(node, inputs=[OUTPUT, WEIGHTS, BIAS]), "before anything has computed it"),
    (change(node, inputs=[INPUT]), "CONV_2D"),
    (change(node, inputs=[INPUT, -1, BIAS]), "CONV_2D"),
    (change(node, outputs=[WEIGHTS]), "two sources"),
    (change(tensor(WEIGHTS), buffer=77), "buffer 77"),
    (change(tensor(WEIGHTS), shape=[4, 3, 3, 30]), "needs 1,080 bytes and has 108"),
    (change(tensor(WEIGHTS), shape=[4, 3, 3, 2]), "do not fit"),
    (change(tensor(WEIGHTS), type=99), "unknown type 99"),
    (change(tensor(BIAS), shape=[2], quantization=None), "bias of shape"),
    (change(tensor(INPUT), shape=[1, -5, 5, 3]), "has the shape"),
    (change(tensor(INPUT), shape=[1] * 17), "over 16 axes"),
    (change(tensor(INPUT), shape=[1 << 30, 1 << 30, 5, 3]), "over the limit"),
    (change(tensor(INPUT), shape=[5, 5, 3]), "4 axes"),
    (change(tensor(OUTPUT), quantization=None), "needs one positive scale"),
    (change(parameters(INPUT), scale=[np.nan]), "not finite"),
    (change(parameters(OUTPUT), scale=[0.0]), "a scale of 0"),
    (change(parameters(INPUT), zeroPoint=[300]), "outside the range of int8"),
    (change(parameters(WEIGHTS), quantizedDimension=7), "4 scales for axis 7"),
    (change(parameters(WEIGHTS), zeroPoint=[0, 0]), "4 scales and 2 zero points"),
    (change(window, strideH=0), "positive"),
    (change(window, dilationWFactor=-1), "positive"),
    (change(window, padding=5), "padding 5"),
    (change(window, fusedActivationFunction=4), "TANH is not supported"),
    (change(lambda model: model.operatorCodes[0], builtinCode=999), "builtin operator 999"),
]


@pytest.mark.parametrize(("damage", "cause"), DAMAGE, ids=[cause for _, cause in DAMAGE])
def test_damage_is_named(damage, cause):
    graph = Cases()
    *operands, output = layer_operands(graph, "per-channel", (1, 5, 5, 3), (4, 3, 3, 3))
    graph.case("CONV_2D", operands, table=options("Conv2D", stride_h=1, stride_w=1), **output)
    damage(graph.model)
    with pytest.raises(ef.ModelError, match=cause):
        ef.load(graph.build(), "reference")


@pytest.mark.parametrize(
    ("operators", "cause"),
    [
        (["edgetpu-custom-op"], "compiled for the Edge TPU"),
        (["FlexErf"], "FlexErf .* SELECT_TF_OPS"),
        (
            ["Warp", "Blur", "Warp"],
            r'2 operators .* Warp \(2 nodes, first "t1"\) and Blur \(1 node',
        ),
    ],
)
def test_operators_of_other_runtimes_are_named(operators, cause):
    graph = Cases()
    x = graph.operand((2,), "float32")
    graph.output(*(graph.add(name, [x], graph.tensor("float32")) for name in operators))
    with pytest.raises(ef.ModelError, match=cause):
        ef.load(graph.build(), "reference")


@pytest.mark.parametrize("name", ["ABS", "RMS_NORM"])
def test_a_custom_operator_is_not_the_builtin_of_its_name(name):
    graph = Cases()
    graph.case("Acme", [graph.operand((2,), "float32")], "float32")
    graph.model.operatorCodes[0].customCode = name
    with pytest.raises(RuntimeError, match=f"unresolved custom op: {name}"):
        LiteRT(graph.build()).run(graph.feeds)
    with pytest.raises(ef.ModelError, match=f"lacks: {name}"):
        ef.load(graph.build(), "reference")
    model = ef.load(graph.build(), "reference", custom_ops={name: lambda x: x + x})
    np.testing.assert_array_equal(*model.run(graph.feeds).values(), 2 * graph.feeds["t0"])


def assert_both_refuse(graph, cause):
    with pytest.raises(RuntimeError, match="failed to prepare"):
        LiteRT(graph.build())
    with pytest.raises(ef.ModelError, match=cause):
        ef.load(graph.build(), "reference")


@pytest.mark.parametrize(
    ("operator", "dtype", "scale", "zero_point"),
    [
        ("SOFTMAX", "int8", 2**-7, -128),
        ("SOFTMAX", "int8", 2**-8, 0),
        ("SOFTMAX", "int16", 2**-14, 0),
        ("LOG_SOFTMAX", "uint8", 2**-3, 255),
        ("LOG_SOFTMAX", "int8", 2**-4, 0),
        ("L2_NORMALIZATION", "uint8", 2**-7, 0),
        ("L2_NORMALIZATION", "int8", 2**-6, 0),
        ("LOGISTIC", "int16", 2**-14, 0),
        ("TANH", "int16", 2**-14, 0),
        ("HARD_SWISH", "int8", 1e-5, 0),
    ],
)
def test_an_output_scale_that_the_arithmetic_cannot_give(operator, dtype, scale, zero_point):
    graph = Cases()
    table = {"SOFTMAX": options("Softmax", beta=1), "L2_NORMALIZATION": options("L2Norm")}
    x = graph.operand((2, 3), dtype)
    graph.case(operator, [x], dtype, table.get(operator), scale=scale, zero_point=zero_point)
    assert_both_refuse(graph, "its output.* scale")


def test_hybrid_weights_with_a_zero_point():
    graph = Cases()
    *operands, output = layer_operands(graph, "hybrid", (1, 6), (4, 6))
    graph.case("FULLY_CONNECTED", operands, table=options("FullyConnected"), **output)
    parameters(WEIGHTS)(graph.model).zeroPoint = [4]
    assert_both_refuse(graph, "symmetric")
