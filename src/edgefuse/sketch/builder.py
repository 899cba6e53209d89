"""Sketches: workloads written with `ef.ops`, with or without model files inside them.

A Builder runs each call once on stand-ins, for its shape and its errors, and notes it. Tracing the
sketch makes the calls again, so a sketch has dynamic shapes and state as any model has.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from edgefuse import expr as E
from edgefuse import graph as G
from edgefuse.arguments import checked_dtype, checked_quantization, checked_shape
from edgefuse.cache import Store, open_store
from edgefuse.cache.models import ModelCache
from edgefuse.dtypes import Array, dtype_named, dtype_of
from edgefuse.errors import Error, InputError
from edgefuse.importers import ModelFile, Request, TensorSpec
from edgefuse.operators.sizes import example
from edgefuse.quotas import needing_memory
from edgefuse.sketch.fingerprints import fingerprint_of
from edgefuse.sketch.request import CustomOps, request_for
from edgefuse.sketch.values import Value, invoke, leaves, map_leaves, operand, unwrapped
from edgefuse.source.content import Source, file_digest
from edgefuse.source.interface import by_name, check_dtype, check_shape, fed_specs
from edgefuse.source.origin import Origin

_STAND_IN_BATCH, _STAND_IN_EXTENT = 2, 224


@dataclass(frozen=True)
class _Number:
    """Stands for one of the sketch's values."""

    position: int


@dataclass(frozen=True)
class _Step:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: dict[str, Any]


class Sketch(ModelFile):
    """What `Builder.graph` gives, for `ef.load`."""

    format = "sketch"

    def __init__(
        self, steps: Sequence[_Step | TensorSpec], outputs: Mapping[str, tuple[TensorSpec, int]]
    ) -> None:
        self._steps, self._results = tuple(steps), [n for _, n in outputs.values()]
        self.inputs = tuple(step for step in steps if isinstance(step, TensorSpec))
        self.outputs = tuple(spec for spec, _ in outputs.values())

    def trace(self, feeds: Mapping[str, G.Value]) -> Sequence[G.Value]:
        values: list[G.Value] = []

        def fill(x: Any) -> Any:
            return Value(values[x.position]) if isinstance(x, _Number) else x

        for n, step in enumerate(self._steps):
            if isinstance(step, TensorSpec):
                values.append(feeds[step.name])
                continue
            args, keywords = map_leaves(fill, (step.args, step.keywords))
            kind = _kind(step.function, step.args)
            with G.model_node(f"{kind}_{n}", kind):
                results = leaves(unwrapped(step.function(*args, **keywords)))
            for y in results:
                y.name = y.name or f"{kind}_{n}"
            values += results
        return [values[n] for n in self._results]

    def fingerprint(self) -> str | None:
        results = [(spec.name, spec.quantization) for spec in self.outputs]
        return fingerprint_of((self._steps, self._results, results))

    def layers(self) -> list[str]:
        return [spec.name for spec in self.outputs]


def _kind(function: Callable[..., Any], args: Sequence[Any]) -> str:
    return (args[0] if args and isinstance(args[0], str) else function.__name__).strip("_")


class _Call:
    """A model file as one step."""

    __name__ = "call"

    def __init__(
        self, source: Source, request: Request, prefix: str, store: Store | None = None
    ) -> None:
        self._origin, self._request, self._prefix = Origin(source, request), request, prefix
        self.cache = ModelCache(store, self._origin)
        self.interface = self.cache.interface()

    def fingerprint(self) -> str | None:
        origin, request = self._origin, self._request
        digest, external = origin.digest(), list(map(file_digest, origin.external))
        origin.check_unchanged()
        return digest and fingerprint_of((digest, external, request.signature, request.outputs))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Call, (self._origin.portable(), self._request, self._prefix)

    def __call__(self, feeds: Mapping[str, Any]) -> Any:
        return invoke(self._trace, (feeds,), {}, self)

    def _trace(self, feeds: Mapping[str, Any]) -> dict[str, G.Value]:
        values = {}
        for spec in fed_specs(self.interface, feeds):
            x = values[spec.name] = G.as_value(operand(feeds[spec.name]))
            check_dtype("input", spec, x.dtype.numpy)
            check_shape(spec, x.shape)  # type: ignore[arg-type]
        # Each call has variables of its own, though two files may use the same names.
        trace, prefix = G.current_trace(), self._prefix
        variables, state = trace.variables, trace.state
        trace.variables = {}
        trace.state = {
            name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)
        }
        try:
            results = self._origin.open().trace(values)
            for name, kept in trace.variables.items():
                kept.name = kept.entry.name = prefix + name
                variables[kept.name] = kept
        finally:
            trace.variables, trace.state = variables, state
            self._origin.let_go()
        return {spec.name: y for spec, y in zip(self.interface.outputs, results, strict=True)}


class _Examples(dict[G.Value, Array]):
    """The data of stand-ins. That of a model's result is worked out only if a step needs it."""

    def __init__(self) -> None:
        self.traced: dict[G.Value, tuple[Callable[[], Mapping[str, G.Value]], str]] = {}

    def __missing__(self, x: G.Value) -> Array:
        results, name = self.traced[x]
        return example(results()[name])


