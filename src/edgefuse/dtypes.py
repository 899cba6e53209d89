"""Element types."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from edgefuse.errors import ModelError

Array = npt.NDArray[Any]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. Each exists once, so `is` compares them."""

    name: str
    kind: Literal["bool", "int", "uint", "float", "index"]
    bits: int

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        return dtype_named, (self.name,)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.kind == "index":
            return np.dtype(np.int64)
        if self.is_narrow and self is not F16:
            import ml_dtypes

            scalar: type[np.generic] = getattr(ml_dtypes, self.name)
            return np.dtype(scalar)
        return np.dtype(self.name)

    @cached_property
    def itemsize(self) -> int:
        """Bytes in memory. Types under eight bits take a byte, as they do in NumPy."""
        return max(1, self.bits // 8)

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint", "index")

    @cached_property
    def is_narrow(self) -> bool:
        """Whether the type is only stored and cast; arithmetic on it happens in `wide`."""
        return self.bits < (32 if self.is_float else 8)

    @cached_property
    def wide(self) -> DType:
        if not self.is_narrow:
            return self
        return {"float": F32, "int": I8, "uint": U8}[self.kind]

    @cached_property
    def lowest(self) -> float:
        """The identity of `max`: the least integer, or minus infinity."""
        if self.kind in ("float", "index"):
            return -np.inf
        return -(1 << (self.bits - 1)) if self.kind == "int" else 0

    @cached_property
    def highest(self) -> float:
        """The identity of `min`: the greatest integer, or infinity."""
        if self.kind in ("float", "index"):
            return np.inf
        return 1 if self.kind == "bool" else (1 << (self.bits - (self.kind == "int"))) - 1


INDEX = DType("index", "index", 64)
"""Sizes and coordinates: integers that never wrap. No tensor has this type."""
BOOL = DType("bool", "bool", 8)
I2, I4, I8, I16, I32, I64 = (DType(f"int{n}", "int", n) for n in (2, 4, 8, 16, 32, 64))
U2, U4, U8, U16, U32, U64 = (DType(f"uint{n}", "uint", n) for n in (2, 4, 8, 16, 32, 64))
F16, F32, F64 = (DType(f"float{n}", "float", n) for n in (16, 32, 64))
BF16 = DType("bfloat16", "float", 16)

_SMALL_FLOATS = (
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float4_e2m1fn",
)
_BY_NAME = {
    dtype.name: dtype
    for dtype in (
        *(INDEX, BOOL, F16, F32, F64, BF16),
        *(I2, I4, I8, I16, I32, I64, U2, U4, U8, U16, U32, U64),
        *(DType(name, "float", int(name[5])) for name in _SMALL_FLOATS),
    )
}
TENSOR_TYPES = tuple(dtype for dtype in _BY_NAME.values() if dtype is not INDEX)


def dtype_named(name: str) -> DType:
    if name not in _BY_NAME:
        raise ModelError(f"tensors of type {name} are not supported")
    return _BY_NAME[name]


def dtype_of(dtype: npt.DTypeLike | DType) -> DType:
    """The DType for anything that NumPy takes as a dtype."""
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, str) and dtype in _BY_NAME and dtype != INDEX.name:
        return _BY_NAME[dtype]
    return dtype_named(np.dtype(dtype).name)


def unsigned(itemsize: int) -> DType:
    return _BY_NAME[f"uint{8 * itemsize}"]


def signed(itemsize: int) -> DType:
    return _BY_NAME[f"int{8 * itemsize}"]
