"""Reads a TOSA flatbuffer into records."""

from __future__ import annotations

from typing import Any

import numpy as np

from edgefuse import limits
from edgefuse.errors import ModelError
from edgefuse.importers.flatbuffer import Table, read_root
from edgefuse.importers.tosa import schema
from edgefuse.importers.tosa.records import MAX_RANK, Block, Operation, Tensor

_VERSIONS = ((1, 0), (1, 1))


def parse(data: memoryview, name: str) -> dict[str, Block]:
    """The blocks, by each name that an operator may call them: their own, and their region's."""
    root = read_root(data, schema.GRAPH, name)
    version = (root.version.major, root.version.minor) if root.version else (-1, -1)
    if version not in _VERSIONS:
        raise ModelError(
            f"{name} is TOSA version {version[0]}.{version[1]}; edgefuse reads 1.0, and files "
            "stamped 1.1 that use nothing newer"
        )
    if sum(len(b.operators) for r in root.regions for b in r.blocks) > limits.MAX_NODES:
        raise ModelError(f"{name} has over {limits.MAX_NODES:,} operators, which is the limit")
    blocks: dict[str, Block] = {}
    for region in root.regions:
        for position, table in enumerate(region.blocks):
            block = _block(table, data)
            blocks.setdefault(block.name, block)
            if position == 0:
                blocks[region.name] = block
    if "main" not in blocks:
        raise ModelError(f'{name} has no region or block called "main"')
    return blocks


def _block(table: Table, data: memoryview) -> Block:
    tensors: dict[str, Tensor] = {}
    for tensor in (
        *(_tensor(entry, data) for entry in table.tensors),
        *(Tensor(entry.name, "SHAPE", (entry.rank,), entry.data.data) for entry in table.shapes),
    ):
        if tensors.setdefault(tensor.name, tensor) is not tensor:
            raise ModelError(f'block "{table.name}" declares "{tensor.name}" twice')
    operations = tuple(map(_operation, table.operators))
    return Block(table.name, operations, tensors, table.inputs, table.outputs)


def _field(table: Table, name: str) -> Any:
    value = getattr(table, name)
    if name in schema.ENUMS:
        if value >= len(schema.ENUMS[name]):
            raise ModelError(f"TOSA has no {name} with the number {value}")
        return schema.ENUMS[name][value]
    if isinstance(value, np.ndarray):
        return value.data if value.itemsize == 1 else tuple(value.tolist())
    return value


def _tensor(table: Table, file: memoryview) -> Tensor:
    if len(table.shape) > MAX_RANK:
        raise ModelError(
            f'"{table.name}" has {len(table.shape)} axes; the limit in TOSA is {MAX_RANK}'
        )
    extents = _field(table, "shape")
    if any(n < 1 and n != -1 for n in extents):
        raise ModelError(f'"{table.name}" has shape {extents}; every extent must be at least 1')
    shape = None if table.is_unranked else tuple(None if n == -1 else n for n in extents)
    # Files of over 2 GB keep their data after the flatbuffer.
    data = file[table.offset :][: table.size] if table.offset > 1 else table.data.data
    type = _field(table, "type")
    variable = (table.variable_name or table.name) if table.variable else None
    return Tensor(
        table.name, f"block-scaled {type}" if table.scale_type else type, shape, data, variable
    )


def _operation(table: Table) -> Operation:
    name = _field(table, "op")
    layout = schema.ATTRIBUTES[name]
    if layout.fields and table.attribute.tag not in (0, table.op):
        raise ModelError(f"a {name} operator has the attributes of another operator")
    member = table.attribute.read(layout, table.op)
    attributes = {key: _field(member, key) for key in layout.fields}
    return Operation(name, table.inputs, table.outputs, attributes)
