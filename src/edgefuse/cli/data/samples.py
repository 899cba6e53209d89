"""Decides which file feeds which input, in each run of the model."""

from __future__ import annotations

import json
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edgefuse.cli.data import arrays, images, shapes, sounds
from edgefuse.cli.loading import metadata
from edgefuse.cli.terminal import note
from edgefuse.dtypes import Array
from edgefuse.errors import InputError, ModelError
from edgefuse.importers import ModelFile, TensorSpec

_NPY, _ZIP = b"\x93NUMPY", b"PK\x03\x04"


@dataclass(frozen=True)
class Sample:
    """What one run reads."""

    path: Path | None
    """The file that differs from run to run, if there is one."""
    name: Path | None = None
    """Its path from the folder that was given."""


class Feeder:
    """The command line's inputs: `samples` lists the runs, and `feeds` reads the data of one."""

    def __init__(self, file: ModelFile, args: Namespace) -> None:
        self._file, self._args, self._metadata = file, args, metadata(file)
        self._shapes = shapes.chosen_shapes(file, args.shape)
        self._image_options = _image_options(args)
        self._shared: dict[str, Array] = {}
        self.paths: set[Path] = set()
        """Every file that some run reads."""
        paths = []
        for argument in args.inputs:
            if "=" in argument and not os.path.exists(argument):
                name, _, value = argument.partition("=")
                self._shared.update(self._named(shapes.input_named(file, name), value))
            else:
                paths.append(Path(argument))
        self._open = [spec for spec in file.inputs if spec.name not in self._shared]
        if paths and not self._open:
            raise InputError(f"no input of the model is left for {paths[0]}")
        if len(paths) == len(self._open) > 1 and all(map(_holds_one_tensor, paths)):
            for path, spec in zip(paths, self._open, strict=True):
                self._shared.update(self._read(path, [spec]))
            paths = []
        self.samples = [sample for path in paths for sample in _samples(path)] or [Sample(None)]
        self.paths.update(sample.path for sample in self.samples if sample.path)
        self.seeded = [] if paths else [s.name for s in self._open if s.name not in self._shared]
        """The inputs that get random data."""

    def feeds(self, sample: Sample) -> dict[str, Array]:
        feeds = dict(self._shared)
        if sample.path:
            feeds.update(self._read(sample.path, self._open))
        rng = np.random.default_rng(self._args.seed)
        for spec in self._file.inputs:
            if spec.name in self.seeded:
                feeds[spec.name] = arrays.seeded(spec, self._shape(spec), rng)
            elif spec.name not in feeds:
                raise InputError(
                    f"input {shapes.describe(spec)} has no data. Give {spec.name}=FILE, or "
                    f"{spec.name}=0 to fill it with a number"
                )
        if self.seeded:
            listed = ", ".join(f"{name} {shapes.spell(feeds[name].shape)}" for name in self.seeded)
            note(f"No input was given, so this uses seeded random data for {listed}.")
        return feeds

    def only_feeds(self) -> dict[str, Array]:
        if len(self.samples) > 1:
            raise InputError(f"this command takes one set of inputs, not {len(self.samples)}")
        return self.feeds(self.samples[0])

    @contextmanager
    def suggesting_shapes(self) -> Iterator[None]:
        """A node may refuse sizes that the inputs' declarations allow: say how to choose others."""
        try:
            yield
        except (InputError, ModelError) as error:
            free = [s for s in self._file.inputs if not shapes.is_static(s)]
            free = [spec for spec in free if spec.name not in self._shapes]
            if not free or 'node "' not in str(error):
                raise
            raise type(error)(
                f"{str(error).rstrip('.')}. If the model needs other sizes for "
                f"{', '.join(map(shapes.describe, free))}, give them with --shape"
            ) from error

    def _shape(self, spec: TensorSpec) -> shapes.Shape:
        if spec.name in self._shapes:
            return self._shapes[spec.name]
        return shapes.guessed_shape(spec, self._file.stored_shapes.get(spec.name))

    def _named(self, spec: TensorSpec, value: str) -> dict[str, Array]:
        path = Path(os.path.expanduser(value))
        if os.path.exists(path):
            return self._read(path, [spec])
        try:
            array = np.array(json.loads(value))
        except ValueError:
            raise InputError(
                f'"{value}", for input "{spec.name}", is not a file, a number or a list of numbers'
            ) from None
        if array.ndim == 0:
            array = np.full(self._shape(spec), array)
        return {spec.name: arrays.fitted(array, spec, f'"{value}"')}

    def _read(self, path: Path, specs: list[TensorSpec]) -> dict[str, Array]:
        """Arrays go to the inputs that they are named for; anything else goes to the first."""
        start = _first_bytes(path)
        self.paths.add(path)
        if start.startswith((_NPY, _ZIP)):
            specs = specs if start.startswith(_ZIP) else specs[:1]
            found = arrays.pick(arrays.read_arrays(path), specs, "in_", path)
            return {s.name: arrays.fitted(found[s.name], s, path) for s in specs if s.name in found}
        spec = replace(specs[0], shape=self._shapes.get(specs[0].name, specs[0].shape))
        if start[8:] == b"WAVE" or path.suffix.lower() in sounds.SUFFIXES:
            return {spec.name: sounds.read_sound(path, spec, self._args.sample_rate)}
        return {spec.name: images.read_image(path, spec, self._image_options, self._metadata)}


def _image_options(args: Namespace) -> images.ImageOptions:
    mean, std = args.normalize or (None, None)
    mean, std = args.mean or mean, args.std or std
    if std and not all(std):
        raise InputError("--std cannot be 0")
    if std and max(std) < 1 and max(map(abs, mean or [0])) <= 1:
        note("--mean and --std are below 1, so they count as fractions of 255.")
        mean, std = [255 * x for x in mean or [0]], [255 * x for x in std]
    return images.ImageOptions(mean, std, args.resize, args.bgr)


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as stream:
            return stream.read(12)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def _holds_one_tensor(path: Path) -> bool:
    return not os.path.isdir(path) and not _first_bytes(path).startswith(_ZIP)


def _samples(path: Path) -> list[Sample]:
    if not os.path.isdir(path):
        _first_bytes(path)
        return [Sample(path, Path(path.name))]
    names = sorted(found.relative_to(path) for found in path.rglob("*") if os.path.isfile(found))
    names = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    known = images.suffixes() | sounds.SUFFIXES | arrays.SUFFIXES
    others = [name for name in names if name.suffix.lower() not in known]
    if len(others) == len(names):
        raise InputError(f"{path} has no images, sounds, .npy or .npz files")
    if others:
        note(f"Skipping {len(others):,} of another kind in {path}, such as {others[0]}.")
    return [Sample(path / name, name) for name in names if name.suffix.lower() in known]
