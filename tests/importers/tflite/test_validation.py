"""Damaged and unsupported files get an error that names the cause, before any code is made."""

import numpy as np
import pytest

import edgefuse as ef
from tests.importers.tflite.builder import options
from tests.importers.tflite.layers import layer_operands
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
