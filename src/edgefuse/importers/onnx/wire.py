"""Cuts the weights out of a serialized model, so that protobuf never copies them.

This walks the wire format only far enough to find large tensors. Each one's payload is replaced by
an `external_data` entry that says where in the file it lies.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from edgefuse import limits
from edgefuse.errors import ModelError

RAW_SPAN, FLOAT_SPAN = "edgefuse.raw_data", "edgefuse.float_data"
"""Keys of those entries. The value is the payload's start and end, with a space between."""

_SMALLEST_CUT = 1024
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_CHILDREN = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
_PAYLOADS = {9: RAW_SPAN, 4: FLOAT_SPAN}
_EXTERNAL_DATA = 13
_DEEPEST_MESSAGE = 3 * limits.MAX_NESTING + 1


@dataclass(frozen=True)
class _Field:
    number: int
    start: int
    payload: int
    """Where a delimited field's content starts; for other fields, their end."""
    end: int


def without_weights(data: memoryview) -> bytes:
    return _cut(data, "model", 0, len(data), 0)


def _cut(data: memoryview, kind: str, start: int, end: int, depth: int) -> bytes:
    if depth > _DEEPEST_MESSAGE:
        raise ModelError(f"its graphs nest over {limits.MAX_NESTING} deep, which is the limit")
    if kind == "tensor":
        return _cut_tensor(data, start, end)
    pieces: list[bytes | memoryview] = []
    for field in _fields(data, start, end):
        child = _CHILDREN[kind].get(field.number)
        if child and field.end - field.payload >= _SMALLEST_CUT:
            inner = _cut(data, child, field.payload, field.end, depth + 1)
            pieces += [data[start : field.start], _delimited(field.number, inner)]
            start = field.end
    return b"".join([*pieces, data[start:end]])


def _cut_tensor(data: memoryview, start: int, end: int) -> bytes:
    payload = None
    for field in _fields(data, start, end):
        if field.number in _PAYLOADS:
            if payload or field.payload == field.end:  # Only protobuf joins data given in parts.
                return bytes(data[start:end])
            payload = field
    if payload is None:
        return bytes(data[start:end])
    key, span = _PAYLOADS[payload.number], f"{payload.payload} {payload.end}"
    entry = _delimited(_EXTERNAL_DATA, _delimited(1, key.encode()) + _delimited(2, span.encode()))
    return b"".join([data[start : payload.start], entry, data[payload.end : end]])


def _fields(data: memoryview, position: int, end: int) -> Iterator[_Field]:
    while position < end:
        start = position
        tag, position = _read_varint(data, position, end)
        if tag < 8 or tag & 7 not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
            raise ModelError(f"byte {start} starts no protobuf field")
        if tag & 7 == _DELIMITED:
            length, payload = _read_varint(data, position, end)
            position = payload + length
        elif tag & 7 == _VARINT:
            payload = position = _read_varint(data, position, end)[1]
        else:
            payload = position = position + _FIXED_BYTES[tag & 7]
        if position > end:
            raise ModelError(
                f"the field at byte {start} lacks its last {position - end:,} bytes, "
                "as in a file that was cut short"
            )
        yield _Field(tag >> 3, start, payload, position)


def _read_varint(data: memoryview, start: int, end: int) -> tuple[int, int]:
    number = 0
    for position in range(start, min(start + 10, end)):
        number |= (data[position] & 0x7F) << 7 * (position - start)
        if data[position] < 0x80:
            return number, position + 1
    raise ModelError(f"the number at byte {start} has no end, as in a file that was cut short")


def _varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def _delimited(number: int, payload: bytes) -> bytes:
    return _varint(number << 3 | _DELIMITED) + _varint(len(payload)) + payload
