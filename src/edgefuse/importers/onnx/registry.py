"""The operators that the importer knows, by domain and opset version.

An operator is a function. Its positional parameters are the node's inputs, and its keyword-only
parameters the attributes, whose annotations are checked against the file. Two keywords are
special: `opset` is the domain's version unless the node states one, and `outputs` is the number of
the node's outputs. It returns one result, or a tuple of them.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import numpy as np

from edgefuse import expr as E
from edgefuse import limits
from edgefuse import operators as ops
from edgefuse.errors import ModelError
from edgefuse.graph import Value
from edgefuse.importers.onnx.messages import pb
from edgefuse.importers.onnx.records import Graph, qualified

NEWEST_OPSET = 29
MICROSOFT = "com.microsoft"

Ints: TypeAlias = Sequence[int]
Floats: TypeAlias = Sequence[float]
Strings: TypeAlias = Sequence[str]
Item: TypeAlias = "Value | list[Value] | Stacked | None"
"""What a name holds while a graph is traced: a tensor, a sequence, or an empty optional."""


@dataclass(frozen=True)
class Stacked:
    """A sequence whose length may be a symbol: the tensors `head`, then the rows of `rows`.

    An operator that does not ask for one by its annotation gets a list, which fixes the length.
    """

    head: list[Value]
    rows: Value

    def unstacked(self) -> list[Value]:
        if not E.at_most(self.rows.shape[0], limits.MAX_UNROLLED_STEPS):
            raise ModelError(
                f"a sequence of {int(self.rows.shape[0]):,} tensors is over the limit of "
                f"{limits.MAX_UNROLLED_STEPS:,}"
            )
        return [*self.head, *ops.unstack(self.rows, 0)]


@dataclass(frozen=True)
class Body:
    """A sub-graph, which may read the tensors around it."""

    run: Callable[[Sequence[Item]], list[Any]]
    graph: Graph

    def __call__(self, *inputs: Item) -> list[Any]:
        return self.run(inputs)


def _list_of(kind: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, tuple) and all(isinstance(x, kind) for x in value)


_ATTRIBUTE_TESTS: dict[str, Callable[[Any], bool]] = {
    "int": lambda value: isinstance(value, int),
    "float": lambda value: isinstance(value, float | int),
    "str": lambda value: isinstance(value, str),
    "Ints": _list_of(int),
    "Floats": _list_of(float),
    "Strings": _list_of(str),
    "Array": lambda value: isinstance(value, np.ndarray),
    "TypeProto": lambda value: isinstance(value, pb.TypeProto),
    "Body": callable,
}
_INPUT_KINDS: dict[str, tuple[type, ...]] = {
    "Value": (Value,),
    "Value | None": (Value, type(None)),
    "list[Value]": (list,),
    "list[Value] | Stacked": (list, Stacked),
    "Value | list[Value]": (Value, list),
    "Item": (Value, list, Stacked, type(None)),
}


@dataclass(frozen=True)
class Operator:
    domain: str
    op_type: str
    since: int
    function: Callable[..., Any]
    attributes_of: tuple[Callable[..., Any], ...] = ()
    """The functions that its `**` parameter is passed on to."""

    @cached_property
    def _inputs(self) -> list[inspect.Parameter]:
        parameters = inspect.signature(self.function).parameters.values()
        return [p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]

    @cached_property
    def _keywords(self) -> dict[str, inspect.Parameter]:
        functions = (*self.attributes_of, self.function)
        parameters = [p for f in functions for p in inspect.signature(f).parameters.values()]
        return {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}

    def __call__(
        self, inputs: Sequence[Item], attributes: Mapping[str, Any], opset: int, outputs: int
    ) -> tuple[Item, ...]:
        keywords = self._keywords
        for name, value in attributes.items():
            if name not in keywords or name == "outputs":
                raise ModelError(f'the attribute "{name}" is not supported')
            kind = keywords[name].annotation.removesuffix(" | None")
            if not _ATTRIBUTE_TESTS[kind](value):
                raise ModelError(f'the attribute "{name}" must be of type {kind.lower()}')
        given = {"opset": opset, **attributes, "outputs": outputs}
        for name, parameter in keywords.items():
            if name not in given and parameter.default is parameter.empty:
                raise ModelError(f'the attribute "{name}" is missing')
        arguments = {name: value for name, value in given.items() if name in keywords}
        results = self.function(*self._checked(inputs), **arguments)
        return results if isinstance(results, tuple) else (results,)

    def _checked(self, inputs: Sequence[Item]) -> list[Item]:
        """One argument for each parameter, with None for the optional inputs that are left out."""
        parameters = list(self._inputs)
        if parameters and parameters[-1].kind is inspect.Parameter.VAR_POSITIONAL:
            parameters += [parameters.pop()] * (len(inputs) - len(self._inputs) + 1)
        if any(x is not None for x in inputs[len(parameters) :]):
            raise ModelError(f"it has {len(inputs)} inputs, and takes {len(parameters)}")
        arguments = [*inputs, *[None] * len(parameters)][: len(parameters)]
        for position, (parameter, x) in enumerate(zip(parameters, arguments, strict=True)):
            if isinstance(x, Stacked) and Stacked not in _INPUT_KINDS[parameter.annotation]:
                x = arguments[position] = x.unstacked()
            if not isinstance(x, _INPUT_KINDS[parameter.annotation]):
                found = (
                    "missing" if x is None else "a sequence" if isinstance(x, list) else "a tensor"
                )
                raise ModelError(f"input {position} ({parameter.name}) cannot be {found}")
        return arguments


OPERATORS: dict[str, list[Operator]] = {}
"""Each operator's versions, newest first, by its name: `Conv`, `com.microsoft.QGemm`."""

_F = TypeVar("_F", bound=Callable[..., Any])


def operator(
    *op_types: str,
    since: int = 1,
    domain: str = "",
    attributes_of: Callable[..., Any] | tuple[Callable[..., Any], ...] = (),
) -> Callable[[_F], _F]:
    """Registers a function for these operators, from opset `since` until another takes over."""

    others = attributes_of if isinstance(attributes_of, tuple) else (attributes_of,)

    def register(function: _F) -> _F:
        for op_type in op_types:
            versions = OPERATORS.setdefault(qualified(domain, op_type), [])
            versions.append(Operator(domain, op_type, since, function, others))
            versions.sort(key=lambda version: -version.since)
        return function

    return register


def find_operator(name: str, opset: int) -> Operator | None:
    return next((known for known in OPERATORS.get(name, ()) if known.since <= opset), None)


_T = TypeVar("_T")


def choose(attribute: str, value: str | float, options: Mapping[Any, _T]) -> _T:
    """What `options` holds for an attribute's value."""
    if value not in options:
        raise ModelError(f"{attribute} is {value!r}, not one of {', '.join(map(repr, options))}")
    return options[value]


def one_of(attribute: str, value: str | float, *options: str | int) -> None:
    choose(attribute, value, dict.fromkeys(options))
