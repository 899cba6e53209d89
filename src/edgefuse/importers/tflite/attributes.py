"""The options of custom operators, which are usually a flexbuffer map."""

from __future__ import annotations

import struct
from collections.abc import Sized
from typing import Any

from flatbuffers import flexbuffers

from edgefuse import limits
from edgefuse.dtypes import Array
from edgefuse.errors import ModelError

_ITEMS_PER_BYTE = 8
"""Offsets may share a target, so a few bytes could otherwise describe a vast tree."""
_READING_ERRORS = ValueError, TypeError, LookupError, ArithmeticError, AssertionError, struct.error


def read_attributes(data: Array) -> dict[str, Any]:
    """The map in the bytes `data`, as plain Python data. No bytes make an empty map."""
    items_left = _ITEMS_PER_BYTE * data.size

    def plain(item: Any, depth: int) -> Any:
        nonlocal items_left
        items_left -= 1
        if items_left < 0 or depth > limits.MAX_NESTING:
            raise ValueError("it refers to itself")
        if item.IsMap:
            pairs = zip(item.AsMap.Keys, item.AsMap.Values, strict=True)
            return {plain(key, depth + 1): plain(value, depth + 1) for key, value in pairs}
        if item.IsVector or item.IsTypedVector:
            vector = item.AsVector if item.IsVector else item.AsTypedVector
            return [plain(element, depth + 1) for element in vector]
        value = item.Value
        items_left -= len(value) if isinstance(value, Sized) else 0
        return value

    try:
        found = plain(flexbuffers.GetRoot(data.tobytes()), 0) if data.size else {}
    except _READING_ERRORS as error:
        raise ModelError(f"its options are not a flexbuffer: {error}") from error
    if not isinstance(found, dict):
        raise ModelError("its options are not a flexbuffer map")
    return found
