"""Walks a file's sub-graphs, and calls each operator's function to build the graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from edgefuse import limits
from edgefuse import operators as ops
from edgefuse.dtypes import I8
from edgefuse.errors import ModelError
from edgefuse.expr import Dim
from edgefuse.graph import Value, Variable, model_node
from edgefuse.importers.flatbuffer import Table
from edgefuse.importers.model_file import refuse_missing
from edgefuse.importers.tflite.attributes import read_attributes
from edgefuse.importers.tflite.loop_idioms import with_list_updates
from edgefuse.importers.tflite.parsing import Contents, Operation, Subgraph
from edgefuse.importers.tflite.registry import known_operators
from edgefuse.importers.tflite.tensors import (
    COMPLEX_PARTS,
    OPAQUE_TYPES,
    Blocks,
    Tensor,
    stored_value,
)

Scope = dict[Tensor, Any]
"""A Value for each tensor. For an opaque type, whatever its operators choose to pass around."""


class Tracer:
    """One trace of a file."""

    def __init__(self, contents: Contents, custom_ops: Mapping[str, Callable[..., Any]]) -> None:
        self.contents = contents
        self.shared: dict[str, Any] = {}
        """For operators that must tell one another something, such as a resource's first value."""
        self._custom_ops = custom_ops
        self._constants: dict[Tensor, Value] = {}
        self._depth = self._operations = 0

    def subgraph(self, index: int) -> Subgraph:
        if not 0 <= index < len(self.contents.subgraphs):
            raise ModelError(f"there is no sub-graph {index}")
        return self.contents.subgraphs[index]

    def call(self, index: int, arguments: Sequence[Any]) -> list[Any]:
        """The outputs of sub-graph `index` for these inputs."""
        graph = self.subgraph(index)
        if len(arguments) != len(graph.inputs):
            raise ModelError(
                f"sub-graph {index} takes {len(graph.inputs)} inputs, not {len(arguments)}"
            )
        scope = dict(zip(graph.inputs, arguments, strict=True))
        for tensor, value in scope.items():
            _check_type(tensor, value)
        if self._depth == limits.MAX_NESTING:
            raise ModelError(f"sub-graphs nest over {limits.MAX_NESTING} deep, which is the limit")
        self._depth += 1
        try:
            return self.run(graph, with_list_updates(graph), scope, graph.outputs)
        finally:
            self._depth -= 1

    def run(
        self,
        graph: Subgraph,
        operations: Sequence[Operation],
        scope: Scope,
        wanted: Sequence[Tensor],
    ) -> list[Any]:
        self._operations += 1 + len(operations)
        if self._operations > limits.MAX_PRIMITIVES:
            raise ModelError(f"the model expands to over {limits.MAX_PRIMITIVES:,} nodes")
        for operation in operations:
            with model_node(operation.name, operation.operator):
                inputs = [t and self.read(graph, t, scope) for t in operation.inputs]
                results = self._apply(Node(self, graph, operation), inputs)
                if len(results) != len(operation.outputs):
                    raise ModelError(
                        f"it gives {len(results)} outputs, not {len(operation.outputs)}"
                    )
                for tensor, value in zip(operation.outputs, results, strict=True):
                    _check_type(tensor, value)
                    if isinstance(value, Value) and not value.name:
                        value.name = tensor.name
                    scope[tensor] = value
        return [self.read(graph, tensor, scope) for tensor in wanted]

    def read(self, graph: Subgraph, tensor: Tensor, scope: Scope) -> Any:
        if tensor in scope:
            return scope[tensor]
        if tensor.is_variable:
            return self.variable(graph, tensor).value
        if tensor.data is None:
            if 0 not in tensor.shape:
                raise ModelError(f'nothing computes tensor "{tensor.name}"')
            return ops.full(tensor.shape, 0, tensor.dtype)
        if tensor not in self._constants:
            self._constants[tensor] = stored_value(tensor)
            self._constants[tensor].name = tensor.name
        return self._constants[tensor]

    def variable(self, graph: Subgraph, tensor: Tensor) -> Variable:
        position = self.contents.subgraphs.index(graph)
        blank = Value(tensor.shape, tensor.dtype)  # Checks the size before anything is allocated.
        start = tensor.zero_point if blank.dtype is I8 else 0
        initial = np.broadcast_to(np.array(start, blank.dtype.numpy), tensor.shape)
        return ops.variable(f"{position}/{tensor.name}" if position else tensor.name, initial)

    def _apply(self, node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
        name = node.operation.operator
        if name in self._custom_ops:
            results = self._custom_ops[name](*inputs, **node.custom_keywords())
        else:
            if name not in known_operators():
                refuse_missing("the model", [(name, node.operation.name)])
            known = known_operators()[name]
            known.check_inputs(inputs)
            if known.types and node.input(known.typed).type not in known.types:
                raise ModelError(
                    f"it takes {', '.join(known.types)}, not {node.input(known.typed).type}"
                )
            moves_data = not known.types and not known.subgraphs and node.operation.outputs
            if moves_data and any(map(_is_complex, node.operation.inputs)):
                return _part_by_part(known.function, node, inputs)
            with np.errstate(all="ignore"):  # Absurd scales overflow, as they do in LiteRT.
                results = known.function(node, *inputs)
        return _several(results)


def _several(results: Any) -> Sequence[Any]:
    return results if isinstance(results, list | tuple) else [results]


def _is_complex(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.type in COMPLEX_PARTS


def _part_by_part(function: Callable[..., Any], node: Node, inputs: Sequence[Any]) -> list[Value]:
    """An operator that takes any type, applied to the real and the imaginary parts in turn."""
    parts = [
        ops.unstack(x, -1) if _is_complex(tensor) else (x, x)
        for tensor, x in zip(node.operation.inputs, inputs, strict=True)
    ]
    real, imaginary = (_several(function(node, *part)) for part in zip(*parts, strict=True))
    return [
        ops.stack([a, b], -1) if _is_complex(tensor) else a
        for tensor, a, b in zip(node.operation.outputs, real, imaginary, strict=True)
    ]


def _check_type(tensor: Tensor, value: Any) -> None:
    if tensor.type not in OPAQUE_TYPES and getattr(value, "dtype", None) is not tensor.dtype:
        raise ModelError(f'tensor "{tensor.name}" is declared as {tensor.type}, and gets {value}')


def _number(name: str, found: object) -> float:
    if not isinstance(found, int | float) or not math.isfinite(found):
        state = "is missing" if found is None else "must be a finite number"
        raise ModelError(f'its option "{name}" {state}')
    return found


@dataclass(frozen=True)
class Node:
    """What an operator's function knows besides the Values of its inputs."""

    tracer: Tracer
    graph: Subgraph
    operation: Operation

    @cached_property
    def options(self) -> Table:
        """The table that `@operator` declared."""
        layout = known_operators()[self.operation.operator].options
        assert layout is not None
        return layout.of(self.operation.table)

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """A custom operator's options."""
        return read_attributes(self.operation.custom_options)

    def number(self, name: str, default: float | None = None) -> float:
        """One of a custom operator's options. Without a default, the file must have it."""
        return _number(name, self.attributes.get(name, default))

    def integer(self, name: str, default: int | None = None) -> int:
        return int(self.number(name, default))

    def integers(self, name: str) -> list[int]:
        found = self.attributes.get(name)
        if not isinstance(found, list):
            raise ModelError(f'its option "{name}" must be a list of numbers')
        return [int(_number(name, item)) for item in found]

    def custom_keywords(self) -> dict[str, Any]:
        """The attributes, or the bytes themselves as `options` if they are in a private format."""
        try:
            return self.attributes
        except ModelError:
            return {"options": self.operation.custom_options.tobytes()}

    @property
    def output(self) -> Tensor:
        """The declaration of the first output."""
        if not self.operation.outputs:
            raise ModelError("it has no output")
        return self.operation.outputs[0]

    def input(self, position: int) -> Tensor:
        """The declaration of an input, which has its quantization."""
        inputs = self.operation.inputs
        tensor = inputs[position] if position < len(inputs) else None
        if tensor is None:
            raise ModelError(f"input {position} is missing")
        return tensor

    def block_scales(self, blocks: Blocks, rows: Dim, depth: Dim) -> Value:
        """`(rows, blocks in a row)`, for a matrix that is quantized in `blocks`."""
        if blocks.size <= 0 or depth % blocks.size or blocks.scales < 0 or blocks.zero_points > 0:
            raise ModelError(f"its blocks of {blocks.size} must be symmetric, and divide {depth}")
        if blocks.scales >= len(self.graph.tensors):
            raise ModelError(f"its scales are in tensor {blocks.scales}, which does not exist")
        scales = self.tracer.read(self.graph, self.graph.tensors[blocks.scales], {})
        return ops.reshape(scales, (rows, depth // blocks.size))

    def assign(self, position: int, value: Value) -> None:
        """Keeps `value` in the variable tensor at input `position`, for later nodes and runs."""
        tensor = self.input(position)
        if not tensor.is_variable:
            raise ModelError(f'its state "{tensor.name}" is not a variable')
        _check_type(tensor, value)
        self.tracer.variable(self.graph, tensor).value = ops.reshape(value, tensor.shape)
