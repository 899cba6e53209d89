"""Seeded damage. Most of it lands on one field, so the file still parses and means otherwise."""

import struct

import numpy as np
import onnx
from google.protobuf.descriptor import FieldDescriptor

_EDGES = [127, 128, 255, 256, 4096, 65535, 65536, 1 << 24, 1 << 30, (1 << 31) - 1, -(1 << 31)]
_LONG_EDGES = [1 << 31, 1 << 32, 1 << 40, (1 << 63) - 1, -(1 << 63)]
_REALS = [0.0, -0.0, 1.0, -1.0, 1e-38, 1e-45, 1e-9, 1e9, 3e38, np.inf, -np.inf, np.nan]


def _pick(rng, choices):
    return choices[rng.integers(len(choices))]


def _integer(rng, old, edges=_EDGES):
    near = [old + 1, old - 1, -old, old * 2, old // 2]
    return int(_pick(rng, _pick(rng, [near, range(-2, 9), range(-2, 9), edges])))


def _change_count(rng, data):
    """A word that is small, as sizes, positions, options and offsets are."""
    words = np.frombuffer(data, "<i4", len(data) // 4)
    small = np.flatnonzero((words > -300) & (words < 300))
    # Offsets are multiples of four, and a wrong one mostly ends the case at once.
    plain = small[(words[small] % 4 != 0) | (rng.random(small.size) < 0.2)]
    if plain.size:
        at = _pick(rng, plain)
        words.view("<u4")[at] = _integer(rng, int(words[at])) % (1 << 32)


def _change_real(rng, data):
    words = np.frombuffer(data, "<f4", len(data) // 4)
    with np.errstate(invalid="ignore"):
        plausible = np.flatnonzero((np.abs(words) > 1e-7) & (np.abs(words) < 1e3))
    if plausible.size:
        words[_pick(rng, plausible)] = _pick(rng, _REALS)


def _change_byte(rng, data):
    at = rng.integers(len(data))
    data[at] = _pick(rng, [data[at] ^ 1 << rng.integers(8), rng.integers(24), rng.integers(256)])


def _copy_bytes(rng, data):
    size = min(_pick(rng, [2, 4, 8, 32]), len(data))
    source, target = rng.integers(0, len(data) - size + 1, 2) // size * size
    data[target : target + size] = data[source : source + size]


def _cut(rng, data):
    start = rng.integers(1, len(data) + 1)
    del data[start : _pick(rng, [None, start + 4])]


_BYTE_CHANGES = [*[_change_count] * 9, _change_real, *[_change_byte] * 4, _copy_bytes, _cut]


def _fields(message):
    """Each field that is set, at any depth, with the message that has it."""
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _fields(inner)


def _other_value(rng, field, old, names):
    if field.enum_type:
        return _pick(rng, field.enum_type.values).number
    if field.cpp_type == FieldDescriptor.CPPTYPE_INT64:
        return max(min(_integer(rng, old, _EDGES + _LONG_EDGES), (1 << 63) - 1), -(1 << 63))
    if isinstance(old, int):
        return abs(_pick(rng, [_integer(rng, old), int(rng.integers(27))])) % (1 << 31)
    if isinstance(old, float):
        return _pick(rng, _REALS)
    if isinstance(old, str):
        return _pick(rng, names)
    if len(old) % 8 or not old:
        return old[:-1]
    at = rng.integers(len(old) // 8) * 8
    number = _pick(rng, [*range(-2, 9), *_EDGES, *_LONG_EDGES])
    return old[:at] + struct.pack("<q", number) + old[at + 8 :]


def _change_field(rng, model):
    """ONNX has no aligned words to aim at, so it is changed through its messages."""
    fields = list(_fields(model))
    names = ["", *(name for node in model.graph.node for name in (*node.input, *node.output))]
    message, field = _pick(rng, fields)
    for _ in range(3):  # Numbers are fewer than names and messages, and matter more.
        if field.message_type or field.type == FieldDescriptor.TYPE_STRING:
            message, field = _pick(rng, fields)
    old = getattr(message, field.name)
    if not hasattr(old, "extend"):
        if field.message_type or rng.random() < 0.1:
            message.ClearField(field.name)
        else:
            setattr(message, field.name, _other_value(rng, field, old, names))
        return
    at, choice = int(rng.integers(len(old))), rng.integers(2 if field.message_type else 6)
    if choice == 0:
        del old[at]
    elif choice == 1:
        old.append(old[at])
    else:
        old[at] = _other_value(rng, field, old[at], names)


def mutate(rng, kind, seed):
    """A model of the format `kind`, changed in one to three places."""
    count = _pick(rng, [1, 1, 1, 2, 3])
    if kind == "onnx" and rng.random() < 0.8:
        model = onnx.load_from_string(seed)
        for _ in range(count):
            _change_field(rng, model)
        return model.SerializeToString()
    data = bytearray(seed)
    while count > 0 or data == seed:
        _pick(rng, _BYTE_CHANGES)(rng, data)
        count -= 1
    return bytes(data)
