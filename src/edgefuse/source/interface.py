"""A model's inputs and outputs, and the errors for tensors that do not fit them."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgefuse.errors import InputError
from edgefuse.importers import ModelFile, TensorSpec, no_such


@dataclass(frozen=True)
class Interface:
    """What a Model needs of its file when it has nothing to compile."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    optional_inputs: tuple[TensorSpec, ...]
    stored_shapes: dict[str, tuple[int, ...]]
    state: tuple[TensorSpec, ...] = ()

    @classmethod
    def of(cls, file: ModelFile) -> Interface:
        return cls(
            tuple(map(_detached, file.inputs)),
            tuple(map(_detached, file.outputs)),
            tuple(map(_detached, file.optional_inputs)),
            dict(file.stored_shapes),
            tuple(map(_detached, file.state)),
        )


def _detached(spec: TensorSpec) -> TensorSpec:
    """The spec, with no view of the file in it."""
    return replace(spec, quantization=copy.deepcopy(spec.quantization))


def shape_fits(wanted: Sequence[int | str | None], shape: Sequence[int]) -> bool:
    return len(wanted) == len(shape) and all(
        a == b for a, b in zip(wanted, shape, strict=True) if isinstance(a, int)
    )


def _hint(wanted: Sequence[int | str | None], shape: tuple[int, ...]) -> str:
    if shape_fits(wanted, (1, *shape)):
        return ". Add the batch axis: x[None]"
    if len(wanted) != 4 or len(shape) not in (3, 4):
        return ""
    full, batched = (1, *shape)[-4:], "x" if len(shape) == 4 else "x[None]"
    for perm, has, wants in (((0, 3, 1, 2), "NHWC", "NCHW"), ((0, 2, 3, 1), "NCHW", "NHWC")):
        if shape_fits(wanted, [full[axis] for axis in perm]):
            return f". It looks like {has}, and the model takes {wants}: {batched}.transpose{perm}"
    return ""


def check_shape(spec: TensorSpec, shape: tuple[int, ...]) -> None:
    if spec.shape is not None and not shape_fits(spec.shape, shape):
        hint = _hint(spec.shape, shape)
        raise InputError(f'input "{spec.name}" must have shape {spec.shape}, not {shape}{hint}')


def check_dtype(kind: str, spec: TensorSpec, dtype: np.dtype[Any]) -> None:
    if dtype != spec.dtype:
        hint = ""
        if kind == "input" and spec.quantization and dtype.kind == "f":
            scale, zero_point, _ = spec.quantization
            hint = f". It is quantized, with scale {scale} and zero point {zero_point}"
        raise InputError(f'{kind} "{spec.name}" must be {spec.dtype}, not {dtype}{hint}')


def by_name(inputs: Sequence[TensorSpec], feeds: object) -> Mapping[str, Any]:
    if isinstance(feeds, Mapping):
        return feeds
    if not isinstance(feeds, Sequence) or isinstance(feeds, str | bytes):
        raise InputError(
            f"feeds must be a dict by name or a list in order, not {type(feeds).__name__}"
        )
    if len(feeds) != len(inputs):
        names = ", ".join(f'"{spec.name}"' for spec in inputs)
        raise InputError(f"the model takes {len(inputs)} inputs ({names}), not {len(feeds)}")
    return {spec.name: feed for spec, feed in zip(inputs, feeds, strict=True)}


def fed_specs(interface: Interface, feeds: Mapping[str, Any]) -> list[TensorSpec]:
    """The inputs that `feeds` is for, in the file's order."""
    specs = [*interface.inputs, *(s for s in interface.optional_inputs if s.name in feeds)]
    for name in feeds.keys() - {spec.name for spec in specs}:
        if any(spec.name == name for spec in interface.state):
            raise InputError(f'input "{name}" is state, which the model feeds itself')
        raise no_such("input", name, interface.inputs)
    for spec in specs:
        if spec.name not in feeds:
            raise InputError(f'input "{spec.name}" ({spec.dtype}, shape {spec.shape}) is missing')
    return specs
