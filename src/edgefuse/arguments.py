"""Checks of the shapes, types and quantization that callers give."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from edgefuse import limits
from edgefuse.dtypes import dtype_of
from edgefuse.errors import Error, InputError
from edgefuse.importers import Quantization

_UNADDRESSABLE = 1 << 60
"""Elements that NumPy cannot describe, even beside an axis of length 0."""


def checked_integers(what: str, numbers: Any) -> tuple[int, ...]:
    try:
        result = tuple(map(operator.index, numbers))
    except TypeError:
        raise InputError(f"{what} must be a sequence of integers, not {numbers!r}") from None
    if min(result, default=0) < 0:
        raise InputError(f"{what} must not be negative, and is {result}")
    if max(result, default=0) >= _UNADDRESSABLE:
        raise InputError(f"{what} must be below 2**60, and is {result}")
    return result


def checked_shape(shape: Any) -> tuple[int, ...]:
    result = checked_integers("a shape", [shape] if isinstance(shape, int) else shape)
    if len(result) > limits.MAX_RANK:
        raise InputError(f"a shape has {len(result)} axes; the limit is {limits.MAX_RANK}")
    if math.prod(filter(None, result)) >= _UNADDRESSABLE:
        raise InputError(f"a shape is too large: {result}")
    return result


def checked_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        result = dtype_of(dtype).numpy
        given = np.dtype(dtype)  # Second: the first makes NumPy know names such as "bfloat16".
    except (Error, TypeError, ValueError):
        raise InputError(f"tensors of type {dtype} are not supported") from None
    if given != result:
        raise InputError(f"type {dtype} has the wrong byte order")
    return result


def checked_quantization(
    given: Any, shape: Sequence[int | str | None], dtype: np.dtype[Any]
) -> Quantization | None:
    if given is None:
        return None
    try:
        scale, zero_point, axis = Quantization(*given)
        wanted = [()] if axis is None else [(), (shape[axis],)]
        fits = np.shape(scale) in wanted and np.shape(zero_point) in wanted
        fits = fits and bool(np.all(np.isfinite(scale) & (np.asarray(scale) > 0)))
    except (TypeError, ValueError, IndexError):
        fits = False
    if not fits or not dtype_of(dtype).is_integer or np.asarray(zero_point).dtype.kind not in "iu":
        raise InputError(
            "quantization is (scale, zero_point) or (scales, zero_points, axis), with positive "
            f"scales and integer zero points, for an integer tensor; {given!r} does not suit "
            f"{dtype} of shape {shape}"
        )
    parts: list[Any] = [np.array(x) if np.ndim(x) else x for x in (scale, zero_point)]
    return Quantization(parts[0], parts[1], None if axis is None else axis % len(shape))
