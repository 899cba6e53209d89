"""Reductions, running sums and sorting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from edgefuse import operators as ops
from edgefuse.dtypes import F32, F64, I64
from edgefuse.expr import Dim
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.importers.expectations import size_in
from edgefuse.importers.onnx.registry import Ints, operator
from edgefuse.importers.onnx.standard.movement import sizes_or_none

Reduction = Callable[[Value, Sequence[int]], Value]
"""Over these axes, which it keeps."""


def _real(x: Value) -> Value:
    return x if x.dtype.is_float else ops.cast(x, F64 if x.dtype.bits == 64 else F32)


def _sum_of_squares(x: Value, axes: Sequence[int]) -> Value:
    return ops.reduce("add", x * x, axes)


@operator("Log")
def log(x: Value) -> Value:
    """The logarithm of a sum is as exact as in `LogSoftmax`, which files often spell out."""
    is_rounding = isinstance(x.op, P.Map) and x.op.expr is P.operand(0, F32).cast(x.dtype)
    total = x.inputs[0] if is_rounding else x
    if isinstance(total.op, P.Reduce) and total.op.kind == "add" and x.dtype.is_float:
        return ops.cast(ops.log_of_sum(total.inputs[0], total.op.axes), x.dtype)
    return ops.unary("log", x)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": partial(ops.reduce, "add"),
    "ReduceProd": partial(ops.reduce, "mul"),
    "ReduceMin": partial(ops.reduce, "min"),
    "ReduceMax": partial(ops.reduce, "max"),
    "ReduceMean": ops.mean,
    "ReduceSumSquare": _sum_of_squares,
    "ReduceL1": lambda x, axes: ops.reduce("add", abs(x), axes),
    "ReduceL2": lambda x, axes: ops.unary("sqrt", _sum_of_squares(_real(x), axes)),
    "ReduceLogSum": lambda x, axes: ops.unary("log", ops.reduce("add", _real(x), axes)),
    "ReduceLogSumExp": lambda x, axes: ops.log_sum_exp(_real(x), axes),
}


def _register_reduction(name: str, reduction: Reduction) -> None:
    def over(x: Value, axes: Sequence[Dim], keepdims: int) -> Value:
        gone = ops.axes_in(axes, x.ndim)
        result = ops.cast(reduction(ops.widened(x), gone), x.dtype)
        return result if keepdims else ops.squeeze(result, gone)

    @operator(name)
    def by_attribute(x: Value, *, axes: Ints = (), keepdims: int = 1) -> Value:
        return over(x, axes or range(x.ndim), keepdims)

    @operator(name, since=13 if name == "ReduceSum" else 18)
    def by_input(
        x: Value, axes: Value | None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        return over(
            x, sizes_or_none(axes) or range(0 if noop_with_empty_axes else x.ndim), keepdims
        )


def _register_position(name: str, kind: P.ReduceKind) -> None:
    @operator(name)
    def position(
        x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Value:
        return ops.arg_extreme(kind, x, axis, last=bool(select_last_index), keepdims=bool(keepdims))


def _register_running(name: str, kind: P.ReduceKind) -> None:
    @operator(name)
    def running(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
        along = size_in(axis)
        return ops.scan(kind, x, int(along), exclusive=bool(exclusive), reverse=bool(reverse))


for _name, _reduction in _REDUCTIONS.items():
    _register_reduction(_name, _reduction)
_register_position("ArgMax", "max")
_register_position("ArgMin", "min")
_register_running("CumSum", "add")
_register_running("CumProd", "mul")


def _top(x: Value, count: Dim, axis: int, largest: int) -> tuple[Value, Value]:
    order = ops.argsort(x, axis, descending=bool(largest), count=count)
    return ops.take_along(x, order, axis, negative="clamp"), ops.cast(order, I64)


@operator("TopK")
def top_k_by_attribute(x: Value, *, k: int, axis: int = -1) -> tuple[Value, Value]:
    return _top(x, k, axis, 1)


@operator("TopK", since=10)
def top_k(
    x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    count = size_in(k)
    return _top(x, count, axis, largest)
