"""The options of custom operators and composites, which are usually a flexbuffer map."""

from __future__ import annotations

import struct
from typing import Any

from flatbuffers import flexbuffers

from edgefuse import limits
from edgefuse.dtypes import Array
from edgefuse.errors import ModelError

_ITEMS_PER_BYTE = 8
"""Offsets may share a target, so a few bytes could otherwise describe a vast tree."""


def read_attributes(data: Array) -> dict[str, Any]:
    """The map in the bytes `data`, as plain Python data. No bytes make an empty map."""
    items_left = _ITEMS_PER_BYTE * data.size

    def plain(item: Any, depth: int) -> Any:
        nonlocal items_left
        items_left -= 1 + (len(item) if item.IsString or item.IsBlob or item.IsKey else 0)
        if items_left < 0 or depth > limits.MAX_NESTING:
            raise ValueError("it refers to itself")
        if item.IsMap:
            pairs = zip(item.AsMap.Keys, item.AsMap.Values, strict=True)
            return {plain(key, depth + 1): plain(value, depth + 1) for key, value in pairs}
        if item.IsVector or item.IsTypedVector:
            vector = item.AsVector if item.IsVector else item.AsTypedVector
            return [plain(element, depth + 1) for element in vector]
        return item.Value

    try:
        found = plain(flexbuffers.GetRoot(data.tobytes()), 0) if data.size else {}
    except (ValueError, TypeError, LookupError, ArithmeticError, struct.error) as error:
        raise ModelError(f"its options are not a flexbuffer: {error}") from error
    if not isinstance(found, dict):
        raise ModelError("its options are not a flexbuffer map")
    return found
