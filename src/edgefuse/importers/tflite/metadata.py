"""What a file says about its use: descriptions, how to normalise an image, and labels.

The descriptions are a second flatbuffer inside the first. The files that they name are in a zip
archive appended to the model.
"""

from __future__ import annotations

import io
import lzma
import zipfile
import zlib
from typing import Any

import numpy as np

from edgefuse.errors import ModelError
from edgefuse.importers.flatbuffer import Layout, Table, read_root
from edgefuse.importers.labels import LabelError, decode, parse_labels
from edgefuse.importers.tflite.parsing import Contents

_FILE = Layout("AssociatedFile", "name:str _ type:i8")
_LABEL_FILE_TYPES = 2, 3
"""Names for the places on an axis, and names for a tensor's values."""
_NORMALIZATION, _NORMALIZATION_TAG = Layout("NormalizationOptions", "mean:[f32] std:[f32]"), 1
_TENSOR = Layout(
    "TensorMetadata",
    "_ _ _ _ process_units:[ProcessUnit] _ associated_files:[AssociatedFile]",
    Layout("ProcessUnit", "options:union"),
    _FILE,
)
_MODEL = Layout(
    "ModelMetadata",
    "name:str description:str version:str subgraph_metadata:[SubGraphMetadata] author:str "
    "license:str",
    Layout(
        "SubGraphMetadata",
        "_ _ input_tensor_metadata:[TensorMetadata] output_tensor_metadata:[TensorMetadata]",
        _TENSOR,
    ),
)
_MOST_LABEL_BYTES = 1 << 24
_ZIP_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError),
    *(OSError, EOFError, RuntimeError, ValueError, OverflowError),
)


def read_metadata(contents: Contents, name: str) -> dict[str, Any]:
    if "TFLITE_METADATA" not in contents.metadata:
        return {}
    model = read_root(contents.metadata["TFLITE_METADATA"].data, _MODEL, f"the metadata of {name}")
    found = {
        key: getattr(model, key) for key in ("name", "description", "version", "author", "license")
    }
    for graph in model.subgraph_metadata[:1]:
        found |= _normalization(graph, name)
        files = (
            file.name
            for tensor in graph.output_tensor_metadata
            for file in tensor.associated_files
            if file.type in _LABEL_FILE_TYPES
        )
        try:
            found["labels"] = parse_labels(decode(_packed_file(contents, next(files, ""), name)))
        except LabelError as error:
            raise ModelError(f"the list of labels in {name} {error}") from error
    return {key: value for key, value in found.items() if value}


def _normalization(graph: Table, name: str) -> dict[str, list[float]]:
    """Of the first input that has one."""
    for tensor in graph.input_tensor_metadata:
        for unit in tensor.process_units:
            options = unit.options.read(_NORMALIZATION, _NORMALIZATION_TAG)
            if not (np.isfinite([*options.mean, *options.std]).all() and options.std.all()):
                raise ModelError(f"the metadata of {name} has an impossible mean or deviation")
            if options.mean.size and options.std.size:
                return {"mean": options.mean.tolist(), "std": options.std.tolist()}
    return {}


def _packed_file(contents: Contents, member: str, name: str) -> bytes:
    """Empty if the file is not there: tools that rewrite a model drop the archive."""
    stream = io.BytesIO(contents.data.data)
    try:
        if not member or not zipfile.is_zipfile(stream):
            return b""
        with zipfile.ZipFile(stream) as archive:
            if member not in archive.namelist():
                return b""
            with archive.open(member) as file:
                data = file.read(_MOST_LABEL_BYTES + 1)
    except _ZIP_ERRORS as error:
        raise ModelError(f"the labels packed in {name} are damaged: {error}") from error
    if len(data) > _MOST_LABEL_BYTES:
        raise ModelError(f"the labels in {name} are over {_MOST_LABEL_BYTES >> 20} MiB, the limit")
    return data
