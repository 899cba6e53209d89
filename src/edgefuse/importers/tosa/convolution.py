"""Convolutions and matrix products."""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse import operators as ops
from edgefuse.graph import Value
from edgefuse.importers.tosa.records import Tensor
from edgefuse.importers.tosa.registry import FLOATS, SMALL_FLOATS, forms, operator
from edgefuse.importers.tosa.rules import (
    accumulator,
    exact_padding,
    in_pairs,
    require,
    require_rank,
    scalar,
    zero_point,
)

_CONVOLUTION = [
    *forms("INT8 W INT32 INT8 W -> INT32", W=("INT8", "INT4")),
    *forms("INT16 INT8 INT48 INT16 INT8 -> INT48"),
    *forms("T T T T T -> T", T=FLOATS),
    *forms("T T FP16 T T -> FP16", T=SMALL_FLOATS),
]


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
            padding=exact_padding(x, weight.shape[1:-1], stride, dilation, pad),
            groups=int(x.shape[-1]) if depthwise else 1,
            x_zero=x_zero,
            w_zero=w_zero,
            dtype=accumulator(acc_type, output),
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
    pads, kernel = in_pairs(out_pad, 2, "out_pad"), weight.shape[1:3]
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
        dtype=accumulator(acc_type, output),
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
