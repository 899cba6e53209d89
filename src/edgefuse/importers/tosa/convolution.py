"""Convolutions, matrix products, pooling and Fourier transforms."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I32, I64, DType
from edgefuse.expr import Expr
from edgefuse.graph import Value, apply, constant
from edgefuse.importers.tosa.records import Tensor
from edgefuse.importers.tosa.reduction import with_nan_mode
from edgefuse.importers.tosa.registry import (
    FLOATS,
    SMALL_FLOATS,
    forms,
    operator,
    require,
    require_rank,
    scalar,
    zero_point,
)

Pairs = list[tuple[int, int]]

_CONVOLUTION = [
    *forms("INT8 W INT32 INT8 W -> INT32", W=("INT8", "INT4")),
    *forms("INT16 INT8 INT48 INT16 INT8 -> INT48"),
    *forms("T T T T T -> T", T=FLOATS),
    *forms("T T FP16 T T -> FP16", T=SMALL_FLOATS),
]
_POOLED = ("INT8", "INT16", *FLOATS, *SMALL_FLOATS)
_ACCUMULATORS = {
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("INT32",)),
    **dict.fromkeys(SMALL_FLOATS, ("FP16",)),
    "INT48": ("INT48",),
    "FP16": ("FP16", "FP32"),
    "BF16": ("FP32",),
    "FP32": ("FP32",),
}
"""By the type of the result. Floats sum in float32 whichever is named, as the spec allows."""


def _accumulator(acc_type: str, output: Tensor) -> DType:
    allowed = _ACCUMULATORS[output.type]
    require(acc_type in allowed, f"acc_type must be {' or '.join(allowed)}, not {acc_type}")
    return output.dtype.wide


def _pairs(pad: Sequence[int], rank: int, role: str) -> Pairs:
    require(len(pad) == 2 * rank, f"{role} must have {2 * rank} numbers, not {len(pad)}")
    return list(zip(pad[::2], pad[1::2], strict=True))


def _padding(
    x: Value,
    size: Sequence[E.Dim],
    stride: Sequence[int],
    dilation: Sequence[int] | None,
    pad: Sequence[int],
) -> Pairs:
    """`pad` in pairs, once it is sure that the windows cover the padded input exactly."""
    pads = _pairs(pad, x.ndim - 2, "pad")
    window, outputs = ops.sliding_window(x.shape[1:-1], size, stride, dilation, pads)
    for axis, (_, after) in enumerate(pads):
        require(
            window.after(axis, x.shape[1 + axis], outputs[axis]) == after,
            f"stride {window.stride} must divide what a window of {window.size} leaves of "
            f"{x.shape[1:-1]} with pad {tuple(pad)}",
        )
    return pads


def _zero_points(input_zp: Value, weight_zp: Value, weight: Tensor) -> tuple[int, int]:
    if weight.type == "INT4":
        require(scalar(weight_zp, "weight_zp") == 0, "weight_zp must be 0 for INT4")
    return zero_point(input_zp, "input_zp"), zero_point(weight_zp, "weight_zp")


def _biased(total: Value, bias: Value, output: Tensor) -> Value:
    channels = total.shape[-1]
    require(
        bias.ndim == 1 and bias.shape[0] in (1, channels),
        f"bias must have shape (1,) or ({channels},), not {bias.shape}",
    )
    return ops.cast(total + ops.cast(bias, total.dtype), output.dtype)


def _convolution(rank: int, name: str, *, depthwise: bool = False) -> None:
    @operator(name, _CONVOLUTION)
    def convolve(
        x: Value,
        weight: Value,
        bias: Value,
        input_zp: Value,
        weight_zp: Value,
        *,
        pad: Sequence[int],
        stride: Sequence[int],
        dilation: Sequence[int],
        acc_type: str,
        inputs: Sequence[Tensor],
        output: Tensor,
    ) -> Value:
        require_rank(rank + 2, input=x, weight=weight)
        if depthwise:
            channels = x.shape[3]
            require(weight.shape[2] == channels, f"weight {weight} must have {channels} channels")
            filters = ops.reshape(weight, (*weight.shape[:2], -1, 1))
            weight = ops.move_axis(filters, 2, 0)
        x_zero, w_zero = _zero_points(input_zp, weight_zp, inputs[1])
        total = ops.conv(
            x,
            weight,
            stride=stride,
            dilation=dilation,
            padding=_padding(x, weight.shape[1:-1], stride, dilation, pad),
            groups=int(x.shape[-1]) if depthwise else 1,
            x_zero=x_zero,
            w_zero=w_zero,
            dtype=_accumulator(acc_type, output),
        )
        return _biased(total, bias, output)


_convolution(2, "CONV2D")
_convolution(3, "CONV3D")
_convolution(2, "DEPTHWISE_CONV2D", depthwise=True)


@operator("TRANSPOSE_CONV2D", _CONVOLUTION)
def transpose_conv2d(
    x: Value,
    weight: Value,
    bias: Value,
    input_zp: Value,
    weight_zp: Value,
    *,
    out_pad: Sequence[int],
    stride: Sequence[int],
    acc_type: str,
    inputs: Sequence[Tensor],
    output: Tensor,
) -> Value:
    require_rank(4, input=x, weight=weight)
    require(len(stride) == 2 and min(stride) > 0, f"stride {stride} must be 2 positive numbers")
    pads, kernel = _pairs(out_pad, 2, "out_pad"), weight.shape[1:3]
    require(
        all(min(pair) > -size for pair, size in zip(pads, kernel, strict=True)),
        f"out_pad {out_pad} must cut off less than the kernel, {kernel}",
    )
    x_zero, w_zero = _zero_points(input_zp, weight_zp, inputs[1])
    total = ops.conv_transpose(
        x,
        weight,
        stride=stride,
        before=[-lead for lead, _ in pads],
        extents=[(x.shape[1 + n] - 1) * stride[n] + sum(pads[n]) + kernel[n] for n in range(2)],
        x_zero=x_zero,
        w_zero=w_zero,
        dtype=_accumulator(acc_type, output),
    )
    return _biased(total, bias, output)


@operator(
    "MATMUL",
    forms("INT8 INT8 INT8 INT8 -> INT32"),
    forms("INT16 INT16 INT16 INT16 -> INT48"),
    forms("T T T T -> FP16", T=("FP16", *SMALL_FLOATS)),
    forms("T T T T -> FP32", T=FLOATS),
)
def matmul(a: Value, b: Value, a_zp: Value, b_zp: Value, *, output: Tensor) -> Value:
    require_rank(3, A=a, B=b)
    require(a.shape[0] == b.shape[0], f"{a} and {b} must have one batch size")
    a_zero, b_zero = zero_point(a_zp, "A_zp"), zero_point(b_zp, "B_zp")
    return ops.matmul(a, b, a_zero=a_zero, b_zero=b_zero, dtype=output.dtype)


def _pool_padding(
    x: Value, kernel: Sequence[int], stride: Sequence[int], pad: Sequence[int]
) -> Pairs:
    require_rank(4, input=x)
    pads = _padding(x, kernel, stride, None, pad)
    require(
        all(max(pair) < size for pair, size in zip(pads, kernel, strict=True)),
        f"pad {pad} must be less than the kernel, {kernel}",
    )
    return pads


@operator("MAX_POOL2D", forms("T -> T", T=_POOLED))
def max_pool2d(
    x: Value, *, kernel: Sequence[int], stride: Sequence[int], pad: Sequence[int], nan_mode: str
) -> Value:
    pads = _pool_padding(x, kernel, stride, pad)
    return with_nan_mode(
        lambda kind, y: ops.pool(kind, y, kernel, stride=stride, padding=pads), "max", x, nan_mode
    )


@operator("AVG_POOL2D", forms("T T T -> T", T=_POOLED))
def avg_pool2d(
    x: Value,
    input_zp: Value,
    output_zp: Value,
    *,
    kernel: Sequence[int],
    stride: Sequence[int],
    pad: Sequence[int],
    acc_type: str,
    output: Tensor,
) -> Value:
    pads = _pool_padding(x, kernel, stride, pad)
    _accumulator(acc_type, output)
    x_zero, y_zero = zero_point(input_zp, "input_zp"), zero_point(output_zp, "output_zp")
    if x.dtype.is_float:
        return ops.average_pool(x, kernel, stride=stride, padding=pads)
    total = ops.pool("add", ops.cast(x, I32) - x_zero, kernel, stride=stride, padding=pads)
    window, outputs = ops.sliding_window(x.shape[1:-1], kernel, stride, None, pads)
    counts = ops.window_counts(window, x.shape[1:-1], outputs if any(pad) else (1, 1), I32)

    def bits(count: Expr) -> Expr:
        return 32 - E.unary("clz", count - 1)

    # The specification divides by multiplying with this reciprocal, which rounds its own way.
    multiplier = apply(lambda n: (((1 << 30) + 1) << bits(n).cast(I64)) / n.cast(I64), counts)
    mean = ops.rescale(total, multiplier, apply(bits, counts) + 30, double=False)
    return ops.saturate(mean + y_zero, x.dtype)


def _twiddles(length: int, count: int, sign: int) -> tuple[Value, Value]:
    """The two parts of `exp(sign * 2 * pi * i * j * k / length)`, for `k` below `count`."""
    # Rounding makes the zeros at quarter turns exact.
    circle = np.exp(sign * 2j * np.pi * np.arange(length) / length).round(15)

    def matrix(part: np.typing.NDArray[np.float64]) -> Value:
        points = constant(part.astype(np.float32))
        return ops.gather(points, (length, count), [], lambda at, _: [at[0] * at[1] % length])

    return matrix(circle.real), matrix(circle.imag)


def _fourier(real: Value, imag: Value | None, sign: int) -> tuple[Value, Value]:
    """Rows and then columns, as matrix products. With no `imag`, half of each row."""
    require_rank(3, input=real)
    height, width = int(real.shape[1]), int(real.shape[2])
    require(
        height.bit_count() == width.bit_count() == 1,
        f"height {height} and width {width} must be powers of two",
    )

    def along_rows(a: Value, b: Value | None, count: int) -> tuple[Value, Value]:
        cos, sin = _twiddles(int(a.shape[2]), count, sign)
        parts = ops.matmul(a, cos), ops.matmul(a, sin)
        if b is not None:
            parts = parts[0] - ops.matmul(b, sin), parts[1] + ops.matmul(b, cos)
        return ops.transpose(parts[0], (0, 2, 1)), ops.transpose(parts[1], (0, 2, 1))

    return along_rows(*along_rows(real, imag, width // 2 + 1 if imag is None else width), height)


@operator("FFT2D", forms("FP32 FP32 -> FP32 FP32"))
def fft2d(real: Value, imag: Value, *, inverse: bool) -> tuple[Value, Value]:
    require(real.shape == imag.shape, f"the parts {real} and {imag} must have one shape")
    return _fourier(real, imag, 1 if inverse else -1)


@operator("RFFT2D", forms("FP32 -> FP32 FP32"))
def rfft2d(real: Value) -> tuple[Value, Value]:
    return _fourier(real, None, -1)
