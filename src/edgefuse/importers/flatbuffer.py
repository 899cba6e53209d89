"""A flatbuffer reader that checks every offset, driven by short field tables.

A field table lists a table's fields in the order of their slots:

    POINT = Layout("Point", "x:f32 y:f32=1 _ label:str")
    PATH = Layout("Path", "points:[Point] closed:bool style:union", POINT)

| Type | Reads as | When absent |
|---|---|---|
| `bool`, `i8` to `u64`, `f32`, `f64` | a Python number | the default after `=`, or zero |
| `[i32]` and the like | a read-only array over the file's own bytes | empty |
| `str`, `[str]` | text, a tuple of texts | empty |
| `Point`, `[Point]` | a `Table`, a tuple of them | None, empty |
| `union`, which takes two slots | a `Union` | tag 0 |
| `_` | a slot that is not read | |
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgefuse.dtypes import Array
from edgefuse.errors import ModelError

_SCALARS = {
    name: struct.Struct(f"<{code}")
    for name, code in {
        "bool": "?", "i8": "b", "u8": "B", "i16": "h", "u16": "H", "i32": "i", "u32": "I",
        "i64": "q", "u64": "Q", "f32": "f", "f64": "d",
    }.items()
}  # fmt: skip
_READS_PER_BYTE = 8
"""Offsets may share a target, so a small file could otherwise describe a vast tree."""


@dataclass(frozen=True)
class Field:
    slot: int
    type: str
    """Of the elements, for a vector."""
    is_vector: bool
    default: float


class Layout:
    """The fields of one kind of table. `nested` has the layouts that they name."""

    def __init__(self, name: str, fields: str, *nested: Layout) -> None:
        self.name = name
        self.nested = {layout.name: layout for layout in nested}
        self.fields: dict[str, Field] = {}
        slot = 0
        for entry in fields.split():
            label, _, rest = entry.partition(":")
            kind, _, default = rest.partition("=")
            if label != "_":
                element = kind.strip("[]")
                assert element in (*_SCALARS, "str", "union", *self.nested), entry
                self.fields[label] = Field(slot, element, element != kind, float(default or 0))
            slot += 1 + (kind == "union")


class _Reader:
    def __init__(self, data: memoryview, name: str) -> None:
        self.data, self.name = data, name
        self._reads_left = _READS_PER_BYTE * len(data)

    def damaged(self, reason: str) -> ModelError:
        return ModelError(f"{self.name} is damaged or cut short: {reason}")

    def require(self, start: int, size: int, what: str) -> None:
        if start < 0 or start + size > len(self.data):
            raise self.damaged(
                f"{what} needs bytes {start:,} to {start + size:,}, and the file has "
                f"{len(self.data):,}"
            )

    def scalar(self, kind: str, at: int, what: str) -> Any:
        self.require(at, _SCALARS[kind].size, what)
        return _SCALARS[kind].unpack_from(self.data, at)[0]

    def follow(self, at: int, what: str) -> int:
        return at + int(self.scalar("u32", at, what))

    def vector(self, kind: str, at: int, what: str) -> Array:
        count, element = self.scalar("u32", at, what), _SCALARS[kind]
        self.require(at + 4, count * element.size, what)
        if element.size > 1:  # Vectors of bytes hold weights, which nothing walks.
            self._spend(count)
        array: Array = np.frombuffer(self.data, element.format, count, at + 4)
        array.flags.writeable = False
        return array

    def text(self, at: int, what: str) -> str:
        raw = self.vector("u8", at, what)
        self._spend(raw.size)
        return raw.tobytes().decode(errors="replace")

    def _spend(self, reads: int) -> None:
        self._reads_left -= reads
        if self._reads_left < 0:
            raise self.damaged("its offsets point at the same data again and again")


class Table:
    """One table of a file. Its fields are attributes, read when first used."""

    def __init__(self, reader: _Reader, layout: Layout, position: int | None) -> None:
        self._reader, self._layout = reader, layout
        self._position = self._vtable = self._slots = 0
        if position is not None:
            what = f"a {layout.name} table"
            self._position = position
            self._vtable = position - reader.scalar("i32", position, what)
            size = reader.scalar("u16", self._vtable, what)
            reader.require(self._vtable, size, what)
            if size < 4 or size % 2:
                raise reader.damaged(f"{what} has no list of fields")
            self._slots = size // 2 - 2

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._layout.fields:
            raise AttributeError(name)
        value = self._read(self._layout.fields[name], f"{self._layout.name}.{name}")
        setattr(self, name, value)
        return value

    def read_as(self, layout: Layout) -> Table:
        """The same table, for a format that gives some of its slots other meanings."""
        return Table(self._reader, layout, self._position if self._slots else None)

    def _locate(self, slot: int) -> int | None:
        if slot >= self._slots:
            return None
        offset = _SCALARS["u16"].unpack_from(self._reader.data, self._vtable + 4 + 2 * slot)[0]
        return self._position + offset if offset else None

    def _read(self, field: Field, what: str) -> Any:
        reader, at = self._reader, self._locate(field.slot)
        if field.type == "union":
            member = self._locate(field.slot + 1)
            if at is None or member is None:
                return Union(0 if at is None else reader.scalar("u8", at, what), reader, None)
            return Union(reader.scalar("u8", at, what), reader, reader.follow(member, what))
        if field.type in _SCALARS and not field.is_vector:
            if at is None:
                return np.array(field.default).astype(_SCALARS[field.type].format).item()
            return reader.scalar(field.type, at, what)
        if at is None:
            if field.type in _SCALARS:
                return np.empty(0, _SCALARS[field.type].format)
            return () if field.is_vector else "" if field.type == "str" else None
        at = reader.follow(at, what)
        if field.type in _SCALARS:
            return reader.vector(field.type, at, what)
        if not field.is_vector:
            return self._object(field.type, at, what)
        offsets = reader.vector("u32", at, what).tolist()
        return tuple(
            self._object(field.type, at + 4 + 4 * n + offset, what)
            for n, offset in enumerate(offsets)
        )

    def _object(self, kind: str, at: int, what: str) -> str | Table:
        if kind == "str":
            return self._reader.text(at, what)
        return Table(self._reader, self._layout.nested[kind], at)


class Union:
    """A table whose kind `tag` gives. Tag 0 means that there is none."""

    def __init__(self, tag: int, reader: _Reader, position: int | None) -> None:
        self.tag, self._reader, self._position = tag, reader, position

    def read(self, layout: Layout, tag: int | None = None) -> Table:
        """The member. If it is absent or lacks the given `tag`, every field has its default."""
        present = self.tag != 0 and tag in (None, self.tag)
        return Table(self._reader, layout, self._position if present else None)


def read_root(data: memoryview, layout: Layout, name: str) -> Table:
    """The root table of `data`, which error messages call `name`."""
    reader = _Reader(data, name)
    return Table(reader, layout, reader.follow(0, "the header"))
