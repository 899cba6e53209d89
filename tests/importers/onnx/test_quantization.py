"""Quantized models equal ONNX Runtime's integers, and multiply integers to get them."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import edgefuse as ef
from edgefuse.graph import primitives as P
from tests.importers.onnx.builder import (
    Graph,
    check,
    integers,
    normal,
    optimized,
    seven_bits,
    traced,
)


def product_types(source, feeds):
    nodes = [node for stage in traced(source, feeds) for node in stage.work.nodes]
    return {x.dtype.name for n in nodes if isinstance(n.op, P.Contract) for x in n.inputs}


def small_network():
    g = Graph(17)
    x = g.Relu(g.Conv(g.input(normal(2, 3, 9, 9)), normal(8, 3, 3, 3) / 5, normal(8), pads=[1] * 4))
    x = g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    y = g.Clip(g.Conv(x, normal(8, 1, 3, 3) / 3, pads=[1] * 4, group=8), 0.0, 6.0)
    x = g.Add(x, g.Conv(y, normal(8, 8, 1, 1) / 3))
    x = g.Mul(x, g.GlobalAveragePool(y))
    x = g.Gemm(g.Reshape(x, [2, 128]), normal(10, 128) / 20, normal(10), transB=1)
    return g.model(g.MatMul(x, normal(10, 4))), g.feeds


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._left = [feeds]

    def get_next(self):
        return self._left.pop() if self._left else None


@pytest.mark.parametrize(
    ("style", "activations", "per_channel"),
    [("QDQ", "QUInt8", True), ("QDQ", "QInt8", False), ("QOperator", "QUInt8", True)],
)
def test_files_from_the_static_quantizer(quick_backend, tmp_path, style, activations, per_channel):
    (model, feeds), path = small_network(), tmp_path / "model.onnx"
    quantization.quantize_static(
        onnx.shape_inference.infer_shapes(model),
        path,
        Calibration(feeds),
        quant_format=quantization.QuantFormat[style],
        activation_type=quantization.QuantType[activations],
        per_channel=per_channel,
    )
    source = path.read_bytes()
    check(source, quick_backend, feeds, oracle=optimized, tolerance=0)
    assert product_types(source, feeds) <= {"int8", "uint8"}


def test_a_clip_between_a_product_and_its_rounding(quick_backend):
    g = Graph()
    x = g.DequantizeLinear(g.input(integers(np.uint8, 5, 8)), 0.25, np.uint8(128))
    y = g.MatMul(x, g.DequantizeLinear(integers(np.int8, 8, 6), 2.0**-7))
    results = [g.QuantizeLinear(z, 0.5, np.uint8(100)) for z in (g.Clip(y, -3.2, 6.0), g.Relu(y))]
    g.check(quick_backend, *results, y)
    assert product_types(g.file(*results), g.feeds) == {"int8", "uint8"}


def test_dynamic_quantization(backend):
    g = Graph()
    x, scale, zero = g.DynamicQuantizeLinear(g.input(normal(1, 3, 6, 7)), outputs=3)
    filters, matrix = integers(np.uint8, 4, 3, 3, 3), integers(np.uint8, 7, 5)
    results = (
        g.ConvInteger(x, filters, zero, np.uint8(120), pads=[1, 0, 2, 1], strides=[2, 2]),
        g.MatMulInteger(x, matrix, zero, integers(np.uint8, 5)),
    )
    g.check(backend, x, scale, zero, *results)
    assert product_types(g.file(*results), g.feeds) == {"uint8"}


def test_dynamic_quantization_of_zeros(quick_backend):
    g = Graph()
    g.check(quick_backend, *g.DynamicQuantizeLinear(g.input(np.zeros(4, np.float32)), outputs=3))


GRID, OTHER, RESULT = (0.05, np.uint8(120)), (0.03, np.uint8(90)), (0.04, np.uint8(110))
IMAGE, ROWS = integers(np.uint8, 2, 3, 4, 5), integers(np.uint8, 3, 8)
MATRIX = seven_bits(8, 4), abs(normal(4)) / 99, np.zeros(4, np.int8)
WINDOW = {"kernel_shape": [2, 3], "pads": [1] * 4}
EXACT = [
    ("QLinearAdd", [IMAGE, *GRID, integers(np.uint8, 3, 1, 1), *OTHER, *RESULT], {}),
    ("QLinearSigmoid", [IMAGE, *GRID, 1 / 256, np.uint8(0)], {}),
    ("QLinearLeakyRelu", [IMAGE, *GRID, *RESULT], {"alpha": 0.13}),
    ("QLinearGlobalAveragePool", [IMAGE, *GRID, *RESULT], {}),
    ("QLinearGlobalAveragePool", [IMAGE, *GRID, *RESULT], {"channels_last": 1}),
    ("QLinearWhere", [IMAGE % 2 == 0, IMAGE, *GRID, ~IMAGE, *OTHER, *RESULT], {}),
    ("NhwcMaxPool", [IMAGE], WINDOW),
    ("QGemm", [ROWS, *GRID, *MATRIX, integers(np.int32, 4, low=-999, high=999), *RESULT], {}),
    ("QGemm", [ROWS.T.copy(), *GRID, *MATRIX], {"alpha": 0.5, "transA": 1}),
    ("DynamicQuantizeMatMul", [normal(2, 3, 8), *MATRIX, normal(4)], {}),
    ("MatMulIntegerToFloat", [ROWS, MATRIX[0], 0.05, MATRIX[1], GRID[1], MATRIX[2], normal(4)], {}),
    ("QuantizeLinear", [normal(2, 3), 0.001, np.uint16(30000)], {}),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), EXACT, ids=[row[0] for row in EXACT])
def test_microsoft_operators(quick_backend, op_type, inputs, attributes):
    g = Graph()
    g.check(quick_backend, g.microsoft(op_type, g.input(inputs[0]), *inputs[1:], **attributes))


def test_quantized_concat(quick_backend):
    g = Graph()
    x = g.input(IMAGE)
    g.check(quick_backend, g.microsoft("QLinearConcat", *RESULT, x, *GRID, x, *RESULT, axis=1))


@pytest.mark.parametrize(
    ("op_type", "result", "attributes"),
    [
        ("QLinearAveragePool", RESULT, {**WINDOW, "channels_last": 1}),
        ("QLinearSoftmax", (1 / 256, np.uint8(0)), {"opset": 13, "axis": 1}),
        ("QLinearSoftmax", (1 / 256, np.uint8(0)), {"opset": 11, "axis": 2}),
    ],
)
def test_operators_that_sum_floats_are_within_a_step(quick_backend, op_type, result, attributes):
    g = Graph()
    y = g.Cast(g.microsoft(op_type, g.input(IMAGE), *GRID, *result, **attributes), to=1)
    (actual,) = ef.load(g.file(y), quick_backend).run(g.feeds).values()
    np.testing.assert_allclose(actual, optimized(g.file(y)).run(None, g.feeds)[0], atol=1)


def test_dynamic_lstm(quick_backend):
    g = Graph()
    weights = seven_bits(2, 3, 16), seven_bits(2, 4, 16)
    scales, zeros = abs(normal(2, 16)) / 200, np.zeros((2, 16), np.int8)
    results = g.microsoft(
        *("DynamicQuantizeLSTM", g.input(normal(5, 1, 3)), *weights, normal(2, 32), *[None] * 4),
        *(scales, zeros, scales[:, 0], zeros[:, 0]),
        hidden_size=4,
        direction="bidirectional",
        outputs=3,
    )
    g.check(quick_backend, *results)


def packed_product(g, x, depth, width, bits, zeros, level=0):
    blocks = -(-depth // 32)
    points = {
        None: None,
        "packed": integers(np.uint8, width, -(-blocks * bits // 8)),
        "float": abs(normal(width, blocks)) * 4,
    }
    weights = integers(np.uint8, width, blocks, 4 * bits)
    inputs = x, weights, normal(width, blocks), points[zeros], None, normal(width)
    sizes = {"K": depth, "N": width, "bits": bits, "block_size": 32}
    return g.microsoft("MatMulNBits", *inputs, **sizes, accuracy_level=level)


@pytest.mark.parametrize(
    ("depth", "bits", "zeros"),
    [(64, 4, None), (80, 4, "packed"), (64, 4, "float"), (96, 8, "packed"), (96, 2, "packed")],
)
def test_matmul_n_bits(quick_backend, depth, bits, zeros):
    g = Graph()
    inputs = g.input(normal(1, 1, depth)), g.input(normal(2, 5, depth))
    g.check(quick_backend, *(packed_product(g, x, depth, 19, bits, zeros) for x in inputs))


@pytest.mark.parametrize(
    ("depth", "bits", "zeros"), [(64, 4, None), (80, 4, "packed"), (96, 8, "packed")]
)
def test_accuracy_level_4_rounds_the_input(quick_backend, depth, bits, zeros):
    g = Graph()
    inputs = g.input(normal(1, 1, depth)), g.input(normal(2, 5, depth))
    g.check(quick_backend, *(packed_product(g, x, depth, 19, bits, zeros, 4) for x in inputs))


def test_a_gated_layer_of_packed_weights_stores_only_its_result(backend):
    g = Graph()
    x = g.input(normal(3, 64) / 16)
    gate, up = (packed_product(g, x, 64, 24, 4, zeros, 4) for zeros in (None, "packed"))
    model = g.check(backend, g.Mul(g.Mul(gate, g.Sigmoid(gate)), up))
    assert backend == "reference" or len(model.plan.kernels) == 1


@pytest.mark.parametrize("rows", [1, 16])
def test_weights_of_four_bits_stay_small(rows):
    g = Graph()
    y = packed_product(g, g.input(normal(rows, 256)), 256, 256, 4, "packed")
    tensors = g.check("cpu", y).plan.tensors
    assert 0 < sum(x.nbytes for x in tensors if x.role == "constant") < 256 * 256


def dequantized(g, shape, dtype, axis, block, zeros):
    limits = ml_dtypes.iinfo(dtype)

    def codes(*shape):
        return integers(np.int16, *shape, low=limits.min, high=limits.max).astype(dtype)

    blocked = [-(-n // max(block, 1)) if own == axis else n for own, n in enumerate(shape)]
    sizes = blocked if block else [] if axis is None else [shape[axis]]
    scale, zero = abs(normal(*sizes)) / 16 + np.float32(0.01), codes(*sizes) if zeros else None
    return g.DequantizeLinear(codes(*shape), scale, zero, axis=axis or 0, block_size=block)


def constant_bytes(model):
    return sum(x.nbytes for x in model.plan.tensors if x.role == "constant")


@pytest.mark.parametrize(
    ("dtype", "axis", "block", "zeros"),
    [
        (ml_dtypes.int4, 0, 32, False),
        (ml_dtypes.uint4, 0, 64, True),
        (ml_dtypes.int4, 1, 0, True),
        (ml_dtypes.uint4, None, 0, False),
        (np.int8, 0, 32, True),
    ],
)
def test_dequantized_weights_stay_packed(quick_backend, dtype, axis, block, zeros):
    g = Graph()
    w = dequantized(g, (250, 96), dtype, axis, block, zeros)
    x = g.input(normal(5, 250))
    results = g.MatMul(x, w), g.Gemm(g.Transpose(x), g.Transpose(w), normal(96), transA=1, transB=1)
    model = g.check(quick_backend, *results)
    if quick_backend == "cpu":
        assert {kernel.name for kernel in model.plan.kernels} == {"block_matmul"}
        assert constant_bytes(model) < 2 * 256 * 96 * (ml_dtypes.iinfo(dtype).bits + 2) / 8


@pytest.mark.parametrize(("axis", "block"), [(1, 16), (0, 0), (0, 5), (0, 24)])
def test_weights_in_other_blocks_are_multiplied_too(quick_backend, axis, block):
    g = Graph()
    w = dequantized(g, (45, 32), ml_dtypes.int4, axis, block, True)
    g.check(quick_backend, g.MatMul(g.input(normal(3, 45)), w))


@pytest.mark.parametrize(("axis", "block"), [(1, 32), (0, 0), (0, 16)])
def test_a_dequantized_table_stays_packed(quick_backend, axis, block):
    g = Graph()
    table = dequantized(g, (300, 127), ml_dtypes.int4, axis, block, True)
    model = g.check(quick_backend, g.Gather(table, g.input(np.array([[299, -1], [0, 17]]))))
    assert quick_backend != "cpu" or constant_bytes(model) < 0.85 * 300 * 127


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_an_integer_product_keeps_narrow_weights_packed(quick_backend, dtype):
    g = Graph()
    x = g.DequantizeLinear(g.input(integers(np.uint8, 3, 256)), np.float32(0.1), np.uint8(100))
    model = g.check(quick_backend, g.MatMul(x, dequantized(g, (256, 96), dtype, None, 0, True)))
    assert quick_backend != "cpu" or constant_bytes(model) < 0.6 * 256 * 96


@pytest.mark.parametrize(("bits", "zeros"), [(4, False), (4, True), (8, True)])
def test_gather_of_packed_rows(quick_backend, bits, zeros):
    g = Graph()
    table, indices = integers(np.uint8, 7, 6 * bits), g.input(np.array([[6, 0, -2]]))
    points = integers(np.uint8, 7, -(-3 * bits // 8)) if zeros else None
    inputs = table, indices, normal(7, 3), points
    g.check(quick_backend, g.microsoft("GatherBlockQuantized", *inputs, bits=bits, block_size=16))


@pytest.mark.parametrize("gather_axis", [0, 1])
def test_gather_of_int4(quick_backend, gather_axis):
    g = Graph()
    table = integers(np.int8, 32, 4, low=-8, high=7).astype(ml_dtypes.int4)
    inputs = table, g.input(np.array([3, -1, 0])), normal(2, 4)
    options = {"block_size": 16, "gather_axis": gather_axis, "quantize_axis": 0}
    g.check(quick_backend, g.microsoft("GatherBlockQuantized", *inputs, **options))
