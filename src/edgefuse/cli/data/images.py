"""Photos as a model wants them: upright, resized, and in its layout and range."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from edgefuse.cli.data.numbers import encode
from edgefuse.cli.data.shapes import describe
from edgefuse.cli.terminal import note
from edgefuse.dtypes import Array
from edgefuse.errors import InputError
from edgefuse.importers import TensorSpec

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_LAYOUTS = {2: ("HW",), 3: ("HWC", "CHW", "NHW"), 4: ("NHWC", "NCHW")}


@dataclass(frozen=True)
class ImageOptions:
    mean: Sequence[float] | None
    std: Sequence[float] | None
    """A pixel from 0 to 255 becomes `(pixel - mean) / std`. Both are None unless asked for."""
    resize: str
    bgr: bool


def suffixes() -> set[str]:
    return {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}


def read_image(
    path: Path, spec: TensorSpec, options: ImageOptions, metadata: Mapping[str, Any]
) -> Array:
    image = _open(path)
    layout, sizes = _layout(spec)
    image = _in_mode(image, _MODES[sizes.get("C", 3) if "C" in layout else 1])
    size = sizes.get("W", image.width), sizes.get("H", image.height)
    if not all(size):
        raise InputError(f"input {describe(spec)} has no room for an image")
    if size != image.size:
        image = _resized(image, size, options.resize)
    pixels = np.atleast_3d(np.asarray(image, np.float32))
    if options.bgr and pixels.shape[-1] >= 3:
        pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[-1]]]
    batch = np.repeat(pixels[None], sizes.get("N", 1), axis=0)
    order = ["NHWC".index(axis) for axis in layout]
    order += [axis for axis in range(4) if axis not in order]

    def laid_out(values: Array) -> Array:
        moved = values.transpose(order)
        return moved.reshape(moved.shape[: len(layout)])

    normalization = _normalization(spec, options, metadata)
    if normalization is None:
        return laid_out(batch - 128 if spec.dtype == np.int8 else batch).astype(spec.dtype)
    mean, std = (np.array(values, np.float32) for values in normalization)
    if not {mean.size, std.size} <= {1, pixels.shape[-1]}:
        raise InputError(
            f"input {describe(spec)} has {pixels.shape[-1]} channels, but the mean has "
            f"{mean.size} values and the std has {std.size}"
        )
    return encode(laid_out((batch - mean) / std), spec)


def _open(path: Path) -> Image.Image:
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
    except UnidentifiedImageError:
        cure = ". Save HEIC photos as JPEG" if path.suffix.lower() in (".heic", ".heif") else ""
        raise InputError(f"{path} is not an image, a WAV, a .npy or a .npz file{cure}") from None
    except Exception as error:  # Each of Pillow's decoders has its own errors for damage.
        raise InputError(f"cannot read the image {path}: {error}") from error
    if image.mode == "F":
        raise InputError(f"{path} has float pixels, whose range is unknown. Give it as a .npy file")
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit grey at 255.
        return Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
    return image


def _layout(spec: TensorSpec) -> tuple[str, dict[str, int]]:
    """The meaning of the input's axes, and the sizes of those that are fixed."""
    shape = spec.shape or ()
    for layout in _LAYOUTS.get(len(shape), ()):
        sizes = {axis: n for axis, n in zip(layout, shape, strict=True) if isinstance(n, int)}
        if "C" in layout and sizes.get("C") not in _MODES:
            continue
        if layout != "HW" or min(sizes.get("H", 0), sizes.get("W", 0)) > 1:
            return layout, sizes
    raise InputError(
        f"input {describe(spec)} is not an image with 1, 3 or 4 channels. If its axes are "
        "dynamic, give them with --shape"
    )


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    """Transparent pixels count as white, as a viewer shows them: their own colour is arbitrary."""
    if image.has_transparency_data and mode != "RGBA":
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert(mode)


def _resized(image: Image.Image, size: tuple[int, int], how: str) -> Image.Image:
    bilinear = Image.Resampling.BILINEAR
    if how == "crop":
        return ImageOps.fit(image, size, bilinear)
    if how == "pad":
        return ImageOps.pad(image, size, bilinear)
    return image.resize(size, bilinear)


def _normalization(
    spec: TensorSpec, options: ImageOptions, metadata: Mapping[str, Any]
) -> tuple[Sequence[float], Sequence[float]] | None:
    """The mean and std, or None for an integer input that takes the pixels' own bytes."""
    if options.mean or options.std:
        return options.mean or [0], options.std or [1]
    if metadata.get("mean") and all(metadata.get("std") or [0]) and spec.dtype != np.uint8:
        return metadata["mean"], metadata["std"]
    if spec.dtype.kind in "iu" and (spec.dtype.itemsize == 1 or not spec.quantization):
        return None
    note("The model names no range for pixels, so they are scaled to 0..1. See --normalize.")
    return [0], [255]
