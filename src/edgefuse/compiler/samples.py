"""Inputs to trace a model with before it has been run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from edgefuse.arguments import checked_shape
from edgefuse.compiler.schedule import Sample
from edgefuse.dtypes import dtype_of
from edgefuse.errors import DeviceError, Error, InputError
from edgefuse.importers import TensorSpec, no_such
from edgefuse.source.interface import Interface, check_shape

Shapes = Mapping[str, tuple[int, ...]]
Result = TypeVar("Result")
_GUESSES = ((224, 64), (32, 32), (1, 1))
"""Extents for the dynamic axes of images and of other tensors, tried in this order."""


def checked_shapes(interface: Interface, shapes: object) -> Shapes:
    """The `shapes` argument of `load`."""
    if not isinstance(shapes, Mapping):
        raise InputError(f"shapes must be a dict by input name, not {type(shapes).__name__}")
    known = (*interface.inputs, *interface.optional_inputs, *interface.state)
    specs = {spec.name: spec for spec in known}
    checked = {}
    for name, shape in shapes.items():
        if name not in specs:
            raise no_such("input", name, interface.inputs)
        checked[name] = checked_shape(shape)
        check_shape(specs[name], checked[name])
    return checked


def _dynamic_axes(spec: TensorSpec) -> list[int]:
    return [n for n, size in enumerate(spec.shape or ()) if not isinstance(size, int)]


def shapes_are_known(interface: Interface) -> bool:
    """Whether the file fixes every extent but the batch. Others that it stores are mostly 1."""
    return all(
        spec.shape is not None
        and _dynamic_axes(spec) in ([], [0] * (spec.name in interface.stored_shapes))
        for spec in (*interface.inputs, *interface.state)
    )


def fixed_sample(interface: Interface, given: Shapes) -> Sample | None:
    """The shapes to build into the kernels, if the caller or the file gives any.

    The shape of an input that is fed back is never guessed, because it may grow.
    """
    shapes = {**interface.stored_shapes, **given}
    is_open = any(_dynamic_axes(spec) and spec.name not in given for spec in interface.state)
    if (not given or is_open) and not shapes_are_known(interface):
        return None
    return sample_for(interface, shapes)


def sample_for(interface: Interface, given: Shapes, guess: tuple[int, int] = (1, 1)) -> Sample:
    """An axis that is not given is like a given one of its name, or else a guess."""
    optional = [spec for spec in interface.optional_inputs if spec.name in given]
    specs = [*interface.inputs, *optional, *interface.state]
    named = {
        axis: size
        for spec in specs
        for axis, size in zip(spec.shape or (), given.get(spec.name, ()), strict=False)
        if isinstance(axis, str)
    }

    def shape_of(spec: TensorSpec) -> tuple[int, ...]:
        axes = (None,) if spec.shape is None else spec.shape
        other = guess[len(axes) < 4]
        return tuple(
            size if isinstance(size, int) else named.get(size or "", other if n else 1)
            for n, size in enumerate(axes)
        )

    return Sample({s.name: (dtype_of(s.dtype), given.get(s.name, shape_of(s))) for s in specs})


def shapes_of(sample: Sample) -> dict[str, tuple[int, ...]]:
    return {name: shape for name, (_, shape) in sample.types.items()}


def with_zeros(sample: Sample) -> Sample:
    zeros = {
        name: np.broadcast_to(np.zeros((), dtype.numpy), shape)
        for name, (dtype, shape) in sample.types.items()
    }
    return Sample(sample.types, zeros)


def with_any_shapes(
    interface: Interface, given: Shapes, attempt: Callable[[Sample], Result]
) -> Result:
    """`attempt` of the first sample that suits the model, or its first error."""
    samples = [sample_for(interface, given, guess) for guess in _GUESSES]
    failures = []
    for n, sample in enumerate(samples):
        if sample not in samples[:n]:
            try:
                return attempt(sample)
            except DeviceError:
                raise
            except Error as error:
                failures.append(error)
    raise failures[0]
