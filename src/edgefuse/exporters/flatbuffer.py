"""Writes a flatbuffer from dictionaries, driven by the reader's field tables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import flatbuffers
import numpy as np

from edgefuse.errors import ModelError
from edgefuse.importers.flatbuffer import Field, Layout

_KINDS = {"b": "Bool", "i": "Int", "u": "Uint", "f": "Float"}
_DATA_ALIGNMENT = 8


def write_root(layout: Layout, fields: Mapping[str, Any], identifier: bytes) -> bytes:
    """Tables are mappings, byte vectors are buffers, and a union is `(tag, layout, table)`."""
    builder = flatbuffers.Builder()
    try:
        builder.Finish(_table(builder, layout, fields), identifier)
    except flatbuffers.builder.BuilderSizeError as error:
        raise ModelError("the file would be over 2 GiB, the limit of a flatbuffer") from error
    return bytes(builder.Output())


def _type_name(kind: str) -> str:
    """`i32` as `Int32`."""
    return "Bool" if kind == "bool" else _KINDS[kind[0]] + kind[1:]


def _is_number(layout: Layout, field: Field) -> bool:
    return field.type not in ("str", "union", *layout.nested)


def _table(builder: Any, layout: Layout, fields: Mapping[str, Any]) -> int:
    slots: list[tuple[str, int, Any]] = []
    for name, value in fields.items():
        field = layout.fields[name]
        if field.type == "union":
            slots.append(("Uint8", field.slot, value[0]))
            slots.append(("UOffsetTRelative", field.slot + 1, _table(builder, *value[1:])))
        elif _is_number(layout, field) and not field.is_vector:
            slots.append((_type_name(field.type), field.slot, value))
        else:
            write = _vector if field.is_vector else _object
            slots.append(("UOffsetTRelative", field.slot, write(builder, layout, field, value)))
    builder.StartObject(max((slot + 1 for _, slot, _ in slots), default=0))
    for kind, slot, value in slots:
        getattr(builder, f"Prepend{kind}Slot")(slot, value, None)
    return int(builder.EndObject())


def _object(builder: Any, layout: Layout, field: Field, value: Any) -> int:
    if field.type == "str":
        return int(builder.CreateSharedString(value))
    return _table(builder, layout.nested[field.type], value)


def _vector(builder: Any, layout: Layout, field: Field, items: Any) -> int:
    if field.type == "u8":
        builder.Prep(_DATA_ALIGNMENT, len(items))
        return int(builder.CreateByteVector(bytes(items)))
    if _is_number(layout, field):
        return int(builder.CreateNumpyVector(np.array(items, _type_name(field.type).lower())))
    offsets = [_object(builder, layout, field, item) for item in items]
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return int(builder.EndVector())
