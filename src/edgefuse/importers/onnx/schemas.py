"""What the standard itself says of an operator: its function body, and when it last changed.

The `onnx` package and its schemas take time and memory to load, so only an operator that the
registry lacks, or one of an old opset, imports them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgefuse import expr as E
from edgefuse.errors import ModelError
from edgefuse.graph import Value
from edgefuse.importers.onnx.messages import pb
from edgefuse.importers.onnx.records import Function, Node, Reader
from edgefuse.importers.onnx.registry import Item
from edgefuse.importers.onnx.tensors import Storage, type_code

OLDEST_OPSET = 7
_LARGEST_VERSION = (1 << 31) - 1


def _schema(node: Node, opset: int) -> Any:
    from onnx import defs

    if 0 < opset <= _LARGEST_VERSION and defs.has(node.op_type, opset, node.domain):
        return defs.get_schema(node.op_type, opset, node.domain)
    return None


def is_outdated(node: Node, opset: int) -> bool:
    """Whether the operator meant something else at `opset` than at the oldest one supported."""
    if node.domain or opset >= OLDEST_OPSET:
        return False
    schema = _schema(node, OLDEST_OPSET)
    # The experimental operators of those days have no schema, and never changed.
    return schema is not None and schema.since_version > opset


def has_body(node: Node, opset: int) -> bool:
    schema = _schema(node, opset)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def standard_function(
    node: Node, opset: int, inputs: Sequence[Item], attributes: Mapping[str, Any]
) -> Function:
    """The standard's body for `node`, which may depend on its attributes and input types."""
    import onnx

    schema, reader = _schema(node, opset), Reader(Storage(memoryview(b""), None))
    if schema.has_function:
        body = schema.get_function_with_opset_version(
            _nearest(schema.function_opset_versions, opset)
        )
    else:
        proto = _node_proto(node, attributes)
        version = _nearest(schema.context_dependent_function_opset_versions, opset)
        types = [_type_proto(x).SerializeToString() for x in inputs]
        try:
            schema_context = onnx.checker.C.CheckerContext()
            schema_context.ir_version = onnx.IR_VERSION
            schema_context.opset_imports = {node.domain: opset}
            onnx.checker.check_node(proto, schema_context)
            body = schema.get_context_dependent_function_with_opset_version(
                version, proto.SerializeToString(), types
            )
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise ModelError(str(error).splitlines()[0]) from error
    function = reader.function(pb.FunctionProto.FromString(body))
    if not function.body.nodes:
        raise ModelError("the standard defines no result for these attributes and types")
    defaults = {
        name: reader.attribute(attribute.default_value)
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type
    }
    wanted = replace(function.body, outputs=function.body.outputs[: len(node.outputs)])
    return Function(wanted, function.opsets, defaults)


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _node_proto(node: Node, attributes: Mapping[str, Any]) -> pb.NodeProto:
    from onnx import helper, numpy_helper

    proto = helper.make_node(node.op_type, node.inputs, node.outputs, domain=node.domain)
    for name, value in attributes.items():
        if callable(value):
            raise ModelError(f'the sub-graph "{name}" is not supported')
        kind = pb.AttributeProto.INTS if isinstance(value, tuple) and not value else None
        data = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        proto.attribute.append(helper.make_attribute(name, data, attr_type=kind))
    return proto


def _type_proto(x: Item) -> pb.TypeProto:
    from onnx import helper

    if not isinstance(x, Value):
        return pb.TypeProto()
    shape = [None if isinstance(size, E.Size) else size for size in x.shape]
    return helper.make_tensor_type_proto(type_code(x.dtype), shape)
