"""A TFLite or Circle file, narrowed to the signature and outputs that the caller asked for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from edgefuse.errors import InputError, ModelError
from edgefuse.graph import Value
from edgefuse.importers.model_file import Detector, ModelFile, Request, TensorSpec, refuse_missing
from edgefuse.importers.tflite.metadata import read_metadata
from edgefuse.importers.tflite.parsing import Contents, Operation, Signature, Subgraph
from edgefuse.importers.tflite.registry import known_operators
from edgefuse.importers.tflite.schema import BUILTIN_NAMES
from edgefuse.importers.tflite.tensors import COMPLEX_PARTS, OPAQUE_TYPES, Tensor
from edgefuse.importers.tflite.tracer import Node, Tracer


class TFLiteFile(ModelFile):
    def __init__(self, contents: Contents, request: Request) -> None:
        self.contents, self._request = contents, request
        self.format = contents.dialect.format
        signature = _chosen_signature(contents, request)
        self._graph, self._inputs = signature.subgraph, dict(signature.inputs)
        self._outputs, self._operations = signature.outputs, self._graph.operations
        if request.outputs is not None:
            self._outputs = _named_tensors(signature, request.outputs, request.name)
            self._operations = _needed(self._graph, [tensor for _, tensor in self._outputs])
        reachable = _with_callees(contents, self._operations)
        self._refuse_missing(reachable)
        self.operators = dict(Counter(operation.operator for operation in reachable))
        self.inputs = tuple(_spec(*pair) for pair in self._inputs.items())
        # Converters cannot work out the shapes of a custom operator's results, and write none.
        custom = {t for op in self._operations if op.is_custom for t in op.outputs}
        self.outputs = tuple(
            _spec(name, tensor, has_rank=bool(tensor.shape) or tensor not in custom)
            for name, tensor in self._outputs
        )
        self.stored_shapes = {
            name: tensor.shape for name, tensor in self._inputs.items() if None in tensor.signature
        }

    @cached_property
    def metadata(self) -> Mapping[str, Any]:  # type: ignore[override]
        return read_metadata(self.contents, self._request.name)

    @cached_property
    def detector(self) -> Detector | None:  # type: ignore[override]
        for operation in self._operations:
            if operation.operator == "TFLite_Detection_PostProcess":
                node = Node(Tracer(self.contents, {}), self._graph, operation)
                classes = node.integer("num_classes")
                return Detector(classes, node.input(1).shape[-1:] != (classes,))
        return None

    def trace(self, feeds: Mapping[str, Value]) -> Sequence[Value]:
        scope = {tensor: feeds[name] for name, tensor in self._inputs.items()}
        wanted = [tensor for _, tensor in self._outputs]
        tracer = Tracer(self.contents, self._request.custom_ops)
        return tracer.run(self._graph, self._operations, scope, wanted)

    def layers(self) -> list[str]:
        computed = (tensor for operation in self._operations for tensor in operation.outputs)
        return [tensor.name for tensor in computed if _is_plain(tensor)]

    def _refuse_missing(self, operations: Sequence[Operation]) -> None:
        missing = [
            (op.operator, op.name)
            for op in operations
            if not _is_known(op) and op.operator not in self._request.custom_ops
        ]
        if any(operator == "edgetpu-custom-op" for operator, _ in missing):
            raise ModelError(
                f"{self._request.name} was compiled for the Edge TPU, and holds code for that chip "
                "alone. Load the file that it was compiled from."
            )
        try:
            refuse_missing(self._request.name, missing)
        except ModelError as error:
            if not any(operator.startswith("Flex") for operator, _ in missing):
                raise
            raise ModelError(
                f"{error} Flex operators are TensorFlow's own: converting without SELECT_TF_OPS "
                "avoids them."
            ) from None


def _is_known(operation: Operation) -> bool:
    """A custom operator may have a builtin's name, and any other meaning."""
    namesake = operation.is_custom and operation.operator in BUILTIN_NAMES
    return operation.operator in known_operators() and not namesake


def _is_plain(tensor: Tensor) -> bool:
    return tensor.type not in (*OPAQUE_TYPES, *COMPLEX_PARTS)


def _spec(name: str, tensor: Tensor, *, has_rank: bool = True) -> TensorSpec:
    if not _is_plain(tensor):
        raise ModelError(f'"{name}" is a {tensor.type} tensor, which cannot be an input or output')
    shape = tensor.signature if has_rank else None
    return TensorSpec(name, tensor.dtype.numpy, shape, tensor.quantization)


def _chosen_signature(contents: Contents, request: Request) -> Signature:
    if request.signature is None:
        main = contents.subgraphs[0]
        return Signature(main, *([(t.name, t) for t in ts] for ts in (main.inputs, main.outputs)))
    if request.signature not in contents.signatures:
        known = ", ".join(f'"{key}"' for key in contents.signatures) or "none"
        raise InputError(f'{request.name} has no signature "{request.signature}"; it has {known}')
    return contents.signatures[request.signature]


def _named_tensors(
    signature: Signature, names: Sequence[str], file: str
) -> list[tuple[str, Tensor]]:
    known = {tensor.name: tensor for tensor in signature.subgraph.tensors}
    known.update([*signature.inputs, *signature.outputs])
    for name in names:
        if name not in known:
            raise InputError(f'{file} has no tensor "{name}"')
    return [(name, known[name]) for name in names]


def _callees(operation: Operation) -> list[int]:
    known = known_operators().get(operation.operator)
    if known is None or known.options is None or not known.subgraphs:
        return []
    options = known.options.of(operation.table)
    fields = [getattr(options, name) for name in known.subgraphs]
    return [n for field in fields for n in ([field] if isinstance(field, int) else field.tolist())]


def _needed(graph: Subgraph, outputs: Sequence[Tensor]) -> tuple[Operation, ...]:
    """The operations that `outputs` depend on, and those that may assign a resource."""
    live, kept = set(outputs), []
    for operation in reversed(graph.operations):
        states = [tensor for tensor in operation.inputs if tensor and tensor.is_variable]
        writes = not live.isdisjoint([*operation.outputs, *states])
        if writes or not operation.outputs or _callees(operation):
            kept.append(operation)
            live.update(filter(None, operation.inputs))
    return tuple(reversed(kept))


def _with_callees(contents: Contents, operations: Sequence[Operation]) -> list[Operation]:
    """`operations`, and those of every sub-graph that they can reach."""
    found, unseen = list(operations), dict(enumerate(contents.subgraphs))
    for operation in found:
        for index in _callees(operation):
            if index in unseen:
                found.extend(unseen.pop(index).operations)
    return found
