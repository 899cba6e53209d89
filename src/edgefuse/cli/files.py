"""Writes the files that commands produce."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.errors import InputError


def _identity(path: str | Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_dev, status.st_ino
    return None


def refuse_overwriting(destinations: Iterable[Path], sources: Iterable[str | Path]) -> None:
    """No command writes over a file that it reads, under any of that file's names."""
    read = set(map(_identity, sources)) - {None}
    for path in destinations:
        if _identity(path) in read:
            raise InputError(f"{path} is read by this command, and would be lost. Save elsewhere")


@contextmanager
def _created(path: Path) -> Iterator[BinaryIO]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as stream:
            yield stream
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def write(path: Path, data: bytes) -> None:
    with _created(path) as stream:
        stream.write(data)


def save_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """As one .npy, or as a .npz. `np.savez` would take an array named "file" for its argument."""
    with _created(path) as stream:
        if path.suffix == ".npy":
            np.save(stream, next(iter(arrays.values())))
            return
        with zipfile.ZipFile(stream, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
