"""Opens an ONNX file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from google.protobuf.message import DecodeError

from edgefuse.errors import InputError, ModelError
from edgefuse.graph import Value
from edgefuse.importers.model_file import ModelFile, Request, TensorSpec, refuse_missing
from edgefuse.importers.onnx import microsoft, standard  # noqa: F401  (they fill the registry)
from edgefuse.importers.onnx.interface import declared_spec, inferred_specs
from edgefuse.importers.onnx.messages import pb
from edgefuse.importers.onnx.records import Graph, Reader, domain_of, opsets_of, qualified
from edgefuse.importers.onnx.registry import NEWEST_OPSET
from edgefuse.importers.onnx.tensors import Storage, text
from edgefuse.importers.onnx.tracer import Library, Scope, Tracer
from edgefuse.importers.onnx.wire import without_weights


def open_model(data: memoryview, request: Request) -> ModelFile:
    try:
        proto = pb.ModelProto.FromString(without_weights(data))
        if not proto.HasField("graph") or not proto.opset_import:
            raise ModelError("it has no opset" if proto.HasField("graph") else "it has no graph")
    except (ModelError, DecodeError) as error:
        raise ModelError(
            f"{request.name} is not a TFLite, Circle or TOSA file, nor a whole ONNX file: {error}"
        ) from error
    if request.signature is not None:
        raise InputError(f"{request.name} is an ONNX file, and those have no signatures")
    return OnnxFile(proto, Storage(data, request.folder), request)


class OnnxFile(ModelFile):
    format = "onnx"

    def __init__(self, proto: pb.ModelProto, storage: Storage, request: Request) -> None:
        self._opsets = opsets_of(proto.opset_import)
        try:
            self._read(proto, storage, request)
            missing = self._library.missing(self._graph, self._opsets)
        except ModelError as error:
            raise ModelError(f"{request.name}: {error}") from error
        refuse_missing(request.name, missing)
        self.outputs = self._output_specs(proto)
        self.external_files = tuple(storage.files)
        self.operators = Counter(_operators(self._graph))
        self.metadata = {
            "producer": f"{text(proto.producer_name)} {text(proto.producer_version)}".strip(),
            "producer_name": text(proto.producer_name),
            "graph_name": text(proto.graph.name),
            "domain": text(proto.domain),
            "description": text(proto.doc_string),
            "graph_description": text(proto.graph.doc_string),
            "version": proto.model_version if proto.HasField("model_version") else None,
            "opsets": self._opsets,
            "properties": {text(entry.key): text(entry.value) for entry in proto.metadata_props},
        }

    def _read(self, proto: pb.ModelProto, storage: Storage, request: Request) -> None:
        if self._opsets.get("", 1) > NEWEST_OPSET:
            raise ModelError(
                f"it uses opset {self._opsets['']}; the newest known is {NEWEST_OPSET}"
            )
        reader = Reader(storage)
        functions = {
            (qualified(domain_of(f.domain), text(f.name)), text(f.overload)): reader.function(f)
            for f in proto.functions
        }
        self._library = Library(request.custom_ops, functions)
        graph = reader.graph(proto.graph)
        if request.outputs is not None:
            known = {*graph.inputs, *graph.initializers, *graph.producers}
            for name in request.outputs:
                if name not in known:
                    raise InputError(f'{request.name} has no tensor "{name}"')
            graph = replace(graph, outputs=request.outputs)
        if len(set(graph.inputs)) != len(graph.inputs) or "" in (*graph.inputs, *graph.outputs):
            raise ModelError("an input or output has no name of its own")
        if graph.captured:
            raise ModelError(f'tensor "{graph.captured[0]}" is used but never defined')
        self._graph = graph
        specs = [_input_spec(info, graph) for info in proto.graph.input]
        self.inputs = tuple(spec for spec in specs if spec.name not in graph.initializers)
        self.optional_inputs = tuple(spec for spec in specs if spec.name in graph.initializers)

    def _output_specs(self, proto: pb.ModelProto) -> tuple[TensorSpec, ...]:
        graph, names = proto.graph, self._graph.outputs
        infos = {text(info.name): info for info in (*graph.input, *graph.output)}
        specs = [declared_spec(infos[name]) if name in infos else None for name in names]
        if None in specs:
            found = inferred_specs(proto, names, self.inputs, self._tensors)
            specs = [spec or other for spec, other in zip(specs, found, strict=True)]
        return tuple(spec for spec in specs if spec)

    def _tensors(self, feeds: Mapping[str, Value]) -> list[Value]:
        items = Tracer(self._library).run(self._graph, Scope(self._opsets), feeds)
        results = []
        for name, item in zip(self._graph.outputs, items, strict=True):
            if not isinstance(item, Value):
                raise ModelError(
                    f'output "{name}" is a sequence or an empty optional, not a tensor'
                )
            results.append(item)
        return results

    def trace(self, feeds: Mapping[str, Value]) -> Sequence[Value]:
        results = self._tensors(feeds)
        for spec, y in zip(self.outputs, results, strict=True):
            if y.dtype.numpy != spec.dtype:
                raise ModelError(f'output "{spec.name}" is declared {spec.dtype}, but is {y.dtype}')
        return results

    def layers(self) -> list[str]:
        graph = self._graph
        fixed = set(graph.initializers)
        read = {*graph.outputs, *(name for node in graph.needed for name in node.reads)}
        result = []
        for node in graph.needed:
            if fixed.issuperset(node.reads):
                fixed.update(node.outputs)
            elif _gives_tensors(node.op_type):
                result += [name for name in node.outputs if name and name in read]
        return result


def _gives_tensors(op_type: str) -> bool:
    containers = op_type.startswith(("Sequence", "SplitToSequence")) or op_type == "Optional"
    return not containers or op_type in ("SequenceAt", "SequenceLength")


def _input_spec(info: pb.ValueInfoProto, graph: Graph) -> TensorSpec:
    name, spec = text(info.name), declared_spec(info)
    if spec is None and name not in graph.initializers:
        raise ModelError(f'input "{name}" has no type')
    return spec or TensorSpec(name, graph.initializers[name].dtype, graph.initializers[name].shape)


def _operators(graph: Graph) -> Iterator[str]:
    pending = [graph]
    while pending:
        for node in pending.pop().nodes:
            yield node.operator
            pending += node.graphs
