"""The operators of sketches and custom operators. Images are NHWC, and options are keywords.

Each takes values of a Builder or of a custom operator, and NumPy arrays for constants. Values also
have NumPy's arithmetic, comparisons and basic indexing.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from edgefuse import expr as E
from edgefuse import operators as library
from edgefuse.arguments import checked_dtype
from edgefuse.dtypes import F32, I32, I64, U8, dtype_of
from edgefuse.errors import InputError
from edgefuse.graph import Value, as_value, broadcast_shapes
from edgefuse.operators import colours, sampling, selection
from edgefuse.sketch.values import operand, operation

__all__ = [
    "argmax", "average_pool2d", "cast", "clip", "concat", "conv2d", "dense", "dequantize", "equal",
    "exp", "gelu", "i420_to_rgb", "layer_norm", "log", "matmul", "max", "max_pool2d", "maximum",
    "mean", "minimum", "non_max_suppression", "nv12_to_rgb", "pad", "quantize", "relu", "reshape",
    "resize", "sigmoid", "softmax", "split", "sqrt", "sum", "take", "tanh", "top_k", "transpose",
    "warp_affine", "where",
]  # fmt: skip

_Pair = int | Sequence[int]
_Padding = Literal["same", "valid"] | int | Sequence[int | Sequence[int]]
_Interpolation = Literal["bilinear", "nearest"]
_Standard = Literal["bt601", "bt709", "bt2020"]
_Axes = int | Sequence[int] | None


def _tensor(x: Any, like: Any = None) -> Value:
    return as_value(operand(x, like), like.dtype if isinstance(like, Value) else None)


def _floats(x: Any) -> Value:
    tensor = _tensor(x)
    if not tensor.dtype.is_float:
        raise InputError(f"it takes floats, not {tensor.dtype}; convert with ef.ops.cast")
    return tensor


def _image(x: Any) -> Value:
    tensor = _tensor(x)
    if tensor.ndim != 4:
        raise InputError(f"it takes an NHWC image, not shape {tensor.shape}")
    return tensor


def _pair(n: Any) -> tuple[Any, ...]:
    return tuple(n) if isinstance(n, Sequence) else (n, n)


def _pads(padding: _Padding) -> Any:
    if not isinstance(padding, str):
        return [_pair(amount) for amount in _pair(padding)]
    if padding not in ("same", "valid"):
        raise InputError(f'padding must be "same", "valid" or amounts, not "{padding}"')
    return padding


def _axes(axis: _Axes) -> Sequence[int] | None:
    return axis if axis is None or isinstance(axis, Sequence) else [axis]


def _biased(y: Value, bias: Any) -> Value:
    return y if bias is None else y + _tensor(bias, y)


@operation
def conv2d(
    x: Any,
    weights: Any,
    bias: Any = None,
    *,
    stride: _Pair = 1,
    padding: _Padding = "valid",
    dilation: _Pair = 1,
    groups: int = 1,
) -> Any:
    """`weights` are (out, kh, kw, in / groups). Small integers sum in int32."""
    x = _image(x)
    window: dict[str, Any] = {"stride": _pair(stride), "dilation": _pair(dilation)}
    y = library.conv(x, _tensor(weights, x), padding=_pads(padding), groups=groups, **window)
    return _biased(y, bias)


@operation
def dense(x: Any, weights: Any, bias: Any = None) -> Any:
    """`x @ weights.T + bias`, with `weights` of (out, in)."""
    return _biased(library.matmul(_tensor(x), library.transpose(_tensor(weights, x))), bias)


@operation
def matmul(a: Any, b: Any) -> Any:
    return library.matmul(_tensor(a, b), _tensor(b, a))


@operation
def max_pool2d(
    x: Any, *, size: _Pair, stride: _Pair | None = None, padding: _Padding = "valid"
) -> Any:
    """The stride is the size by default."""
    steps = _pair(size if stride is None else stride)
    return library.pool("max", _image(x), _pair(size), stride=steps, padding=_pads(padding))


@operation
def average_pool2d(
    x: Any, *, size: _Pair, stride: _Pair | None = None, padding: _Padding = "valid"
) -> Any:
    """The stride is the size by default. Padding is not counted."""
    x, steps = _floats(_image(x)), _pair(size if stride is None else stride)
    return library.average_pool(x, _pair(size), stride=steps, padding=_pads(padding))


@operation
def resize(x: Any, *, size: _Pair, mode: _Interpolation = "bilinear") -> Any:
    """To `size` (height, width), with pixel centres at half-integers and no antialiasing."""
    _check_mode(mode)
    x = _image(x if mode == "nearest" else _floats(x))
    for axis, new in zip((1, 2), _pair(size), strict=True):
        if new < 1 or x.shape[axis] < 1:
            raise InputError(f"cannot resize {x.shape} to {size}")
        x = _resize_axis(x, axis, new, mode)
    return x


def _resize_axis(x: Value, axis: int, new: E.Dim, mode: str) -> Value:
    """Positions are exact: whole numbers of `1 / (2 * new)` pixels."""
    old, unit = x.shape[axis], 2 * new

    def centre(n: E.Expr) -> E.Expr:
        return (2 * n + 1) * old

    if mode == "nearest":
        nearest = library.generate([new], lambda n: (centre(n) // unit).cast(I32))
        return library.resample(x, axis, [nearest])

    def source(n: E.Expr) -> E.Expr:
        return E.maximum(centre(n) - new, 0)

    low = library.generate([new], lambda n: (source(n) // unit).cast(I32))
    share = library.cast(
        library.generate([new], lambda n: (source(n) % unit).cast(F32)) / unit, x.dtype
    )
    return library.resample(x, axis, [low, low + 1], [1 - share, share])


@operation
def warp_affine(
    x: Any, matrix: Any, *, size: _Pair, mode: _Interpolation = "bilinear", value: float = 0
) -> Any:
    """Pixel (column, row) of the result is `x` at `matrix @ (column, row, 1)`, or `value` outside.

    `matrix` is (2, 3), or (N, 2, 3) for N images or for N warps of one image.
    """
    x, matrices = _image(_floats(x)), library.cast(_tensor(matrix), F32)
    _check_mode(mode)
    matrices = library.expand_dims(matrices, [0]) if matrices.ndim == 2 else matrices
    if matrices.ndim != 3 or matrices.shape[1:] != (2, 3):
        raise InputError(f"the matrix must be (2, 3) or (N, 2, 3), not {matrices.shape}")
    (count,) = broadcast_shapes(x.shape[:1], matrices.shape[:1])
    points = (count, *_pair(size), 1)
    if len(points) != 4 or not all(n >= 1 for n in points[1:]):
        raise InputError(f"cannot warp {x.shape} to {size}")
    rows, columns = (library.iota(points, axis, F32) for axis in (1, 2))
    taps = []
    for line in reversed(library.unstack(library.expand_dims(matrices, [1, 2, 3]), 4)):
        across, down, shift = library.unstack(line, 4)
        position = across * columns + down * rows + shift
        taps.append(sampling.linear(position) if mode == "bilinear" else sampling.nearest(position))
    image = library.iota(points, 0, I32)  # It is clamped, so one image serves every matrix.
    return library.cast(
        sampling.sample(library.cast(x, F32) - value, [image], taps) + value, x.dtype
    )


def _check_mode(mode: str) -> None:
    if mode not in ("bilinear", "nearest"):
        raise InputError(f'mode must be "bilinear" or "nearest", not {mode!r}')


@operation
def nv12_to_rgb(frames: Any, *, standard: _Standard = "bt601", full_range: bool = False) -> Any:
    """From bytes (N, 3 * H / 2, W), which are rows of Y and then of U and V in turn, to NHWC."""
    return _rgb(_tensor(frames), False, standard, full_range)


@operation
def i420_to_rgb(frames: Any, *, standard: _Standard = "bt601", full_range: bool = False) -> Any:
    """From bytes (N, 3 * H / 2, W), which are the planes of Y, U and V, to NHWC."""
    return _rgb(_tensor(frames), True, standard, full_range)


def _rgb(frames: Value, planar: bool, standard: str, full_range: bool) -> Value:
    if standard not in colours.LUMA_WEIGHTS:
        raise InputError(f"standard must be one of {list(colours.LUMA_WEIGHTS)}, not {standard!r}")
    expected = "frames must be uint8 of shape (N, 3 * H / 2, W), with H and W even"
    if frames.dtype is not U8 or frames.ndim != 3:
        raise InputError(f"{expected}, not {frames.dtype} of shape {frames.shape}")
    for excess in (frames.shape[1] % 3, frames.shape[2] % 2):
        if not isinstance(excess, int):
            library.check(as_value(excess, I32) > 0, expected)
        elif excess:
            raise InputError(f"{expected}, not {frames.shape}")
    return colours.yuv420_to_rgb(frames, planar=planar, standard=standard, full_range=full_range)


@operation
def softmax(x: Any, *, axis: int = -1) -> Any:
    return library.softmax(_floats(x), axis)


@operation
def layer_norm(x: Any, scale: Any = None, bias: Any = None, *, epsilon: float = 1e-5) -> Any:
    """Over the last axis."""
    y = library.normalize(_floats(x), [-1], epsilon)
    return _biased(y if scale is None else y * _tensor(scale, y), bias)


@operation
def relu(x: Any) -> Any:
    return library.relu(_tensor(x))


@operation
def gelu(x: Any) -> Any:
    return library.gelu(_floats(x))


@operation
def sigmoid(x: Any) -> Any:
    return library.unary("sigmoid", _floats(x))


@operation
def tanh(x: Any) -> Any:
    return library.unary("tanh", _floats(x))


@operation
def exp(x: Any) -> Any:
    return library.unary("exp", _floats(x))


@operation
def log(x: Any) -> Any:
    return library.unary("log", _floats(x))


@operation
def sqrt(x: Any) -> Any:
    return library.unary("sqrt", _floats(x))


@operation
def clip(x: Any, *, low: Any = None, high: Any = None) -> Any:
    bounds = [None if bound is None else operand(bound, x) for bound in (low, high)]
    return library.clip(_tensor(x), *bounds)


@operation
def minimum(x: Any, y: Any) -> Any:
    return library.minimum(operand(x, y), operand(y, x))


@operation
def maximum(x: Any, y: Any) -> Any:
    return library.maximum(operand(x, y), operand(y, x))


@operation
def equal(x: Any, y: Any) -> Any:
    return library.equal(operand(x, y), operand(y, x))


@operation
def where(condition: Any, x: Any, y: Any) -> Any:
    return library.where(_tensor(condition), operand(x, y), operand(y, x))


@operation
def cast(x: Any, dtype: DTypeLike) -> Any:
    return library.cast(_tensor(x), dtype_of(checked_dtype(dtype)))


@operation
def quantize(x: Any, *, scale: Any, zero_point: Any = 0, dtype: DTypeLike = "int8") -> Any:
    """`x / scale`, rounded with ties to even, plus `zero_point`, and saturated."""
    x, small = _floats(x), dtype_of(checked_dtype(dtype))
    if not small.is_integer or small.bits > 16:
        raise InputError(f"dtype must be an integer type of at most 16 bits, not {small}")
    return library.quantize(x / operand(scale, x), operand(zero_point), small, ties="even")


@operation
def dequantize(x: Any, *, scale: Any, zero_point: Any = 0) -> Any:
    """`(x - zero_point) * scale`, in float32."""
    x = _tensor(x)
    if not x.dtype.is_integer:
        raise InputError(f"it takes integers, not {x.dtype}")
    factor = scale if isinstance(scale, Value) else np.asarray(scale, np.float32)
    return library.dequantize(x, factor, operand(zero_point))


@operation
def sum(x: Any, *, axis: _Axes = None, keepdims: bool = False) -> Any:
    """Integers of under 32 bits, and bools, sum in int32."""
    x = _tensor(x)
    if not x.dtype.is_float and x.dtype.bits < 32:
        x = library.cast(x, I32)
    return library.reduce("add", x, _axes(axis), keepdims=keepdims)


@operation
def mean(x: Any, *, axis: _Axes = None, keepdims: bool = False) -> Any:
    return library.mean(_floats(x), _axes(axis), keepdims=keepdims)


@operation
def max(x: Any, *, axis: _Axes = None, keepdims: bool = False) -> Any:
    return library.reduce("max", _tensor(x), _axes(axis), keepdims=keepdims)


@operation
def argmax(x: Any, *, axis: int = -1, keepdims: bool = False) -> Any:
    return library.arg_extreme("max", _tensor(x), axis, keepdims=keepdims)


@operation
def top_k(x: Any, k: int, *, axis: int = -1, largest: bool = True) -> Any:
    """The `k` largest or smallest in order, and their int64 indices. Ties keep their order."""
    x = _tensor(x)
    places = library.argsort(x, axis, descending=largest, count=k)
    return [library.take_along(x, places, axis, negative="clamp"), library.cast(places, I64)]


@operation
def non_max_suppression(
    boxes: Any, scores: Any, *, limit: int, overlap: Any = 0.5, threshold: Any = None
) -> Any:
    """The int64 indices, the int64 classes and the scores of the best `limit` boxes, best first.

    `boxes` is (B, 4), two opposite corners each. `scores` is (B,), or (B, classes). A box is
    dropped if its intersection over union with a better one of its class is above `overlap`, or
    if its score is not above `threshold`. The three are padded with -1, -1 and 0.
    """
    boxes, scores = library.cast(_floats(boxes), F32), _floats(scores)
    if scores.ndim not in (1, 2) or not E.shapes_agree(boxes.shape, (scores.shape[0], 4)):
        raise InputError(f"boxes of shape {boxes.shape} do not fit scores of {scores.shape}")
    if not isinstance(limit, int | np.integer) or limit < 1:
        raise InputError(f"limit must be a positive integer, not {limit!r}")
    limit = int(limit)
    rows = library.cast(library.transpose(scores) if scores.ndim == 2 else scores, F32)
    rows = library.expand_dims(rows, range(3 - rows.ndim))
    if threshold is not None:
        rows = selection.candidates(rows, rows > _scalar(threshold))
    corners = selection.ordered_corners(library.expand_dims(boxes, [0]))
    kept = selection.suppress(corners, rows, _scalar(overlap), limit)
    found = library.gather(rows, kept.shape, [kept], lambda at, n: (*at[:2], n[0]))
    kept, found = (library.reshape(x, [x.size]) for x in (kept, found))
    ranks = library.where(
        kept < 0, -math.inf, library.maximum(found, float(np.finfo(np.float32).min))
    )
    best = library.argsort(ranks, 0, descending=True, count=limit)
    indices, found = (library.take(x, best, 0, negative="clamp") for x in (kept, found))
    classes = library.where(indices < 0, -1, best // limit)
    found = library.cast(library.where(indices < 0, 0, found), scores.dtype)
    return [library.cast(indices, I64), library.cast(classes, I64), found]


def _scalar(x: Any) -> Value:
    return library.reshape(library.cast(_tensor(x), F32), ())


@operation
def reshape(x: Any, shape: Sequence[int]) -> Any:
    """One extent may be -1."""
    return library.reshape(_tensor(x), shape)


@operation
def transpose(x: Any, axes: Sequence[int] | None = None) -> Any:
    return library.transpose(_tensor(x), axes)


@operation
def concat(parts: Sequence[Any], *, axis: int = -1) -> Any:
    like = next((part for part in parts if isinstance(part, Value)), None)
    return library.concat([_tensor(part, like) for part in parts], axis)


@operation
def split(x: Any, sizes: int | Sequence[int], *, axis: int = -1) -> Any:
    """A list of parts: of these sizes, or this many equal ones."""
    x = _tensor(x)
    if isinstance(sizes, Sequence):
        return library.split(x, sizes, axis)
    return library.split(x, [x.shape[library.axis_of(axis, x.ndim)] // sizes] * sizes, axis)


@operation
def pad(x: Any, pads: Sequence[_Pair], *, value: float = 0) -> Any:
    """`pads` has the amounts before and after each axis."""
    fill = operand(value.item() if isinstance(value, np.generic) else value, x)
    return library.pad(_tensor(x), [_pair(amount) for amount in pads], fill)


@operation
def take(x: Any, indices: Any, *, axis: int = 0) -> Any:
    """An index out of range makes the run raise InputError."""
    return library.take(_tensor(x), _tensor(indices), axis)
