"""The shapes of inputs: from `--shape`, from the file, or guessed."""

from __future__ import annotations

from collections.abc import Sequence

from edgefuse.errors import InputError
from edgefuse.importers import ModelFile, TensorSpec

Shape = tuple[int, ...]

_GUESSED_LENGTH = 32
_GUESSED_SIDE = 64
"""Small, but a multiple of the total stride of the usual vision models."""


def spell(shape: Sequence[int | str | None] | None) -> str:
    if shape is None:
        return "[any shape]"
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def describe(spec: TensorSpec) -> str:
    return f'"{spec.name}" ({spec.dtype} {spell(spec.shape)})'


def is_static(spec: TensorSpec) -> bool:
    return spec.shape is not None and all(isinstance(size, int) for size in spec.shape)


def input_named(file: ModelFile, name: str) -> TensorSpec:
    for spec in (*file.inputs, *file.optional_inputs):
        if spec.name == name:
            return spec
    known = ", ".join(map(describe, file.inputs)) or "none"
    raise InputError(f'the model has no input "{name}"; it has {known}')


def chosen_shapes(file: ModelFile, options: Sequence[tuple[str, Shape]]) -> dict[str, Shape]:
    """The `--shape` options by input. One with no name is for every input of its rank."""
    shapes = {}
    for name, shape in sorted(options, key=lambda option: bool(option[0])):
        if name:
            specs = [input_named(file, name)]
        else:
            specs = [s for s in file.inputs if s.shape is None or len(s.shape) == len(shape)]
            specs = [spec for spec in specs if not is_static(spec)] or specs
        if not specs:
            known = ", ".join(map(describe, file.inputs))
            raise InputError(f"--shape {spell(shape)} has the rank of none of the inputs: {known}")
        shapes.update({spec.name: shape for spec in specs})
    return shapes


def guessed_shape(spec: TensorSpec, stored: Shape | None) -> Shape:
    """A small shape that fits. Converters store 1 for an axis of which they know nothing."""
    declared = (None,) if spec.shape is None else spec.shape
    sizes = []
    for axis, size in enumerate(declared):
        if isinstance(size, int):
            sizes.append(size)
        elif stored and stored[axis] > 1:
            sizes.append(stored[axis])
        elif (axis == 0 and len(declared) > 1) or "batch" in (size or "").lower():
            sizes.append(1)
        else:
            sizes.append(_GUESSED_SIDE if len(declared) == 4 else _GUESSED_LENGTH)
    return tuple(sizes)
