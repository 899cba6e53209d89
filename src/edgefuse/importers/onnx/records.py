"""A model's graphs and functions as plain, checked records."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from edgefuse import limits
from edgefuse.dtypes import Array
from edgefuse.errors import ModelError
from edgefuse.importers.onnx.messages import pb
from edgefuse.importers.onnx.tensors import Storage, text

Opsets = Mapping[str, int]
"""The version of each domain. The default domain is the empty string."""
FunctionKey = tuple[str, str]
"""A function's operator name and overload."""
Declaration = tuple[int, tuple[int, ...]]
"""The number of a tensor's element type, and its extents, with 0 for what the file leaves open."""


@dataclass(frozen=True)
class Reference:
    """In a function's body, an attribute that is the caller's attribute `name`."""

    name: str


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    domain: str
    op_type: str
    inputs: tuple[str, ...]
    """An empty name stands for an optional input that is left out; for outputs too."""
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    overload: str = ""

    @property
    def operator(self) -> str:
        return qualified(self.domain, self.op_type)

    @property
    def graphs(self) -> list[Graph]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Its inputs, and the outer tensors that its sub-graphs use."""
        captured = [name for graph in self.graphs for name in graph.captured]
        return tuple(name for name in (*self.inputs, *captured) if name)


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    initializers: Mapping[str, Array] = field(default_factory=dict)
    declared_outputs: tuple[Declaration, ...] = ()

    @cached_property
    def producers(self) -> dict[str, Node]:
        result: dict[str, Node] = {}
        given = {*self.inputs, *self.initializers}
        for node in self.nodes:
            for name in filter(None, node.outputs):
                if name in result or name in given:
                    raise ModelError(f'tensor "{name}" is defined twice')
                result[name] = node
        return result

    @cached_property
    def needed(self) -> list[Node]:
        """The nodes that the outputs depend on, each after those that it reads."""
        wanted = set(self._walk(self.producers.get(name) for name in self.outputs))
        return list(self._walk(node for node in self.nodes if node in wanted))

    @cached_property
    def captured(self) -> tuple[str, ...]:
        """The names that it uses and does not define."""
        defined = {"", *self.inputs, *self.initializers, *self.producers}
        used = [*(name for node in self.needed for name in node.reads), *self.outputs]
        return tuple(name for name in dict.fromkeys(used) if name not in defined)

    def _walk(self, roots: Iterable[Node | None]) -> Iterator[Node]:
        finished: dict[Node, bool] = {}
        stack = [(node, False) for node in reversed(list(roots))]
        while stack:
            node, ready = stack.pop()
            if node is None or finished.get(node):
                continue
            if not ready and node in finished:
                raise ModelError(f'node "{node.name}" depends on its own output')
            finished[node] = ready
            if ready:
                yield node
            else:
                stack.append((node, True))
                stack += [(self.producers.get(name), False) for name in reversed(node.reads)]


@dataclass(frozen=True, eq=False)
class Function:
    body: Graph
    opsets: Opsets
    defaults: Mapping[str, Any]


def qualified(domain: str, op_type: str) -> str:
    return f"{domain}.{op_type}" if domain else op_type


def domain_of(name: str | bytes) -> str:
    return "" if name == "ai.onnx" else text(name)


def opsets_of(imports: Sequence[pb.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


def _names(fields: Iterable[str]) -> tuple[str, ...]:
    return tuple(map(text, fields))


class Reader:
    """Turns protobuf messages into records, and counts their nodes against the limit."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._nodes = 0

    def graph(self, proto: pb.GraphProto) -> Graph:
        initializers = {text(t.name): self._storage.array(t) for t in proto.initializer}
        for sparse in proto.sparse_initializer:
            initializers[text(sparse.values.name)] = self._storage.dense(sparse)
        inputs, outputs = (_names(x.name for x in side) for side in (proto.input, proto.output))
        types = [x.type.tensor_type for x in proto.output]
        declared = [(t.elem_type, tuple(max(d.dim_value, 0) for d in t.shape.dim)) for t in types]
        return Graph(inputs, outputs, self._node_list(proto.node), initializers, tuple(declared))

    def function(self, proto: pb.FunctionProto) -> Function:
        body = Graph(_names(proto.input), _names(proto.output), self._node_list(proto.node))
        defaults = {text(a.name): self.attribute(a) for a in proto.attribute_proto}
        return Function(body, opsets_of(proto.opset_import), defaults)

    def _node_list(self, protos: Sequence[pb.NodeProto]) -> tuple[Node, ...]:
        self._nodes += len(protos)
        if self._nodes > limits.MAX_NODES:
            raise ModelError(f"it has over {limits.MAX_NODES:,} nodes, which is the limit")
        return tuple(map(self._node, protos))

    def _node(self, proto: pb.NodeProto) -> Node:
        outputs, op_type = _names(proto.output), text(proto.op_type)
        name = text(proto.name) or next(filter(None, outputs), op_type)
        try:
            attributes = {text(a.name): self.attribute(a) for a in proto.attribute}
        except ModelError as error:
            raise ModelError(f'node "{name}" ({op_type}): {error}') from error
        domain, inputs = domain_of(proto.domain), _names(proto.input)
        return Node(name, domain, op_type, inputs, outputs, attributes, text(proto.overload))

    def attribute(self, proto: pb.AttributeProto) -> Any:
        if proto.ref_attr_name:
            return Reference(text(proto.ref_attr_name))
        match proto.type:
            case pb.AttributeProto.INT:
                return proto.i
            case pb.AttributeProto.FLOAT:
                return proto.f
            case pb.AttributeProto.STRING:
                return text(proto.s)
            case pb.AttributeProto.INTS:
                return tuple(proto.ints)
            case pb.AttributeProto.FLOATS:
                return tuple(proto.floats)
            case pb.AttributeProto.STRINGS:
                return tuple(map(text, proto.strings))
            case pb.AttributeProto.TENSOR:
                return self._storage.array(proto.t)
            case pb.AttributeProto.SPARSE_TENSOR:
                return self._storage.dense(proto.sparse_tensor)
            case pb.AttributeProto.GRAPH:
                return self.graph(proto.g)
            case pb.AttributeProto.TYPE_PROTO:
                return proto.tp
        raise ModelError(f'attribute "{text(proto.name)}" has the unsupported type {proto.type}')
