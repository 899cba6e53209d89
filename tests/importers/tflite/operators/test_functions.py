import numpy as np

from tests.importers.tflite.variations import cases


@cases()
def test_float(graph):
    x = graph.input(
        np.concatenate([graph.random((99,), low=-9, high=9), np.arange(-4, 4, 0.5, "f")])
    )
    for name in ("SIN", "COS", "FLOOR", "CEIL", "ROUND", "NEG", "SIGN", "SQUARE", "ABS", "EXP"):
        graph.case(name, [x], "float32")
    positive = graph.operand((99,), "float32", 0.01, 50)
    for name in ("LOG", "SQRT", "RSQRT"):
        graph.case(name, [positive], "float32")


@cases(tolerance=1e-3)
def test_other_types(graph):
    for dtype, names in {
        "float16": ("SIN", "COS", "FLOOR", "ROUND", "NEG"),
        "float64": ("SIGN",),
        "int8": ("NEG",),
        "int16": ("NEG",),
        "int64": ("NEG",),
        "int32": ("NEG", "SIGN", "ABS"),
    }.items():
        x = graph.operand((99,), dtype, -9, 9)
        for name in names:
            graph.case(name, [x], dtype, label=dtype, **graph.parameters_of(x))


@cases(dtype=["int8", "int16"], name=["ABS", "EXP", "LOG", "SQRT", "RSQRT"])
def test_quantized(graph, dtype, name):
    for reach in (0.5, 3, 9):
        declared = graph.quantization(dtype, reach)
        x = graph.every_level(dtype, declared["zero_point"] if "SQRT" in name else None, **declared)
        graph.case(name, [x], dtype, label=reach, **graph.quantization(dtype, 5))
