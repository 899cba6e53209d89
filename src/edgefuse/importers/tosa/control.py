"""Constants, variables, branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from edgefuse import operators as ops
from edgefuse.dtypes import BOOL
from edgefuse.graph import Value, constant
from edgefuse.importers.tosa.records import Tensor
from edgefuse.importers.tosa.registry import NUMBERS, forms, operator
from edgefuse.importers.tosa.rules import require

_ANY = ("BOOL", "INT4", "INT48", *NUMBERS)
Call = Callable[[str, Sequence[Value]], list[Value]]
"""Traces the named block on these arguments."""


@operator("CONST", forms("-> T", T=_ANY))
def const(*, output: Tensor) -> Value:
    return constant(output.array())


@operator("CONST_SHAPE", forms("-> SHAPE"))
def const_shape(*, output: Tensor) -> Value:
    return constant(output.array())


# A variable is a tensor that the file marks, and any operation may read or write it. Arm's
# serializer writes both of these as IDENTITY.
@operator("VARIABLE_READ", forms("T -> T", T=_ANY))
@operator("VARIABLE_WRITE", forms("T -> T", T=_ANY))
@operator("IDENTITY", forms("T -> T", T=_ANY))
def identity(x: Value) -> Value:
    return x


@operator("VARIABLE")
def variable(*_: Value, kept: Sequence[Value]) -> Sequence[Value]:
    """Only declares, and so changes nothing: the first value is the marked tensor's data."""
    return kept


@operator("CUSTOM")
def custom(*operands: Value, supplied: Callable[..., Any], implementation_attrs: bytes) -> Any:
    if not implementation_attrs:
        return supplied(*operands)
    return supplied(*operands, implementation_attrs=bytes(implementation_attrs))


def _condition(x: Value) -> Value:
    require(x.dtype is BOOL and x.size == 1, f"a condition must be one BOOL, not {x}")
    return ops.reshape(x, ())


@operator("COND_IF")
def cond_if(
    condition: Value, *operands: Value, then_graph: str, else_graph: str, call: Call
) -> Sequence[Value]:
    return ops.cond(
        _condition(condition),
        lambda: call(then_graph, operands),
        lambda: call(else_graph, operands),
    )


@operator("WHILE_LOOP")
def while_loop(*operands: Value, cond_graph: str, body_graph: str, call: Call) -> Sequence[Value]:
    def with_test(values: Sequence[Value]) -> list[Value]:
        return [_condition(call(cond_graph, values)[0]), *values]

    def step(_: Value, carried: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        return with_test(call(body_graph, carried[1:])), []

    return ops.loop(step, with_test(operands), conditional=True)[0][1:]