class Builder:
    """Collects inputs, operators and outputs into a graph that `ef.load` compiles and fuses.

    `cache` is as for `ef.load`. It keeps the shapes that each `call` gives, which spares parsing.
    """

    def __init__(self, *, cache: bool | str | os.PathLike[str] = True) -> None:
        self._cache, self._examples = cache, _Examples()
        self._trace = G.Trace(examples=self._examples)
        self._calls_read_sizes = False
        self._steps: list[_Step | TensorSpec] = []
        self._count = 0
        self._outputs: dict[str, tuple[TensorSpec, int]] = {}
        self._stand_ins: dict[str, E.Dim] = {}

    def _new(self, x: G.Value) -> Value:
        self._count += 1
        return Value(x, self, self._count - 1)

    def _record(
        self, function: Callable[..., Any], args: Any, keywords: Any, replay: Callable[..., Any]
    ) -> Any:
        # Arrays are copied, so that the caller may go on to change them.
        args, keywords = map_leaves(
            lambda x: np.array(x) if isinstance(x, np.ndarray) else x, (args, keywords)
        )
        try:
            with G.tracing(self._trace):
                results = function(*unwrapped(args), **unwrapped(keywords))
        except (
            Error,
            TypeError,
            ValueError,
            LookupError,
            AttributeError,
            ArithmeticError,
        ) as error:
            raise InputError(f"{_kind(replay, args)}: {error}") from error
        self._steps.append(_Step(replay, *_numbered((args, keywords))))
        return map_leaves(self._new, results)

    def input(
        self,
        name: str,
        shape: Sequence[int | str | None],
        dtype: DTypeLike = "float32",
        *,
        quantization: Any = None,
    ) -> Value:
        """A dynamic axis is a name or None."""
        _check_name(name, [s.name for s in self._steps if isinstance(s, TensorSpec)], "input")
        if not isinstance(shape, Sequence):
            raise InputError(f"a shape must be a sequence, not {shape!r}")
        dynamic = {n: size for n, size in enumerate(shape) if size is None or isinstance(size, str)}
        fixed = checked_shape([1 if n in dynamic else size for n, size in enumerate(shape)])
        declared = tuple(dynamic.get(n, size) for n, size in enumerate(fixed))
        dtype, symbols = checked_dtype(dtype), self._trace.symbols
        extents: list[E.Dim] = list(fixed)
        for axis, label in dynamic.items():
            key = label or f"{len(self._steps)}.{axis}"
            if key not in self._stand_ins:
                size = _STAND_IN_EXTENT if axis else _STAND_IN_BATCH
                self._stand_ins[key] = symbols.declare(key, size)
            extents[axis] = self._stand_ins[key]
        try:
            x = G.Value(extents, dtype_of(dtype), name)
        except Error as error:
            raise InputError(f'input "{name}": {error}') from error
        self._examples[x] = np.broadcast_to(np.ones((), dtype), E.hints(extents))
        quantization = checked_quantization(quantization, declared, dtype)
        self._steps.append(TensorSpec(name, dtype, declared, quantization))
        return self._new(x)

    def output(self, name: str, value: Value, *, quantization: Any = None) -> None:
        _check_name(name, list(self._outputs), "output")
        if not isinstance(value, Value) or value._builder is not self:
            raise InputError(f'output "{name}" must be a value of this Builder, not {value!r}')
        read_from_data = set(self._trace.effects) & set(G.ancestors([value._inner]))
        binds = self._calls_read_sizes or any(not node.outputs for node in self._trace.effects)
        shape = (None,) * value.ndim if read_from_data or binds else value.shape
        quantization = checked_quantization(quantization, shape, value.dtype)
        self._outputs[name] = (TensorSpec(name, value.dtype, shape, quantization), value._number)

    @needing_memory("open the model")
    def call(
        self,
        source: Source,
        feeds: Mapping[str, Any] | Sequence[Any],
        *,
        signature: str | None = None,
        outputs: Sequence[str] | None = None,
        custom_ops: CustomOps | None = None,
    ) -> dict[str, Value]:
        """A model's outputs, by name, for inputs that are values of the sketch or arrays."""
        request = request_for(signature, outputs, custom_ops)
        call = _Call(source, request, f"call_{len(self._steps)}/", open_store(self._cache))
        named = dict(by_name(call.interface.inputs, feeds))
        if any(isinstance(x, Value) and x._builder is not self for x in named.values()):
            raise InputError("the feeds come from another Builder")
        key = fingerprint_of((self._steps, call, _numbered(named)))
        results: dict[str, Value] = self._record(
            functools.partial(self._results, call, key), (named,), {}, call
        )
        return results

    def _results(self, call: _Call, key: str | None, feeds: Mapping[str, Any]) -> Any:
        """Stand-ins for a model's results. Their shapes follow from the sketch so far: `key`."""
        trace, traced = self._trace, functools.cache(functools.partial(call._trace, feeds))

        def describe() -> Any:
            results = traced()
            kinds = [
                (name, y.dtype.name, E.hints(y.shape), tuple(type(n) is int for n in y.shape))
                for name, y in results.items()
            ]
            return tuple(kinds), any(not node.outputs for node in trace.effects)

        if key is None:
            return traced()
        kinds, self._calls_read_sizes = call.cache.remembered("programs", key, describe)
        results = {}
        for name, dtype, sizes, are_fixed in kinds:
            shape = [
                size if is_fixed else trace.symbols.declare(f"{key}.{name}.{axis}", size)
                for axis, (size, is_fixed) in enumerate(zip(sizes, are_fixed, strict=True))
            ]
            results[name] = G.Value(shape, dtype_named(dtype), name)
            self._examples.traced[results[name]] = traced, name
        return results

    def graph(self) -> Sketch:
        """What has been sketched so far."""
        if not self._outputs:
            raise InputError("the sketch has no output; name one with output()")
        return Sketch(self._steps, self._outputs)


def _numbered(arguments: Any) -> Any:
    return map_leaves(lambda x: _Number(x._number) if isinstance(x, Value) else x, arguments)


def _check_name(name: object, taken: Sequence[str], kind: str) -> None:
    if not isinstance(name, str) or not name:
        raise InputError(f"the name of an {kind} must be a string, not {name!r}")
    if name in taken:
        raise InputError(f'there is an {kind} "{name}" already')
