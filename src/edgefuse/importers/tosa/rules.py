"""The specification's checks of operands, which several families of operators share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import I8, DType
from edgefuse.errors import ModelError
from edgefuse.graph import Value
from edgefuse.importers.tosa.records import Tensor
from edgefuse.importers.tosa.registry import SMALL_FLOATS

Pairs = list[tuple[int, int]]

_ACCUMULATORS = {
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("INT32",)),
    **dict.fromkeys(SMALL_FLOATS, ("FP16",)),
    "INT48": ("INT48",),
    "FP16": ("FP16", "FP32"),
    "BF16": ("FP32",),
    "FP32": ("FP32",),
}
"""By the type of the result. Floats sum in float32 whichever is named, as the spec allows."""


def require(holds: object, rule: str) -> None:
    """The specification's ERROR_IF, turned round."""
    if not holds:
        raise ModelError(rule)


def require_rank(rank: int, **tensors: Value) -> None:
    for role, x in tensors.items():
        require(x.ndim == rank, f"{role} must have {rank} axes, not shape {x.shape}")


def require_axis(axis: int, x: Value) -> None:
    require(0 <= axis < x.ndim, f"axis {axis} must be at least 0 and below the rank, {x.ndim}")


def scalar(x: Value, role: str) -> Any:
    """The one element of an operand that the specification gives the shape `[1]`."""
    require(x.shape == (1,), f"{role} must have shape (1,), not {x.shape}")
    return ops.data_of(x).item()


def zero_point(x: Value, role: str) -> int:
    value = scalar(x, role)
    require(x.dtype is I8 or value == 0, f"{role} must be 0 for {x.dtype}, not {value}")
    return int(value)


def accumulator(acc_type: str, output: Tensor) -> DType:
    allowed = _ACCUMULATORS[output.type]
    require(acc_type in allowed, f"acc_type must be {' or '.join(allowed)}, not {acc_type}")
    return output.dtype.wide


def in_pairs(pad: Sequence[int], rank: int, role: str) -> Pairs:
    require(len(pad) == 2 * rank, f"{role} must have {2 * rank} numbers, not {len(pad)}")
    return list(zip(pad[::2], pad[1::2], strict=True))


def exact_padding(
    x: Value,
    size: Sequence[E.Dim],
    stride: Sequence[int],
    dilation: Sequence[int] | None,
    pad: Sequence[int],
) -> Pairs:
    """`pad` in pairs, once it is sure that the windows cover the padded input exactly."""
    pads = in_pairs(pad, x.ndim - 2, "pad")
    window, outputs = ops.sliding_window(x.shape[1:-1], size, stride, dilation, pads)
    for axis, (_, after) in enumerate(pads):
        require(
            window.after(axis, x.shape[1 + axis], outputs[axis]) == after,
            f"stride {window.stride} must divide what a window of {window.size} leaves of "
            f"{x.shape[1:-1]} with pad {tuple(pad)}",
        )
    return pads
