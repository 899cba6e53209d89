"""What the disk cache keeps of a model, and under which keys."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from edgefuse import program
from edgefuse.cache.codec import Codec
from edgefuse.cache.keys import key_of
from edgefuse.cache.store import Kind, Store
from edgefuse.compiler import schedule
from edgefuse.compiler.module import Module
from edgefuse.compiler.schedule import Compute, HostCall, Schedule
from edgefuse.dtypes import Array
from edgefuse.errors import ModelError
from edgefuse.host import as_bytes
from edgefuse.importers import Quantization, TensorSpec
from edgefuse.program import Program, Workload
from edgefuse.source.content import file_digest
from edgefuse.source.interface import Interface
from edgefuse.source.origin import Origin

Result = TypeVar("Result")
Places = dict[str, tuple[str, int, int]]
"""For the digest of packed weights: the key of the entry that has them, their start and length."""
_MODULES_PER_KEY = 8
_ALIGNMENT = 64


@dataclass(frozen=True)
class SavedModule:
    schedule: Schedule
    """Its programs have lost their constants."""
    threads: int
    places: Places


_CODEC = Codec(
    [
        *(x for module in (program, schedule) for x in vars(module).values() if isinstance(x, type)
          and dataclasses.is_dataclass(x) and x.__module__ == module.__name__),
        *(Interface, Quantization, SavedModule, TensorSpec, Workload),
    ]
)  # fmt: skip


def _with_constants(plan: Schedule, constants: Callable[[Program], dict[int, Array]]) -> Schedule:
    stages = [
        replace(stage, work=replace(stage.work, constants=constants(stage.work)))
        if isinstance(stage, Compute) and isinstance(stage.work, Program)
        else stage
        for stage in plan.stages
    ]
    return replace(plan, stages=tuple(stages))


def without_weights(plan: Schedule) -> Schedule:
    return _with_constants(plan, lambda _: {})


class ModelCache:
    """One model's entries. With no store it remembers nothing, and computes everything."""

    def __init__(self, store: Store | None, origin: Origin) -> None:
        self.store, self._origin = store, origin
        self._key: str | None = None
        """Covers the model's content. None for a model that is partly the caller's Python."""

    @property
    def notes(self) -> tuple[str, ...]:
        if self.store is None or self.store.trouble is None:
            return ()
        return (f"The cache in {self.store.folder} was not written: {self.store.trouble}.",)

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
        if self.store is None or (digest := origin.digest()) is None:
            return Interface.of(origin.open())
        key = key_of(
            digest, request.signature, request.outputs, request.state, request.state_shapes
        )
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

    def modules(self, parts: object) -> Iterator[tuple[str, SavedModule | None]]:
        """The modules that were saved under `parts`, each with its key, and then a free key."""
        for n in range(_MODULES_PER_KEY if self._key else 0):
            key = key_of(self._key, parts, n)
            saved = self._read("programs", key)
            yield key, saved
            if saved is None:
                return

    def restore(self, saved: SavedModule, known: Callable[[str], Array | None]) -> Schedule | None:
        """The schedule with its weights, of which some are `known`. None if the others are gone."""
        assert self.store is not None
        weights = {digest: known(digest) for digest in saved.places}
        missing = [digest for digest, data in weights.items() if data is None]
        packs = {
            key: self.store.map("weights", key) for key in {saved.places[x][0] for x in missing}
        }
        for digest in missing:
            key, start, length = saved.places[digest]
            if (pack := packs[key]) is None:
                return None
            weights[digest] = pack[start : start + length]
        self._list_weights(saved.places)
        found = {digest: data for digest, data in weights.items() if data is not None}
        return _with_constants(
            saved.schedule, lambda each: {n: found[digest] for n, digest in each.digests.items()}
        )

    def save(self, key: str, module: Module) -> None:
        if any(isinstance(stage, HostCall) for stage in module.schedule.stages):
            return
        weights = {
            each.digests[n]: data
            for _, _, each in module.programs()
            for n, data in each.constants.items()
        }
        places = self._save_weights(weights)
        if places is not None:
            saved = SavedModule(without_weights(module.schedule), module.options.threads, places)
            self._write("programs", key, saved)

    def _list_weights(self, places: Places) -> Places:
        """Adds to the list of where the weights of all the model's modules are, and gives it."""
        key = key_of(self._key, "weights")
        listed: Places = self._read("programs", key) or {}
        if not places.items() <= listed.items():
            self._write("programs", key, listed := listed | places)
        return listed

    def _save_weights(self, weights: Mapping[str, Array]) -> Places | None:
        """Weights that another of the model's modules has saved are not written again."""
        assert self.store is not None
        places = self._list_weights({})
        needed = {places[digest][0] for digest in weights if digest in places}
        gone = {key for key in needed if self.store.map("weights", key) is None}
        places = {digest: place for digest, place in places.items() if place[0] not in gone}
        new = [digest for digest in weights if digest not in places]
        pack, pieces, start = key_of(new), list[memoryview](), 0
        for digest in new:
            data = as_bytes(weights[digest]).data
            places[digest] = (pack, start, len(data))
            pieces += [data, memoryview(bytes(-len(data) % _ALIGNMENT))]
            start += len(data) + len(pieces[-1])
        if new:
            if not self.store.write("weights", pack, pieces):
                return None
            self._list_weights(places)
        return {digest: places[digest] for digest in weights}
