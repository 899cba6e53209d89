"""NumPy's files, and numbers typed on the command line."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from edgefuse.cli.data.numbers import encode
from edgefuse.cli.data.shapes import Shape, describe
from edgefuse.cli.terminal import note
from edgefuse.dtypes import Array, dtype_of
from edgefuse.errors import InputError
from edgefuse.importers import TensorSpec

SUFFIXES = {".npy", ".npz"}


def read_arrays(path: Path) -> dict[str, Array]:
    """Those of a .npz by name, or the one of a .npy."""
    try:
        with path.open("rb") as stream:
            found = np.load(stream, allow_pickle=False)
            arrays = {path.stem: found} if isinstance(found, np.ndarray) else dict(found)
    except Exception as error:  # Damage raises whatever the tokenizer or a decompressor does.
        raise InputError(f"cannot read the arrays in {path}: {error}") from error
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise InputError(f"{path} is a zip file, but not of NumPy arrays")
    return arrays


def pick(
    arrays: Mapping[str, Array], specs: Sequence[TensorSpec], prefix: str, path: Path
) -> dict[str, Array]:
    """The arrays for these tensors: by name, by prefixed name, or as `np.savez` numbers them."""
    if len(arrays) == len(specs) == 1:
        return {specs[0].name: next(iter(arrays.values()))}
    found = {}
    for position, spec in enumerate(specs):
        keys = [key for key in (spec.name, prefix + spec.name, f"arr_{position}") if key in arrays]
        if keys:
            found[spec.name] = arrays[keys[0]]
    if not found:
        raise InputError(
            f"{path} has the arrays {list(arrays)}, and none is named for "
            f"{', '.join(map(describe, specs))}"
        )
    return found


def fitted(array: Array, spec: TensorSpec, origin: object) -> Array:
    """The array in the input's type, and with its batch axis. No integer changes its value."""
    if spec.shape and array.ndim == len(spec.shape) - 1:
        array = array[None]
    if array.dtype == spec.dtype:
        return array
    if array.dtype.kind == "V" and not array.dtype.names and array.itemsize == spec.dtype.itemsize:
        return array.view(spec.dtype)  # NumPy saves bfloat16 and the like as plain bytes.
    if array.dtype.kind not in "biuf":
        raise InputError(f"{origin} holds {array.dtype}, which input {describe(spec)} cannot take")
    if spec.quantization and array.dtype.kind == "f":
        note(f'The floats for "{spec.name}" are quantized with its scale and zero point.')
        return encode(array, spec)
    with np.errstate(invalid="ignore"):
        cast = array.astype(spec.dtype)
    if not dtype_of(spec.dtype).is_float and not np.array_equal(cast, array):
        raise InputError(
            f"{origin} holds {array.dtype} values that input {describe(spec)} cannot represent"
        )
    return cast


def seeded(spec: TensorSpec, shape: Shape, rng: np.random.Generator) -> Array:
    """Floats from 0 to 1, bytes and quantized values over their range, and indices 0 or 1."""
    dtype = dtype_of(spec.dtype)
    if dtype.is_float:
        return np.asarray(rng.random(shape, np.float32)).astype(spec.dtype)
    whole_range = dtype.bits <= (16 if spec.quantization else 8)
    low, high = (int(dtype.lowest), int(dtype.highest)) if whole_range else (0, 1)
    return np.asarray(rng.integers(low, high, shape, np.int32, endpoint=True)).astype(spec.dtype)
