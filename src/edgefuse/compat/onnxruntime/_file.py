"""An ONNX file as a session shows it, and as its options change it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from edgefuse.compat.onnxruntime._exceptions import InvalidArgument, InvalidProtobuf, NoSuchFile
from edgefuse.compat.onnxruntime._options import Additions
from edgefuse.compat.onnxruntime._values import tensor_type
from edgefuse.dtypes import dtype_of
from edgefuse.errors import ModelError
from edgefuse.importers import TensorSpec
from edgefuse.importers.formats import importer_for
from edgefuse.importers.onnx.messages import pb
from edgefuse.importers.onnx.tensors import element_type, text, type_code
from edgefuse.importers.onnx.wire import without_weights
from edgefuse.source.content import Content

_NO_VERSION = (1 << 63) - 1


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def node_arg(spec: TensorSpec) -> NodeArg:
    return NodeArg(spec.name, tensor_type(spec.dtype), list(spec.shape or ()))


def _parsed(data: bytes) -> pb.ModelProto:
    model: pb.ModelProto = pb.ModelProto.FromString(data)
    return model


def innermost(declared: pb.TypeProto) -> tuple[list[str], pb.TypeProto]:
    """The containers, outermost first, and the type of what is in them."""
    for field, container in (("optional_type", "optional"), ("sequence_type", "seq")):
        if declared.HasField(field):
            containers, inner = innermost(getattr(declared, field).elem_type)
            return [container, *containers], inner
    return [], declared


class File:
    """It reads the graph's outline and no weights. Other formats have an empty outline."""

    def __init__(self, source: Any, added: Additions, folder: str | None) -> None:
        """`folder` holds the external data of a model that is given as bytes."""
        try:
            self.content = Content(source)
        except ModelError as error:
            raise NoSuchFile(str(error)) from error
        if folder and self.content.path is None:
            self.content.path = Path(folder).absolute() / "the model"
        self._added, outline = added, self._outline()
        graph = outline.graph
        self.metadata = ModelMetadata(
            text(outline.producer_name),
            text(graph.name),
            text(outline.domain),
            text(outline.doc_string),
            text(graph.doc_string),
            outline.model_version if outline.HasField("model_version") else _NO_VERSION,
            {text(entry.key): text(entry.value) for entry in outline.metadata_props},
        )
        self.has_external_data = any(x.data_location for x in graph.initializer)
        stored = {text(x.name) for x in graph.initializer}
        stored |= {text(x.values.name) for x in graph.sparse_initializer}
        inputs = self._described(graph.input)
        self.inputs = {name: x for name, x in inputs.items() if name not in stored}
        self.overridable = {name: x for name, x in inputs.items() if name in stored}
        self.outputs = self._described(graph.output)
        """Each has None for a type that the file leaves out."""
        if added.initializers or added.files:
            self.content = self.rewritten(self._with_initializers())

    def _outline(self) -> pb.ModelProto:
        name, data = os.path.basename(self.content.path or "the model"), self.content.view()
        try:
            is_onnx = importer_for(data, name) == "onnx"
        except ModelError as error:
            raise InvalidProtobuf(str(error)) from error
        try:
            return _parsed(without_weights(data) if is_onnx else b"")
        except (ModelError, DecodeError) as error:
            raise InvalidProtobuf(f"{name} is not a whole ONNX file: {error}") from error

    def _described(self, infos: Any) -> dict[str, NodeArg | None]:
        return {text(info.name): self._node_arg(info) for info in infos}

    def _node_arg(self, info: pb.ValueInfoProto) -> NodeArg | None:
        containers, inner = innermost(info.type)
        try:
            kind = tensor_type(element_type(inner.tensor_type.elem_type).numpy)
        except ModelError:
            return None  # Loading infers it, or says what is wrong with it.
        for container in reversed(containers):
            kind = f"{container}({kind})"
        dims = () if "seq" in containers else inner.tensor_type.shape.dim
        return NodeArg(text(info.name), kind, list(map(self._extent, dims)))

    def _extent(self, dim: pb.TensorShapeProto.Dimension) -> int | str | None:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        name, added = text(dim.dim_param), self._added
        by_denotation = added.extents_by_denotation.get(text(dim.denotation).lower(), name or None)
        return added.extents_by_name.get(name, by_denotation)

    def overridden_shapes(self) -> Mapping[str, list[Any]] | None:
        """The inputs whose free dimensions have all been given sizes."""
        if not (self._added.extents_by_name or self._added.extents_by_denotation):
            return None
        return {
            name: x.shape
            for name, x in self.inputs.items()
            if x and x.shape and all(isinstance(size, int) for size in x.shape)
        }

    def whole(self) -> pb.ModelProto:
        return _parsed(bytes(self.content.view()))

    def rewritten(self, model: pb.ModelProto) -> Content:
        """It keeps the file's path, so its external data is still found."""
        content = Content(model.SerializeToString())
        content.path = self.content.path
        return content

    def _with_initializers(self) -> pb.ModelProto:
        model, added = self.whole(), self._added
        for tensor in model.graph.initializer:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            if (array := added.initializers.get(tensor.name)) is not None:
                code = type_code(dtype_of(array.dtype))
                if (code, array.shape) != (tensor.data_type, tuple(tensor.dims)):
                    raise InvalidArgument(
                        f'initializer "{tensor.name}" is {element_type(tensor.data_type)} of shape '
                        f"{tuple(tensor.dims)}, not {array.dtype} of shape {array.shape}"
                    )
                data = np.ascontiguousarray(array).tobytes()
            elif (file := added.files.get(entries.get("location", ""))) is not None:
                nbytes = (int(np.prod(tensor.dims)) * element_type(tensor.data_type).bits + 7) // 8
                data = bytes(file[int(entries.get("offset", 0)) :][:nbytes])
            else:
                continue
            kept = {"name": tensor.name, "dims": tensor.dims, "data_type": tensor.data_type}
            tensor.CopyFrom(pb.TensorProto(**kept, raw_data=data))
        return model
