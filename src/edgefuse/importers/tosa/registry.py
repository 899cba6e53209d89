"""The table of operators, each with the types that TOSA 1.0 and its extensions give it."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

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
    blocks, `kept` (the variables among its outputs) and `supplied`, the caller's function for a
    custom operator."""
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
