"""From a file's bytes to checked records. Nothing after this doubts an index or a length."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from edgefuse import limits
from edgefuse.dtypes import Array
from edgefuse.errors import ModelError
from edgefuse.importers.flatbuffer import Table, read_root
from edgefuse.importers.tflite import schema
from edgefuse.importers.tflite.tensors import OPAQUE_TYPES, Blocks, Tensor

_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class Operation:
    """One use of an operator. An optional input that is left out is None."""

    name: str
    operator: str
    is_custom: bool
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    intermediates: tuple[Tensor, ...]
    table: Table
    custom_options: Array


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operations: tuple[Operation, ...]


@dataclass(frozen=True)
class Signature:
    subgraph: Subgraph
    inputs: Sequence[tuple[str, Tensor]]
    outputs: Sequence[tuple[str, Tensor]]


@dataclass(frozen=True)
class Contents:
    dialect: schema.Dialect
    subgraphs: tuple[Subgraph, ...]
    signatures: Mapping[str, Signature]
    metadata: Mapping[str, Array]
    data: Array
    """The whole file."""


def parse(data: memoryview, name: str) -> Contents:
    return _Parser(data, name).contents()


class _Parser:
    def __init__(self, data: memoryview, name: str) -> None:
        self._name = name
        self._bytes = np.frombuffer(data, np.uint8)
        self._dialect = schema.DIALECTS[bytes(data[4:8])]
        self._model = read_root(data, schema.MODEL, name)
        self._buffers = [
            self._past_flatbuffer(buffer.offset, buffer.size, buffer.data)
            for buffer in self._model.buffers
        ]
        self._names: set[str] = set()

    def contents(self) -> Contents:
        model = self._model
        if self._dialect is schema.TFLITE and model.version != schema.VERSION:
            raise ModelError(
                f"{self._name} has schema version {model.version}; only {schema.VERSION} is known"
            )
        if not model.subgraphs:
            raise self._damaged("it has no graph")
        if sum(len(graph.operators) for graph in model.subgraphs) > limits.MAX_NODES:
            raise ModelError(
                f"{self._name} has over {limits.MAX_NODES:,} nodes, which is the limit"
            )
        subgraphs = tuple(self._subgraph(graph) for graph in model.subgraphs)
        return Contents(
            self._dialect,
            subgraphs,
            {s.signature_key: self._signature(s, subgraphs) for s in model.signature_defs},
            {m.name: self._pick(self._buffers, m.buffer, "buffer") for m in model.metadata},
            self._bytes,
        )

    def _damaged(self, reason: str) -> ModelError:
        return ModelError(f"{self._name} is damaged: {reason}")

    def _pick(self, items: Sequence[_T], index: int, what: str) -> _T:
        if not 0 <= index < len(items):
            raise self._damaged(f"it refers to {what} {index}, and has only {len(items)}")
        return items[index]

    def _tensors_at(self, tensors: Sequence[Tensor], indices: Array) -> tuple[Tensor, ...]:
        return tuple(self._pick(tensors, n, "tensor") for n in indices.tolist())

    def _past_flatbuffer(self, offset: int, size: int, inline: Array) -> Array:
        """A flatbuffer ends at 2 GiB, so large files put data after it. Offset 1 means unset."""
        if offset <= 1:
            return inline
        if offset + size > self._bytes.size:
            raise ModelError(
                f"{self._name} is cut short: it has {self._bytes.size:,} bytes, and data that ends "
                f"at byte {offset + size:,}"
            )
        return self._bytes[offset : offset + size]

    def _unique(self, name: str) -> str:
        """Files may leave names out or repeat them, and feeds and variables go by name."""
        name = name or "tensor"
        while name in self._names:
            name = f"{name}#{len(self._names)}"
        self._names.add(name)
        return name

    def _subgraph(self, table: Table) -> Subgraph:
        self._names = set()
        tensors = tuple(self._tensor(tensor) for tensor in table.tensors)
        graph = Subgraph(
            tensors,
            self._tensors_at(tensors, table.inputs),
            self._tensors_at(tensors, table.outputs),
            tuple(self._operation(n, entry, tensors) for n, entry in enumerate(table.operators)),
        )
        self._check_order(graph)
        return graph

    def _tensor(self, table: Table) -> Tensor:
        name = self._unique(table.name)
        if table.type not in self._dialect.tensor_types:
            raise ModelError(f'tensor "{name}" of {self._name} has the unknown type {table.type}')
        if max(table.shape.size, table.shape_signature.size) > limits.MAX_RANK:
            raise ModelError(f'tensor "{name}" has over {limits.MAX_RANK} axes, which is the limit')
        if self._dialect is schema.TFLITE and table.external_buffer:
            raise ModelError(f'tensor "{name}" is stored in another file, which is not supported')
        if self._dialect is schema.CIRCLE and table.read_as(schema.CIRCLE_TENSOR).compression_type:
            raise ModelError(f'tensor "{name}" is compressed, which is not supported')
        stored, dynamic = table.shape.tolist(), table.shape_signature.tolist()
        if min(stored, default=0) < -1:
            raise self._damaged(f'tensor "{name}" has the shape {stored}')
        if len(dynamic) != len(stored):
            dynamic = stored
        data = self._pick(self._buffers, table.buffer, "buffer") if table.buffer else None
        parameters = table.quantization
        scales = parameters.scale if parameters else np.empty(0, np.float32)
        zero_points = parameters.zero_point if scales.size else np.empty(0, np.int64)
        if zero_points.size <= 1 and zero_points.size != scales.size:
            zero_points = np.full(scales.size, zero_points.sum())
        tensor = Tensor(
            name,
            self._dialect.tensor_types[table.type],
            tuple(abs(size) for size in stored),
            tuple(None if min(pair) < 0 else pair[0] for pair in zip(stored, dynamic, strict=True)),
            data if data is not None and data.size else None,
            scales,
            zero_points,
            # Converters wrote the filter's axis into the parameters of a depthwise bias too.
            parameters.quantized_dimension if parameters and len(stored) > 1 else 0,
            self._blocks(name, parameters),
            table.is_variable,
            table.sparsity,
        )
        if tensor.type not in OPAQUE_TYPES:
            self._check_data(tensor)
            self._check_quantization(tensor)
        return tensor

    def _blocks(self, name: str, parameters: Table | None) -> Blocks | None:
        if parameters is None or parameters.details.tag < 2:
            return None
        if parameters.details.tag != self._dialect.blockwise_tag:
            raise ModelError(f'tensor "{name}" has a kind of quantization that is not supported')
        blocks = parameters.details.read(schema.BLOCKWISE)
        return Blocks(blocks.scales, blocks.zero_points, blocks.block_size)

    def _check_data(self, tensor: Tensor) -> None:
        if tensor.data is None or tensor.sparsity is not None:
            return
        if tensor.data.size < tensor.stored_bytes:
            raise self._damaged(
                f'tensor "{tensor.name}", {tensor.type}{list(tensor.shape)}, needs '
                f"{tensor.stored_bytes:,} bytes and has {tensor.data.size:,}"
            )

    def _check_quantization(self, tensor: Tensor) -> None:
        if not tensor.is_quantized:
            return
        scales, zero_points, dtype = tensor.scales, tensor.zero_points, tensor.dtype.wide
        if not (np.isfinite(scales) & (scales >= 0)).all():
            problem = "a scale that is negative or not finite"
        elif zero_points.size != scales.size:
            problem = f"{scales.size} scales and {zero_points.size} zero points"
        elif int(zero_points.min()) < dtype.lowest or int(zero_points.max()) > dtype.highest:
            problem = f"a zero point outside the range of {dtype}"
        elif scales.size > 1 and dict(enumerate(tensor.shape)).get(tensor.axis) != scales.size:
            problem = f"{scales.size} scales for axis {tensor.axis} of shape {tensor.shape}"
        else:
            return
        raise self._damaged(f'tensor "{tensor.name}" has {problem}')

    def _operation(self, position: int, table: Table, tensors: Sequence[Tensor]) -> Operation:
        code = self._pick(self._model.operator_codes, table.opcode_index, "operator code")
        # Old files set only the one-byte field, and Circle's own operators are negative.
        number = code.builtin_code or code.deprecated_builtin_code
        operator = self._dialect.operators.get(number, f"builtin operator {number}")
        outputs = self._tensors_at(tensors, table.outputs)
        return Operation(
            outputs[0].name if outputs else f"{operator}#{position}",
            code.custom_code if operator == "CUSTOM" else operator,
            operator == "CUSTOM",
            tuple(
                None if n == -1 else self._pick(tensors, n, "tensor") for n in table.inputs.tolist()
            ),
            outputs,
            self._tensors_at(tensors, table.intermediates),
            table,
            self._past_flatbuffer(
                table.large_custom_options_offset,
                table.large_custom_options_size,
                table.custom_options,
            ),
        )

    def _check_order(self, graph: Subgraph) -> None:
        """Operations are stored in the order that they run, which also rules out cycles."""
        ready = {t for t in graph.tensors if t.data is not None or t.is_variable}
        ready.update(graph.inputs)

        def require(tensor: Tensor | None, reader: str) -> None:
            if tensor is not None and tensor not in ready and 0 not in tensor.shape:
                raise self._damaged(
                    f'{reader} tensor "{tensor.name}" before anything has computed it'
                )

        for operation in graph.operations:
            for tensor in operation.inputs:
                require(tensor, f'node "{operation.name}" reads')
            for tensor in operation.outputs:
                if tensor in ready and not tensor.is_variable:
                    raise self._damaged(f'tensor "{tensor.name}" has two sources')
                ready.add(tensor)
        for tensor in graph.outputs:
            require(tensor, "a graph returns")

    def _signature(self, table: Table, subgraphs: Sequence[Subgraph]) -> Signature:
        graph = self._pick(subgraphs, table.subgraph_index, "sub-graph")
        inputs, outputs = (
            [(m.name, self._pick(graph.tensors, m.tensor_index, "tensor")) for m in entries]
            for entries in (table.inputs, table.outputs)
        )
        return Signature(graph, inputs, outputs)
