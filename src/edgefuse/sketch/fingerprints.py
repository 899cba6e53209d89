"""Names a sketch by its content, so that the cache can know it again in another process."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from types import EllipsisType, FunctionType, NoneType
from typing import Any

import numpy as np

from edgefuse import checksums
from edgefuse.host import as_bytes

_PLAIN = (NoneType, EllipsisType, bool, int, float, str, range)
"""Types whose `repr` says all there is to them."""


def fingerprint_of(thing: object) -> str | None:
    """None if any part is the caller's own Python, which may do anything."""
    parts = list(_parts(thing))
    return None if None in parts else hashlib.sha256(ascii(parts).encode()).hexdigest()


def _parts(x: Any) -> Iterator[object]:
    members: Any = ()
    if type(x) in _PLAIN or isinstance(x, np.dtype):
        yield repr(x)
    elif isinstance(x, np.ndarray | np.generic):
        data = as_bytes(np.ascontiguousarray(x)).data
        yield type(x).__name__, repr(x.dtype), x.shape, checksums.digest(data)
    elif isinstance(x, list | tuple | Mapping):
        members = x.items() if isinstance(x, Mapping) else x
        yield type(x).__name__, len(x)
    elif isinstance(x, slice):
        members = x.start, x.stop, x.step
        yield "slice"
    elif isinstance(x, type) and (x in _PLAIN or issubclass(x, np.generic)):
        yield repr(x)
    elif not str(getattr(x, "__module__", "")).startswith("edgefuse."):
        yield None
    elif isinstance(x, FunctionType):
        yield x.__module__, x.__qualname__
    elif dataclasses.is_dataclass(x):
        members = [getattr(x, field.name) for field in dataclasses.fields(x)]
        yield type(x).__name__
    else:
        yield x.fingerprint() if hasattr(x, "fingerprint") else None
    for member in members:
        yield from _parts(member)
