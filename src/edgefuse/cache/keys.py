"""Names for entries. Each covers the build of edgefuse that made the entry."""

from __future__ import annotations

import hashlib
import os
import time
from functools import cache
from pathlib import Path

_IMPORTED = time.time_ns()
_PACKAGE = Path(__file__).parent.parent


def source_digest(package: Path, imported: int) -> str | None:
    """Of every file in the package. None if one was changed after it may have been imported."""
    digest = hashlib.sha256()
    try:
        for folder, folders, names in os.walk(package):
            folders[:] = sorted(set(folders) - {"__pycache__"})
            for name in sorted(names):
                with open(os.path.join(folder, name), "rb") as file:
                    content = file.read()
                    if imported < os.fstat(file.fileno()).st_mtime_ns <= time.time_ns():
                        return None
                digest.update(os.fsencode(f"{name} {len(content)} ") + content)
    except OSError:
        return None
    return digest.hexdigest() if package.is_dir() else None


@cache
def build() -> str:
    """A build that cannot be identified shares its entries with no other process."""
    return source_digest(_PACKAGE, _IMPORTED) or os.urandom(32).hex()


def key_of(*parts: object) -> str:
    """`parts` are plain data, whose `repr` says all there is to them."""
    return hashlib.sha256(ascii((build(), parts)).encode()).hexdigest()[:40]
