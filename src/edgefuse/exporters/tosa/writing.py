"""Writes records as a TOSA 1.0 flatbuffer: the inverse of the importer's parsing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from edgefuse.exporters.flatbuffer import write_root
from edgefuse.importers.tosa import schema
from edgefuse.importers.tosa.records import Block, Operation, Tensor


def serialize(blocks: Sequence[Block], version: tuple[int, int] = (1, 0)) -> bytes:
    """Each block is a region of its own, as Arm's tools write them."""
    graph = {
        "version": {"major": version[0], "minor": version[1], "patch": 0, "draft": False},
        "regions": [{"name": block.name, "blocks": [_block(block)]} for block in blocks],
    }
    return write_root(schema.GRAPH, graph, b"TOSA")


def _numbered(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: schema.ENUMS[name].index(value) if name in schema.ENUMS else value
        for name, value in fields.items()
    }


def _block(block: Block) -> dict[str, Any]:
    declared = block.tensors.values()
    return {
        "name": block.name,
        "operators": [_operation(operation) for operation in block.operations],
        "tensors": [_tensor(x) for x in declared if x.type != "SHAPE"],
        "inputs": block.inputs,
        "outputs": block.outputs,
        "shapes": [
            {"name": x.name, "rank": x.fixed_shape()[0], "data": x.data}
            for x in declared
            if x.type == "SHAPE"
        ],
    }


def _tensor(tensor: Tensor) -> dict[str, Any]:
    return _numbered({
        "name": tensor.name,
        "shape": [-1 if extent is None else extent for extent in tensor.shape or ()],
        "type": tensor.type,
        "data": tensor.data,
        "variable": tensor.variable is not None,
        "is_unranked": tensor.shape is None,
        "variable_name": tensor.variable or "",
    })  # fmt: skip


def _operation(operation: Operation) -> dict[str, Any]:
    code = schema.OPERATOR_NAMES.index(operation.operator)
    return {
        "op": code,
        "attribute": (code, schema.ATTRIBUTES[operation.operator], _numbered(operation.attributes)),
        "inputs": operation.inputs,
        "outputs": operation.outputs,
    }
