"""A model that feeds some of its outputs back to its inputs, as `ef.load(..., state=)` asks."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from edgefuse.errors import InputError, ModelError
from edgefuse.importers.model_file import ModelFile, Pairs, Request, TensorSpec, no_such

if TYPE_CHECKING:
    from edgefuse.graph import Value

_CACHE = re.compile(r"(past_key_values|past)([._].*)|kv_cache.*")
_OF_THE_ENCODER = re.compile(r"[._](encoder|cross)([._]|$)")
"""Such a cache is computed once. Later steps of a merged decoder give an empty one in its place."""


def pairs_of(file: ModelFile, wanted: Pairs) -> dict[str, str]:
    """For each input that is fed back, its output."""
    if wanted != "auto":
        return dict(wanted)
    outputs, pairs = {spec.name for spec in file.outputs}, dict[str, str]()
    for spec in file.inputs:
        match = _CACHE.fullmatch(spec.name)
        if match and not _OF_THE_ENCODER.search(spec.name):
            rest = match[2]
            names = [f"present{rest}", f"present_key_values{rest}"] if rest else [spec.name]
            pairs.update((spec.name, name) for name in names if name in outputs)
    if not pairs:
        raise InputError(
            'state="auto" found no key-value cache, such as an input "past_key_values.0.key" with '
            'an output "present.0.key". Name the pairs: state={"an input": "its output"}'
        )
    return pairs


def _named(kind: str, name: str, specs: Sequence[TensorSpec]) -> TensorSpec:
    for spec in specs:
        if spec.name == name:
            return spec
    raise no_such(kind, name, specs)


def _check_pair(before: TensorSpec, after: TensorSpec) -> None:
    if before.shape is None:
        raise InputError(f'input "{before.name}" has no shape in the file, so it cannot be state')
    is_alike = after.shape is None or len(after.shape) == len(before.shape)
    if before.dtype != after.dtype or not is_alike:
        raise InputError(
            f'output "{after.name}" ({after.dtype}, shape {after.shape}) cannot feed input '
            f'"{before.name}" ({before.dtype}, shape {before.shape})'
        )


class Feedback(ModelFile):
    """`file` without the paired inputs and outputs, which become variables."""

    def __init__(self, file: ModelFile, pairs: Mapping[str, str], request: Request) -> None:
        """The outputs that the request names stay outputs."""
        for before, after in pairs.items():
            _check_pair(_named("input", before, file.inputs), _named("output", after, file.outputs))
        hidden = set(pairs.values()) - set(request.outputs or ())
        self._file, self._pairs = file, pairs
        self.inputs = tuple(spec for spec in file.inputs if spec.name not in pairs)
        self.outputs = tuple(spec for spec in file.outputs if spec.name not in hidden)
        shapes = dict(request.state_shapes)
        self.state = tuple(
            replace(x, shape=shapes.get(x.name, x.shape)) for x in file.inputs if x.name in pairs
        )
        self.format, self.operators, self.detector = file.format, file.operators, file.detector
        self.optional_inputs, self.stored_shapes = file.optional_inputs, file.stored_shapes
        self.external_files = file.external_files

    @property
    def metadata(self) -> Mapping[str, Any]:  # type: ignore[override]
        return self._file.metadata

    def layers(self) -> list[str]:
        return self._file.layers()

    def trace(self, feeds: Mapping[str, Value]) -> Sequence[Value]:
        from edgefuse import expr as E
        from edgefuse.graph import Variable, current_trace

        trace = current_trace()
        trace.fed_back.update((feeds[spec.name], spec.shape or ()) for spec in self.state)
        names = [spec.name for spec in self._file.outputs]
        results = dict(zip(names, self._file.trace(feeds), strict=True))
        for spec in self.state:
            x, y = feeds[spec.name], results[self._pairs[spec.name]]
            fixed = [(n, size) for n, size in enumerate(spec.shape or ()) if isinstance(size, int)]
            if y.ndim != x.ndim or not all(E.agree(y.shape[n], size) for n, size in fixed):
                raise ModelError(
                    f'output "{self._pairs[spec.name]}" is {y}, so it cannot feed input '
                    f'"{spec.name}" of shape {spec.shape}'
                )
            if spec.name in trace.variables:
                raise ModelError(f'"{spec.name}" names both an input and a variable')
            trace.variables[spec.name] = Variable(spec.name, None, x, y)
        return [results[spec.name] for spec in self.outputs]
