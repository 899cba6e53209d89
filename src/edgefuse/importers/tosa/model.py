"""A TOSA file, narrowed to the outputs that the caller asked for, and its trace."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgefuse import operators as ops
from edgefuse.dtypes import Array
from edgefuse.errors import InputError, ModelError
from edgefuse.graph import Value, Variable, model_node
from edgefuse.importers.model_file import ModelFile, Request, TensorSpec, refuse_missing
from edgefuse.importers.tosa.records import Block, Operation, Tensor
from edgefuse.importers.tosa.registry import OPERATORS
from edgefuse.importers.tosa.rules import require
from edgefuse.importers.tosa.validation import check_types, in_order, reachable


class TosaFile(ModelFile):
    format = "tosa"

    def __init__(self, blocks: Mapping[str, Block], request: Request) -> None:
        if request.signature is not None:
            raise InputError(f"{request.name} is a TOSA file, which has no signatures")
        self._custom_ops = request.custom_ops
        main = in_order(blocks["main"])
        if request.outputs is not None:
            main = _narrowed(main, request.outputs, request.name)
        self._blocks = {name: in_order(block) for name, block in reachable(blocks, main).items()}
        operations = [op for block in self._blocks.values() for op in block.operations]
        refuse_missing(request.name, [(op.kind, op.name) for op in operations if self._lacks(op)])
        for block in self._blocks.values():
            check_types(block, self._blocks, request.custom_ops)
        self._variables = _variables(self._blocks)
        self.operators = dict(Counter(operation.kind for operation in operations))
        self.inputs = tuple(map(_spec, main.declared(main.inputs)))
        self.outputs = tuple(map(_spec, main.declared(main.outputs)))

    def _lacks(self, operation: Operation) -> bool:
        built_in = operation.operator in OPERATORS and operation.operator != "CUSTOM"
        return not built_in and operation.kind not in self._custom_ops

    def layers(self) -> list[str]:
        main = self._blocks["main"]
        computed = [name for op in main.operations if op.inputs for name in op.outputs]
        return [y.name for y in main.declared(computed) if y.variable is None]

    def trace(self, feeds: Mapping[str, Value]) -> Sequence[Value]:
        for name in self._variables:  # Before any loop, inside which none can be made.
            self._variable(name)
        return self._call("main", [feeds[spec.name] for spec in self.inputs])

    def _variable(self, name: str) -> Variable:
        return ops.variable(name, self._variables[name])

    def _call(self, name: str, arguments: Sequence[Value]) -> list[Value]:
        block = self._blocks[name]
        scope = dict(zip(block.inputs, arguments, strict=True))

        def read(names: Sequence[str]) -> list[Value]:
            return [
                scope[x.name] if x.variable is None else self._variable(x.variable).value
                for x in block.declared(names)
            ]

        for operation in block.operations:
            with model_node(operation.name, operation.kind):
                outputs = block.declared(operation.outputs)
                results = self._build(operation, block, read(operation.inputs))
                _check_results(outputs, results)
                for tensor, value in zip(outputs, results, strict=True):
                    value.name = value.name or tensor.name
                    if tensor.variable is None:
                        scope[tensor.name] = value
                    else:
                        self._variable(tensor.variable).value = value
        return read(block.outputs)

    def _build(self, operation: Operation, block: Block, values: list[Value]) -> Sequence[Value]:
        inputs, outputs = block.declared(operation.inputs), block.declared(operation.outputs)
        supplied = self._custom_ops.get(operation.kind)
        if supplied is not None and operation.operator != "CUSTOM":
            results = supplied(*values, **operation.attributes)
        else:
            known = OPERATORS[operation.operator]
            available: dict[str, Any] = {
                **operation.attributes,
                "inputs": inputs,
                "output": next(iter(outputs), None),
                "call": self._call,
                "kept": [self._variable(y.variable).value for y in outputs if y.variable],
                "supplied": supplied,
            }
            operands = [
                tuple(ops.sizes_of(value)) if x.type == "SHAPE" and known.forms else value
                for x, value in zip(inputs, values, strict=True)
            ]
            results = known.function(*operands, **{key: available[key] for key in known.keywords})
        return [results] if isinstance(results, Value) else list(results)


def _check_results(declared: Sequence[Tensor], results: Sequence[Value]) -> None:
    if len(declared) != len(results):
        raise ModelError(f"it gives {len(results)} results, and the file names {len(declared)}")
    for tensor, value in zip(declared, results, strict=True):
        if value.dtype is not tensor.dtype or not tensor.admits(value.shape):
            raise ModelError(f'it gives {value}, and "{tensor.name}" is declared as {tensor}')


def _spec(tensor: Tensor) -> TensorSpec:
    return TensorSpec(tensor.name, tensor.dtype.numpy, tensor.shape)


def _variables(blocks: Mapping[str, Block]) -> dict[str, Array]:
    """The first value of each variable. One that the file gives none starts at zero."""
    declared: dict[str, Tensor] = {}
    for tensor in (tensor for block in blocks.values() for tensor in block.tensors.values()):
        if tensor.variable is not None:
            first = declared.setdefault(tensor.variable, tensor)
            require(
                (first.type, first.shape) == (tensor.type, tensor.shape),
                f'variable "{tensor.variable}" is declared as {first} and as {tensor}',
            )
            if not first.data:
                declared[tensor.variable] = tensor

    def first_value(tensor: Tensor) -> Array:
        shape = Value(tensor.fixed_shape(), tensor.dtype).shape  # This refuses absurd sizes.
        zeros = np.broadcast_to(np.zeros((), tensor.dtype.numpy), tuple(map(int, shape)))
        return tensor.array() if tensor.data else zeros

    return {name: first_value(tensor) for name, tensor in declared.items()}


def _narrowed(block: Block, outputs: Sequence[str], file: str) -> Block:
    """`block` with other outputs, and only what they and the variables depend on."""
    written = {*block.inputs, *(name for op in block.operations for name in op.outputs)}
    for name in outputs:
        if name not in written:
            raise InputError(f'{file} has no tensor "{name}"')
    variables = {name for name, tensor in block.tensors.items() if tensor.variable is not None}
    live, kept = {*outputs, *variables}, []
    for operation in reversed(block.operations):
        if operation.callees or not live.isdisjoint(operation.outputs):
            kept.append(operation)
            live.update(operation.inputs, operation.outputs)
    live.update(block.inputs)
    tensors = {name: tensor for name, tensor in block.tensors.items() if name in live}
    return replace(block, operations=tuple(kept[::-1]), tensors=tensors, outputs=tuple(outputs))
