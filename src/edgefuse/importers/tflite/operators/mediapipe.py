"""MediaPipe's custom layers. Their options are the bytes of LiteRT's C structures."""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32, I32
from edgefuse.errors import ModelError
from edgefuse.expr import Expr
from edgefuse.graph import Value, apply
from edgefuse.graph.primitives import Index, Window
from edgefuse.importers.expectations import shape_as
from edgefuse.importers.tflite.products import add_bias
from edgefuse.importers.tflite.quantization import activate
from edgefuse.importers.tflite.registry import FLOAT, operator
from edgefuse.importers.tflite.schema import padding_named
from edgefuse.importers.tflite.tracer import Node


def _fields(node: Node, count: int) -> list[int]:
    """The structure's first integers. Its padding counts from 1, where the schema's does from 0."""
    raw = node.operation.custom_options
    if raw.size < 4 * count:
        raise ModelError(f"its options have {raw.size} bytes, and need {4 * count}")
    padding, *rest = raw[: 4 * count].view("<i4").tolist()
    return [padding - 1, *rest]


@operator("Convolution2DTransposeBias", types=FLOAT, note="MediaPipe")
def transpose_conv_with_bias(node: Node, x: Value, w: Value, bias: Value) -> Value:
    padding, *steps = _fields(node, 3)
    sides, kernel = shape_as(x, "N H W C")[1:-1], shape_as(w, "O H W C")[1:-1]
    stride, before, extents = steps[::-1], [], []
    for extent, size, step in zip(sides, kernel, stride, strict=True):
        if step < 1:
            raise ModelError(f"its strides {stride} must be positive")
        cut = E.larger(size - 1 - (extent - 1) % step, 0) if padding_named(padding) == "same" else 0
        before.append(int(cut) // 2)
        extents.append(step * (extent - 1) + size - int(cut))
    return add_bias(ops.conv_transpose(x, w, stride=stride, before=before, extents=extents), bias)


def _windows(x: Value, window: Window, outputs: E.Shape) -> Value:
    """`(N, *outputs, taps, C)`, with minus infinity for padding."""
    pads = [(window.before[n], window.after(n, x.shape[1 + n], outputs[n])) for n in range(2)]
    width = window.size[1]

    def locate(at: Index, _: Sequence[Expr]) -> Index:
        row, column = at[3] // width, at[3] % width
        return at[0], at[1] * window.stride[0] + row, at[2] * window.stride[1] + column, at[4]

    shape = (x.shape[0], *outputs, window.size[0] * width, x.shape[3])
    return ops.gather(ops.pad(x, [(0, 0), *pads, (0, 0)], F32.lowest), shape, [], locate)


@operator("MaxPoolingWithArgmax2D", types=FLOAT, note="MediaPipe")
def max_pool_with_argmax(node: Node, x: Value) -> tuple[Value, Value]:
    padding, stride_w, stride_h, width, height, activation = _fields(node, 6)
    size, stride = (height, width), (stride_h, stride_w)
    window, outputs = ops.sliding_window(x.shape[1:-1], size, stride, None, padding_named(padding))
    largest = ops.pool("max", x, size, stride=stride, padding=padding_named(padding))
    taps = ops.arg_extreme("max", _windows(x, window, outputs), 3, keepdims=False, dtype=F32)
    # The tenth lets a reader truncate the position, even after it was stored in half precision.
    return activate(largest, activation), taps + 0.1


@operator("MaxUnpooling2D", types=FLOAT, note="MediaPipe; the stride must equal the window")
def max_unpool(node: Node, x: Value, taps: Value) -> Value:
    _, stride_w, stride_h, width, height = _fields(node, 5)
    if (stride_h, stride_w) != (height, width) or not E.shapes_agree(taps.shape, x.shape):
        raise ModelError("its stride must equal its window, and its two inputs' shapes must agree")
    batch, rows, columns, channels = shape_as(x, "N H W C")
    shape = (batch, rows, height, columns, width, channels)
    here = ops.iota(shape, 2, I32) * width + ops.iota(shape, 4, I32)
    spread = apply(
        lambda a, tap, place: E.select(tap.cast(I32).eq(place), a, 0),
        *(ops.expand_dims(x, [2, 4]), ops.expand_dims(taps, [2, 4]), here),
    )
    return ops.reshape(spread, (batch, rows * height, columns * width, channels))
