"""Where a model comes from, and how to open it again for each new trace."""

from __future__ import annotations

import copy
import hashlib
import mmap
import os
import stat
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from edgefuse.errors import InputError, ModelError
from edgefuse.importers import ModelFile, Request, TensorSpec, open_model

_HELD_IN_MEMORY = 1 << 20
"""Bytes up to which a file is read once. A larger one is mapped, and only while it is compiled."""
_PIECE = 1 << 20


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _digest(fd: int) -> str:
    """It reads piece by piece, so that the file's pages never count as this process's."""
    digest, position = hashlib.sha256(), 0
    while piece := os.pread(fd, _PIECE, position):
        digest.update(piece)
        position += len(piece)
    return digest.hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return _digest(file.fileno())


class Content:
    """The bytes of a model as they were when it was loaded, even if its path is reused."""

    def __init__(self, source: Source) -> None:
        self.path: Path | None = None
        self.address = source if isinstance(source, str) and source.startswith("hf://") else None
        self._data: bytes | None = None
        self._mapped: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        if isinstance(source, bytes | bytearray | memoryview):
            self._data = bytes(source)
        elif self.address:
            from edgefuse.api.hub import download

            self._open(download(self.address))
        elif isinstance(source, str | os.PathLike):
            self._open(Path(source))
        else:
            raise InputError(
                "a model is a path, bytes, an hf:// address or a Builder's graph(), not "
                f"{type(source).__name__}"
            )

    def _open(self, path: Path) -> None:
        try:
            self.path = path.absolute()
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                if stat.S_ISREG(status.st_mode) and status.st_size > _HELD_IN_MEMORY:
                    self._fd, self._stamp = os.dup(file.fileno()), _stamp(status)
                    weakref.finalize(self, os.close, self._fd)
                elif stat.S_ISCHR(status.st_mode):
                    raise ModelError(f"cannot read {path}: it is a device")
                else:
                    self._data = file.read()
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise ModelError(f"cannot read {path}: {reason}") from error

    @property
    def nbytes(self) -> int:
        return self._stamp[0] if self._data is None else len(self._data)

    def check_unchanged(self) -> None:
        if self._data is None and _stamp(os.fstat(self._fd)) != self._stamp:
            raise ModelError(f"{self.path} was overwritten after it was loaded; load it again")

    def view(self) -> memoryview:
        if self._data is not None:
            return memoryview(self._data)
        self.check_unchanged()
        try:
            mapped = mmap.mmap(self._fd, 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise ModelError(f"cannot map {self.path}: {error.strerror}") from error
        self._mapped.add(mapped)
        return memoryview(mapped)

    def hold(self) -> None:
        """Reads the file into memory."""
        if self._data is None:
            self._data = bytes(self.view())

    def drop_pages(self) -> None:
        """Stops counting what has been read of the file as this process's memory."""
        for mapped in self._mapped:
            mapped.madvise(mmap.MADV_DONTNEED)

    @cached_property
    def digest(self) -> str:
        return _digest(self._fd) if self._data is None else hashlib.sha256(self._data).hexdigest()


Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | ModelFile | Content


@dataclass(frozen=True)
class Interface:
    """What a Model needs of its file when it has nothing to compile."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    optional_inputs: tuple[TensorSpec, ...]
    stored_shapes: dict[str, tuple[int, ...]]

    @classmethod
    def of(cls, file: ModelFile) -> Interface:
        return cls(
            tuple(map(_detached, file.inputs)),
            tuple(map(_detached, file.outputs)),
            tuple(map(_detached, file.optional_inputs)),
            dict(file.stored_shapes),
        )


def _detached(spec: TensorSpec) -> TensorSpec:
    """The spec, with no view of the file in it."""
    return replace(spec, quantization=copy.deepcopy(spec.quantization))


class Origin:
    """A model file, which is parsed when it is needed and then let go."""

    def __init__(self, source: Source, request: Request | None = None) -> None:
        self._file = source if isinstance(source, ModelFile) else None
        self.content: Content | None = None
        if not self._file:
            self.content = source if isinstance(source, Content) else Content(source)
        self.request = request or Request()
        if self._file and (self.request.signature or self.request.outputs):
            raise InputError("signature and outputs are for model files, not for a sketch")
        if self.content and (path := self.content.path):
            self.request = replace(self.request, name=path.name, folder=path.parent)
        self.external: dict[Path, tuple[int, int]] = {}
        """The other files that hold part of the model, with their size and time."""

    def watch(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self.external.setdefault(path, _stamp(path.stat()))

    def check_unchanged(self) -> None:
        if self.content:
            self.content.check_unchanged()
        for path, stamp in self.external.items():
            with suppress(OSError):
                if _stamp(path.stat()) == stamp:
                    continue
            raise ModelError(f"{path} changed after the model was loaded; load it again")

    def open(self) -> ModelFile:
        self.check_unchanged()
        file = self._file
        if file is None:
            assert self.content is not None
            file = self._file = self._parse(self.content)
            self.watch(file.external_files)
        return file

    def _parse(self, content: Content) -> ModelFile:
        try:
            return open_model(content.view(), self.request)
        except ModelError:
            from edgefuse.api.hub import download_external_data

            if not (content.address and download_external_data(content.address, content.view())):
                raise
        return open_model(content.view(), self.request)

    @property
    def nbytes(self) -> int:
        own = self.content.nbytes if self.content else 0
        return own + sum(size for size, _ in self.external.values())

    def let_go(self) -> bool:
        """Forgets a large parsed file, and the weights that it decoded. False if there is none."""
        if not (self._file and self.content and self.nbytes > _HELD_IN_MEMORY):
            return False
        self._file = None
        self.drop_pages()
        return True

    def hold(self) -> None:
        """For the reference backend, whose graphs read the file's weights in every run.

        Reading a mapping of a file that has been cut short would kill the process.
        """
        if self.content:
            self.content.hold()
            self.let_go()

    def drop_pages(self) -> None:
        if self.content:
            self.content.drop_pages()

    def portable(self) -> Source:
        """The model for another machine: its bytes, unless it has data beside it."""
        self.check_unchanged()
        if self.content is None:
            return self.open()
        if self.external and self.content.path:
            return self.content.address or self.content.path
        return bytes(self.content.view())
