"""Comparisons and logic."""

from __future__ import annotations

from collections.abc import Callable

from edgefuse import operators as ops
from edgefuse.graph import Value
from edgefuse.importers.tflite.quantization import centered, rescale
from edgefuse.importers.tflite.registry import FLOAT_OR_QUANTIZED, operator
from edgefuse.importers.tflite.tensors import Tensor
from edgefuse.importers.tflite.tracer import Node

_ORDERED = f"{FLOAT_OR_QUANTIZED} float16 int32 int64"
_COMPARISONS: dict[str, tuple[Callable[[Value, Value], Value], str]] = {
    "LESS": (Value.__lt__, _ORDERED),
    "LESS_EQUAL": (Value.__le__, _ORDERED),
    "GREATER": (Value.__gt__, _ORDERED),
    "GREATER_EQUAL": (Value.__ge__, _ORDERED),
    "EQUAL": (ops.equal, f"{_ORDERED} bool"),
    "NOT_EQUAL": (lambda a, b: ~ops.equal(a, b), f"{_ORDERED} bool"),
}


def _comparable(x: Value, tensor: Tensor) -> Value:
    """LiteRT compares quantized tensors as reals that are rounded to 1 / 256."""
    return rescale(centered(x, tensor) << 8, tensor.scale)


def _register(name: str, relation: Callable[[Value, Value], Value], types: str) -> None:
    @operator(name, types=types)
    def compare(node: Node, a: Value, b: Value) -> Value:
        # LiteRT orders int16 tensors by their integers alone.
        most_bits = 16 if name in ("EQUAL", "NOT_EQUAL") else 8
        if a.dtype.bits <= most_bits and node.input(0).is_quantized:
            a, b = _comparable(a, node.input(0)), _comparable(b, node.input(1))
        return relation(a, b)


for _name, (_relation, _types) in _COMPARISONS.items():
    _register(_name, _relation, _types)


@operator("LOGICAL_AND", types="bool")
def logical_and(node: Node, a: Value, b: Value) -> Value:
    return a & b


@operator("LOGICAL_OR", types="bool")
def logical_or(node: Node, a: Value, b: Value) -> Value:
    return a | b


@operator("LOGICAL_NOT", types="bool")
def logical_not(node: Node, x: Value) -> Value:
    return ~x
