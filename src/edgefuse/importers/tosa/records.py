"""A TOSA graph as plain records, and how tensor data is laid out in a file."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from edgefuse.dtypes import BF16, BOOL, F16, F32, I8, I16, I32, I64, Array, DType, dtype_named
from edgefuse.errors import ModelError

MAX_RANK = 6
"""Of TOSA's level 8K. Arm's reference model takes no more, and its tests expect a refusal."""
DTYPES: Mapping[str, DType] = {
    "BOOL": BOOL,
    "INT4": I8,
    "INT8": I8,
    "INT16": I16,
    "INT32": I32,
    "INT48": I64,
    "FP16": F16,
    "BF16": BF16,
    "FP32": F32,
    "FP8E4M3": dtype_named("float8_e4m3fn"),
    "FP8E5M2": dtype_named("float8_e5m2"),
    "SHAPE": I64,
}
"""What holds each type of TOSA 1.0. INT4 and INT48 are held as Arm's reference model holds them."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor or, with the type SHAPE, a list of sizes."""

    name: str
    type: str
    shape: tuple[int | None, ...] | None
    """A dynamic axis is None, and so is the whole of an unranked shape."""
    data: bytes | memoryview = b""
    variable: str | None = None
    """The name under which all blocks share it, if it is kept between runs."""

    def __str__(self) -> str:
        extents = "..." if self.shape is None else ", ".join(str(n or "?") for n in self.shape)
        return f"{self.type}[{extents}]"

    @property
    def dtype(self) -> DType:
        return DTYPES[self.type]

    def admits(self, shape: Sequence[object] | None) -> bool:
        """Whether the shapes agree wherever both are known."""
        if self.shape is None or shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(
            a is None or b is None or a == b for a, b in pairs
        )

    def fixed_shape(self) -> tuple[int, ...]:
        if self.shape is None or None in self.shape:
            raise ModelError(f'"{self.name}" holds data, so it cannot have the type {self}')
        return tuple(n or 0 for n in self.shape)

    def array(self) -> Array:
        shape = self.fixed_shape()
        return decode(self.data, self.type, math.prod(shape)).reshape(shape)


@dataclass(frozen=True, eq=False)
class Operation:
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """TOSA names only tensors, so an operation goes by its first result."""
        return self.outputs[0] if self.outputs else self.operator

    @property
    def kind(self) -> str:
        """The operator's name or, for CUSTOM, `domain.name`."""
        parts = [self.attributes.get(key) for key in ("domain_name", "operator_name")]
        return ".".join(filter(None, parts)) or self.operator

    @property
    def callees(self) -> list[str]:
        """The names of the blocks that it runs."""
        return [name for key, name in self.attributes.items() if key.endswith("_graph")]


@dataclass(frozen=True, eq=False)
class Block:
    name: str
    operations: tuple[Operation, ...]
    tensors: Mapping[str, Tensor]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def declared(self, names: Sequence[str]) -> list[Tensor]:
        return [self.tensors[name] for name in names]


def decode(data: bytes | memoryview, type: str, count: int) -> Array:
    """The first `count` elements of `data`, which writers pad. Most types are not copied."""
    bits = {"INT4": 4, "INT48": 48}.get(type, DTYPES[type].bits)
    needed = (count * bits + 7) // 8
    if len(data) < needed:
        raise ModelError(f"{count} elements of {type} need {needed} bytes, not {len(data)}")
    raw = np.frombuffer(data, np.uint8, needed)
    if type == "INT4":
        return (np.stack([raw << 4, raw], -1).view(np.int8) >> 4).ravel()[:count]
    if type == "INT48":
        return np.pad(raw.reshape(count, 6), ((0, 0), (2, 0))).view(np.int64).ravel() >> 16
    return raw.astype(np.bool_) if type == "BOOL" else raw.view(DTYPES[type].numpy)


def encode(array: Array, type: str) -> bytes:
    """The inverse of `decode`."""
    raw: Array = np.ascontiguousarray(array, DTYPES[type].numpy).reshape(-1).view(np.uint8)
    if type == "INT4":
        pairs = np.pad(raw, (0, raw.size % 2)).reshape(-1, 2)
        raw = pairs[:, 0] & 15 | pairs[:, 1] << 4
    elif type == "INT48":
        raw = raw.reshape(-1, 8)[:, :6]
    return raw.tobytes()
