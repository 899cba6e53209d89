"""The operators that the importer knows. Every module of `operators/` adds its own."""

from __future__ import annotations

import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from typing import Any, TypeVar

from edgefuse.errors import ModelError
from edgefuse.graph import Value
from edgefuse.importers.flatbuffer import Layout, Table

_Function = TypeVar("_Function", bound=Callable[..., Any])

ANY = ""
FLOAT = "float32"
QUANTIZED = "uint8 int8 int16"
FLOAT_OR_QUANTIZED = f"{FLOAT} {QUANTIZED}"
_INPUT_KINDS: dict[str, type] = {"Value": Value, "str": str, "Any": object}


class Options(Layout):
    """An operator's options. `tag` is the table's number in its union: the first, or the second."""

    def __init__(self, name: str, tag: int, fields: str, *, second: bool = False) -> None:
        super().__init__(name, fields)
        self.tag, self.second = tag, second

    def of(self, operation: Table) -> Table:
        union = operation.builtin_options_2 if self.second else operation.builtin_options
        table: Table = union.read(self, self.tag)
        return table


def stablehlo_options(name: str, tag: int, fields: str) -> Options:
    return Options(f"Stablehlo{name}Options", tag, fields, second=True)


@dataclass(frozen=True)
class Operator:
    name: str
    function: Callable[..., Any]
    options: Options | None
    types: tuple[str, ...]
    """The types that input number `typed` may have. Empty means any."""
    typed: int
    subgraphs: tuple[str, ...]
    """The options that hold the positions of sub-graphs."""
    note: str
    """For the list of operators in the docs."""

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())[1:]

    def check_inputs(self, inputs: Sequence[Any]) -> None:
        """Refuses inputs whose number or kinds do not fit the function's annotated parameters."""
        named = [p for p in self._parameters if p.kind is not p.VAR_POSITIONAL]
        others = self._parameters[len(named) :] * (len(inputs) - len(named))
        if len(inputs) > len(named) + len(others):
            raise ModelError(f"it has {len(inputs)} inputs, and takes {len(named)}")
        for position, parameter in enumerate(named + others):
            x = inputs[position] if position < len(inputs) else None
            kind = parameter.annotation.removesuffix(" | None")
            if x is None and kind == parameter.annotation:
                raise ModelError(f"input {position} ({parameter.name}) is missing")
            if x is not None and not isinstance(x, _INPUT_KINDS[kind]):
                raise ModelError(f"input {position} ({parameter.name}) is of the wrong kind, {x}")


_operators: dict[str, Operator] = {}
_places: dict[str, tuple[str, int]] = {}


def operator(
    name: str,
    options: Options | None = None,
    *,
    types: str = ANY,
    typed: int = 0,
    subgraphs: str = "",
    note: str = "",
) -> Callable[[_Function], _Function]:
    """Registers the builtin or custom operator `name`.

    The function takes a `Node` and then a Value for each input, or None for one that is left out.
    The inputs are checked against its annotations before it is called.
    It returns a Value, or a sequence with one for each output.
    """

    def register(function: _Function) -> _Function:
        # An import that was cut short, by Ctrl-C or by a fork, runs the same line again.
        caller = sys._getframe(1)
        place = caller.f_code.co_filename, caller.f_lineno
        assert _places.setdefault(name, place) == place, f"{name} is defined twice"
        _operators[name] = Operator(
            name, function, options, tuple(types.split()), typed, tuple(subgraphs.split()), note
        )
        return function

    return register


@cache
def known_operators() -> Mapping[str, Operator]:
    package = import_module("edgefuse.importers.tflite.operators")
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        import_module(module.name)
    return _operators
