"""Runs what lies between `DequantizeLinear` and `QuantizeLinear` on the integers themselves.

Every node is first traced as the float operator that it is. Where its inputs are known to be
dequantized integers, its result is then replaced; the float version is never computed. The file
means the float result, so integers are used only in ways that cannot wrap.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from edgefuse import expr as E
from edgefuse import operators as ops
from edgefuse.dtypes import F32, I32, I64
from edgefuse.expr import Dim
from edgefuse.graph import Value, as_value
from edgefuse.importers.onnx.qdq_blocks import BlockPatterns
from edgefuse.importers.onnx.standard import integers
from edgefuse.importers.onnx.standard.convolution import with_bias
from edgefuse.importers.onnx.standard.integers import Grid, Quantized
from edgefuse.importers.onnx.tensors import type_code

Rounding = Callable[[Grid], Value]
"""A float tensor quantized straight from the integers behind it."""
Attributes = Mapping[str, Any]

_KEEP_THE_GRID = frozenset(
    {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "MaxPool"}
    | {"Expand", "Tile", "DepthToSpace", "SpaceToDepth"}
)
_BIAS_SCALE_TOLERANCE = 1e-5


def _is_plain(scale: Value, zero: Value | None, attributes: Attributes) -> bool:
    return (
        scale.dtype is F32
        and scale.is_constant
        and (zero is None or zero.is_constant)
        and not attributes.get("block_size")
        and attributes.get("precision", 0) in (0, type_code(F32))
        and bool((ops.data_of(scale) > 0).all())
    )


def _varies_only_along(x: Quantized, axis: int) -> bool:
    trailing = x.values.ndim - axis % x.values.ndim
    return x.values.ndim > 1 and all(p.ndim in (0, trailing) for p in (x.scale, x.zero))


def _transposed(x: Quantized) -> Quantized:
    def turned(p: Value) -> Value:
        return ops.reshape(p, (-1, 1) if p.ndim == 1 else (-1,)) if p.ndim else p

    return Quantized(ops.transpose(x.values), turned(x.scale), turned(x.zero))


def _largest_step(x: Quantized) -> int:
    """How far a value of this type can be from the zero point."""
    zero, dtype = ops.data_of(x.zero).astype(int), x.values.dtype
    return int(max(dtype.highest - zero.min(), zero.max() - dtype.lowest))


def _headroom(a: Quantized, b: Quantized, depth: Dim) -> Dim:
    """What int32 has left beyond the largest sum of `depth` products. Negative if that wraps."""
    return int(I32.highest) - depth * _largest_step(a) * _largest_step(b)


def _largest_bias(steps: Value) -> int:
    if not steps.is_constant:
        return -int(I32.lowest)
    return int(abs(ops.data_of(steps).astype(int)).max(initial=0))


class Patterns:
    """What one trace knows of the integers behind its float tensors."""

    def __init__(self) -> None:
        self._integers: dict[Value, Quantized] = {}
        self._roundings: dict[Value, Rounding] = {}
        self._blocks = BlockPatterns()

    def apply(
        self,
        op_type: str,
        inputs: Sequence[Any],
        attributes: Attributes,
        trace: Callable[[Sequence[Any]], Sequence[Any]],
    ) -> Sequence[Any]:
        """The results of a node, whose operator `trace` applies to some inputs."""
        results = trace(inputs)
        exact = self._on_integers(op_type, inputs, attributes, trace, results)
        if not exact or (exact is not results and op_type != "Transpose"):
            return exact
        packed = self._blocks.apply(op_type, inputs, attributes, exact[0])
        return exact if packed is None else [packed]

    def _on_integers(
        self,
        op_type: str,
        inputs: Sequence[Any],
        attributes: Attributes,
        trace: Callable[[Sequence[Any]], Sequence[Any]],
        results: Sequence[Any],
    ) -> Sequence[Any]:
        if not self._integers and op_type != "DequantizeLinear":
            return results
        padded: list[Any] = [*inputs, None, None, None]
        x, y, z = padded[:3]
        if not isinstance(x, Value):
            return results
        better = None
        if op_type == "DequantizeLinear":
            self._dequantized(results[0], x, y, z, attributes)
        elif op_type == "QuantizeLinear":
            better = self._quantized(results[0], x, y, z, attributes)
        elif op_type in ("Relu", "Clip"):
            self._clipped(results[0], x, op_type, (y, z), attributes)
        elif (first := self._bytes(x)) and first.is_per_tensor:
            if op_type in _KEEP_THE_GRID and (op_type != "MaxPool" or len(results) == 1):
                moved = trace([first.values, *inputs[1:]])
                return [self._real(replace(first, values=values)) for values in moved]
            if op_type == "GlobalAveragePool":
                self._roundings[results[0]] = partial(integers.spatial_mean, first)
            elif second := self._bytes(y):
                better = self._combined(results[0], op_type, first, second, z, attributes)
        return results if better is None else [better]

    def _bytes(self, x: object) -> Quantized | None:
        known = self._integers.get(x) if isinstance(x, Value) else None
        return known if known and known.values.dtype.bits <= 8 else None

    def _real(self, x: Quantized, real: Value | None = None) -> Value:
        real = x.real() if real is None else real
        self._integers[real], self._roundings[real] = x, lambda grid: grid.of(x)
        return real

    def _dequantized(
        self, real: Value, x: Value, scale: Value, zero: Value | None, attributes: Attributes
    ) -> None:
        fits = real.dtype is F32 and x.dtype.is_integer and (zero is None or zero.dtype is x.dtype)
        if fits and _is_plain(scale, zero, attributes):
            self._real(integers.quantized(x, scale, zero, attributes.get("axis", 1)), real)

    def _quantized(
        self, y: Value, x: Value, scale: Value, zero: Value | None, attributes: Attributes
    ) -> Value | None:
        whole = y.dtype.is_integer and scale.size == 1 and (zero is None or zero.size == 1)
        if x in self._roundings and whole and _is_plain(scale, zero, attributes):
            return self._roundings[x](integers.grid(scale, zero, y))
        return None

    def _clipped(
        self,
        y: Value,
        x: Value,
        op_type: str,
        given: Sequence[Value | None],
        attributes: Attributes,
    ) -> None:
        """Rounding keeps order, so it can come before the clip."""
        if x not in self._roundings or y is x:
            return
        stated = (0.0, None) if op_type == "Relu" else map(attributes.get, ("min", "max"))
        ends = [a if b is None else b for a, b in zip(stated, given, strict=True)]
        inner = self._roundings[x]

        def rounding(grid: Grid) -> Value:
            low, high = (
                None if end is None else grid.of_reals(ops.reshape(as_value(end, F32), ()))
                for end in ends
            )
            return ops.clip(inner(grid), low, high)

        self._roundings[y] = rounding

    def _combined(
        self,
        real: Value,
        op_type: str,
        a: Quantized,
        b: Quantized,
        bias: Value | None,
        attributes: Attributes,
    ) -> Value | None:
        if op_type in ("Add", "Mul") and b.is_per_tensor:
            combine = integers.add if op_type == "Add" else integers.multiply
            self._roundings[real] = partial(combine, a, b)
        elif op_type == "Conv" and _varies_only_along(b, 0):
            if (room := _headroom(a, b, E.volume(b.values.shape[1:]))) >= 0:
                sums = integers.conv_sums(a, b, **attributes)
                scale = a.scale * ops.reshape(b.scale, [-1])
                return self._product(sums, room, scale, bias, with_bias, ops.channels_first)
        elif op_type in ("MatMul", "Gemm") and all(
            attributes.get(factor, 1) == 1 for factor in ("alpha", "beta")
        ):
            a = _transposed(a) if attributes.get("transA") else a
            b = _transposed(b) if attributes.get("transB") else b
            if _varies_only_along(b, -1) and (room := _headroom(a, b, b.values.shape[-2])) >= 0:
                sums, scale = integers.matmul_sums(a, b), a.scale * b.scale
                return self._product(sums, room, scale, bias, Value.__add__, lambda y: y)
        return None

    def _product(
        self,
        sums: Value,
        headroom: Dim,
        scale: Value,
        bias: Value | None,
        add: Callable[[Value, Value], Value],
        arranged: Callable[[Value], Value],
    ) -> Value:
        if bias is not None:
            steps = self._in_steps(bias, scale)
            if steps is None:
                return arranged(add(ops.cast(sums, F32) * scale, bias))
            # Quantizers clamp the bias of a channel whose weights are nearly all zero.
            total = I32 if _largest_bias(steps) <= E.as_expr(headroom).lo else I64
            sums = add(ops.cast(sums, total), ops.cast(steps, total))
        real = arranged(ops.cast(sums, F32) * scale)
        self._roundings[real] = lambda grid: arranged(grid.of_sums(sums, scale))
        return real

    def _in_steps(self, bias: Value, scale: Value) -> Value | None:
        """The bias's own integers, if they count in units of `scale`."""
        known = self._integers.get(bias)
        if known is None or known.values.dtype is not I32 or ops.data_of(known.zero).any():
            return None
        ratios = ops.data_of(known.scale / scale)
        return known.values if (abs(ratios - 1) < _BIAS_SCALE_TOLERANCE).all() else None
