"""Checks what a caller passes to `run`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.errors import InputError
from edgefuse.importers import ModelFile, TensorSpec


def check_shape(spec: TensorSpec, shape: tuple[int, ...]) -> None:
    if spec.shape is not None and (
        len(shape) != len(spec.shape)
        or any(isinstance(a, int) and a != b for a, b in zip(spec.shape, shape, strict=True))
    ):
        raise InputError(f'input "{spec.name}" must have shape {spec.shape}, not {shape}')


def named_feeds(file: ModelFile, feeds: Mapping[str, Any] | Sequence[Any]) -> dict[str, Array]:
    """The feeds as dense arrays, in the file's order."""
    if not isinstance(feeds, Mapping):
        if len(feeds) != len(file.inputs):
            raise InputError(f"the model takes {len(file.inputs)} inputs, not {len(feeds)}")
        feeds = {spec.name: feed for spec, feed in zip(file.inputs, feeds, strict=True)}
    result = {}
    for spec in (*file.inputs, *(s for s in file.optional_inputs if s.name in feeds)):
        if spec.name not in feeds:
            raise InputError(f'input "{spec.name}" is missing')
        array = np.require(feeds[spec.name], requirements="CAE")
        if array.dtype != spec.dtype:
            raise InputError(f'input "{spec.name}" must be {spec.dtype}, not {array.dtype}')
        check_shape(spec, array.shape)
        result[spec.name] = array
    for name in feeds.keys() - result.keys():
        raise InputError(f'the model has no input "{name}"')
    return result
