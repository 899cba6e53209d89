"""What the disk cache keeps of a model, and under which keys."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from edgefuse import program
from edgefuse.api.backends import Workload
from edgefuse.api.source import Interface, Origin, file_digest
from edgefuse.cache import Codec, Store, key_of
from edgefuse.cache.store import Kind
from edgefuse.compiler import schedule
from edgefuse.dtypes import Array
from edgefuse.errors import ModelError
from edgefuse.importers import Quantization, TensorSpec

Result = TypeVar("Result")
_VARIANTS_PER_KEY = 8
_ALIGNMENT = 64


@dataclass(frozen=True)
class SavedStage:
    code: str
    """The key of its machine code."""
    constants: dict[int, str]
    """The digest of each."""


@dataclass(frozen=True)
class SavedVariant:
    schedule: schedule.Schedule
    """Its host steps have lost their functions."""
    observed: dict[str, int]
    names: tuple[str, ...]
    stages: dict[int, SavedStage]
    places: dict[str, tuple[str, int, int]]
    """For each digest, the key of the entry with those weights, and their start and length."""


_CODEC = Codec(
    [
        *(x for module in (program, schedule) for x in vars(module).values() if isinstance(x, type)
          and dataclasses.is_dataclass(x) and x.__module__ == module.__name__),
        *(Interface, Quantization, SavedStage, SavedVariant, TensorSpec, Workload),
    ]
)  # fmt: skip


class SavedModel:
    """One model's entries. With no store it remembers nothing, and computes everything."""

    def __init__(self, store: Store | None, origin: Origin) -> None:
        self.store, self._origin = store, origin
        self._key: str | None = None
        """Covers the model's content. None for a model that is partly the caller's Python."""
        self._places: dict[str, tuple[str, int, int]] = {}

    def _read(self, kind: Kind, key: str) -> Any:
        data = self.store.read(kind, key) if self.store else None
        return None if data is None else _CODEC.decode(data)

    def _write(self, kind: Kind, key: str, value: Any) -> None:
        assert self.store is not None
        self._origin.check_unchanged()
        self.store.write(kind, key, [_CODEC.encode(value)])

    def interface(self) -> Interface:
        """Call this first. It parses the file only if the cache does not know it."""
        origin, request = self._origin, self._origin.request
        if self.store is None or origin.content is None or request.custom_ops:
            return Interface.of(origin.open())
        key = key_of(origin.content.digest, request.signature, request.outputs)
        interface, external = self._read("programs", key) or (None, {})
        if interface is None or external != self._external_digests(list(external)):
            origin.external.clear()
            file = origin.open()
            interface = Interface.of(file)
            names = [os.path.relpath(path, request.folder) for path in file.external_files]
            external = self._external_digests(names)
            if external is None:
                raise ModelError(f"the data files of {request.name} changed while it was loaded")
            self._write("programs", key, (interface, external))
        self._key = key_of(key, external)
        return interface

    def _external_digests(self, names: list[str]) -> dict[str, str] | None:
        folder = self._origin.request.folder
        paths = {name: folder / name for name in names if folder and (folder / name).is_file()}
        try:
            self._origin.watch(paths.values())
            return {name: file_digest(paths[name]) for name in names}
        except (KeyError, OSError):
            return None

    def remembered(self, kind: Kind, parts: object, compute: Callable[[], Result]) -> Result:
        if self._key is None:
            return compute()
        key = key_of(self._key, parts)
        result: Result | None = self._read(kind, key)
        if result is None:
            result = compute()
            self._write(kind, key, result)
        return result

    def variants(self, parts: object) -> Iterator[tuple[str, SavedVariant | None]]:
        """The variants that were saved under `parts`, each with its key, then a free key."""
        for n in range(_VARIANTS_PER_KEY if self._key else 0):
            key = key_of(self._key, parts, n)
            saved = self._read("programs", key)
            yield key, saved
            if saved is None:
                return

    def weights_of(self, saved: SavedVariant) -> Callable[[str], Array]:
        """A function from digest to bytes. It raises LookupError if they are gone."""
        packs: dict[str, Array | None] = {}

        def read(digest: str) -> Array:
            assert self.store is not None
            key, start, length = saved.places[digest]
            if key not in packs:
                packs[key] = self.store.map("weights", key)
            if (pack := packs[key]) is None:
                raise LookupError(key)
            self._places[digest] = saved.places[digest]
            return pack[start : start + length]

        return read

    def save(self, key: str, saved: SavedVariant, weights: Mapping[str, Array]) -> None:
        """Weights that an earlier variant has saved are not written again."""
        assert self.store is not None
        new = {digest: data for digest, data in weights.items() if digest not in self._places}
        pack, pieces, places, start = key_of(list(new)), [], {}, 0
        for digest, data in new.items():
            places[digest] = (pack, start, data.nbytes)
            pieces += [data.data, memoryview(bytes(-data.nbytes % _ALIGNMENT))]
            start += data.nbytes + len(pieces[-1])
        if not new or self.store.write("weights", pack, pieces):
            self._places.update(places)
            places = {digest: self._places[digest] for digest in weights}
            self._write("programs", key, dataclasses.replace(saved, places=places))
