"""Values that are bound as an input and as an output, as a decoder's key-value cache is.

An ordinary run copies such a value twice. A large one becomes a variable instead, of a second form
of the model, so that a run writes only its new elements.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import edgefuse as ef
from edgefuse.api.inspection import can_be_variable, devices_of, lend_variables, return_variables
from edgefuse.api.loading import Recipe
from edgefuse.compat.onnxruntime._values import OrtValue

_WORTH_COMPILING = 1 << 20
"""Bytes, of all such values together."""


@dataclass(frozen=True)
class Pair:
    past: str
    present: str
    shape: tuple[int, ...]


def _by_place(data: Mapping[str, Any]) -> dict[tuple[Any, ...], list[str]]:
    names = defaultdict(list)
    for name, x in data.items():
        if isinstance(x, np.ndarray | ef.Tensor):
            offset = x.offset if isinstance(x, ef.Tensor) else 0
            names[OrtValue(x).data_ptr(), offset, x.shape, x.strides, x.dtype].append(name)
    return names


class Forms:
    """A session's second form of its model. It keeps the one for the latest pairs."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._latest: tuple[tuple[Pair, ...], ef.Model] | None = None
        self.futile: set[tuple[Pair, ...]] = set()
        """Those that the model computes anew, or that its device cannot work in."""

    def model_for(self, pairs: tuple[Pair, ...]) -> ef.Model:
        latest = self._latest
        if latest is None or latest[0] != pairs:
            self._latest = latest = None  # Its weights go before the next ones come.
            state = {pair.past: pair.present for pair in pairs}
            shapes = tuple((pair.past, pair.shape) for pair in pairs)
            model = replace(self._recipe, state=state, state_shapes=shapes).load()
            self._latest = latest = pairs, model
        return latest[1].clone()

    def abandon(self, pairs: tuple[Pair, ...]) -> None:
        self.futile.add(pairs)
        self._latest = None


class Caches:
    """Of one IOBinding."""

    def __init__(self) -> None:
        self._key: object = None
        self._model: ef.Model | None = None
        self._tensors: dict[str, ef.Tensor] = {}

    def run(
        self, forms: Forms, model: ef.Model, feeds: Mapping[str, Any], out: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        """What `model.run` returns, or None if an ordinary run is to do the work."""
        sources, targets = _by_place(feeds), _by_place(out)
        places = [x for x in sources if len(sources[x]) == 1 and len(targets.get(x, ())) == 1]
        pairs = tuple(Pair(sources[x][0], targets[x][0], x[2]) for x in places)
        if pairs in forms.futile:
            return None
        if self._key != (forms, pairs, places):
            self._key, self._model, self._tensors = None, None, {}
            if tensors := _usable({pair.past: feeds[pair.past] for pair in pairs}, model):
                self._model, self._tensors = forms.model_for(pairs), tensors
                lend_variables(self._model, tensors)
            self._key = forms, pairs, places
        if self._model is None:
            return None
        presents = {pair.present for pair in pairs}
        results = self._model.run(
            {name: x for name, x in feeds.items() if name not in self._tensors},
            {name: y for name, y in out.items() if name not in presents},
        )
        if not return_variables(self._model, self._tensors):
            forms.abandon(pairs)
            self._key, self._model, self._tensors = None, None, {}
        return {**results, **out}


def _usable(values: Mapping[str, Any], model: ef.Model) -> dict[str, ef.Tensor]:
    """The values as tensors, if they are worth it, and kernels can work in them all.

    Any that does not fit its input is left to the ordinary run, which says what is wrong.
    """
    if sum(OrtValue(x).tensor_size_in_bytes() for x in values.values()) < _WORTH_COMPILING:
        return {}
    device, specs = devices_of(model)[0], {spec.name: spec for spec in model.inputs}
    tensors = {}
    for name, x in values.items():
        tensor = tensors[name] = x if isinstance(x, ef.Tensor) else ef.device("cpu").wrap(x)
        if name not in specs or not can_be_variable(tensor, specs[name], device):
            return {}
    return tensors
