"""Reads the bytes of a model from wherever the caller says that it is."""

from __future__ import annotations

import os
from pathlib import Path

from edgefuse.errors import InputError, ModelError

Source = str | os.PathLike[str] | bytes | bytearray | memoryview


def read_source(source: Source) -> tuple[memoryview, Path | None]:
    """The file's content, and its path if it has one."""
    if isinstance(source, bytes | bytearray | memoryview):
        return memoryview(bytes(source)), None
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"a model is a path, bytes or an hf:// address, not {type(source).__name__}"
        )
    path = Path(source)
    try:
        return memoryview(path.read_bytes()), path
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
