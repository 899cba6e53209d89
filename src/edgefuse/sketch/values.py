"""The tensors that `ef.ops` takes and gives, in a Builder's sketch or inside a custom operator."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import wraps
from types import EllipsisType, NoneType
from typing import Any, ParamSpec, Protocol, cast

import numpy as np

from edgefuse import expr as E
from edgefuse import graph
from edgefuse import operators as library
from edgefuse.errors import InputError

Parameters = ParamSpec("Parameters")


class Recorder(Protocol):
    """The Builder that a value belongs to."""

    def _record(
        self, function: Callable[..., Any], args: Any, keywords: Any, replay: Callable[..., Any]
    ) -> Any: ...


def map_leaves(function: Callable[[Any], Any], x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)([map_leaves(function, item) for item in x])
    if isinstance(x, Mapping):
        return {key: map_leaves(function, item) for key, item in x.items()}
    return function(x)


def leaves(x: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, x)
    return found


def unwrapped(x: Any) -> Any:
    return map_leaves(lambda leaf: leaf._inner if isinstance(leaf, Value) else leaf, x)


def wrapped(x: Any) -> Any:
    return map_leaves(lambda leaf: Value(leaf) if isinstance(leaf, graph.Value) else leaf, x)


def invoke(function: Callable[..., Any], args: Any, keywords: Any, replay: Any) -> Any:
    """Calls a function of the graph's own values. A sketch notes `replay`, to call it again."""
    builders = {x._builder for x in leaves((args, keywords)) if isinstance(x, Value)}
    if len(builders) > 1:
        raise InputError("the operands come from different Builders")
    if builders and (builder := builders.pop()):
        return builder._record(function, args, keywords, replay)
    return wrapped(function(*unwrapped(args), **unwrapped(keywords)))


def operation(function: Callable[Parameters, Any]) -> Callable[Parameters, Any]:
    @wraps(function)
    def public(*args: Parameters.args, **keywords: Parameters.kwargs) -> Any:
        return invoke(function, args, keywords, public)

    return public


def operand(x: Any, like: Any = None) -> Any:
    """A tensor or a number. A float array takes the precision of the float tensor beside it."""
    if isinstance(x, graph.Value | E.Size):
        return x
    wanted = like.dtype if isinstance(like, graph.Value) else None
    if type(x) in (int, float, bool):
        if (
            wanted
            and wanted.is_integer
            and not (isinstance(x, int) and wanted.lowest <= x <= wanted.highest)
        ):
            raise InputError(f"{x} is no {wanted}; convert the tensor with ef.ops.cast")
        return x
    array = np.asarray(x)
    if wanted and wanted.is_float and (array.dtype.kind == "f" or isinstance(x, list | tuple)):
        array = array.astype(wanted.numpy, copy=False)
    return graph.constant(array)


@operation
def _elementwise(name: str, x: Any, y: Any) -> graph.Value:
    x, y = operand(x, y), operand(y, x)
    if name == "truediv" and not (x if isinstance(x, graph.Value) else y).dtype.is_float:
        raise InputError("/ takes floats: convert integers with ef.ops.cast, or use //")
    if name in ("eq", "ne"):
        same = library.equal(x, y)
        return same if name == "eq" else graph.apply(operator.invert, same)
    return graph.apply(getattr(operator, name), x, y)


@operation
def _signed(name: str, x: Any) -> graph.Value:
    return graph.apply(getattr(operator, name), x)


@operation
def _indexed(x: Any, index: tuple[Any, ...]) -> graph.Value:
    if not all(
        type(n) in (NoneType, EllipsisType, slice, int) or isinstance(n, np.integer) for n in index
    ):
        raise InputError("an index is made of integers, slices, ... and None; see ef.ops.take")
    spare = x.ndim - sum(n is not None and n is not ... for n in index)
    if spare < 0 or index.count(...) > 1:
        raise InputError(f"{index} is no index for shape {x.shape}")
    result, axis = cast(graph.Value, x), 0
    for n in index:
        if n is None:
            result = library.expand_dims(result, [axis])
        elif isinstance(n, slice):
            result = library.strided_slice(result, [slice(None)] * axis + [n])
        elif n is not ...:
            result = library.take(result, graph.constant(np.int64(n)), axis)
        axis += spare if n is ... else n is None or isinstance(n, slice)
    return result


def _binary(name: str, *, swapped: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        return cast(Value, _elementwise(name, *((other, self) if swapped else (self, other))))

    return method


def _unary(name: str) -> Callable[[Value], Value]:
    return lambda self: cast(Value, _signed(name, self))


class Value:
    """A tensor that is yet to be computed. It has NumPy's operators and basic indexing."""

    __array_ufunc__ = None

    def __init__(
        self, inner: graph.Value, builder: Recorder | None = None, number: int = 0
    ) -> None:
        self._inner, self._builder, self._number = inner, builder, number

    @property
    def shape(self) -> tuple[Any, ...]:
        """In a sketch, a dynamic extent is None. In a custom operator, it acts as an integer."""
        if self._builder is None:
            return self._inner.shape
        return tuple(size if isinstance(size, int) else None for size in self._inner.shape)

    @property
    def ndim(self) -> int:
        return self._inner.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._inner.dtype.numpy

    def __repr__(self) -> str:
        return f"Value({self.shape}, {self.dtype})"

    def __bool__(self) -> bool:
        raise InputError("a tensor has no truth value until the model runs; use ef.ops.where")

    def __getitem__(self, index: Any) -> Value:
        return cast(Value, _indexed(self, index if isinstance(index, tuple) else (index,)))

    def __eq__(self, other: Any) -> Any:
        return False if other is None else _elementwise("eq", self, other)

    def __ne__(self, other: Any) -> Any:
        return True if other is None else _elementwise("ne", self, other)

    __hash__ = object.__hash__
    __iter__ = None
    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("truediv"), _binary("truediv", swapped=True)
    __floordiv__, __rfloordiv__ = _binary("floordiv"), _binary("floordiv", swapped=True)
    __mod__, __rmod__ = _binary("mod"), _binary("mod", swapped=True)
    __and__, __rand__ = _binary("and_"), _binary("and_", swapped=True)
    __or__, __ror__ = _binary("or_"), _binary("or_", swapped=True)
    __xor__, __rxor__ = _binary("xor"), _binary("xor", swapped=True)
    __lshift__, __rlshift__ = _binary("lshift"), _binary("lshift", swapped=True)
    __rshift__, __rrshift__ = _binary("rshift"), _binary("rshift", swapped=True)
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __neg__, __abs__, __invert__ = _unary("neg"), _unary("abs"), _unary("invert")
