"""The table of operators, each with the types that TOSA 1.0 and its extensions give it."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from edgefuse import operators as ops
from edgefuse.dtypes import I8
from edgefuse.errors import ModelError
from edgefuse.graph import Value

INTEGERS = ("INT8", "INT16", "INT32")
FLOATS = ("FP16", "BF16", "FP32")
SMALL_FLOATS = ("FP8E4M3", "FP8E5M2")
NUMBERS = (*INTEGERS, *FLOATS, *SMALL_FLOATS)
ARITHMETIC = ("INT32", *FLOATS)

Form = tuple[tuple[str, ...], tuple[str, ...]]
"""The types of the inputs, and of the outputs."""


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    """Takes the inputs as Values, or as tuples where they are shapes. By keyword it takes the
    attributes that it names, `inputs` and `output` as they are declared, `call` for other
    blocks, `kept` (the variables among its outputs) and `supplied`,
    the caller's function for a custom operator."""
    keywords: tuple[str, ...]
    forms: tuple[Form, ...]
    """Empty where any types will do."""
    variadic: bool

    def accepts(self, inputs: Sequence[str], outputs: Sequence[str]) -> bool:
        given = tuple(dict.fromkeys(inputs) if self.variadic else inputs)
        return not self.forms or (given, tuple(outputs)) in self.forms


OPERATORS: dict[str, Operator] = {}
Function = TypeVar("Function", bound=Callable[..., Any])


def forms(pattern: str, **choices: Sequence[str]) -> list[Form]:
    """`pattern`, such as `"T T -> BOOL"`, for every choice of its variables."""
    left, right = (side.split() for side in pattern.split("->"))
    result = []
    for picked in itertools.product(*choices.values()):
        types = dict(zip(choices, picked, strict=True))
        result.append((tuple(types.get(t, t) for t in left), tuple(types.get(t, t) for t in right)))
    return result


def operator(name: str, *allowed: list[Form]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        OPERATORS[name] = Operator(
            function,
            tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY),
            tuple(itertools.chain(*allowed)),
            any(p.kind is p.VAR_POSITIONAL for p in parameters),
        )
        return function

    return register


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
